"""Every rewrite of a graph, a file each. `pipeline.py` lists them in the order that they run."""
