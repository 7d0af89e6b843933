"""Loading and running an expanded model, here or on a cluster."""
