"""Skip the updates that a caller does not fetch, even in a loop or a branch that it does fetch.

A TF1 session runs only what the fetched outputs need, even inside a loop or a branch. At the top
level the expanded model does the same, since each group of updates gets a section of its own
(`lowering/effects/sections.py`). But a loop or a branch lies in one section, so all of it runs for
any of its results, as does all that it waits for. An update that would run too often for that
reason first asks whether an output that needs it was fetched.

                                          f = IsFetched()
    body()                                body()
      AssignAddVariableOp(w, one)   ->      If(f) then: AssignAddVariableOp(w, one)

It needs `match_seeded_ops` to have run, since a seeded random op counts as an update.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from dtx.analysis.effects import accesses_of
from dtx.analysis.fetches import NeededBy, has_side_effect, outputs_needing
from dtx.ir import HANDLES, DType, Effect, Function, Graph, Node, Value, constant_node
from dtx.ir.editing import Builder, Users, set_results
from dtx.ir.traversal import is_temporary, used_values
from dtx.passes.context import PassContext
from dtx.rules import Trait, has
from dtx.rules.inference.loops import is_counted
from dtx.rules.ops.state import IS_FETCHED
from dtx.tf.ops.random_ops import MATCHES_ORIGINAL, MISMATCH_WARNING

_Outputs: TypeAlias = frozenset[str]  # their keys


def guard_updates(function: Function, context: PassContext) -> None:
    needed_by = function.needed_by
    if not needed_by:
        return
    runs_for = _outputs_running(function.graph, needed_by)

    # The nodes that would run for more outputs than need them, each with those that do need it.
    overrun: dict[Node, _Outputs] = {}
    for top_node, outputs in runs_for.items():
        for node in top_node.walk():
            needing = outputs_needing(node, needed_by)
            if needing and needing != outputs:
                overrun[node] = needing
    if not any(map(_has_lasting_effect, overrun)):
        return

    # Each node moves to the section of the loop or the branch that waits for it.
    function.needed_by = {**needed_by, **{node.name: keys for node, keys in runs_for.items()}}
    _Guards(function.graph, overrun).add()
    context.invalidate_shapes(function)


def _outputs_running(graph: Graph, needed_by: NeededBy) -> dict[Node, _Outputs]:
    """For each node of the top level, the outputs for which the expanded model runs it."""
    runs_for: dict[Node, _Outputs] = {}
    wanted_for: dict[Value, _Outputs] = defaultdict(frozenset)
    # The accesses of later nodes that overrun. What conflicts with one has to run before it.
    later_accesses: dict[tuple[Value | None, Effect], _Outputs] = defaultdict(frozenset)
    for node in reversed(graph.nodes):
        needs = {outputs_needing(inner, needed_by) for inner in node.walk()} - {frozenset()}
        accesses = accesses_of(node)
        outputs: _Outputs = frozenset().union(*needs, *(wanted_for[v] for v in node.outputs))
        for handle, access in accesses.items():
            for other in Effect:
                if Effect.WRITES in (access, other):
                    outputs |= later_accesses[handle, other]

        runs_for[node] = outputs
        for value in used_values(node):
            wanted_for[value] |= outputs
        if needs - {outputs}:
            for handle, access in accesses.items():
                later_accesses[handle, access] |= outputs
    return runs_for


def _has_lasting_effect(node: Node) -> bool:
    """Whether running it can be noticed after the call."""
    if has(node, Trait.RANDOM):
        return MATCHES_ORIGINAL in node.attrs
    if not has_side_effect(node):
        return False
    handles = [value for value in node.inputs if value.dtype == DType.resource]
    writes_outside = not handles and not node.outputs  # as to the log, or to a file
    return writes_outside or not all(map(is_temporary, handles))


class _Guards:
    """Makes the overrunning nodes conditional.

    What follows a skipped update sees stale or made-up values. So checks are skipped too, as are
    loops that no counter ends.
    """

    def __init__(self, graph: Graph, overrun: dict[Node, _Outputs]) -> None:
        self._graph = graph
        self._overrun = overrun
        self._predicates: dict[_Outputs, Node] = {}
        users = Users(graph)
        self._used = {value for node in overrun for value in node.outputs if users.count(value)}

    def add(self) -> None:
        for node in self._overrun:
            if node.is_loop and not is_counted(node):
                _run_only_if(self._is_fetched(node), node)
        # The regions are listed first, since an update must not be guarded again in its new branch.
        for region in list(self._graph.graphs()):
            region.nodes = [self._guarded(node) for node in region.nodes]
        self._graph.nodes[:0] = self._predicates.values()

    def _guarded(self, node: Node) -> Node:
        if node not in self._overrun:
            return node
        results = [value for value in node.outputs if value in self._used]
        is_check_or_write = node.effect == Effect.WRITES and not node.regions and not results
        gives_handle = any(value.dtype in HANDLES for value in results)
        if is_check_or_write or (_has_lasting_effect(node) and not gives_handle):
            return _in_branch(self._is_fetched(node), node, self._used)
        return node

    def _is_fetched(self, node: Node) -> Value:
        """A scalar that says whether the caller fetched any output that needs this node."""
        outputs = self._overrun[node]
        if outputs not in self._predicates:
            predicate = Node(
                f"{node.name}/is_fetched", IS_FETCHED, [], {"outputs": sorted(outputs)}
            )
            predicate.add_output(DType.bool, ())
            self._predicates[outputs] = predicate
        return self._predicates[outputs].outputs[0]


def _run_only_if(is_fetched: Value, loop: Node) -> None:
    condition = loop.regions[0]
    (test,) = condition.results
    builder = Builder(loop)
    goes_on = builder.value("goes_on", "ToBool", [test], {"T": test.dtype}, DType.bool)
    both = builder.value("if_fetched", "LogicalAnd", [is_fetched, goes_on], {}, DType.bool)
    condition.nodes += builder.nodes
    condition.results = [both]


def _in_branch(is_fetched: Value, update: Node, used: Container[Value]) -> Node:
    """An `If` that runs the update and takes over its used results.

    If the update is skipped, they are made up. They then reach no fetched output.
    """
    originals = update.outputs
    kept = [value for value in originals if value in used]

    def region_of(node: Node, suffix: str) -> Graph:
        results = [
            Value(f"{old.name}/{suffix}", old.dtype, declared=old.declared) for old in originals
        ]
        set_results(node, results)
        returned = [new for new, old in zip(results, originals, strict=True) if old in used]
        return Graph(nodes=[node], results=returned)

    if has(update, Trait.RANDOM):
        skipped = region_of(_without_seeds(update), "unfetched")
    else:
        zeros = [_zeros_like(value) for value in kept]
        skipped = Graph(nodes=zeros, results=[node.outputs[0] for node in zeros])
    regions = [region_of(update, "fetched"), skipped]
    branch = Node(f"{update.name}/if_fetched", "If", [is_fetched], regions=regions)
    set_results(branch, kept)
    return branch


def _without_seeds(node: Node) -> Node:
    """A copy of a random op that gives the same shape, and does not advance the seeded stream."""
    attrs = {
        key: value
        for key, value in node.attrs.items()
        if key not in (MATCHES_ORIGINAL, MISMATCH_WARNING)
    }
    attrs |= {key: 0 for key in ("seed", "seed2") if key in attrs}
    return replace(node, name=f"{node.name}/unseeded", inputs=list(node.inputs), attrs=attrs)


def _zeros_like(value: Value) -> Node:
    """A dynamic size becomes 1, which broadcasts."""
    shape = [1 if size is None else size for size in value.static_shape or ()]
    zero = b"" if value.dtype == DType.string else 0
    name = f"{value.name.replace(':', '_')}/unfetched"
    return constant_node(name, np.full(shape, zero, value.dtype.numpy), value.dtype)
