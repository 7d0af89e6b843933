"""Passes that run at load time, and bring TF1, TF2 and JAX exports into one form."""
