"""Keeping the checks of a TF1 TensorArray that has become a list.

An array refuses a second write of one index, a second read unless it keeps its items, items of unlike shapes, and often
a read of what was never written. A list takes all that. So unless the graph shows that it cannot happen, an array of
empty items stays beside the list.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain, combinations
from typing import Any, NamedTuple

import numpy as np

from dtx.ir import DType, Effect, Graph, Node, ShapeAttr, Value, constant_node
from dtx.ir.passes import source
from dtx.ir.verifier import a_pass
from dtx.rules.loops import conjuncts
from dtx.rules.operands import counts_up, is_number, made_by

ARRAY_OP = "_array_op"  # an attribute of a list's op: the ArrayOp that it stands for
_MAKE = "TensorArrayV3"
_READ, _GATHER = _READERS = ("TensorArrayReadV3", "TensorArrayGatherV3")
_WRITE, _SCATTER = _WRITERS = ("TensorArrayWriteV3", "TensorArrayScatterV3")


class ArrayOp(NamedTuple):
    maker: Node  # of its array, and now of its list
    op: str
    attrs: dict[str, Any]


class _Access(NamedTuple):
    """A read or a write."""

    node: Node
    op: str  # as it was on the array
    around: tuple[Node, ...]  # the loops and branches around it, within the graph that makes its list

    @property
    def loops(self) -> list[Node]:
        return [each for each in self.around if each.is_loop]


class _Indices(NamedTuple):
    """`base + offset`, and in a loop all that follow from that by `step`."""

    base: Value | None  # None stands for 0
    offset: int
    step: int = 0

    def lies_before(self, other: "_Indices") -> bool:
        return not self.step and self.base is other.base and (other.offset - self.offset) * other.step > 0


@a_pass
def add_array_checks(graph: Graph) -> bool:
    """Returns whether it has added any. The graph must have its shapes."""
    were: dict[Node, ArrayOp] = {node: node.attrs.pop(ARRAY_OP) for node in graph.walk() if ARRAY_OP in node.attrs}
    depths = {node: len(around) for node, around in _with_surroundings(graph, ()) if node in were}
    accesses = defaultdict(list)
    for node, around in _with_surroundings(graph, ()):
        if node in were and were[node].op in (*_READERS, *_WRITERS):
            accesses[were[node].maker].append(_Access(node, were[node].op, around[depths[were[node].maker] :]))
    doubtful = (maker for maker, each in accesses.items() if not _passes_its_checks(maker, were[maker].attrs, each))
    checkers = {maker: _checking_copy(maker, were[maker], [maker.inputs[1]]) for maker in doubtful}

    def checks_of(node: Node) -> list[Node]:
        if node not in were or (checker := checkers.get(were[node].maker)) is None:
            return []
        if were[node].op in (*_READERS, *_WRITERS):
            return _checks_of_access(node, were[node], *checker.outputs)
        return [checker] if were[node].op == _MAKE else []

    for each in graph.graphs() if checkers else ():
        each.nodes = [new for node in each.nodes for new in (*checks_of(node), node)]
    return bool(checkers)


def _with_surroundings(graph: Graph, around: tuple[Node, ...]) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    for node in graph.nodes:
        yield node, around
        for region in node.regions:
            yield from _with_surroundings(region, (*around, node))


# The proof.


def _passes_its_checks(maker: Node, attrs: Mapping[str, Any], accesses: list[_Access]) -> bool:
    """Whether the array is filled before it is read, and each index once. So it is in a scan, a map or an RNN."""
    writers, readers = ([each for each in accesses if each.op in ops] for ops in (_WRITERS, _READERS))
    share_a_loop = {*chain(*(each.loops for each in writers))} & {*chain(*(each.loops for each in readers))}
    if accesses != [*writers, *readers] or share_a_loop or not _are_distinct(writers):
        return False
    if attrs["clear_after_read"] and not _are_distinct(readers):
        return False
    stated, items = attrs["element_shape"].dims, maker.outputs[0]
    is_full = len(writers) == 1 and _writes_all(writers[0], items)
    if not attrs["identical_element_shapes"] and (stated is None or None in stated):
        return is_full
    # Its items must have one shape. One that was never written then reads as zeros, in an array as in a list.
    are_alike = items.shape is not None or [each.op for each in writers] == [_SCATTER]
    return are_alike or (is_full and _gathers_all(readers, items))


def _are_distinct(accesses: list[_Access]) -> bool:
    """Whether all their indices differ, over all iterations."""
    if any(each.op in (_GATHER, _SCATTER) for each in accesses):
        first, *others = accesses
        return not others and not first.loops and made_by(_indices_of(first), "Range") is not None
    known = [found for each in accesses if (found := _progression(_indices_of(each), each.loops))]
    return len(known) == len(accesses) and all(first.lies_before(second) for first, second in combinations(known, 2))


def _writes_all(writer: _Access, items: Value) -> bool:
    if writer.op == _SCATTER:
        return not writer.around and counts_up(_indices_of(writer), items.list_length)
    if items.list_length is None or len(writer.around) != 1 or not writer.loops:
        return False
    (loop,), from_zero = writer.loops, _Indices(None, 0, 1)
    condition, body = loop.regions
    counters = [
        own for own, arg in zip(condition.args, body.args, strict=True) if _progression(arg, [loop]) == from_zero
    ]
    tests = [made_by(part, "Less") for part in conjuncts(condition.results[0])]
    is_bounded = all(
        test and source(test.inputs[0]) in counters and is_number(test.inputs[1], items.list_length) for test in tests
    )
    return is_bounded and _progression(_indices_of(writer), [loop]) == from_zero


def _gathers_all(readers: list[_Access], items: Value) -> bool:
    """A list then compares its items' shapes too."""
    return any(
        each.op == _GATHER and not each.around and counts_up(_indices_of(each), items.list_length) for each in readers
    )


def _indices_of(access: _Access) -> Value:
    return _operands_of(access.node, access.op)[0]


def _operands_of(node: Node, op: str) -> list[Value]:
    """The indices and any items, as the array's op had them."""
    if op == _SCATTER:  # Its indices have passed through a check of their range.
        checked = node.inputs[2].producer
        assert checked is not None
        return [checked.inputs[1], node.inputs[1]]
    return node.inputs[1:] if op == _WRITE else node.inputs[1:2]


def _progression(index: Value, loops: list[Node]) -> _Indices | None:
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
    if number.constant is not None and number.constant.size == 1 and isinstance(number.constant.item(), int):
        return None, number.constant.item()
    if node is None:
        return number, 0
    (base, offset), (other, term) = map(_with_offset, node.inputs)
    if node.op == "Sub":
        return (base, offset - term) if other is None else (number, 0)
    return (base or other, offset + term) if None in (base, other) else (number, 0)


# The array that does the checks. It is given the same indices, and items with one more dimension, of size 0.


def _checks_of_access(node: Node, was: ArrayOp, handle: Value, flow: Value) -> list[Node]:
    """The array's ops all have effects, and so keep their order without a new flow."""
    indices, *items = _operands_of(node, was.op)
    emptied = [each for value in items for each in _emptied(node, value)]
    operands = [handle, indices, *(each.outputs[0] for each in emptied[-1:]), flow]
    return [*emptied, _checking_copy(node, was, operands)]


def _checking_copy(node: Node, was: ArrayOp, operands: list[Value]) -> Node:
    attrs: dict[str, Any] = was.attrs | {key: DType.float32 for key in ("T", "dtype") if key in was.attrs}
    if "element_shape" in attrs and attrs["element_shape"].dims is not None:
        attrs["element_shape"] = ShapeAttr((*attrs["element_shape"].dims, 0))
    copy = node.part("checks", was.op, operands, attrs)
    copy.effect = Effect.WRITES
    for dtype in [DType.resource, DType.float32] if was.op == _MAKE else [DType.float32]:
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
