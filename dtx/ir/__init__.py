"""Graphs, values and symbolic sizes. Knows neither protobuf nor TensorFlow."""
