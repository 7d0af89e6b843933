"""The report of a plan: its stored format, building it from a Plan, and reading it back."""
