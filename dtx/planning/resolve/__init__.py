"""Matching a spec against a model: which tensor each entry names, and at what sizes."""
