"""Inputs to validate with, where the user gives none."""
