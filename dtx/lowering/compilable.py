"""What is to be compiled with XLA, and what stands in the way of that."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from dtx.emit import DeviceNode, Ref, Scope
from dtx.ir import DType, Effect, Node, Value, dims
from dtx.ir.traversal import in_order
from dtx.lowering.effects.ordering import Hazard, hazards
from dtx.planning.scheduling import Topology
from dtx.rules import Trait, has
from dtx.rules.helpers.xla_semantics import restatement_of
from dtx.rules.ops.xla import differs_in_xla, is_unchecked_in_xla
from dtx.sharding import Mesh
from dtx.spmd import Check, Collective, Combine, Compute, Loop, Step
from dtx.tf.ops import xla
from dtx.tf.ops.random_ops import DRAW, STAND_IN
from dtx.tf.ops.registry import core_ops

MOVES_DATA = "data moves inside it"
_SEVERAL_PLACES = "its parts run on different devices"
_NO_KERNEL = "XLA has no kernel for it"
_CHECKS = "it can fail, and XLA would not"
_DIFFERS = "XLA's kernel gives other results"
_UNSTEADY = "XLA would compile it anew for each value of its operands"
_UNSTEADY_SIZES = "its sizes depend on data"
_RANDOM = "it draws random numbers from a state"
_LISTS = "it works on a list"
_MOST_DIMENSIONS = 5  # that all of TensorFlow's own kernels take. XLA has no such limit.


@dataclass
class Compilation:
    """What became of one signature's ops."""

    pieces: Counter[int] = field(default_factory=Counter)  # by device
    compiled: dict[Node, None] = field(default_factory=dict)
    left_out: dict[Node, str] = field(default_factory=dict)  # with the reasons
    refused: dict[Node, str] = field(
        default_factory=dict
    )  # those of them that were written for XLA


@dataclass(frozen=True)
class Policy:
    """What the original compiled is known to suit XLA, and to mean what XLA makes of it. The rest must prove both."""

    topology: Topology
    mesh: Mesh
    refused: Mapping[Node, str]  # ops whose nodes have shown an obstacle that their steps do not

    def wants(self, step: Step) -> bool:
        mode = self.topology.compile
        return mode == "on" or (mode == "auto" and (step.node.compiled or step.node.is_constant))

    def is_under_xla(self, step: Step, scope: Scope) -> bool:
        """Whether an op of a compiled original is written for XLA. If it then meets an obstacle, it is `refused`."""
        if needs_xla(step):
            return True
        is_wanted = step.node.compiled and self.wants(step) and step.node not in self.refused
        return is_wanted and (computes(step) or scope.is_function)

    def obstacle(self, step: Step) -> str | None:
        """Why compiling a step could change what the model does, or be done over and over."""
        if step.node.compiled:
            return None
        origin, values = step.node, (*step.inputs, *step.outputs)
        if (isinstance(step, Compute) and step.fails) or has(step.node, Trait.CHECKS):
            return _CHECKS
        differs = differs_in_xla(origin.op, _types(origin.inputs), _types(origin.outputs))
        if differs and isinstance(step, (Compute, Combine)):
            return _DIFFERS
        if has(step.node, Trait.RANDOM):
            return _RANDOM
        if any(value.dtype == DType.variant for value in values):
            return _LISTS
        shapes = (value.shape for value in values if value.dtype != DType.resource)
        return (
            _UNSTEADY_SIZES
            if any(shape is None or not dims.from_inputs(shape) for shape in shapes)
            else None
        )

    def why_not_whole(self, step: Step) -> str | None:
        """Why each device cannot run a loop or a branch by itself, as one compiled op."""
        inner, is_shared = list(step.walk()), self.mesh.devices > 1
        if is_shared and any(
            e.axes if isinstance(e, Collective) else isinstance(e, Compute) and e.once
            for e in inner
        ):
            return MOVES_DATA
        places = {
            place for each in inner for place in (each.at, *(value.at for value in each.outputs))
        }
        if not all(place.covers(step.at, self.mesh) for place in places):
            return _SEVERAL_PLACES
        for each in inner:
            if reason := self.obstacle(each) or self.refused.get(each.node):
                return reason if each is step else f"it holds {each.node.name}, and {reason}"
        if not step.node.compiled and any(each.effect == Effect.WRITES for each in inner):
            return "it changes a variable"
        if is_shared and hazards([step]) == Hazard.BOTH:
            return "the devices must wait for one another's checks before they change a variable"
        tests = (
            each for loop in inner if isinstance(loop, Loop) for each in loop.regions[0].walk()
        )
        return (
            "its condition checks sizes, and XLA would not" if any(map(is_check, tests)) else None
        )


def _types(tensors: Iterable[Value | Ref]) -> list[DType]:
    return [each.dtype for each in tensors]


def is_check(step: Step) -> bool:
    return isinstance(step, Compute) and isinstance(step.kernel, Check)


def computes(step: Step) -> bool:
    """The others read or set a variable, or check sizes. XLA would make none of that faster."""
    is_state = step.effect == Effect.WRITES or has(step.node, Trait.READS_VARIABLE)
    return bool(step.regions) or not (is_state or is_check(step))


def needs_xla(step: Step) -> bool:
    """Whether only XLA's kernel gives an op of a compiled original its meaning. It is then compiled in every mode."""
    origin = step.node
    if (
        not origin.compiled
        or not isinstance(step, Compute)
        or origin.is_constant
        or not core_ops().get(origin.op)
    ):
        return False
    values = [*origin.inputs, *origin.outputs]
    if any(value.dtype == DType.variant for value in values):
        return False
    has_many_dimensions = any(value.rank > _MOST_DIMENSIONS for value in values)
    if computes(step) and (
        has_many_dimensions or not xla.runs_without_xla(origin.op, origin.attrs)
    ):
        return True
    differs = differs_in_xla(
        origin.op, _types(origin.inputs), _types(origin.outputs)
    ) or is_unchecked_in_xla(origin)
    return differs and restatement_of(origin) is None


def with_guard(node: DeviceNode) -> list[DeviceNode]:
    """An op that is compiled by itself. XLA must see the index of a guard around it, or it compiles both branches."""
    return [node, node.inputs[0].node] if node.bodies else [node]


def holds_op(node: DeviceNode, step: Step) -> bool:
    """Whether it is the step's own op, or a guard around that."""
    return any(each.is_like(step.node) for each in node.walk())


class Obstacles:
    """Of single nodes."""

    def __init__(
        self, policy: Policy, served: Mapping[DeviceNode, Step], sizes: Collection[DeviceNode]
    ) -> None:
        self._policy, self._served = policy, served
        self._steady: dict[DeviceNode, bool] = dict.fromkeys(sizes, True)
        # XLA pads a result whose size depends on data. It cannot cut that, nor always give another tensor its size.
        # Any later size that depends on data may stem from such a result.
        spread = (
            value
            for step in {*served.values()}
            for value in step.outputs
            if not value.sharding.is_replicated
        )
        is_any_split = not all(dims.from_inputs(value.dims) for value in spread)
        self._padded = {
            step
            for node, step in served.items()
            if has(node.op, Trait.SIZED_BY_DATA) and (is_any_split or not node.is_like(step.node))
        }

    def of(self, node: DeviceNode) -> str | None:
        step = self._served[node]
        if (
            DRAW in node.attrs
            or STAND_IN in node.attrs
            or (node.is_stateful and has(node.op, Trait.RANDOM))
        ):
            return _RANDOM
        if reason := self._policy.obstacle(step) or self._policy.refused.get(step.node):
            return reason
        if reason := self._within(node.walk(), step):
            return reason
        if (
            step.regions and step.node.compiled
        ):  # XLA took the original's own ops, and may refuse those that dtx adds.
            return _UNSTEADY if self._sizes_by_turn(node, set()) else None
        return (
            None
            if has(node.op, Trait.DRAWS_FROM_SEED) or self._has_steady_operands(node)
            else _UNSTEADY
        )

    def is_compiled_alone(self, node: DeviceNode, reason: str) -> bool:
        """Whether it must be compiled in spite of its obstacle. In a call of its own, it is all that XLA compiles anew,
        and its results have no padding.
        """
        step = self._served[node]
        return reason in (_UNSTEADY, _UNSTEADY_SIZES) and needs_xla(step) and holds_op(node, step)

    def _within(self, nodes: Iterable[DeviceNode], owner: Step) -> str | None:
        for node in nodes:
            step = self._served.get(node, owner)
            if has(node.op, Trait.CHECKS) and not (step.node.compiled and node.dtypes):
                return _CHECKS
            is_text = DType.string in (*node.dtypes, *(ref.dtype for ref in node.inputs))
            if is_text or not xla.has_kernel(
                node.op, node.attrs, self._policy.topology.device_type
            ):
                return _NO_KERNEL
            if not step.node.compiled and differs_in_xla(node.op, _types(node.inputs), node.dtypes):
                return _DIFFERS
            if step in self._padded:
                return _UNSTEADY_SIZES
        return None

    def _sizes_by_turn(self, node: DeviceNode, varying: set[DeviceNode]) -> bool:
        """Whether a node that dtx adds takes a size from what a loop carries. `varying` collects all that does."""
        step = self._served.get(node)
        if not node.bodies:
            is_added = step is not None and not node.is_like(step.node) and not node.measures
            sizes = (
                (node.inputs[at].node for at in xla.sizing_operands(node.op, node.attrs))
                if is_added
                else ()
            )
            return not varying.isdisjoint(sizes)
        turn = node.bodies[-1]
        carried = [
            node.repeats and result.node is not arg
            for arg, result in zip(turn.args, turn.results, strict=False)
        ]
        for body in node.bodies:
            operands = node.inputs[len(node.inputs) - len(body.args) :]
            varying.update(
                arg
                for arg, operand in zip(body.args, operands, strict=True)
                if operand.node in varying
            )
            varying.update(itertools.compress(body.args, carried))
            for inner in body.nodes:
                if self._sizes_by_turn(inner, varying):
                    return True
                if inner.repeats or (
                    not inner.measures and any(ref.node in varying for ref in inner.inputs)
                ):
                    varying.add(inner)
        return False

    def _has_steady_operands(self, node: DeviceNode) -> bool:
        if node.bodies:
            return all(self._are_steady_inside(node, body.args, body.nodes) for body in node.bodies)
        fixed = (
            ()
            if node.measures
            else (node.inputs[at] for at in xla.fixed_operands(node.op, node.attrs))
        )
        return all(ref.dtype == DType.resource or self._is_steady(ref.node) for ref in fixed)

    def _are_steady_inside(
        self, node: DeviceNode, args: Sequence[DeviceNode], nodes: Sequence[DeviceNode]
    ) -> bool:
        operands = node.inputs[len(node.inputs) - len(args) :]
        carried = (
            len(step.inputs) if (step := self._served[node]).node.is_loop and step.regions else 0
        )
        for at, (arg, operand) in enumerate(zip(args, operands, strict=True)):
            self._steady[arg] = at >= carried and self._is_steady(operand.node)
        return all(map(self._has_steady_operands, nodes))

    def _is_steady(self, node: DeviceNode) -> bool:
        """Whether its results follow from constants and shapes, and so are the same until a shape changes."""

        def operands(each: DeviceNode) -> list[DeviceNode]:
            is_end = each in self._steady or each.measures or each.starts_micro_batch
            return [] if is_end else [ref.node for ref in each.data_inputs]

        for each in in_order([node], operands):
            if each not in self._steady:
                sources = operands(each)
                is_derived = (
                    bool(sources) and not each.is_stateful and all(map(self._steady.get, sources))
                )
                self._steady[each] = each.is_constant or each.measures or is_derived
        return self._steady[node]
