"""Comparing an expanded model with its original, and finding where they part."""
