"""Sharding propagation: inferring every tensor's sharding from the pinned ones."""
