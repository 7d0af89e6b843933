"""Deciding at which indices of a mesh axis the steps of a program run: stages, `place` and experts."""
