"""Lowers collectives to ordinary edges between nodes on different devices.

`collectives.py` is the entry point. TensorFlow's runtime moves the data along those edges.
"""
