"""Running an op whole, on gathered operands: slow, but never wrong."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from dtx.ir import DType, Effect, Node, Value
from dtx.rules import Trait, has
from dtx.sharding import MICRO, Sharding
from dtx.spmd import Broadcast, Builder, Compute, Primitive, RunReplicated, Sharded, held_as
from dtx.tf.conventions import DRAWS_INSIDE


@dataclass(frozen=True)
class Fallback:
    node: Node
    reason: str
    sharded: bool  # an operand had to be gathered
    has_rule: bool = False  # it would be no fallback on other layouts


class FallbackExpander:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._once: dict[
            Sharded, Sharded
        ] = {}  # a broadcast tensor, and the one on device 0 behind it
        self.fallbacks: list[Fallback] = []

    def is_solitary(self, operands: Iterable[Value]) -> bool:
        """Whether one of these is a resource that only device 0 has: no table, or one that the call itself makes."""
        makers = (value.producer for value in operands if value.dtype == DType.resource)
        return any(
            maker is not None and (maker.effect or not has(maker, Trait.PER_DEVICE))
            for maker in makers
        )

    def run(self, node: Node, operands: Sequence[Sharded], reason: str) -> Sequence[Sharded]:
        builder = self._builder
        self.fallbacks.append(
            Fallback(node, reason, any({*value.sharding.axes} - {MICRO} for value in operands))
        )
        has_handles = any(value.dtype == DType.resource for value in operands)
        draws = DRAWS_INSIDE in node.attrs  # Replicas would draw different numbers.
        once = node.effect != Effect.NONE and (
            self.is_solitary(operands) or not has_handles or draws
        )
        variables = [
            at for at, value in enumerate(operands) if value.dtype == DType.resource and value.held
        ]
        # A write that fails halfway, on some devices only, would leave replicas that differ. XLA's kernels never fail.
        may_diverge = (
            node.effect == Effect.WRITES
            and node.may_fail
            and not node.compiled
            and builder.mesh.real.devices > 1
        )
        copied = [
            at for at in variables if operands[at].sharding.axes or draws or may_diverge
        ]  # It gets whole copies.
        inputs = [
            self._read(node, value) if at in copied else value for at, value in enumerate(operands)
        ]
        inputs = [builder.relayout(value, Sharding.replicated(value.rank)) for value in inputs]
        changed = copied if node.effect == Effect.WRITES else []
        results = [held_as(value, Sharding.replicated(value.rank)) for value in node.outputs]
        updated = [replace(inputs[at]) for at in changed]
        used = [self._once.get(value, value) for value in inputs] if once else inputs
        builder.add(
            Compute(
                node,
                used,
                [*results, *updated],
                RunReplicated(tuple(copied)),
                once,
                effect=node.effect,
                fails=node.may_fail,
            )
        )
        for at, value in zip(changed, updated, strict=True):
            block = builder.relayout(
                self._broadcast(node, value) if once else value, operands[at].sharding
            )
            builder.add(
                Compute(node, [operands[at], block], [], Primitive.ASSIGN, effect=Effect.WRITES)
            )
        return [self._broadcast(node, value) if once else value for value in results]

    def _broadcast(self, node: Node, value: Sharded) -> Sharded:
        if value.dtype == DType.resource:
            return value
        step = Broadcast(node, [value], [replace(value)], tuple(self._builder.mesh))
        self._once[step.outputs[0]] = value
        return self._builder.add(step).outputs[0]

    def _read(self, node: Node, handle: Sharded) -> Sharded:
        assert handle.held is not None
        value = Sharded(
            f"{node.name}/read", handle.held, handle.shape, node, sharding=handle.sharding
        )
        return self._builder.add(
            Compute(node, [handle], [value], Primitive.READ, effect=Effect.READS)
        ).outputs[0]
