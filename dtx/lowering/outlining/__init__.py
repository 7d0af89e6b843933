"""Outlining: replaces groups of nodes by function calls, for XLA to compile or devices to share.

It works on nodes and not on steps, since the local ends of a transfer belong with the nodes around
them. `calls.py` runs the rounds. In each, `pieces.py` groups the chosen nodes, and `outliner.py`
replaces the groups by calls. `obstacles.py` finds the nodes that XLA must not compile, and
`library.py` writes the functions.
"""
