"""Measurements of dtx beside its peers. Run `python -m benchmarks`; docs/reference/benchmarks.md has the method."""
