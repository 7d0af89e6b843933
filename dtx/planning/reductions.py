"""Decomposing reductions, so that what moves between devices is the small result and not the operand."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from dtx.ir.dtypes import DType
from dtx.ir.graph import Graph, Node, Value, constant_node
from dtx.rules.factors import Assignment, Factors
from dtx.rules.operands import axes_in, integers
from dtx.rules.signature import Misfit, RunsWhole
from dtx.sharding.tiling import Tiling
from dtx.sharding.traffic import Meter
from dtx.spmd.program import Sharded

_PLAIN = ("Sum", "Prod", "Min", "Max", "Mean", "Any", "All", "EuclideanNorm")
REDUCTIONS = (*_PLAIN, "XlaVariadicReduceV2")


def reduce_before_transpose(graph: Graph, is_pinned: Callable[[Value], bool]) -> bool:
    """Rewrite Reduce(Transpose(x)) as Transpose(Reduce(x)). Shapes must be inferred again if this is true."""
    uses, changed = graph.uses(), False
    for each in graph.graphs():
        nodes = []
        for node in each.nodes:
            transpose = node.inputs[0].producer if node.op in _PLAIN else None
            if (
                transpose
                and transpose.op == "Transpose"
                and uses[node.inputs[0]] == 1
                and not is_pinned(node.inputs[0])
            ):
                before = _swap(node, transpose)
                changed |= bool(before)
                nodes += before
            nodes.append(node)
        each.nodes = nodes
    return changed


def _swap(node: Node, transpose: Node) -> list[Node]:
    """Make `node` the Transpose, and return the nodes that now precede it."""
    try:
        order = [dim % len(integers(transpose.inputs[1])) for dim in integers(transpose.inputs[1])]
        reduced = [order[axis] for axis in axes_in(node.inputs[1], len(order))]
    except (RunsWhole, Misfit):
        return []
    kept = [dim for dim in order if node.attrs["keep_dims"] or dim not in reduced]
    axes = constant_node(f"{node.name}/axes", np.array(reduced, np.int32), DType.int32)
    perm = constant_node(f"{node.name}/perm", np.array([sorted(kept).index(d) for d in kept], np.int32), DType.int32)
    attrs, dtype = node.attrs | {"Tidx": DType.int32}, node.outputs[0].dtype
    reduction = Node(f"{node.name}/before_transpose", node.op, [transpose.inputs[0], axes.outputs[0]], attrs)
    node.op, node.attrs = "Transpose", {"T": dtype, "Tperm": DType.int32}
    node.inputs = [reduction.add_output(dtype), perm.outputs[0]]
    return [axes, perm, reduction]


def natural_assignment(
    factors: Factors, operands: dict[int, Sharded], views: dict[int, Tiling], asked: Sequence[Tiling], meter: Meter
) -> Assignment:
    """Give all operands one layout, the one that is cheapest to reach, and reduce in that."""
    reduced = {at: uses for at, uses in enumerate(factors.operands) if uses}

    def price(tiling: Tiling) -> int:
        moves = ((operands[at], views[at]) for at in reduced)
        return sum(int(meter.relayout(value.dims, view, tiling).sum()) * value.dtype.size for value, view in moves)

    if not reduced:
        return {}
    choices = list(dict.fromkeys(views[at] for at in reduced))
    common = choices[0] if len(choices) == 1 else min(choices, key=price)
    natural = factors.read(next(iter(reduced.values())), common, meter.mesh)
    wanted = [factors.read(uses, tiling, meter.mesh) for uses, tiling in zip(factors.results, asked, strict=False)]
    return factors.merge([natural, *wanted], meter.mesh)[0]  # It takes only those cuts that cost nothing.


def produces_directly(natural: Tiling, asked: Tiling) -> bool:
    """Whether finishing the pending reduction as a reduce-scatter already gives the layout asked for."""
    return bool(natural.pending) and natural.settled.contains(asked) and bool({*natural.pending} & {*asked.axes})
