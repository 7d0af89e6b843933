"""Compares an expanded model with its original, and finds the tensor at which they diverge.

Start at `validating.py`, which `supervising.py` runs in a child process. `inputs/` generates the
inputs, and `spreading/` lays the original over a cluster's workers.
"""
