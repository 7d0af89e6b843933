"""Putting a call in the place of each piece. Pieces that are alike call one function."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dtx.emit import Body, DeviceNode, Ref, device_prefix
from dtx.emit.nodes import NOTES, argument
from dtx.ir import DType, Names
from dtx.lowering.outlining.pieces import Piece
from dtx.rules import Trait, has
from dtx.tf.ops.xla import MUST_COMPILE

CALLS = "calls"  # the scope of their names. An inlined call puts its nodes below its own, where no others may be.


@dataclass
class _Outline:
    """A piece with its edges to the rest of the graph."""

    nodes: Piece
    operands: list[Ref]
    constants: list[
        Ref
    ]  # one for each use, since two that are equal on one device may differ on another
    results: list[Ref]
    awaited: list[DeviceNode]

    def body(self, is_named: bool, columns: Sequence[Hashable], passed: Sequence[Hashable]) -> Body:
        """Constants of one column are one tensor. Those of the columns that are `passed` are the last arguments."""
        first = self.nodes[0]
        given = {ref: argument(ref.dtype, first.device, first.scope) for ref in self.operands}
        samples = dict(zip(columns, self.constants, strict=True))
        inner = {key: argument(samples[key].dtype, first.device, first.scope) for key in passed}
        args = [ref.node for ref in (*given.values(), *inner.values())]
        inner |= {
            key: Ref(replace(ref.node, controls=[]))
            for key, ref in samples.items()
            if key not in inner
        }
        copies, uses = {node: replace(node) for node in self.nodes}, iter(columns)

        def inside(ref: Ref) -> Ref:
            return (
                Ref(copies[ref.node], ref.slot)
                if ref.node in copies
                else given.get(ref) or inner[next(uses)]
            )

        for copy in copies.values():
            copy.inputs = list(map(inside, copy.inputs))
            copy.controls = [copies[control] for control in copy.controls if control in copies]
        return Body(
            args, list(map(inside, self.results)), [copies[node] for node in self.awaited], is_named
        )


class Outliner:
    def __init__(self, nodes: list[DeviceNode]) -> None:
        self.nodes = nodes
        self._names = Names()

    def outline(
        self,
        pieces: Mapping[str, Sequence[Piece]],
        attrs: Mapping[str, Any] | None = None,
        is_named: bool = True,
        is_worth: Callable[[Sequence[Piece]], bool] = bool,
    ) -> None:
        """`pieces` are by scope, and `attrs` are for the calls. `is_worth` is asked of each set of alike ones."""
        read = self._used_outside([piece for each in pieces.values() for piece in each])
        alike: dict[Hashable, list[tuple[str, _Outline]]] = defaultdict(list)
        for scope, piece in ((scope, piece) for scope, each in pieces.items() for piece in each):
            uses = range(len((outline := _outline(piece, *read)).constants))
            alike[outline.body(is_named, uses, uses).digest, uses, _split_axes(piece)].append(
                (scope, outline)
            )
        calls: dict[DeviceNode, DeviceNode] = {}
        results: dict[Ref, Ref] = {}
        for members in alike.values():
            if is_worth([outline.nodes for _, outline in members]):
                for outline, call in self._calls(members, attrs or {}, is_named):
                    calls |= dict.fromkeys(outline.nodes, call)
                    results |= {ref: Ref(call, slot) for slot, ref in enumerate(outline.results)}
        if calls:
            self._rewire(calls, results)

    def _used_outside(self, pieces: Sequence[Piece]) -> tuple[set[Ref], set[DeviceNode]]:
        places = {node: at for at, piece in enumerate(pieces) for node in piece}
        read = {
            ref
            for node in self.nodes
            for ref in node.inputs
            if places.get(ref.node) != places.get(node)
        }
        return read, {
            each
            for node in self.nodes
            for each in node.controls
            if places.get(each) != places.get(node)
        }

    def _calls(
        self, members: Sequence[tuple[str, _Outline]], attrs: Mapping[str, Any], is_named: bool
    ) -> Iterator[tuple[_Outline, DeviceNode]]:
        """The constants in which the members differ, such as where a block starts, become operands."""
        columns = [
            tuple(map(_value, column))
            for column in zip(*(each.constants for _, each in members), strict=True)
        ]
        passed = {column: at for at, column in enumerate(columns) if len({*column}) > 1}
        body = members[0][1].body(is_named, columns, list(passed))
        # Grappler makes a NoOp of a stateless call that is only waited for, and XLA would be asked to compile that.
        op = (
            "StatefulPartitionedCall"
            if body.is_stateful or MUST_COMPILE in attrs
            else "PartitionedCall"
        )
        for scope, outline in members:
            first, inside = outline.nodes[0], set(outline.nodes)
            operands = [*outline.operands, *(outline.constants[at] for at in passed.values())]
            dtypes = [ref.dtype for ref in outline.results]
            typed = {"f": body, "Tin": [ref.dtype for ref in operands], "Tout": dtypes, **attrs}
            name = self._names.unique(f"{device_prefix(first.device)}/{CALLS}/{scope}/piece")
            # Once the call is inlined, only the pivot keeps its constants inside their loop.
            controls = [
                each for node in outline.nodes for each in node.controls if each not in inside
            ]
            call = DeviceNode(name, op, first.device, operands, typed, dtypes, first.scope)
            call.controls = [*controls, *first.scope.pivot(first.device)]
            for (slot, ref), key in itertools.product(enumerate(outline.results), NOTES):
                if key in ref.node.attrs:
                    call.note(key, slot, ref.node.attrs[key][ref.slot])
            yield outline, call

    def _rewire(self, calls: Mapping[DeviceNode, DeviceNode], results: Mapping[Ref, Ref]) -> None:
        received: dict[tuple[Ref, int], Ref] = {}

        def at_hand(ref: Ref, user: DeviceNode) -> Ref:
            if (ref, user.device) not in received:
                name = self._names.unique(f"{device_prefix(user.device)}/{CALLS}/received")
                nodes.append(
                    DeviceNode(
                        name,
                        "Identity",
                        user.device,
                        [ref],
                        {"T": ref.dtype},
                        [ref.dtype],
                        user.scope,
                    )
                )
                received[ref, user.device] = Ref(nodes[-1])
            return received[ref, user.device]

        before = {ref.node for node in self.nodes for ref in node.inputs}
        nodes: list[DeviceNode] = []
        for node in dict.fromkeys(calls.get(node, node) for node in self.nodes):
            node.inputs = [results.get(ref, ref) for ref in node.inputs]
            strays = _taken_elsewhere(node)
            node.inputs = [at_hand(ref, node) if ref in strays else ref for ref in node.inputs]
            node.controls = [calls.get(control, control) for control in node.controls]
            nodes.append(node)
        used = {source for node in nodes for source in node.sources}
        self.nodes = [
            node for node in nodes if not node.is_constant or node in used or node not in before
        ]


def _taken_elsewhere(node: DeviceNode) -> set[Ref]:
    """TensorFlow takes the operands of an inlined call, a Case or a While on the devices that their sources ask for.

    An inlined call's results ask for none, so those two would take them on the default device. Handles find their own.
    """
    remote = {ref for ref in node.inputs if ref.device != node.device} if node.is_call else set()
    returned = {ref for ref in node.inputs if ref.node.is_call and ref.dtype != DType.resource}
    return (
        remote | returned
        if returned and any(each.is_control_flow for each in node.walk())
        else remote
    )


def _outline(piece: Piece, read: set[Ref], awaited: set[DeviceNode]) -> _Outline:
    inside, device = set(piece), piece[0].device
    outer = [ref for node in piece for ref in node.inputs if ref.node not in inside]
    constants = [ref for ref in outer if ref.node.is_constant and ref.device == device]
    operands = dict.fromkeys(
        ref for ref in outer if not (ref.node.is_constant and ref.device == device)
    )
    results = [
        ref
        for node in piece
        for slot in range(len(node.dtypes))
        if (ref := Ref(node, slot)) in read
    ]
    return _Outline(
        piece, list(operands), constants, results, [node for node in piece if node in awaited]
    )


def _split_axes(piece: Piece) -> Hashable:
    """These stay constants, or TensorFlow would infer wrong shapes."""
    axes = (node.inputs[-1] for node in piece if has(node.op, Trait.TRUSTS_AXIS))
    return tuple(_value(axis) for axis in axes if axis.node.is_constant)


def _value(constant: Ref) -> Hashable:
    array = constant.node.attrs["value"]
    return (
        constant.dtype,
        array.shape,
        tuple(array.flat) if array.dtype == object else array.tobytes(),
    )
