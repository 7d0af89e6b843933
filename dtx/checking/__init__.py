"""Holding a plan to its limits and its baseline, and telling people and CI systems."""
