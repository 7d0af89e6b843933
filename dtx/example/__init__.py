"""The built-in example."""
