"""Builds the TensorFlow nodes that each device runs. Sharding rules and lowering both use it.

- `nodes.py` has the data: `DeviceNode`, `Ref` (a tensor), `Scope` and `Body` (a function).
- `emitter.py` has `Emitter`, which adds nodes to one device, and `DeviceGraph`, which holds them.
- `opdefs.py` derives the type attributes of the ops that dtx adds.
- `functional.py` builds a `While` or a `Case` that stays on one device.
- `routing.py` builds a branch that spans devices, from `Switch` and `Merge`.
- `frames.py` builds a loop from those primitives.
- `merged_ops.py` knows which pairs of ops TensorFlow merges, and how to wait for those safely.
"""

from dtx.emit.emitter import DeviceGraph, Emitter, Operand
from dtx.emit.nodes import HOST, Body, DeviceNode, Ref, Scope, device_prefix
