"""Writing the nodes of single devices."""
