"""Keep the run-time checks of a TF1 TensorArray that has become a TensorList.

An array refuses a second write of one index, a second read unless it keeps its items, items of
unlike shapes, and often a read of what was never written. A list accepts all that. So unless the
graph proves that none of it can happen, as in a scan, a map or an RNN, a shadow array stays beside
the list. It gets the same indices, and items with an extra dimension of size 0, which take no
memory.

                                          TensorArrayWriteV3(shadow, i, zeros(shape(x) + [0]), flow)
    b = TensorListSetItem(a, i, x)   ->   b = TensorListSetItem(a, i, x)
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any, NamedTuple

from dtx.ir import DType, Effect, Function, Graph, Node, ShapeAttr, Value
from dtx.ir.editing import replace_nodes
from dtx.ir.traversal import source
from dtx.passes.array_ops import (
    ARRAY_OP,
    CREATE,
    GATHER,
    READERS,
    SCATTER,
    WRITE,
    WRITERS,
    ArrayOp,
)
from dtx.passes.context import PassContext
from dtx.passes.typed_builder import TypedBuilder
from dtx.rules.helpers.operands import counts_up, is_iota, made_by
from dtx.rules.inference.loops import bounding_tests, step_of, with_offset


class _Access(NamedTuple):
    """A read or a write of a list that was an array."""

    node: Node
    op: str  # the array's op
    around: tuple[Node, ...]  # the loops and branches around it, but not around the list's creator

    @property
    def loops(self) -> list[Node]:
        return [node for node in self.around if node.is_loop]

    @property
    def indices(self) -> Value:
        return _array_operands(self.node, self.op)[0]


class _Progression(NamedTuple):
    """The index `base + offset`, and in a loop those that follow it at intervals of `step`."""

    base: Value | None  # None stands for 0
    offset: int
    step: int = 0

    def lies_before(self, later: "_Progression") -> bool:
        """Whether this is a single index, and `later` starts beyond it and moves away from it."""
        if self.step or self.base is not later.base:
            return False
        return (later.offset - self.offset) * later.step > 0


_FROM_ZERO = _Progression(None, 0, 1)


def add_array_checks(function: Function, context: PassContext) -> None:
    graph = function.graph
    originals: dict[Node, ArrayOp] = {
        node: node.attrs.pop(ARRAY_OP) for node in graph.walk() if ARRAY_OP in node.attrs
    }
    if not originals:
        return
    unproved = {
        creator
        for creator, accesses in _accesses(graph, originals).items()
        if not _cannot_fail(creator, originals[creator].attrs, accesses)
    }
    shadows: dict[Node, list[Value]] = {}  # the handle and the flow, by the list's creator

    def add_check(node: Node) -> list[Node] | None:
        original = originals.get(node)
        if original is None or original.creator not in unproved:
            return None
        builder = TypedBuilder(node, "checks")
        if original.op == CREATE:
            size = node.inputs[1]
            shadows[node] = _add_shadow_op(builder, original, [size])
        elif original.op in (*READERS, *WRITERS):
            _add_shadow_access(builder, original, *shadows[original.creator])
        return [*builder.nodes, node]

    # An outer graph is rewritten before its regions, and so a creator before its accesses.
    if replace_nodes(graph, add_check):
        context.invalidate_shapes(function)


def _accesses(graph: Graph, originals: Mapping[Node, ArrayOp]) -> dict[Node, list[_Access]]:
    """The reads and writes of each list in program order, by its creator."""
    depths: dict[Node, int] = {}
    accesses = defaultdict(list)
    for node, around in _with_enclosing(graph, ()):
        if node not in originals:
            continue
        creator, op, _ = originals[node]
        if op == CREATE:
            depths[node] = len(around)
        elif op in (*READERS, *WRITERS):
            accesses[creator].append(_Access(node, op, around[depths[creator] :]))
    return accesses


def _with_enclosing(
    graph: Graph, around: tuple[Node, ...]
) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    for node in graph.nodes:
        yield node, around
        for region in node.regions:
            yield from _with_enclosing(region, (*around, node))


def _array_operands(node: Node, op: str) -> list[Value]:
    """The indices and any items of a list's op, as the array's op had them."""
    if op == SCATTER:
        _, items, checked_indices = node.inputs
        assert checked_indices.producer is not None
        return [checked_indices.producer.inputs[1], items]
    return node.inputs[1:] if op == WRITE else node.inputs[1:2]


# The proof that the checks are needless.


def _cannot_fail(creator: Node, attrs: Mapping[str, Any], accesses: list[_Access]) -> bool:
    """Whether the array is filled before it is read, each index once, with items of one shape."""
    writers = [access for access in accesses if access.op in WRITERS]
    readers = [access for access in accesses if access.op in READERS]
    writing_loops = {loop for writer in writers for loop in writer.loops}
    share_a_loop = any(loop in writing_loops for reader in readers for loop in reader.loops)
    writes_come_first = accesses == [*writers, *readers] and not share_a_loop
    if not writes_come_first or not _are_distinct(writers):
        return False
    if attrs["clear_after_read"] and not _are_distinct(readers):
        return False

    items = creator.outputs[0]
    declared = attrs["element_shape"].dims
    is_shape_open = declared is None or None in declared
    is_full = len(writers) == 1 and _writes_all(writers[0], items)
    if is_shape_open and not attrs["identical_element_shapes"]:
        return is_full

    # Its items must have one shape. One that was never written then reads as zeros, in an array as
    # in a list. But a list's gather learns that shape only from the items that it takes.
    gathers = [reader for reader in readers if reader.op == GATHER]
    takes_all = [_takes_all(gather, creator, attrs["dynamic_size"]) for gather in gathers]
    if is_shape_open and not is_full and not all(takes_all):
        return False
    have_one_shape = items.shape is not None or [writer.op for writer in writers] == [SCATTER]
    # A gather of all items compares their shapes itself.
    return have_one_shape or (is_full and any(takes_all))


def _are_distinct(accesses: list[_Access]) -> bool:
    """Whether all their indices differ, over all iterations."""
    if any(access.op in (GATHER, SCATTER) for access in accesses):
        first, *others = accesses
        return not others and not first.loops and made_by(first.indices, "Range") is not None
    progressions = []
    for access in accesses:
        progression = _progression(access.indices, access.loops)
        if progression is None:
            return False
        progressions.append(progression)
    return all(first.lies_before(second) for first, second in combinations(progressions, 2))


def _writes_all(writer: _Access, items: Value) -> bool:
    """Whether this one op writes every index of the list."""
    if writer.op == SCATTER:
        return not writer.around and counts_up(writer.indices, items.list_length)
    if items.list_length is None or len(writer.around) != 1 or not writer.loops:
        return False
    (loop,) = writer.loops
    condition, body = loop.regions
    counters = [
        in_condition
        for in_condition, in_body in zip(condition.args, body.args, strict=True)
        if _progression(in_body, [loop]) == _FROM_ZERO
    ]
    ends_at_length = bool(bounding_tests(condition.results[0], counters, items.list_length))
    return ends_at_length and _progression(writer.indices, [loop]) == _FROM_ZERO


def _takes_all(gather: _Access, creator: Node, may_grow: bool) -> bool:
    """Whether the indices run up to the list's length or its initial size, as in `stack()`."""
    if gather.around:
        return False
    if not may_grow and counts_up(gather.indices, creator.outputs[0].list_length):
        return True
    iota = made_by(gather.indices, "Range")
    if not iota or not is_iota(iota):
        return False
    limit = iota.inputs[1]
    if length := made_by(limit, "TensorListLength"):
        return source(length.inputs[0]) is source(gather.node.inputs[0])
    return not may_grow and source(limit) is source(creator.inputs[1])


def _progression(index: Value, loops: list[Node]) -> _Progression | None:
    """None if the index may repeat. In a loop, it must follow one of that loop's counters."""
    counter, offset = with_offset(index)
    if not loops:
        return _Progression(counter, offset)
    body = loops[0].regions[1]
    if len(loops) > 1 or counter not in body.args:
        return None
    position = body.args.index(counter)
    base, start = with_offset(loops[0].inputs[position])
    step = step_of(body, position)
    return _Progression(base, start + offset, step) if step else None


# The shadow array.


def _add_shadow_access(
    builder: TypedBuilder, original: ArrayOp, handle: Value, flow: Value
) -> None:
    """All the shadow's ops have effects, so they keep their order without a new flow."""
    node = builder.origin
    indices, *items = _array_operands(node, original.op)
    empty_items = [_without_elements(builder, value) for value in items]
    (result,) = _add_shadow_op(builder, original, [handle, indices, *empty_items, flow])
    if original.op == GATHER:
        # The shadow tells the list the shape of the items that were never written.
        sizes = builder.op("Shape", result, out_type=DType.int32)
        lengths = builder.literal([1, -1, 1])
        _, item_shape, _ = builder.results(
            "SplitV", sizes, lengths, builder.literal(0), num_split=3
        )
        node.inputs[2] = item_shape


def _add_shadow_op(builder: TypedBuilder, original: ArrayOp, operands: list[Value]) -> list[Value]:
    attrs = dict(original.attrs)
    for key in attrs.keys() & {"T", "dtype"}:
        attrs[key] = DType.float32
    if "element_shape" in attrs and attrs["element_shape"].dims is not None:
        attrs["element_shape"] = ShapeAttr((*attrs["element_shape"].dims, 0))
    result_types = [DType.resource, DType.float32] if original.op == CREATE else [DType.float32]
    node = builder.node(builder.name_for(original.op), original.op, operands, attrs, *result_types)
    node.effect = Effect.WRITES
    return node.outputs


def _without_elements(builder: TypedBuilder, items: Value) -> Value:
    """A tensor of the items' shape, with a dimension of size 0 after it."""
    sizes = builder.op("Shape", items, out_type=DType.int32)
    shape = builder.op("ConcatV2", sizes, builder.literal([0]), builder.literal(0))
    return builder.op("Fill", shape, builder.literal(0, DType.float32))
