"""Compares an expanded model with its original, and finds the tensor at which they diverge.

Start at `validating.py`. `inputs/` generates the inputs.
"""
