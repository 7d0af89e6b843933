"""The report of a plan: its stored format, building it from a Plan, and reading it back.

`document/` is the format, `building.py` fills it in, and `stored.py` reads it.
"""
