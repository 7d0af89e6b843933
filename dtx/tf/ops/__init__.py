"""What the installed TensorFlow says of op types: definitions, kernels and XLA support."""
