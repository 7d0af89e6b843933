"""Chooses a device for each node of a flat graph, so that weights stay where they are."""

import enum
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from scipy.cluster.hierarchy import DisjointSet

from dtx.ir import DType
from dtx.ir.traversal import in_order
from dtx.tf.conventions import VARIABLE_OPS, data_edges, split_edge, variable_bytes
from dtx.tf.graphs import functions_by_name, functions_of

# The ops that pass their first operand on. With "Ref" in front, they do so for a TF1 variable.
_FORWARDING_OPS = ("Identity", "Enter", "Switch", "Merge", "Exit", "NextIteration")
_PLACEHOLDER_OPS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")

# Identifies a variable, a table or a queue. Several nodes may stand for the same one.
Resource = Hashable


class _Kind(enum.IntEnum):
    """What a value depends on. An op's result is of the highest kind among its operands."""

    CONSTANT = 0
    WEIGHT = 1
    ACTIVATION = 2


def place(graph: Any, roots: Sequence[str], devices: Sequence[str]) -> None:
    """Set the device of every node. The order of the roots decides that of the variables."""
    _Placer(graph, roots).place(devices)


class _Placer:
    def __init__(self, graph: Any, roots: Sequence[str]) -> None:
        self._nodes = {node.name: node for node in graph.node}
        self._library = functions_by_name(graph)
        starts = [*(split_edge(root)[0] for root in roots), *self._nodes]
        self._order = in_order(starts, self._predecessors)
        self._handles: dict[str, Resource] = {}  # by the node that gives it
        self._uses: dict[str, list[Resource]] = {}  # the resources that each node must be beside
        self._kinds: dict[str, _Kind] = {}
        self._sources: dict[str, Resource] = {}  # the largest that each weight is computed from
        self._sizes: dict[Resource, int] = {}
        for name in self._order:
            self._analyse(self._nodes[name])

    def _predecessors(self, name: str) -> Iterator[str]:
        """The nodes before this one, except along the back edge of a loop."""
        for edge in self._nodes[name].input:
            producer = split_edge(edge)[0]
            if not self._nodes[producer].op.endswith("NextIteration"):
                yield producer

    def _operands(self, node: Any) -> list[str]:
        return [split_edge(edge)[0] for edge in data_edges(node)]

    # What each node uses

    def _analyse(self, node: Any) -> None:
        name, operands = node.name, self._operands(node)
        uses = [self._handles[operand] for operand in operands if operand in self._handles]
        uses += self._resources_in_functions(node)
        if _creates_resource(node):
            self._handles[name] = self._resource_of(node, default=name)
            uses.append(self._handles[name])
        elif operands and operands[0] in self._handles and self._forwards_handle(node):
            self._handles[name] = self._handles[operands[0]]
        self._uses[name] = uses

        kinds = [self._kinds.get(operand, _Kind.ACTIVATION) for operand in operands]
        if node.op in _PLACEHOLDER_OPS:
            kinds.append(_Kind.ACTIVATION)
        if name in self._handles:
            kinds = [_Kind.WEIGHT]
        elif node.op.endswith("Switch"):  # A weight that enters a branch is still that weight.
            kinds = kinds[:1]
        self._kinds[name] = max(kinds, default=_Kind.CONSTANT)
        if self._kinds[name] is _Kind.WEIGHT:
            self._sources[name] = max([*uses, *self._weights_of(node)], key=self._sizes.__getitem__)

    def _weights_of(self, node: Any) -> list[Resource]:
        operands = self._operands(node)
        return [self._sources[operand] for operand in operands if operand in self._sources]

    def _resource_of(self, node: Any, default: Hashable) -> Resource:
        shared_name = node.attr["shared_name"].s if "shared_name" in node.attr else b""
        resource = (node.op, shared_name) if shared_name else default
        self._sizes[resource] = max(self._sizes.get(resource, 0), variable_bytes(node))
        return resource

    def _resources_in_functions(self, node: Any) -> list[Resource]:
        """Those that a function that is not inlined reaches by their shared names."""
        return [
            self._resource_of(inner, default=(function, inner.name))
            for function in sorted(functions_of([node], self._library))
            for inner in self._library[function].node_def
            if _creates_resource(inner)
        ]

    def _forwards_handle(self, node: Any) -> bool:
        if node.op.startswith("Ref"):
            return node.op.removeprefix("Ref") in _FORWARDING_OPS
        # On a TF1 variable, these ops read the value.
        is_resource = "T" in node.attr and node.attr["T"].type == DType.resource.value
        return node.op in _FORWARDING_OPS and is_resource

    # Where each node goes

    def place(self, devices: Sequence[str]) -> None:
        homes = self._divide_resources(len(devices))
        chosen: dict[str, int] = {}
        positions = {name: position for position, name in enumerate(self._order)}
        for name in self._order:
            node = self._nodes[name]
            weights = self._weights_of(node)
            placed = [operand for operand in self._operands(node) if operand in chosen]
            if self._uses[name]:
                chosen[name] = homes[self._uses[name][0]]
            elif weights:
                chosen[name] = homes[max(weights, key=self._sizes.__getitem__)]
            elif placed:  # The latest operand, so that a residual moves on with the layers.
                chosen[name] = chosen[max(placed, key=positions.__getitem__)]
        # What needs no weight, such as a constant or a restore op, goes to a node that needs it.
        for name in reversed(self._order):
            for operand in self._operands(self._nodes[name]):
                if name in chosen:
                    chosen.setdefault(operand, chosen[name])
        for name, node in self._nodes.items():
            node.device = devices[chosen.get(name, 0)]
        for node in self._nodes.values():  # A back edge cannot cross devices.
            for operand in self._operands(node):
                if self._nodes[operand].op.endswith("NextIteration"):
                    self._nodes[operand].device = node.device

    def _divide_resources(self, count: int) -> dict[Resource, int]:
        """Give each device a run of resources, in the order of their use, with about equal bytes.

        Those that one op needs, such as a variable and its optimizer's slots, stay together.
        """
        groups = DisjointSet(self._sizes)
        used: list[Resource] = []
        for name in self._order:
            uses = self._uses[name]
            for other in uses[1:]:
                groups.merge(uses[0], other)
            if self._kinds[name] is _Kind.ACTIVATION:
                used += [*uses, *self._weights_of(self._nodes[name])]
        total = max(sum(self._sizes.values()), 1)
        homes: dict[Resource, int] = {}
        filled = 0
        for resource in (*used, *self._sizes):
            if resource not in homes:
                group = groups.subset(resource)
                size = sum(self._sizes[member] for member in group)
                homes |= dict.fromkeys(group, min((filled + size // 2) * count // total, count - 1))
                filled += size
        return homes


def _creates_resource(node: Any) -> bool:
    """Whether it gives a variable, or may give a table, as any unknown op without operands may."""
    if node.op in VARIABLE_OPS:
        return True
    return not data_edges(node) and node.op not in ("Const", "NoOp", *_PLACEHOLDER_OPS)
