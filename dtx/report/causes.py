"""Traces a split back to the pin that it came from, and a send back to the spec's places."""

import functools
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from dtx.ir import Node, Value
from dtx.ir.traversal import in_order
from dtx.planning.plan import Plan
from dtx.report.document import Cause, Kind
from dtx.sharding import Place, Sharding
from dtx.spmd import Sharded

_MAX_CAUSES = 4


class Link(NamedTuple):
    """One step of propagation: `node` passes a split of `source` on to `target`.

    As a result, `target` is split too, or has a pending reduction.
    """

    source: Value
    node: Node
    target: Value
    forward: bool


class _NearbyPin(NamedTuple):
    distance: int  # In ops, from the value that is being traced.
    pinned: Value

    def one_further(self) -> "_NearbyPin":
        return _NearbyPin(self.distance + 1, self.pinned)


def _nearest_first(pins: Iterable[_NearbyPin]) -> list[_NearbyPin]:
    return sorted(pins, key=lambda pin: pin.distance)


class Tracer:
    """Answers why a value of a plan has its sharding and its place. It caches what it traces."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._held: dict[Value, Sharded] = {}
        for function in (*plan.signatures, plan.initializer):
            if function is not None:
                self._held.update(function.partitioned.held)

        self._names: dict[Value, tuple[Kind, str]] = {
            weight.handle: ("variable", weight.name) for weight in plan.model.variables
        }
        # An output is a value of its own, since it can be pinned apart from the graph's result.
        self._outputs_of: dict[Value, list[Value]] = {}
        self._transferred: set[tuple[str, str]] = set()  # A tensor's name, and an axis.
        for signature in plan.signatures:
            for key, value in signature.function.inputs.items():
                self._names[value] = ("input", key)
            results = signature.function.graph.results
            for (key, output), result in zip(signature.outputs.items(), results, strict=True):
                self._names[output] = ("output", key)
                self._outputs_of.setdefault(result, []).append(output)
            for transfer in signature.costs.transfers:
                tensor_name = transfer.step.inputs[0].name
                self._transferred.update((tensor_name, axis) for axis in transfer.step.axes)

        self._root_cache: dict[tuple[Value, str], _NearbyPin | None] = {}
        self._upstream_cache: dict[str, dict[Value, list[_NearbyPin]]] = defaultdict(dict)
        self._nearest_placed_cache: dict[tuple[str, int], dict[Value, Value]] = {}

    def name(self, value: Value) -> tuple[Kind, str]:
        """Whether a value is an input, an output, a variable or a tensor, and its name in specs."""
        return self._names.get(value, ("tensor", value.name))

    def sharding(self, value: Value) -> Sharding:
        """How the devices hold a value, which may differ from what propagation asked for."""
        return self._held[value].sharding if value in self._held else self._plan.shardings.of(value)

    def place(self, value: Value) -> Place:
        return self._held[value].place if value in self._held else Place()

    def layout_text(self, value: Value) -> str:
        """A value's layout as text."""
        if value in self._plan.pins:
            return str(self._plan.pins[value].layout)
        return self.sharding(value).describe(value.dims, self._plan.micro_mesh)

    def pin(self, value: Value) -> Cause:
        """The pin on a pinned value."""
        pin = self._plan.pins[value]
        kind, name = self.name(value)
        return Cause(kind, name, layout=str(pin.layout), origin=pin.origin, spec_line=pin.line)

    def chain(self, value: Value, axis: str) -> list[Link]:
        """The links along which a split over `axis` propagated to a value, first link first."""
        links: list[Link] = []
        seen = {value}
        positions: dict[str, int] = {}  # Where in `links` each node's name was last added.
        while True:
            link = self._incoming_link(value, axis)
            if link is None or link.source in seen:
                return links[::-1]
            value = link.source
            seen.add(value)
            position = positions.get(link.node.name, len(links))
            earlier = links[position] if position < len(links) else None
            if earlier and earlier.node.name == link.node.name and earlier.node is not link.node:
                # This is the same op in another signature, reached by way of a shared weight.
                # Leave out the detour.
                links[position:] = [earlier._replace(source=link.source)]
            else:
                positions[link.node.name] = len(links)
                links.append(link)

    def causes(
        self, values: Iterable[Value], axes: Iterable[str], with_agreeing: bool = False
    ) -> list[Cause]:
        """The pins that split these values over these axes, or keep them unsplit.

        The nearest comes first, and each spec line appears once. With `with_agreeing`, the other
        pins whose splits flow into the values follow after those.
        """
        traced = []
        for value in values:
            traced.append(value)
            traced.extend(self._outputs_of.get(value, ()))
        starts: list[tuple[Value, str]] = []
        for axis in axes:
            for value in traced:
                starts.extend((start, axis) for start in self._split_values(value, axis))

        direct = [_NearbyPin(0, value) for value in traced if value in self._plan.pins]
        for start, axis in starts:
            if root := self._root_pin(start, axis):
                direct.append(root)
        agreeing = []
        if with_agreeing:
            for start, axis in starts:
                agreeing.extend(self._upstream_pins(start, axis))
        pins = self._first_of_each_line([*_nearest_first(direct), *_nearest_first(agreeing)])
        return [self.pin(pin.pinned) for pin in pins]

    def reduction_start(self, value: Value, axes: Iterable[str]) -> Node | None:
        """The op that first produced a partial result, which later ops may have passed along."""
        for axis in axes:
            if axis not in self.sharding(value).pending:
                continue
            while node := value.producer:
                shardings = {operand: self.sharding(operand) for operand in node.inputs}
                partial = [operand for operand in node.inputs if axis in shardings[operand].pending]
                # With a split operand, the op began a reduction of its own. Any partial operand
                # was reduced before it.
                has_split_operand = any(axis in sharding.axes for sharding in shardings.values())
                if has_split_operand or not partial:
                    return node
                value = partial[0]
        return None

    def placement_causes(self, value: Value, source: Place, target: Place) -> list[Cause]:
        """Why a tensor goes from one place to another.

        For each of the two places, that is the nearest entry of `place`, or else the stages.
        """
        stages = self._plan.spec.stages
        by_line: dict[int | None, Cause] = {}
        line: int | None
        for axis, indices in (*source.indices, *target.indices):
            if not source.differs(target, axis):
                continue
            placed = self._nearest_placed(axis, indices[0]).get(value)
            if placed:
                line = self._plan.placements.lines[placed]
            elif stages and axis == stages.axis:
                placed = value
                line = stages.line
            else:
                continue
            kind, name = self.name(placed)
            cause = Cause(kind, name, f"at {axis}={indices[0]}", origin="spec", spec_line=line)
            by_line.setdefault(line, cause)
        return list(by_line.values())

    def _first_of_each_line(self, pins: Iterable[_NearbyPin]) -> list[_NearbyPin]:
        """Keeps a few pins, one for each spec line. Pins without a line all count as different."""
        by_line: dict[object, _NearbyPin] = {}
        for pin in pins:
            by_line.setdefault(self._plan.pins[pin.pinned].line or pin.pinned, pin)
        return list(by_line.values())[:_MAX_CAUSES]

    def _uses_axis(self, value: Value, axis: str) -> bool:
        """Whether a value is split or pending over an axis, or propagation wanted it split."""
        sharding = self.sharding(value)
        return (
            axis in sharding.axes
            or axis in sharding.pending
            or axis in self._plan.shardings.of(value).axes
        )

    def _split_values(self, value: Value, axis: str) -> list[Value]:
        """Where tracing starts: at the value, or at the operands that made it a partial result."""
        node = self.reduction_start(value, [axis])
        candidates = node.inputs if node else [value]
        return [candidate for candidate in candidates if self._uses_axis(candidate, axis)]

    def _incoming_link(self, value: Value, axis: str) -> Link | None:
        """The link by which a split over `axis` reached a value. None at the start of a chain."""
        if value in self._plan.pins:
            return None
        if link := self._recorded_link(value, axis):
            return link
        if value.producer is None:
            return None
        # The last operand of a product is its weight, which is the shorter way to a pin.
        for operand in reversed(value.producer.inputs):
            if self._uses_axis(operand, axis):
                return Link(operand, value.producer, value, forward=True)
        return None

    def _recorded_link(self, value: Value, axis: str) -> Link | None:
        """The link that follows from the reason that propagation recorded for a split."""
        reasons = self._plan.shardings.reasons.get(value, ())
        reason = next((reason for reason in reasons if axis in reason.axes), None)
        if reason is None or axis in self.sharding(value).pending:
            return None
        # A reason names the source of its first axis only.
        if axis == reason.axes[0] and reason.source is not value:
            return Link(reason.source, reason.node, value, reason.forward)
        for source in (reason.source, *reason.node.inputs, *reason.node.outputs):
            if source is not value and self._uses_axis(source, axis):
                return Link(source, reason.node, value, reason.forward)
        return None

    def _root_pin(self, value: Value, axis: str) -> _NearbyPin | None:
        """The pin at the start of a value's chain. Over all calls, each link is followed once."""
        cache = self._root_cache
        path = []
        while (value, axis) not in cache:
            cache[value, axis] = _NearbyPin(0, value) if value in self._plan.pins else None
            if link := self._incoming_link(value, axis):
                path.append(value)
                value = link.source
        root = cache[value, axis]
        if root is not None:
            for visited in reversed(path):
                root = root.one_further()
                cache[visited, axis] = root
        return root

    def _upstream_pins(self, start: Value, axis: str) -> list[_NearbyPin]:
        """The pins whose splits flow into a value without a transfer on the way.

        In attention, those on the query, key and value weights all do, but only one is the root.
        """
        cache = self._upstream_cache[axis]

        def split_operands(value: Value) -> list[Value]:
            if value in cache or value in self._plan.pins or value.producer is None:
                return []
            return [
                operand
                for operand in value.producer.inputs
                if axis in self.sharding(operand).axes
                and (operand.name, axis) not in self._transferred
            ]

        for value in in_order([start], split_operands):
            if value in self._plan.pins:
                cache[value] = [_NearbyPin(0, value)]
            elif value not in cache:
                operands = split_operands(value)
                pins = (pin.one_further() for operand in operands for pin in cache[operand])
                cache[value] = self._first_of_each_line(_nearest_first(pins))
        return cache[start]

    def _nearest_placed(self, axis: str, index: int) -> dict[Value, Value]:
        """Maps each tensor to the nearest one that the spec places at this index of an axis.

        It is a breadth-first search from the placed tensors, along ops in either direction.
        """
        if (axis, index) in self._nearest_placed_cache:
            return self._nearest_placed_cache[axis, index]
        placements = self._plan.placements
        placed = [
            value for value in placements.lines if placements.values[value].get(axis) == index
        ]
        nearest = {value: value for value in placed}
        queue = deque(placed)
        while queue:
            value = queue.popleft()
            for node in self._adjacent_nodes[value]:
                for neighbour in (*node.inputs, *node.outputs):
                    if neighbour not in nearest and not neighbour.is_known:
                        nearest[neighbour] = nearest[value]
                        queue.append(neighbour)
        self._nearest_placed_cache[axis, index] = nearest
        return nearest

    @functools.cached_property
    def _adjacent_nodes(self) -> dict[Value, list[Node]]:
        """Each value's producer and users, over all of the model's functions."""
        adjacent = defaultdict(list)
        for node in self._plan.model.nodes:
            for value in (*node.inputs, *node.outputs):
                adjacent[value].append(node)
        return adjacent
