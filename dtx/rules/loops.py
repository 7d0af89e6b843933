"""Telling how often a loop runs, for its costs."""

import functools
from collections.abc import Iterator

from dtx.ir import INDICES, Dim, Node, Value, dims
from dtx.ir.passes import source


def trip_count(loop: Node) -> Dim | None:
    """The number of turns, if a counter that is compared with a known size bounds it."""
    bounds = [
        dims.maximum(dims.ceil_divide(stop - start + (test.op == "LessEqual"), step), 0)
        for test, first, step in _counters(loop, loop.regions[0].results[0])
        if (start := _scalar(first)) is not None and (stop := _scalar(test.inputs[1])) is not None
    ]
    return functools.reduce(dims.minimum, bounds) if bounds else None


def is_counted(loop: Node) -> bool:
    """Whether a counter ends it, whatever else its body computes."""
    inner = {
        value for region in loop.regions for node in region.walk() if not node.is_constant for value in node.outputs
    }
    inner.update(loop.regions[0].args)
    return any(source(test.inputs[1]) not in inner for test, _, _ in _counters(loop, loop.regions[0].results[0]))


def _scalar(value: Value) -> Dim | None:
    known = value.constant is not None and value.constant.size == 1 and value.dtype in INDICES
    return value.constant.item() if known and value.constant is not None else None


def _counters(loop: Node, test: Value) -> Iterator[tuple[Node, Value, int]]:
    """Each comparison of a rising counter that must hold for the loop to go on, with its first value and its step."""
    condition, body = loop.regions
    node = source(test).producer
    if node is not None and node.op == "LogicalAnd":
        for part in node.inputs:
            yield from _counters(loop, part)
    elif node is not None and node.op in ("Less", "LessEqual") and source(node.inputs[0]) in condition.args:
        at = condition.args.index(source(node.inputs[0]))
        advance = source(body.results[at]).producer
        if advance is None or advance.op not in ("Add", "AddV2") or source(advance.inputs[0]) is not body.args[at]:
            return
        if isinstance(step := _scalar(advance.inputs[1]), int) and step > 0:
            yield node, loop.inputs[at], step
