"""Limits on what dtx reads. They lie well above real use, so that absurd input is refused quickly."""

MAX_DEVICES = 4096
MAX_MESH_AXES = 8
MAX_MICRO_BATCHES = 256
MAX_SPEC_BYTES = 1 << 20
MAX_SPEC_DEPTH = 16
MAX_SPEC_VALUES = 200_000  # after aliases are expanded
MAX_NODES = 1_000_000  # after calls are inlined
MAX_CALL_DEPTH = 100
MAX_FOLDED_ELEMENTS = 1024  # a larger tensor is left for TensorFlow to compute
MAX_DEVICE_STEPS = 8_000_000  # of all devices together
MAX_GRAPH_BYTES = (1 << 31) - 1  # protobuf's own limit
MAX_ASSUMED = 10**10  # any number under `assume`; costs are summed in int64
