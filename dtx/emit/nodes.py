"""The nodes of all devices, as they are being written."""

from __future__ import annotations

import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dtx.ir import DType, Node, ShapeAttr
from dtx.ir.traversal import in_order
from dtx.tf.ops.registry import core_ops
from dtx.tf.ops.xla import MUST_COMPILE

HOST = -1
LOCAL_SHAPES = "_output_shapes"
# The attributes that describe a node's results, with what they hold for a result of which nothing is said.
NOTES = {
    "_global_shape": ShapeAttr(None),
    "_layout": "",
    LOCAL_SHAPES: ShapeAttr(None),
    "_tensors": "",
}
NEEDLESS_IN_XLA = "_dtx_needless_in_xla"  # on a Case: compiled code may always take its last branch
NO_FAILURE = 2**31 - 1  # above every code of a failure
_FUNCTIONS = {  # the attributes in which an op holds its bodies
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), ("f",)),
    **dict.fromkeys(("While", "StatelessWhile"), ("cond", "body")),
    **dict.fromkeys(("Case", "StatelessCase"), ("branches",)),
}


@dataclass(eq=False, slots=True)
class DeviceNode:
    name: str
    op: str
    device: int
    inputs: list[Ref]
    attrs: dict[str, Any]
    dtypes: list[DType]
    scope: Scope
    controls: list[DeviceNode] = field(default_factory=list)
    follows: Sequence[DeviceNode] = ()  # it runs after these too, though no edge says so
    micro_batch: int = 0

    @property
    def sources(self) -> list[DeviceNode]:
        return [*(ref.node for ref in self.inputs), *self.controls]

    @property
    def data_inputs(self) -> list[Ref]:
        """Without the predicate of a Switch."""
        return self.inputs[:1] if self.op == "Switch" else self.inputs

    @property
    def bodies(self) -> list[Body]:
        if self.op not in _FUNCTIONS:
            return []
        values = (self.attrs[key] for key in _FUNCTIONS[self.op])
        return [
            body for value in values for body in (value if isinstance(value, list) else [value])
        ]

    def is_like(self, origin: Node) -> bool:
        """Whether it is the model's op itself, and not one that dtx adds around it."""
        return self.op == origin.op

    def bare_copy(self) -> DeviceNode:
        return replace(
            self, attrs={key: value for key, value in self.attrs.items() if key not in NOTES}
        )

    def for_xla(self) -> DeviceNode:
        """XLA interprets all that leads to a Case's operands, to learn whether they are constant. With a Case in each
        layer, that takes minutes and gigabytes.
        """
        if NEEDLESS_IN_XLA not in self.attrs:
            return self
        attrs = {"f": self.bodies[-1], "Tin": self.attrs["Tin"], "Tout": self.attrs["Tout"]}
        return replace(self, op="PartitionedCall", inputs=self.inputs[1:], attrs=attrs)

    def note(self, key: str, slot: int, value: Any) -> None:
        self.attrs.setdefault(key, [NOTES[key]] * len(self.dtypes))[slot] = value

    def walk(self) -> Iterator[DeviceNode]:
        yield self
        for body in self.bodies:
            for node in body.nodes:
                yield from node.walk()

    @property
    def is_call(self) -> bool:
        return _FUNCTIONS.get(self.op) == ("f",)

    @property
    def is_control_flow(self) -> bool:
        return self.op in _FUNCTIONS and not self.is_call

    @property
    def is_compiled(self) -> bool:
        return MUST_COMPILE in self.attrs

    @property
    def is_stateful(self) -> bool:
        return self.op not in core_ops() or bool(core_ops()[self.op].is_stateful)

    @property
    def is_constant(self) -> bool:
        return self.op == "Const" and isinstance(self.attrs["value"], np.ndarray)

    @property
    def is_copy(self) -> bool:
        return self.op == "Identity"

    @property
    def repeats(self) -> bool:
        """Whether it is one device's own loop."""
        return "cond" in self.attrs

    @property
    def passes_on(self) -> bool:
        """Whether it only copies its operand, or brings it into a loop or a branch."""
        return self.op in ("Identity", "Enter", "Switch")

    @property
    def measures(self) -> bool:
        """Whether it reads only the shape of its operand."""
        return self.op in ("Shape", "ShapeN", "Size", "Rank")

    @property
    def steers(self) -> bool:
        """Whether it is a part of a loop or a branch that spans devices."""
        return self.routes or self.op in ("Enter", "Exit", "NextIteration", "LoopCond")

    @property
    def starts_micro_batch(self) -> bool:
        """Whether its last operand comes from the turn before."""
        return self.op == "Merge" and self.inputs[-1].node.op == "NextIteration"

    @property
    def routes(self) -> bool:
        """Whether it only passes tensors into or out of a branch or a turn of a loop."""
        return self.op in ("Merge", "Switch")


class Ref(NamedTuple):
    """A tensor on one device. An edge from another device makes TensorFlow send it."""

    node: DeviceNode
    slot: int = 0

    @property
    def dtype(self) -> DType:
        return self.node.dtypes[self.slot]

    @property
    def device(self) -> int:
        return self.node.device

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.slot}"


@dataclass(eq=False)
class Scope:
    """The top level, a part of a loop, or a branch."""

    parent: Scope | None = None
    admit: Callable[[Ref, int], Ref] | None = None  # brings a tensor of the parent in, on a device
    pivots: dict[int, DeviceNode] = field(default_factory=dict)  # runs whenever this scope does
    shared: dict[Hashable, Any] = field(default_factory=dict)  # pure nodes, to be used again
    admitted: dict[tuple[Ref, int], Ref] = field(default_factory=dict)
    is_function: bool = (
        False  # on each device its nodes are a Body. Those of other scopes lie in the graph itself.
    )
    failures: Failures | None = None  # if it is to be compiled

    def pivot(self, device: int) -> list[DeviceNode]:
        """What a node must wait for, lest it run when the scope does not."""
        return [] if self.parent is None or self.is_function else [self.pivots[device]]


@dataclass
class Failures:
    """XLA ignores assertions. So a compiled scope yields a code for each, to be checked once it has ended."""

    messages: dict[str, int]  # with their codes, which rise in the order of the checks
    codes: dict[int, list[Ref]] = field(default_factory=lambda: defaultdict(list))  # by device


@dataclass(eq=False)
class Body:
    """A function that runs on one device. It is an attribute of the node that calls it."""

    args: list[DeviceNode]
    results: list[Ref]
    awaited: list[DeviceNode] = field(default_factory=list)
    is_named: bool = (
        True  # its nodes keep their names, and the notes that say which tensors they make
    )

    @functools.cached_property
    def nodes(self) -> list[DeviceNode]:
        args, ends = set(self.args), [*(ref.node for ref in self.results), *self.awaited]
        return [node for node in in_order(ends, lambda node: node.sources) if node not in args]

    @property
    def is_stateful(self) -> bool:
        return any(node.is_stateful for node in self.nodes)

    def attrs_of(self, node: DeviceNode) -> dict[str, Any]:
        """Without the notes that differ between the callers."""
        dropped = (LOCAL_SHAPES,) if self.is_named else NOTES
        return {key: value for key, value in node.attrs.items() if key not in dropped}

    @functools.cached_property
    def digest(self) -> str:
        """The same for bodies that differ at most in the names of their nodes."""
        places = {node: at for at, node in enumerate([*self.args, *self.nodes])}

        def edges(refs: Sequence[Ref], controls: Sequence[DeviceNode]) -> object:
            return [(places[node], slot) for node, slot in refs], [
                places[node] for node in controls
            ]

        def plain(value: Any) -> object:
            if isinstance(value, np.ndarray):
                return value.shape, value.tolist() if value.dtype == object else value.tobytes()
            return (
                value.digest
                if isinstance(value, Body)
                else [*map(plain, value)]
                if type(value) is list
                else value
            )

        described = [
            (
                node.op,
                edges(node.inputs, node.controls),
                {k: plain(v) for k, v in sorted(self.attrs_of(node).items())},
            )
            for node in self.nodes
        ]
        whole = (
            [arg.dtypes for arg in self.args],
            described,
            edges(self.results, self.awaited),
            self.is_named,
        )
        return hashlib.sha256(repr(whole).encode()).hexdigest()[:24]


def argument(dtype: DType, device: int, scope: Scope) -> Ref:
    return Ref(DeviceNode("argument", "_Arg", device, [], {}, [dtype], scope))


def device_prefix(device: int) -> str:
    return "host" if device == HOST else f"device_{device}"
