"""Measurements of dtx beside its peers. Run `python -m benchmarks`; docs/figures.md has the method."""
