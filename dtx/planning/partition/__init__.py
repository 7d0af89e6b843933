"""SPMD partitioning: from a graph and its shardings to the Program that all devices run."""
