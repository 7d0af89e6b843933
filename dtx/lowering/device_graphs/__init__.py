"""Writes a Program's steps as nodes on each device and on the host.

`variables.py` and `saver.py` write what all signatures share. For each signature, `signatures.py`
uses `host.py` for the inputs and outputs, and `writer.py` for the steps between them. The writer
passes each step to `compute.py`, `control_flow.py`, `local_control_flow.py`, `tile_loops.py` or
`transport/`.
"""
