"""Where the spec puts weights and tensors, and so where the ops that use them run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from dtx.analysis.analysis import Analysis
from dtx.ir import DType, Graph, Model, Node, Value
from dtx.ir.editing import Users
from dtx.planning.resolve.pins import Pinned, tensor_names
from dtx.sharding import Mesh
from dtx.spec import Spec, match

Indices: TypeAlias = Mapping[str, int]  # by axis


@dataclass(frozen=True)
class Placements:
    values: Mapping[Value, Indices] = field(default_factory=dict)  # weights' handles, and tensors
    nodes: Mapping[Node, Indices] = field(default_factory=dict)
    lines: Mapping[Value, int] = field(default_factory=dict)  # of the spec
    experts: frozenset[Value] = frozenset()  # those of the values that are slices of split weights

    @property
    def axes(self) -> set[str]:
        return {axis for at in self.values.values() for axis in at}

    def with_experts(self, model: Model, experts: Mapping[Value, Indices]) -> Placements:
        values = {
            **self.values,
            **{value: {**at, **self.values.get(value, {})} for value, at in experts.items()},
        }
        return Placements(
            values, _of_nodes(model, values, {*experts}), self.lines, frozenset(experts)
        )


def resolve_placements(
    analysis: Analysis, spec: Spec, mesh: Mesh, pins: Mapping[Value, Pinned], faults: list[str]
) -> Placements:
    if not spec.place:
        return Placements()
    model = analysis.model
    names = {
        **{weight.handle: weight.names for weight in model.weights},
        **model.input_names,
        **tensor_names(analysis),
    }
    entries = match(spec.place, names, "variable or tensor", spec, faults)
    values = {}
    for value, entry in entries.items():
        at = {axis: index for axis, index in entry.at if mesh[axis] > 1}
        if both := [
            axis for axis in (pins[value].layout.axes if value in pins else ()) if axis in at
        ]:
            faults.append(
                f"{spec.where(entry.line)}: {names[value][0]} is placed at one index of {both[0]}, and also split over "
                "that axis. Split it over another axis, or do not place it."
            )
        if at and not value.is_known:
            values[value] = at
    return Placements(
        values, _of_nodes(model, values, set()), {value: entries[value].line for value in values}
    )


def _of_nodes(
    model: Model, values: Mapping[Value, Indices], experts: set[Value]
) -> dict[Node, Indices]:
    """An op runs where its result is placed, else where its weight is, else where another operand is.

    A weight is still one after ops that only cast it, turn it or the like.
    """
    weights = {
        value: values[value]
        for value in (*(w.handle for w in model.weights), *experts)
        if value in values
    }
    tensors, nodes = dict(values), dict[Node, Indices]()
    for node in (
        node
        for function in model.all_functions
        for node in function.graph.walk()
        if not node.regions
    ):
        operands = [value for value in node.inputs if not value.is_known]
        own = [values.get(value, {}) for value in node.outputs]
        sources = [*own[: own.count(own[0]) == len(own)]] if own else []
        sources += [
            known[value] for known in (weights, tensors) for value in operands if value in known
        ]
        if at := {axis: index for each in reversed(sources) for axis, index in each.items()}:
            nodes[node] = at
            if operands and all(value in weights for value in operands):
                weights |= dict.fromkeys(node.outputs, at)
            elif node.is_copy:
                tensors[node.outputs[0]] = at
    return nodes | {
        node: at for each in model.all_functions for node, at in _between(each.graph, nodes).items()
    }


def _between(graph: Graph, homed: Mapping[Node, Indices]) -> dict[Node, Indices]:
    """The ops that take only from one home and give only to the same, as an expert's activation and its bias do."""
    nodes = [node for node in graph.walk() if not node.regions]
    behind: dict[Node | None, Indices] = {node: homed[node] for node in nodes if node in homed}
    fixed: set[Value] = set()  # what no input affects
    for node in nodes:
        if all(each in fixed or each.dtype == DType.resource for each in node.inputs):
            fixed.update(node.outputs)
        sources = [
            behind.get(v.producer)
            for v in node.inputs
            if not v.is_known and (v not in fixed or v.rank > 1)
        ]
        if sources and (at := sources[0]) and sources.count(at) == len(sources) and not node.effect:
            behind.setdefault(node, at)
    found, users = {}, Users(graph)
    # Uses that are not known to be at the same home.
    unseen = Counter(
        {value: users.count(value) for node in behind if node for value in node.outputs}
    )
    for node in (node for node in reversed(nodes) if node in behind):
        if node in homed or not any(unseen[value] for value in node.outputs):
            found[node] = behind[node]
            unseen.subtract(
                value for value in node.inputs if behind.get(value.producer) == behind[node]
            )
    return found
