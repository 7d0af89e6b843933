"""Keeps reads, writes and failures in order, so that the replicas of a variable never diverge."""
