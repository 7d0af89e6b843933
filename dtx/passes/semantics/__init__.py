"""Passes that make implicit behaviour explicit, so that partitioning cannot change it."""
