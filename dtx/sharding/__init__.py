"""Meshes, layouts, block arithmetic and the cost of transfers. Pure: no graphs."""
