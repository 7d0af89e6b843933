"""Loads and runs an expanded model with TensorFlow, in this process or on a cluster."""
