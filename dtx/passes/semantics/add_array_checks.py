"""Keeping the checks of a TF1 TensorArray that has become a list.

An array refuses a second write of one index, a second read unless it keeps its items, items of unlike shapes, and often
a read of what was never written. A list takes all that. So unless the graph shows that it cannot happen, an array of
empty items stays beside the list.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain, combinations
from typing import Any, NamedTuple

from dtx.ir import DType, Effect, Function, Graph, Node, ShapeAttr, Value
from dtx.ir.traversal import source
from dtx.passes.adding import Adder
from dtx.passes.context import PassContext
from dtx.rules.helpers.operands import counts_up, is_iota, made_by
from dtx.rules.inference.loops import bounding_tests, step_of, with_offset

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
    around: tuple[
        Node, ...
    ]  # the loops and branches around it, within the graph that makes its list

    @property
    def loops(self) -> list[Node]:
        return [each for each in self.around if each.is_loop]


class _Indices(NamedTuple):
    """`base + offset`, and in a loop all that follow from that by `step`."""

    base: Value | None  # None stands for 0
    offset: int
    step: int = 0

    def lies_before(self, other: "_Indices") -> bool:
        return (
            not self.step
            and self.base is other.base
            and (other.offset - self.offset) * other.step > 0
        )


def add_array_checks(function: Function, context: PassContext) -> None:
    graph = function.graph
    if _run(graph):
        context.invalidate_shapes(function)


def _run(graph: Graph) -> bool:
    """Returns whether it has added any. The graph must have its shapes."""
    were: dict[Node, ArrayOp] = {
        node: node.attrs.pop(ARRAY_OP) for node in graph.walk() if ARRAY_OP in node.attrs
    }
    if not were:
        return False
    depths, accesses = {}, defaultdict(list)
    for node, around in _with_surroundings(graph, ()):
        if node in were and were[node].op == _MAKE:
            depths[node] = len(around)
        elif node in were and were[node].op in (*_READERS, *_WRITERS):
            accesses[were[node].maker].append(
                _Access(node, were[node].op, around[depths[were[node].maker] :])
            )
    doubtful = {
        maker
        for maker, each in accesses.items()
        if not _passes_its_checks(maker, were[maker].attrs, each)
    }
    checkers: dict[Node, list[Value]] = {}
    for each in graph.graphs():  # An outer graph comes first, and so a maker before its accesses.
        for node in [node for node in each.nodes if node in were and were[node].maker in doubtful]:
            add, was = Adder(each, node, "checks"), were[node]
            if was.op == _MAKE:
                checkers[node] = _add_checking_copy(add, was, [node.inputs[1]])
            elif was.op in (*_READERS, *_WRITERS):
                _add_checking_access(add, node, was, *checkers[was.maker])
    return bool(doubtful)


def _with_surroundings(
    graph: Graph, around: tuple[Node, ...]
) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    for node in graph.nodes:
        yield node, around
        for region in node.regions:
            yield from _with_surroundings(region, (*around, node))


# The proof.


def _passes_its_checks(maker: Node, attrs: Mapping[str, Any], accesses: list[_Access]) -> bool:
    """Whether the array is filled before it is read, and each index once. So it is in a scan, a map or an RNN."""
    writers, readers = (
        [each for each in accesses if each.op in ops] for ops in (_WRITERS, _READERS)
    )
    share_a_loop = {*chain(*(each.loops for each in writers))} & {
        *chain(*(each.loops for each in readers))
    }
    if accesses != [*writers, *readers] or share_a_loop or not _are_distinct(writers):
        return False
    if attrs["clear_after_read"] and not _are_distinct(readers):
        return False
    stated, items = attrs["element_shape"].dims, maker.outputs[0]
    is_full = len(writers) == 1 and _writes_all(writers[0], items)
    is_unstated = stated is None or None in stated
    if is_unstated and not attrs["identical_element_shapes"]:
        return is_full
    # Its items must have one shape. One that was never written then reads as zeros, in an array as in a list. But a
    # list's gather learns that shape only from the items that it takes.
    take_all = [
        _takes_all(each, maker, attrs["dynamic_size"]) for each in readers if each.op == _GATHER
    ]
    if is_unstated and not is_full and not all(take_all):
        return False
    are_alike = items.shape is not None or [each.op for each in writers] == [_SCATTER]
    return are_alike or (
        is_full and any(take_all)
    )  # A gather compares the shapes of what it takes.


def _are_distinct(accesses: list[_Access]) -> bool:
    """Whether all their indices differ, over all iterations."""
    if any(each.op in (_GATHER, _SCATTER) for each in accesses):
        first, *others = accesses
        return not others and not first.loops and made_by(_indices_of(first), "Range") is not None
    known = [found for each in accesses if (found := _progression(_indices_of(each), each.loops))]
    return len(known) == len(accesses) and all(
        first.lies_before(second) for first, second in combinations(known, 2)
    )


def _writes_all(writer: _Access, items: Value) -> bool:
    if writer.op == _SCATTER:
        return not writer.around and counts_up(_indices_of(writer), items.list_length)
    if items.list_length is None or len(writer.around) != 1 or not writer.loops:
        return False
    (loop,), from_zero = writer.loops, _Indices(None, 0, 1)
    condition, body = loop.regions
    counters = [
        own
        for own, arg in zip(condition.args, body.args, strict=True)
        if _progression(arg, [loop]) == from_zero
    ]
    is_bounded = bool(bounding_tests(condition.results[0], counters, items.list_length))
    return is_bounded and _progression(_indices_of(writer), [loop]) == from_zero


def _takes_all(gather: _Access, maker: Node, may_grow: bool) -> bool:
    """As `stack()` does: its indices run up to the list's length, or to the size that the list was made with."""
    indices = _indices_of(gather)
    if gather.around:
        return False
    if not may_grow and counts_up(indices, maker.outputs[0].list_length):
        return True
    if not (run := made_by(indices, "Range")) or not is_iota(run):
        return False
    if length := made_by(run.inputs[1], "TensorListLength"):
        return source(length.inputs[0]) is source(gather.node.inputs[0])
    return not may_grow and source(run.inputs[1]) is source(maker.inputs[1])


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
    counter, offset = with_offset(index)
    if not loops:
        return _Indices(counter, offset)
    body = loops[0].regions[1]
    if len(loops) > 1 or counter not in body.args:
        return None
    at = body.args.index(counter)
    (base, start), step = with_offset(loops[0].inputs[at]), step_of(body, at)
    return _Indices(base, start + offset, step) if step else None


# The array that does the checks. It is given the same indices, and items with one more dimension, of size 0.


def _add_checking_access(add: Adder, node: Node, was: ArrayOp, handle: Value, flow: Value) -> None:
    """The array's ops all have effects, and so keep their order without a new flow."""
    indices, *items = _operands_of(node, was.op)
    (result,) = _add_checking_copy(
        add, was, [handle, indices, *(_emptied(add, each) for each in items), flow]
    )
    if (
        was.op == _GATHER
    ):  # The array tells the list the shape of the items that were never written.
        (sizes,) = add("Shape", result, out_type=DType.int32)
        node.inputs[2] = add(
            "SplitV", sizes, add.constant([1, -1, 1]), add.constant(0), num_split=3
        )[1]


def _add_checking_copy(add: Adder, was: ArrayOp, operands: list[Value]) -> list[Value]:
    attrs: dict[str, Any] = was.attrs | {
        key: DType.float32 for key in ("T", "dtype") if key in was.attrs
    }
    if "element_shape" in attrs and attrs["element_shape"].dims is not None:
        attrs["element_shape"] = ShapeAttr((*attrs["element_shape"].dims, 0))
    copy = add.node(
        was.op,
        operands,
        attrs,
        [DType.resource, DType.float32] if was.op == _MAKE else [DType.float32],
    )
    copy.effect = Effect.WRITES
    return copy.outputs


def _emptied(add: Adder, items: Value) -> Value:
    """A tensor of the items' shape, with a dimension of size 0 after it."""
    (shape,) = add(
        "ConcatV2", *add("Shape", items, out_type=DType.int32), add.constant([0]), add.constant(0)
    )
    return add("Fill", shape, add.constant(0, DType.float32))[0]
