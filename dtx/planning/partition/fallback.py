"""The fallback for an op that cannot be sharded: gather its operands, and run it replicated.

That is slow, but never wrong.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from dtx.ir import DType, Effect, Node, Value
from dtx.planning.partition.variable_copies import assign_variable, read_variable
from dtx.rules import Trait, has
from dtx.sharding import MICRO, Sharding
from dtx.spmd import (
    Broadcast,
    Compute,
    ProgramBuilder,
    RunReplicated,
    Sharded,
    with_sharding,
)
from dtx.tf.conventions import DRAWS_INSIDE


@dataclass(frozen=True)
class Fallback:
    """An op that runs replicated, as the report lists it."""

    node: Node
    reason: str
    sharded: bool  # an operand had to be gathered
    has_rule: bool = False  # the op could be sharded if its tensors had other layouts


def replicate(builder: ProgramBuilder, value: Sharded) -> Sharded:
    """A copy of the tensor that every device has in full."""
    return builder.relayout(value, Sharding.replicated(value.rank))


def is_split_across_devices(value: Sharded) -> bool:
    """Whether the tensor is split in any other way than into micro-batches."""
    return any(axis != MICRO for axis in value.sharding.axes)


def has_single_device_resource(values: Iterable[Value]) -> bool:
    """Whether any of these is a resource that only device 0 has.

    Weights and the model's tables are on every device. Any other resource, such as a queue or a
    table that a call creates, exists once.
    """
    producers = (value.producer for value in values if value.dtype == DType.resource)
    return any(
        producer is not None and (producer.effect or not has(producer, Trait.PER_DEVICE))
        for producer in producers
    )


class FallbackExpander:
    """Adds the steps that run ops replicated, and lists those ops."""

    def __init__(self, builder: ProgramBuilder) -> None:
        self._builder = builder
        # For each tensor that was broadcast, its original on device 0.
        self._before_broadcast: dict[Sharded, Sharded] = {}
        self.fallbacks: list[Fallback] = []

    def run(self, node: Node, operands: Sequence[Sharded], reason: str) -> Sequence[Sharded]:
        """Returns the op's results, replicated."""
        builder = self._builder
        gathers = any(is_split_across_devices(operand) for operand in operands)
        self.fallbacks.append(Fallback(node, reason, sharded=gathers))
        once = _runs_on_one_device(node, operands)
        copied = self._variables_to_copy(node, operands)
        written = copied if node.effect == Effect.WRITES else []

        inputs = list(operands)
        for position in copied:
            inputs[position] = read_variable(builder, node, operands[position])
        inputs = [replicate(builder, value) for value in inputs]
        results = [with_sharding(value, Sharding.replicated(value.rank)) for value in node.outputs]
        updated_copies = [replace(inputs[position]) for position in written]
        if once:
            inputs = [self._before_broadcast.get(value, value) for value in inputs]
        builder.add(
            Compute(
                node,
                inputs,
                [*results, *updated_copies],
                RunReplicated(tuple(copied)),
                runs_once=once,
                effect=node.effect,
                may_fail=node.may_fail,
            )
        )

        for position, updated in zip(written, updated_copies, strict=True):
            everywhere = self._broadcast(node, updated) if once else updated
            assign_variable(builder, node, operands[position], everywhere)
        return [self._broadcast(node, result) for result in results] if once else results

    def _variables_to_copy(self, node: Node, operands: Sequence[Sharded]) -> list[int]:
        """The positions of the variables for which the op gets a full, temporary copy."""
        # A write that fails halfway, on some devices only, would leave replicas that differ.
        # XLA's kernels never fail.
        may_diverge = (
            node.effect == Effect.WRITES
            and node.may_fail
            and not node.compiled
            and self._builder.mesh.physical.devices > 1
        )
        copies_all = may_diverge or DRAWS_INSIDE in node.attrs
        return [
            position
            for position, value in enumerate(operands)
            if value.dtype == DType.resource
            and value.content_dtype
            and (copies_all or value.sharding.axes)
        ]

    def _broadcast(self, node: Node, value: Sharded) -> Sharded:
        """Sends a result from device 0 to all others. A resource stays where it is."""
        if value.dtype == DType.resource:
            return value
        copy = replace(value)
        self._before_broadcast[copy] = value
        self._builder.add(Broadcast(node, [value], [copy], tuple(self._builder.mesh)))
        return copy


def _runs_on_one_device(node: Node, operands: Sequence[Sharded]) -> bool:
    """An op with a side effect runs once, unless each device has its own copy of the state."""
    if node.effect == Effect.NONE:
        return False
    takes_resources = any(value.dtype == DType.resource for value in operands)
    # Replicas of an op that draws random numbers would each draw different ones.
    return has_single_device_resource(operands) or not takes_resources or DRAWS_INSIDE in node.attrs
