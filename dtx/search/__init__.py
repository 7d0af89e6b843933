"""Searching for the layouts with the lowest estimated step time."""
