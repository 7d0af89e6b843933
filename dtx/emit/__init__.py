"""Writing the nodes of single devices."""

from dtx.emit.emitter import DeviceGraph, Emitter, Operand
from dtx.emit.nodes import HOST, Body, DeviceNode, Ref, Scope, device_prefix
