"""Upper limits on what dtx reads. They lie well above real use, and make absurd input fail fast."""

MAX_DEVICES = 4096
MAX_MESH_AXES = 8
MAX_MICRO_BATCHES = 256
MAX_TILES = 1 << 16  # of one input, on one device
MAX_SPEC_BYTES = 1 << 20
MAX_SPEC_DEPTH = 16
MAX_SPEC_VALUES = 200_000  # after YAML aliases are expanded
MAX_NODES = 1_000_000  # after calls are inlined
MAX_CALL_DEPTH = 100
MAX_FOLDED_ELEMENTS = 1024  # Constant folding leaves a larger tensor for TensorFlow to compute.
MAX_DEVICE_STEPS = 8_000_000  # program steps, summed over all devices
MAX_ROUTED_PAIRS = 250_000  # of a sender and a receiver, summed over all Routes and Replies
MAX_GRAPH_BYTES = (1 << 31) - 1  # protobuf's own limit
MAX_ASSUMED = 10**10  # any number in a spec's `assume` section, since costs are summed in int64
MAX_SERVED_VARIANTS = 256  # input shapes and choices of outputs that a served model is compiled for
