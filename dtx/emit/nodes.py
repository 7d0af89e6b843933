"""The graph that lowering builds: TensorFlow nodes, each of which is assigned to one device."""

from __future__ import annotations

import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtx.ir import DType, Node, ShapeAttr
from dtx.ir.traversal import in_order
from dtx.tf.ops.registry import core_ops, is_core
from dtx.tf.ops.xla import MUST_COMPILE

# The device number of the host, which takes a signature's inputs and returns its outputs.
HOST = -1

# Annotations are attributes that describe a node's results, with one entry for each result.
GLOBAL_SHAPES = "_global_shape"
LAYOUTS = "_layout"
LOCAL_SHAPES = "_output_shapes"
TENSOR_NAMES = "_tensors"
# Each annotation, with the entry that it has for a result that is not described.
ANNOTATIONS = {
    GLOBAL_SHAPES: ShapeAttr(None),
    LAYOUTS: "",
    LOCAL_SHAPES: ShapeAttr(None),
    TENSOR_NAMES: "",
}

# An attribute that marks a Case whose last branch is always safe to take in compiled code.
NEEDLESS_IN_XLA = "_dtx_needless_in_xla"

# The failure code of a check that has passed. It is greater than every other code.
NO_FAILURE = 2**31 - 1

# The attributes in which each op holds its functions.
_BODY_ATTRS = {
    "PartitionedCall": ("f",),
    "StatefulPartitionedCall": ("f",),
    "While": ("cond", "body"),
    "StatelessWhile": ("cond", "body"),
    "Case": ("branches",),
    "StatelessCase": ("branches",),
}


@dataclass(eq=False, slots=True)
class DeviceNode:
    """One TensorFlow node on one real device, or on the host. It becomes a NodeDef."""

    name: str
    op: str
    device: int
    inputs: list[Ref]
    attrs: dict[str, Any]
    # The types of its results.
    dtypes: list[DType]
    scope: Scope
    # Its control inputs.
    controls: list[DeviceNode] = field(default_factory=list)
    # Further nodes that it runs after, although no edge says so.
    follows: Sequence[DeviceNode] = ()
    micro_batch: int = 0

    def __repr__(self) -> str:
        # The generated one would spell out every path through the graph.
        return f"<{self.op} {self.name}>"

    @property
    def sources(self) -> list[DeviceNode]:
        """The producers of its operands, followed by its control inputs."""
        return [*(ref.node for ref in self.inputs), *self.controls]

    @property
    def data_inputs(self) -> list[Ref]:
        """Its operands, without the predicate of a Switch."""
        return self.inputs[:1] if self.op == "Switch" else self.inputs

    @property
    def bodies(self) -> list[Body]:
        """The functions of a call, a While or a Case. Other ops have none."""
        bodies: list[Body] = []
        for key in _BODY_ATTRS.get(self.op, ()):
            value = self.attrs[key]
            if isinstance(value, list):
                bodies += value
            else:
                bodies.append(value)
        return bodies

    def walk(self) -> Iterator[DeviceNode]:
        """Yields this node, and then the nodes of its functions at any depth."""
        yield self
        for body in self.bodies:
            for node in body.nodes:
                yield from node.walk()

    def is_op_of(self, origin: Node) -> bool:
        """Whether this node runs the model's op itself, and is not one that dtx adds around it."""
        return self.op == origin.op

    def annotate(self, key: str, slot: int, value: Any) -> None:
        """Sets one result's entry in one of the `ANNOTATIONS`."""
        entries = self.attrs.setdefault(key, [ANNOTATIONS[key]] * len(self.dtypes))
        entries[slot] = value

    def without_annotations(self) -> DeviceNode:
        """Returns a shallow copy that has none of the `ANNOTATIONS`."""
        attrs = {key: value for key, value in self.attrs.items() if key not in ANNOTATIONS}
        return replace(self, attrs=attrs)

    def for_xla(self) -> DeviceNode:
        """Returns this node, or a call of its last branch if it is a Case that XLA does not need.

        XLA interprets everything that leads to a Case's operands, to learn whether they are
        constant. With a Case in each layer, that takes minutes and gigabytes.
        """
        if NEEDLESS_IN_XLA not in self.attrs:
            return self
        attrs = {"f": self.bodies[-1], "Tin": self.attrs["Tin"], "Tout": self.attrs["Tout"]}
        return replace(self, op="PartitionedCall", inputs=self.inputs[1:], attrs=attrs)

    @property
    def is_call(self) -> bool:
        return _BODY_ATTRS.get(self.op) == ("f",)

    @property
    def is_while_or_case(self) -> bool:
        return self.op in _BODY_ATTRS and not self.is_call

    @property
    def is_while(self) -> bool:
        return "cond" in self.attrs

    @property
    def is_compiled(self) -> bool:
        """Whether it is a call that XLA must compile."""
        return MUST_COMPILE in self.attrs

    @property
    def is_stateful(self) -> bool:
        """Whether TensorFlow registers its op as stateful. Custom ops are assumed to be."""
        return not is_core(self.op) or bool(core_ops()[self.op].is_stateful)

    @property
    def is_constant(self) -> bool:
        """Whether it is a Const whose value is held as a NumPy array."""
        return self.op == "Const" and isinstance(self.attrs["value"], np.ndarray)

    @property
    def is_copy(self) -> bool:
        return self.op == "Identity"

    @property
    def forwards_operand(self) -> bool:
        """Whether it only copies its operand, or brings it into a loop or a branch."""
        return self.op in ("Identity", "Enter", "Switch")

    @property
    def reads_only_shape(self) -> bool:
        """Whether it reads the shape of its operand, and none of the elements."""
        return self.op in ("Shape", "ShapeN", "Size", "Rank")

    @property
    def is_control_primitive(self) -> bool:
        """Whether it is one of the ops from which loops and branches across devices are built."""
        return self.is_switch_or_merge or self.op in ("Enter", "Exit", "NextIteration", "LoopCond")

    @property
    def is_switch_or_merge(self) -> bool:
        return self.op in ("Merge", "Switch")

    @property
    def is_loop_invariant(self) -> bool:
        """Whether it brings a tensor into a loop, for all iterations alike."""
        return self.op == "Enter" and bool(self.attrs["is_constant"])

    @property
    def is_loop_merge(self) -> bool:
        """Whether it is the Merge that takes its last operand from a loop's previous iteration."""
        return self.op == "Merge" and self.inputs[-1].node.op == "NextIteration"


class Ref(NamedTuple):
    """A tensor on one device: one result of a node.

    Using it as an operand on another device makes TensorFlow send it there.
    """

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
    """A control-flow context: the top level, a loop's condition or body, or one branch."""

    parent: Scope | None = None
    # Brings a tensor of the parent scope into this one, on a given real device.
    capture: Callable[[Ref, int], Ref] | None = None
    # For each real device, a node that runs exactly when this scope does.
    pivots: dict[int, DeviceNode] = field(default_factory=dict)
    # The results of pure nodes, for `Emitter.cached` to reuse.
    cache: dict[Hashable, Ref] = field(default_factory=dict)
    # The results of `capture`, by its arguments.
    captured: dict[tuple[Ref, int], Ref] = field(default_factory=dict)
    # Whether its nodes form a Body on each device. Otherwise they lie in the enclosing graph.
    is_function: bool = False
    # Present if its assertions are deferred, so that XLA can compile it.
    failures: Failures | None = None

    def pivot(self, device: int) -> list[DeviceNode]:
        """The control inputs, if any, that keep a node from running when this scope does not."""
        if self.parent is None or self.is_function:
            return []
        return [self.pivots[device]]


@dataclass
class Failures:
    """The deferred assertions of a scope.

    XLA ignores Assert ops. So each assertion yields an integer code, or `NO_FAILURE`. The scope
    returns the least of them, which is checked outside.
    """

    # The code of each message. Codes rise in the order of the checks.
    messages: dict[str, int]
    # The tensors that hold the codes, by real device.
    codes: dict[int, list[Ref]] = field(default_factory=lambda: defaultdict(list))


@dataclass(eq=False)
class Body:
    """A function that runs on one device. It is an attribute of the node that calls it."""

    args: list[DeviceNode]
    results: list[Ref]
    # Nodes that must have run before the function returns, even if no result depends on them.
    control_results: list[DeviceNode] = field(default_factory=list)
    # Whether its nodes keep their names, and the annotations that say which tensors they produce.
    keeps_names: bool = True

    @functools.cached_property
    def nodes(self) -> list[DeviceNode]:
        """The nodes that the results depend on, in topological order and without the arguments."""
        args = set(self.args)
        sinks = [*(ref.node for ref in self.results), *self.control_results]
        return [node for node in in_order(sinks, lambda node: node.sources) if node not in args]

    @property
    def is_stateful(self) -> bool:
        return any(node.is_stateful for node in self.nodes)

    def attrs_of(self, node: DeviceNode) -> dict[str, Any]:
        """The attributes of one of its nodes, without annotations that differ between callers."""
        dropped = (LOCAL_SHAPES,) if self.keeps_names else ANNOTATIONS
        return {key: value for key, value in node.attrs.items() if key not in dropped}

    @functools.cached_property
    def digest(self) -> str:
        """A structural hash, equal for bodies that differ at most in the names of their nodes."""
        positions = {node: position for position, node in enumerate([*self.args, *self.nodes])}

        def edges(refs: Sequence[Ref], controls: Sequence[DeviceNode]) -> object:
            data_edges = [(positions[node], slot) for node, slot in refs]
            control_edges = [positions[node] for node in controls]
            return data_edges, control_edges

        def describe(node: DeviceNode) -> object:
            attrs = {key: _plain(value) for key, value in sorted(self.attrs_of(node).items())}
            return node.op, edges(node.inputs, node.controls), attrs

        description = (
            [arg.dtypes for arg in self.args],
            [describe(node) for node in self.nodes],
            edges(self.results, self.control_results),
            self.keeps_names,
        )
        return hashlib.sha256(repr(description).encode()).hexdigest()[:24]


def _plain(attr: Any) -> object:
    """An attribute's value in a form whose `repr` is complete, and free of node names."""
    if isinstance(attr, np.ndarray):
        elements = attr.tolist() if attr.dtype == object else attr.tobytes()
        return attr.shape, elements
    if isinstance(attr, Body):
        return attr.digest
    if type(attr) is list:
        return [_plain(item) for item in attr]
    return attr


def argument(dtype: DType, device: int, scope: Scope) -> Ref:
    """A new formal parameter for a Body."""
    node = DeviceNode("argument", "_Arg", device, inputs=[], attrs={}, dtypes=[dtype], scope=scope)
    return Ref(node)


def constant_key(array: NDArray[Any], dtype: DType) -> Hashable:
    """A hashable value that is equal for constants of the same type, shape and elements."""
    elements = tuple(array.flat) if array.dtype == object else array.tobytes()
    return dtype, array.shape, elements


def device_prefix(device: int) -> str:
    """The first component of the names of a device's nodes."""
    return "host" if device == HOST else f"device_{device}"
