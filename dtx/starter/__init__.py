"""`dtx init`: writes a first spec for a model, for the user to edit.

`choosing.py` picks the layouts, and `writing.py` writes the YAML.
"""
