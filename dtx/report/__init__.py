"""A plan as a typed document: declared, built and read back."""
