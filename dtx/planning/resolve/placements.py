"""Resolves the spec's `place` section, and infers where the ops around the placed tensors run.

To place a weight or a tensor is to keep it at one index of a mesh axis, as in `{stage: 1}`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from dtx.analysis.analysis import Analysis
from dtx.errors import Fault
from dtx.ir import DType, Graph, Model, Node, Value
from dtx.ir.editing import Users
from dtx.planning.resolve.pins import Pinned, tensor_names
from dtx.sharding import Mesh
from dtx.spec import Spec, match

# One index for each of some mesh axes. Along the other axes, nothing is decided.
Placement: TypeAlias = Mapping[str, int]


@dataclass(frozen=True)
class Placements:
    """The placements that are fixed before partitioning. `placing/` decides all others."""

    # The placed tensors, and the handles of the placed weights.
    values: Mapping[Value, Placement] = field(default_factory=dict)
    # The ops whose placement follows from `values`.
    nodes: Mapping[Node, Placement] = field(default_factory=dict)
    # The line of the spec that places each value.
    lines: Mapping[Value, int] = field(default_factory=dict)
    # The values that are placed because they are one device's slice of a split weight.
    experts: frozenset[Value] = frozenset()

    @property
    def axes(self) -> set[str]:
        """The mesh axes along which anything is placed."""
        return {axis for placement in self.values.values() for axis in placement}

    def with_experts(self, model: Model, experts: Mapping[Value, Placement]) -> Placements:
        """A copy that places these experts too. Where the spec places one, the spec wins."""
        values = dict(self.values)
        for expert, placement in experts.items():
            values[expert] = {**placement, **self.values.get(expert, {})}
        nodes = _place_nodes(model, values, experts.keys())
        return Placements(values, nodes, self.lines, frozenset(experts))


def resolve_placements(
    analysis: Analysis, spec: Spec, mesh: Mesh, pins: Mapping[Value, Pinned], faults: list[Fault]
) -> Placements:
    """Matches the `place` entries against the model. Mistakes in them are added to `faults`."""
    if not spec.place:
        return Placements()
    model = analysis.model
    names = {
        **{weight.handle: weight.names for weight in model.variables},
        **model.input_names,
        **tensor_names(analysis),
    }
    values = {}
    lines = {}
    for value, entry in match(spec.place, names, "variable or tensor", spec, faults).items():
        placement = {axis: index for axis, index in entry.indices if mesh[axis] > 1}
        split_axes = pins[value].layout.axes if value in pins else ()
        clashing_axes = [axis for axis in split_axes if axis in placement]
        if clashing_axes:
            cause = (
                f"{names[value][0]} is placed at one index of {clashing_axes[0]}, and also split "
                "over that axis. Split it over another axis, or do not place it."
            )
            faults.append(spec.fault(entry.line, cause))
        # A tensor whose elements are known when planning is free on every device.
        if placement and not value.is_known:
            values[value] = placement
            lines[value] = entry.line
    return Placements(values, _place_nodes(model, values, experts=()), lines)


def _place_nodes(
    model: Model, values: Mapping[Value, Placement], experts: Collection[Value]
) -> dict[Node, Placement]:
    """The placements of the ops that touch a placed value, and of the ops between those."""
    adjacent = _place_adjacent_nodes(model, values, experts)
    nodes = dict(adjacent)
    for function in model.all_functions:
        nodes |= _place_enclosed_nodes(function.graph, adjacent)
    return nodes


def _place_adjacent_nodes(
    model: Model, values: Mapping[Value, Placement], experts: Collection[Value]
) -> dict[Node, Placement]:
    """Places each op with its results, or else with its weights, or else with its other operands.

    A tensor that is computed from placed weights alone, such as a cast or a transpose of one,
    counts as a placed weight. A copy of a placed tensor counts as a placed tensor.
    """
    handles = [weight.handle for weight in model.weights]
    weights = {value: values[value] for value in (*handles, *experts) if value in values}
    tensors = dict(values)
    nodes: dict[Node, Placement] = {}
    for function in model.all_functions:
        for node in _plain_nodes(function.graph):
            operands = [value for value in node.inputs if not value.is_known]
            placement = _merge(
                [
                    _placement_of_results(node, values),
                    *(weights[value] for value in operands if value in weights),
                    *(tensors[value] for value in operands if value in tensors),
                ]
            )
            if not placement:
                continue
            nodes[node] = placement
            if operands and all(value in weights for value in operands):
                weights |= dict.fromkeys(node.outputs, placement)
            elif node.is_copy:
                tensors[node.outputs[0]] = placement
    return nodes


def _placement_of_results(node: Node, values: Mapping[Value, Placement]) -> Placement:
    """The placement that all of an op's results share. It is empty if they differ."""
    return _unanimous([values.get(value, {}) for value in node.outputs])


def _unanimous(placements: Sequence[Placement]) -> Placement:
    """The placement that all of these equal. It is empty if they differ, or if there are none."""
    if placements and all(placement == placements[0] for placement in placements):
        return placements[0]
    return {}


def _merge(placements: Sequence[Placement]) -> Placement:
    """Combines placements axis by axis. The first that has an axis decides its index."""
    merged: dict[str, int] = {}
    for placement in reversed(placements):
        merged.update(placement)
    return merged


def _place_enclosed_nodes(graph: Graph, placed: Mapping[Node, Placement]) -> dict[Node, Placement]:
    """Extends `placed` to the ops whose producers and users all have the same placement.

    An example is the bias and the activation between the two products of one expert.
    """
    nodes = list(_plain_nodes(graph))
    candidates = _follow_operands(nodes, placed)

    # Going backward, accept a candidate once all uses of its results are at its own placement.
    users = Users(graph)
    uses_elsewhere = Counter(
        {value: users.count(value) for node in candidates for value in node.outputs}
    )
    accepted = {}
    for node in reversed(nodes):
        if node not in candidates:
            continue
        if node not in placed and any(uses_elsewhere[value] for value in node.outputs):
            continue
        accepted[node] = candidates[node]
        for value in node.inputs:
            if _placement_of_producer(value, candidates) == candidates[node]:
                uses_elsewhere[value] -= 1
    return accepted


def _follow_operands(
    nodes: Sequence[Node], placed: Mapping[Node, Placement]
) -> dict[Node, Placement]:
    """Extends `placed` forward, to each pure op whose operands all come from one placement."""
    placements = {node: placed[node] for node in nodes if node in placed}
    independent_of_inputs: set[Value] = set()

    def is_negligible(value: Value) -> bool:
        """Whether an operand, such as a bias, is too cheap to decide where its user runs."""
        return value.is_known or (value in independent_of_inputs and value.rank <= 1)

    for node in nodes:
        if all(v in independent_of_inputs or v.dtype == DType.resource for v in node.inputs):
            independent_of_inputs.update(node.outputs)
        operands = [value for value in node.inputs if not is_negligible(value)]
        placement = _unanimous([_placement_of_producer(value, placements) for value in operands])
        if placement and not node.effect:
            placements.setdefault(node, placement)
    return placements


def _placement_of_producer(value: Value, placements: Mapping[Node, Placement]) -> Placement:
    return placements.get(value.producer, {}) if value.producer else {}


def _plain_nodes(graph: Graph) -> Iterator[Node]:
    """All ops but loops and branches. The ops inside those are included."""
    return (node for node in graph.walk() if not node.regions)
