"""Decides which steps XLA is to compile, and why others cannot be compiled.

`outlining/obstacles.py` asks the same of single nodes, once the steps have been lowered.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from dtx.emit import Ref, Scope
from dtx.ir import DType, Effect, Node, Value, dims
from dtx.lowering.effects.ordering import Hazard
from dtx.planning.topology import Topology
from dtx.rules import Trait, has
from dtx.rules.helpers.xla_semantics import restatement_of
from dtx.rules.ops.xla import differs_in_xla, is_unchecked_in_xla
from dtx.sharding import Mesh
from dtx.spmd import Check, Collective, Combine, Compute, Loop, Step
from dtx.tf.ops import xla
from dtx.tf.ops.registry import is_core

# The reasons that a report gives for not compiling an op.
MOVES_DATA = "data moves inside it"
NO_KERNEL = "XLA has no kernel for it"
CAN_FAIL = "it can fail, and XLA would not"
DIFFERS = "XLA's kernel gives other results"
RECOMPILES = "XLA would compile it anew for each value of its operands"
DATA_DEPENDENT_SIZES = "its sizes depend on data"
STATEFUL_RANDOM = "it draws random numbers from a state"
LIST_ESCAPES = "its list is used outside compiled code too"
_USES_LIST = "it works on a list"
_SEVERAL_PLACES = "its ops run on different devices"
_WRITES = "it changes a variable"
_NEEDS_FENCE = "the devices must wait for one another's checks before they change a variable"
_CONDITION_CHECKS = "its condition checks sizes, and XLA would not"

# All of TensorFlow's own kernels take this many dimensions. XLA has no such limit.
_MAX_RANK_WITHOUT_XLA = 5


@dataclass
class Compilation:
    """A record of which ops of one signature XLA compiles."""

    # The number of compiled pieces on each device.
    pieces: Counter[int] = field(default_factory=Counter)
    # The compiled ops, as an ordered set.
    compiled: dict[Node, None] = field(default_factory=dict)
    # The ops that were meant to be compiled and are not, each with the reason.
    left_out: dict[Node, str] = field(default_factory=dict)
    # Those left out that had already been written for XLA, and so must be lowered again.
    refused: dict[Node, str] = field(default_factory=dict)


@dataclass(frozen=True)
class CompilePolicy:
    """Applies the `--compile` mode to steps.

    An op that the original model compiled is known to work under XLA, and XLA defines its meaning.
    Any other op is compiled only if it will work there, and will give the same results.
    """

    topology: Topology
    mesh: Mesh
    # The ops whose nodes showed an obstacle in an earlier attempt at lowering, with the reasons.
    refused: Mapping[Node, str]

    def wants(self, step: Step) -> bool:
        """Whether the mode asks for this step to be compiled, if nothing prevents that."""
        may_join_users = step.node.is_constant and self.topology.compile == "auto"
        return may_join_users or self.topology.compiles(step.node)

    def is_under_xla(self, step: Step, scope: Scope) -> bool:
        """Whether to write an op that the original compiled on the assumption that XLA runs it.

        If its nodes then meet an obstacle, it becomes `refused`.
        """
        if needs_xla(step):
            return True
        is_wanted = step.node.compiled and self.wants(step) and step.node not in self.refused
        return is_wanted and (is_computation(step) or scope.is_function)

    def obstacle(self, step: Step) -> str | None:
        """Why compiling a step could change its results or cause recompilation, if it could."""
        origin = step.node
        if origin.compiled:
            return None
        if (isinstance(step, Compute) and step.may_fail) or has(origin, Trait.CHECKS):
            return CAN_FAIL
        if isinstance(step, (Compute, Combine)) and _differs_in_xla(origin):
            return DIFFERS
        if has(origin, Trait.RANDOM):
            return STATEFUL_RANDOM
        values = (*step.inputs, *step.outputs)
        if any(value.dtype == DType.variant for value in values):
            return _USES_LIST
        shapes = (value.shape for value in values if value.dtype != DType.resource)
        if any(shape is None or not dims.from_inputs(shape) for shape in shapes):
            return DATA_DEPENDENT_SIZES
        return None

    def control_flow_obstacle(self, step: Step, hazard: Hazard) -> str | None:
        """Why each device cannot run a loop or a branch by itself, as one compiled op."""
        steps = list(step.walk())
        has_several_devices = self.mesh.devices > 1
        if has_several_devices and any(map(_moves_data, steps)):
            return MOVES_DATA

        places = {inner.place for inner in steps}
        places.update(value.place for inner in steps for value in inner.outputs)
        if not all(place.covers(step.place, self.mesh) for place in places):
            return _SEVERAL_PLACES

        for inner in steps:
            reason = self.obstacle(inner) or self.refused.get(inner.node)
            if reason:
                return reason if inner is step else f"it holds {inner.node.name}, and {reason}"

        if not step.node.compiled and any(inner.effect == Effect.WRITES for inner in steps):
            return _WRITES
        if has_several_devices and hazard == Hazard.BOTH:
            return _NEEDS_FENCE
        conditions = [inner.regions[0] for inner in steps if isinstance(inner, Loop)]
        if any(is_size_check(inner) for condition in conditions for inner in condition.walk()):
            return _CONDITION_CHECKS
        return None


def dtypes_of(tensors: Iterable[Value | Ref]) -> list[DType]:
    return [tensor.dtype for tensor in tensors]


def is_size_check(step: Step) -> bool:
    return isinstance(step, Compute) and isinstance(step.kernel, Check)


def is_computation(step: Step) -> bool:
    """Whether XLA could speed a step up. It cannot for a variable's access or a check of sizes."""
    if step.regions:
        return True
    accesses_state = step.effect == Effect.WRITES or has(step.node, Trait.READS_VARIABLE)
    return not accesses_state and not is_size_check(step)


def needs_xla(step: Step) -> bool:
    """Whether only XLA's kernel gives this op the meaning that it has in the compiled original.

    Such an op is compiled in every mode.
    """
    origin = step.node
    if not origin.compiled or not isinstance(step, Compute):
        return False
    if origin.is_constant or not is_core(origin.op):
        return False
    values = [*origin.inputs, *origin.outputs]
    if any(value.dtype == DType.variant for value in values):
        return False

    if is_computation(step):
        has_high_rank = any(value.rank > _MAX_RANK_WITHOUT_XLA for value in values)
        if has_high_rank or not xla.runs_without_xla(origin.op, origin.attrs):
            return True
    has_other_meaning = _differs_in_xla(origin) or is_unchecked_in_xla(origin)
    return has_other_meaning and restatement_of(origin) is None


def _differs_in_xla(node: Node) -> bool:
    return differs_in_xla(node.op, dtypes_of(node.inputs), dtypes_of(node.outputs))


def _moves_data(step: Step) -> bool:
    """Whether a step is a collective among devices, or runs on one device for all of them."""
    if isinstance(step, Collective):
        return bool(step.axes)
    return isinstance(step, Compute) and step.runs_once
