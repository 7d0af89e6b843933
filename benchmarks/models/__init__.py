"""The models and the small programs that the benchmarks measure."""
