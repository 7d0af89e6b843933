"""Measurements of dtx beside its peers. docs/reference/benchmarks.md has the method."""
