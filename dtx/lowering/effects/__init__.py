"""Keeping reads, writes and failures in order, so that replicas of a variable never diverge."""
