"""TF1's TensorArray ops, as `replace_tensor_arrays` records them for `add_array_checks`."""

from typing import Any, NamedTuple

from dtx.ir import Node

CREATE = "TensorArrayV3"
SIZE = "TensorArraySizeV3"
READ = "TensorArrayReadV3"
GATHER = "TensorArrayGatherV3"
WRITE = "TensorArrayWriteV3"
SCATTER = "TensorArrayScatterV3"
READERS = (READ, GATHER)
WRITERS = (WRITE, SCATTER)

ARRAY_OP = "_array_op"  # the attribute under which a list op holds its ArrayOp


class ArrayOp(NamedTuple):
    """The TensorArray op that a list op has replaced."""

    creator: Node  # the node that created the array, and now creates the list
    op: str
    attrs: dict[str, Any]
