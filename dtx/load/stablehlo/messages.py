"""What passes between dtx and the process that reads modules."""

from dataclasses import dataclass

from dtx.ir import DType, Graph

CALLBACK = "CallBack"  # stands for a call of the TensorFlow function at `index` in the op's `function_list`


@dataclass(frozen=True)
class Call:
    module: bytes
    platform: (
        int | None
    )  # the index that a module for several platforms takes as its first argument
    checks_shapes: bool
    operands: tuple[DType, ...]
    results: tuple[DType, ...]


@dataclass
class Opened:
    graph: Graph
    functions: list[bytes]  # the serialized reducers and comparators that its nodes name


class Unopened(Exception):
    """The module must run whole. The message says why, and reads on after "as"."""
