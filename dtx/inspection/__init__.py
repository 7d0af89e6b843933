"""Answers that need more than the report: a model's names and shapes, a program, the reason for a layout."""
