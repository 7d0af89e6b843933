"""Analyses of a model that need no mesh: shapes, data flow, side effects and run-time sizes.

`analysis.py` has the result that planning takes. `shapes/annotation.py` starts shape inference.
"""
