"""Analyses of a model that need no mesh: shapes, data flow, side effects and run-time sizes."""
