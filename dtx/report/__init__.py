"""Showing a plan: as JSON, in the terminal and as HTML; checking it, and comparing two."""
