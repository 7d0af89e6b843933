"""Following a split back to the pin that it came from."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from dtx.ir import Node, Value
from dtx.ir.traversal import in_order
from dtx.planning.plan import Plan
from dtx.report.document import Cause, Kind
from dtx.sharding import Place, Sharding

_MOST_CAUSES = 4
_Found = tuple[int, Value]  # a pin, and how many ops away it is


def _by_distance(found: Iterable[_Found]) -> list[_Found]:
    return sorted(found, key=lambda pair: pair[0])


class Link(NamedTuple):
    """`target` is split, or awaits a reduction, because `source` is split and `node` ties the two."""

    source: Value
    node: Node
    target: Value
    forward: bool


class Tracer:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        functions = [*plan.signatures, *filter(None, [plan.initializer])]
        self._held = {
            value: held for each in functions for value, held in each.partitioned.held.items()
        }
        self._named: dict[Value, tuple[Kind, str]] = {
            w.handle: ("variable", w.name) for w in plan.model.weights
        }
        self._outputs: dict[Value, list[Value]] = {}
        for each in plan.signatures:
            self._named |= {value: ("input", key) for key, value in each.function.inputs.items()}
            for (key, output), result in zip(
                each.outputs.items(), each.function.graph.results, strict=True
            ):
                self._named[output] = ("output", key)
                self._outputs.setdefault(result, []).append(output)
        self._roots: dict[tuple[Value, str], _Found | None] = {}
        self._upstreams: dict[str, dict[Value, list[_Found]]] = defaultdict(dict)
        transfers = (transfer.step for each in plan.signatures for transfer in each.costs.transfers)
        self._moved = {(step.inputs[0].name, axis) for step in transfers for axis in step.axes}
        self._nearest: dict[tuple[str, int], dict[Value, Value]] = {}

    def name(self, value: Value) -> tuple[Kind, str]:
        """What kind of thing a value is, and its name in a spec."""
        return self._named.get(value, ("tensor", value.name))

    def sharding(self, value: Value) -> Sharding:
        """How the devices really hold a value."""
        return self._held[value].sharding if value in self._held else self._plan.layouts.of(value)

    def described(self, value: Value) -> str:
        if value in self._plan.pins:
            return str(self._plan.pins[value].layout)
        return self.sharding(value).describe(value.dims, self._plan.micro_mesh)

    def pin(self, value: Value) -> Cause:
        pinned = self._plan.pins[value]
        return Cause(*self.name(value), str(pinned.layout), pinned.origin, pinned.line)

    def chain(self, value: Value, axis: str) -> list[Link]:
        """The way by which an axis reached a value, from its start."""
        links: list[Link] = []
        seen = {value}
        places: dict[str, int] = {}
        while (link := self._link(value, axis)) and link.source not in seen:
            seen.add(value := link.source)
            at = places.setdefault(link.node.name, len(links))
            if (
                at < len(links)
                and links[at].node.name == link.node.name
                and link.node is not links[at].node
            ):
                # The same op in another signature, reached by way of a shared weight: leave out the detour.
                links[at:] = [links[at]._replace(source=link.source)]
            else:
                places[link.node.name] = len(links)
                links.append(link)
        return links[::-1]

    def causes(
        self, values: Iterable[Value], axes: Iterable[str], with_agreeing: bool = False
    ) -> list[Cause]:
        """The pins that put these values on or off these axes: the nearest first, and one for each spec line.

        `with_agreeing` adds, after those, the others whose splits flow into them.
        """
        values = [each for value in values for each in (value, *self._outputs.get(value, ()))]
        starts = [
            (start, axis)
            for axis in axes
            for value in values
            for start in self._reduced(value, axis)
        ]
        found = [(0, value) for value in values if value in self._plan.pins]
        found += filter(None, (self._root(*start) for start in starts))
        agreeing = (pin for start in starts if with_agreeing for pin in self._upstream(*start))
        return [
            self.pin(value)
            for _, value in self._one_for_each_line([*_by_distance(found), *_by_distance(agreeing)])
        ]

    def _one_for_each_line(self, found: Iterable[_Found]) -> list[_Found]:
        by_line: dict[object, _Found] = {}
        for distance, value in found:
            by_line.setdefault(self._plan.pins[value].line or value, (distance, value))
        return list(by_line.values())[:_MOST_CAUSES]

    def _upstream(self, start: Value, axis: str) -> list[_Found]:
        """The pins whose splits flow into a value. Those of queries, keys and values all do, but one is its root."""
        known = self._upstreams[axis]

        def operands(value: Value) -> list[Value]:
            if value in known or value in self._plan.pins or value.producer is None:
                return []
            split = (each for each in value.producer.inputs if axis in self.sharding(each).axes)
            return [each for each in split if (each.name, axis) not in self._moved]

        for value in in_order([start], operands):
            if value in self._plan.pins:
                known[value] = [(0, value)]
            elif value not in known:
                found = (
                    (distance + 1, pin) for each in operands(value) for distance, pin in known[each]
                )
                known[value] = self._one_for_each_line(_by_distance(found))
        return known[start]

    def placements(self, value: Value | None, source: Place, target: Place) -> list[Cause]:
        """Why a tensor has to go from one place to another: the nearest entry of `place` for each, or the stages."""
        placements, stages, found = (
            self._plan.placements,
            self._plan.spec.stages,
            dict[int | None, Cause](),
        )
        if value is None:
            return []
        for axis, indices in (
            each for each in (*source.indices, *target.indices) if source.differs(target, each[0])
        ):
            if near := self._nearest_home(axis, indices[0]).get(value):
                line = placements.lines[near]
                found.setdefault(
                    line, Cause(*self.name(near), f"at {axis}={indices[0]}", "spec", line)
                )
            elif stages and axis == stages.axis:
                found.setdefault(
                    stages.line,
                    Cause(*self.name(value), f"at {axis}={indices[0]}", "spec", stages.line),
                )
        return list(found.values())

    def _nearest_home(self, axis: str, index: int) -> dict[Value, Value]:
        """For each tensor, the one that the spec places at this index and that the fewest ops part it from."""
        if (axis, index) not in self._nearest:
            placements = self._plan.placements
            queue = [
                value for value in placements.lines if placements.values[value].get(axis) == index
            ]
            nearest = self._nearest[axis, index] = {value: value for value in queue}
            for value in queue:
                ends = (
                    each for node in self._touching[value] for each in (*node.inputs, *node.outputs)
                )
                new = {
                    each: nearest[value]
                    for each in ends
                    if each not in nearest and not each.is_known
                }
                nearest |= new
                queue += new
        return self._nearest[axis, index]

    @functools.cached_property
    def _touching(self) -> dict[Value, list[Node]]:
        found = defaultdict(list)
        for node in self._plan.model.nodes:
            for value in (*node.inputs, *node.outputs):
                found[value].append(node)
        return found

    def place(self, value: Value) -> Place:
        return self._held[value].at if value in self._held else Place()

    def _has(self, value: Value, axis: str) -> bool:
        sharding = self.sharding(value)
        return (
            axis in sharding.axes
            or axis in sharding.pending
            or axis in self._plan.layouts.of(value).axes
        )

    def reducer(self, value: Value, axes: Iterable[str]) -> Node | None:
        """For a partial result, the op that began the reduction, which later ops may have passed on."""
        for axis in (axis for axis in axes if axis in self.sharding(value).pending):
            while node := value.producer:
                partial = [each for each in node.inputs if axis in self.sharding(each).pending]
                # An operand may have been reduced for this op, which then began a reduction of its own.
                if not partial or any(axis in self.sharding(each).axes for each in node.inputs):
                    return node
                value = partial[0]
        return None

    def _reduced(self, value: Value, axis: str) -> list[Value]:
        """What is split over an axis: the value itself, or the operands of the op that began its reduction."""
        node = self.reducer(value, [axis])
        return [each for each in (node.inputs if node else [value]) if self._has(each, axis)]

    def _link(self, value: Value, axis: str) -> Link | None:
        pins, layouts = self._plan.pins, self._plan.layouts
        if value in pins:
            return None
        reason = next((each for each in layouts.reasons.get(value, ()) if axis in each.axes), None)
        if reason and axis not in self.sharding(value).pending:
            # A reason names the source of its first axis only.
            others = (reason.source, *reason.node.inputs, *reason.node.outputs)
            named = reason.source if axis == reason.axes[0] and reason.source is not value else None
            if source := named or next(
                (o for o in others if o is not value and self._has(o, axis)), None
            ):
                return Link(source, reason.node, value, reason.forward)
        if value.producer is None:
            return None
        # The last operand of a product is its weight, which is the shorter way to a pin.
        source = next(
            (each for each in reversed(value.producer.inputs) if self._has(each, axis)), None
        )
        return Link(source, value.producer, value, True) if source else None

    def _root(self, value: Value, axis: str) -> _Found | None:
        """The pin at the start of a chain, and how far away it is. Each link is followed once in all."""
        path = []
        while (value, axis) not in self._roots:
            self._roots[value, axis] = (0, value) if value in self._plan.pins else None
            if link := self._link(value, axis):
                path.append(value)
                value = link.source
        root = self._roots[value, axis]
        for each in reversed(path):
            root = self._roots[each, axis] = root and (root[0] + 1, root[1])
        return root
