"""Loads and runs an expanded model with TensorFlow, in this process or on a cluster.

Start at `running.py`, which is `dtx run`. `session.py` wraps a TensorFlow session.
"""
