"""Telling how often a loop runs, for its costs."""

import functools
from collections.abc import Iterator

from dtx.ir import INDICES, Dim, Node, Value, dims
from dtx.ir.passes import source


def trip_count(loop: Node) -> Dim | None:
    """The number of turns, if a counter that is compared with a known size bounds it."""
    bounds = list(_bounds(loop, loop.regions[0].results[0]))
    return functools.reduce(dims.minimum, bounds) if bounds else None


def _scalar(value: Value) -> Dim | None:
    known = value.constant is not None and value.constant.size == 1 and value.dtype in INDICES
    return value.constant.item() if known and value.constant is not None else None


def _bounds(loop: Node, test: Value) -> Iterator[Dim]:
    condition, body = loop.regions
    node = source(test).producer
    if node is not None and node.op == "LogicalAnd":
        for part in node.inputs:
            yield from _bounds(loop, part)
    elif node is not None and node.op in ("Less", "LessEqual") and source(node.inputs[0]) in condition.args:
        at = condition.args.index(source(node.inputs[0]))
        start, stop, advance = _scalar(loop.inputs[at]), _scalar(node.inputs[1]), source(body.results[at]).producer
        if advance is None or advance.op not in ("Add", "AddV2") or source(advance.inputs[0]) is not body.args[at]:
            return
        if start is not None and stop is not None and isinstance(step := _scalar(advance.inputs[1]), int) and step > 0:
            yield dims.maximum(dims.ceil_divide(stop - start + (node.op == "LessEqual"), step), 0)
