"""`dtx calibrate`: measures a machine by timing small graphs on it.

Start at `calibrating.py`. `rig.py` runs and times graphs on the devices, and `arithmetic.py`,
`links.py` and `capacity.py` each measure one side of the machine with it.
"""
