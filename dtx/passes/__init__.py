"""The graph passes, a file each. `pipeline.py` lists them in the order that they run."""
