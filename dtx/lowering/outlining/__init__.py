"""Outlining: replacing groups of nodes by function calls, to compile them or to share them."""
