"""Keeping the checks of a TF1 TensorArray that becomes a list.

An array refuses a second write of one index, a second read unless it keeps its items, and items of unlike shapes. A
list takes all that. So unless the graph shows that it cannot happen, an array of empty items stays beside the list.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, combinations
from typing import Any, NamedTuple

import numpy as np

from dtx.ir import DType, Effect, Graph, Node, ShapeAttr, Value, constant_node
from dtx.ir.passes import source
from dtx.rules.operands import made_by

MAKE, SIZE = "TensorArrayV3", "TensorArraySizeV3"
READ, GATHER = READERS = ("TensorArrayReadV3", "TensorArrayGatherV3")
WRITE, SCATTER = WRITERS = ("TensorArrayWriteV3", "TensorArrayScatterV3")
_Loops = tuple[Node, ...]  # those around an op, within the graph that makes its array


class _Indices(NamedTuple):
    """Those of a read or a write: `base + offset`, and in a loop all that follow from that by `step`."""

    base: Value | None  # None stands for 0
    offset: int
    step: int = 0

    def lies_before(self, other: "_Indices") -> bool:
        return not self.step and self.base is other.base and (other.offset - self.offset) * other.step > 0


def passes_its_checks(maker: Node, home: Graph) -> bool:
    """Whether the array is filled before it is read, and each index once. So it is in a scan, a map or an RNN."""
    accesses = [pair for pair in _with_loops(home, ()) if maker.outputs[0] in pair[0].inputs]
    writers, readers = ({node: loops for node, loops in accesses if node.op in ops} for ops in (WRITERS, READERS))
    is_filled_first = [node for node, _ in accesses if node.op != SIZE] == [*writers, *readers]
    share_a_loop = {*chain(*writers.values())} & {*chain(*readers.values())}
    if not is_filled_first or share_a_loop or not _are_distinct(writers):
        return False
    if maker.attrs["clear_after_read"] and not _are_distinct(readers):
        return False
    # An item that was never written reads as zeros, in an array as in a list, if all items must have one shape.
    stated = maker.attrs["element_shape"].dims
    has_one_shape = maker.attrs["identical_element_shapes"] or (stated is not None and None not in stated)
    compares_shapes = all(node.op == SCATTER for node in writers) or all(node.op == GATHER for node in readers)
    return has_one_shape and compares_shapes


def _with_loops(graph: Graph, around: _Loops) -> Iterator[tuple[Node, _Loops]]:
    for node in graph.nodes:
        yield node, around
        for region in node.regions:
            yield from _with_loops(region, (*around, node) if node.is_loop else around)


def _are_distinct(accesses: Mapping[Node, _Loops]) -> bool:
    """Whether all their indices differ, over all iterations."""
    if any(node.op in (GATHER, SCATTER) for node in accesses):
        (node, loops), *others = accesses.items()
        return not others and not loops and made_by(node.inputs[1], "Range") is not None
    known = [each for node, loops in accesses.items() if (each := _indices(node.inputs[1], loops))]
    return len(known) == len(accesses) and all(first.lies_before(second) for first, second in combinations(known, 2))


def _indices(index: Value, loops: _Loops) -> _Indices | None:
    """None if the index may repeat: in a loop, it must follow a counter."""
    counter, offset = _with_offset(index)
    if not loops:
        return _Indices(counter, offset)
    body = loops[0].regions[1]
    if len(loops) > 1 or counter not in body.args:
        return None
    at = body.args.index(counter)
    (base, start), (advanced, step) = _with_offset(loops[0].inputs[at]), _with_offset(body.results[at])
    return _Indices(base, start + offset, step) if advanced is counter and step else None


def _with_offset(number: Value) -> tuple[Value | None, int]:
    """An integer as another, or None, plus a constant."""
    number, node = source(number), made_by(number, "Add", "AddV2", "Sub")
    if number.constant is not None and number.constant.size == 1:
        return None, number.constant.item()
    if node is None:
        return number, 0
    (base, offset), (other, term) = map(_with_offset, node.inputs)
    return (number, 0) if other is not None else (base, offset - term if node.op == "Sub" else offset + term)


class CheckingArray:
    """An array that is given the same indices as the original's. Each item has one more dimension, of size 0."""

    def __init__(self, maker: Node) -> None:
        self._maker = _checking_copy(maker, maker.inputs)

    def nodes_for(self, node: Node) -> list[Node]:
        """What does the checks of one of the original's ops."""
        if node.op in (MAKE, SIZE):
            return [self._maker] if node.op == MAKE else []
        handle, flow = self._maker.outputs  # They all have effects, and so keep their order without a new flow.
        items = _emptied(node, node.inputs[2]) if node.op in WRITERS else []
        operands = [handle, node.inputs[1], *(each.outputs[0] for each in items[-1:]), flow]
        return [*items, _checking_copy(node, operands)]


def _checking_copy(node: Node, operands: Sequence[Value]) -> Node:
    attrs: dict[str, Any] = node.attrs | {key: DType.float32 for key in ("T", "dtype") if key in node.attrs}
    if "element_shape" in attrs and attrs["element_shape"].dims is not None:
        attrs["element_shape"] = ShapeAttr((*attrs["element_shape"].dims, 0))
    copy = node.part("checks", node.op, list(operands), attrs)
    copy.effect = Effect.WRITES
    for dtype in [DType.resource, DType.float32] if node.op == MAKE else [DType.float32]:
        copy.add_output(dtype)
    return copy


def _emptied(writer: Node, items: Value) -> list[Node]:
    """The last of these nodes gives a tensor of the items' shape, with a dimension of size 0 after it."""
    nodes: list[Node] = []

    def constant(name: str, value: object, dtype: DType) -> Value:
        nodes.append(constant_node(f"{writer.name}/checks/{name}", np.array(value, dtype.numpy), dtype))
        return nodes[-1].outputs[0]

    def add(op: str, operands: list[Value], dtype: DType, **attrs: object) -> Value:
        nodes.append(writer.part(f"checks/{op}", op, operands, attrs))
        return nodes[-1].add_output(dtype)

    shape = add("Shape", [items], DType.int32, T=items.dtype, out_type=DType.int32)
    parts = [shape, constant("no_elements", [0], DType.int32), constant("axis", 0, DType.int32)]
    longer = add("ConcatV2", parts, DType.int32, T=DType.int32, Tidx=DType.int32, N=2)
    add("Fill", [longer, constant("zero", 0, DType.float32)], DType.float32, T=DType.float32, index_type=DType.int32)
    return nodes
