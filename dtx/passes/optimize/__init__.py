"""Passes that simplify a graph, or rewrite it so that less data moves when it is sharded."""
