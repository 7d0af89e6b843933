"""The sharding rules, in one module for each family of ops.

A module's name and docstring become a section of docs/reference/ops.md.
"""
