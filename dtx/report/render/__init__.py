"""Renders a report for people: as tables in a terminal, and as an HTML page."""
