"""Running an op whole, on gathered operands: slow, but never wrong."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from dtx.ir import dims
from dtx.ir.attrs import ShapeAttr
from dtx.ir.dtypes import HANDLES, DType
from dtx.ir.graph import Effect, Node
from dtx.sharding.tiling import Tiling
from dtx.spmd.builder import Builder
from dtx.spmd.collectives import Broadcast
from dtx.spmd.emitter import Emitter, Ref
from dtx.spmd.program import Compute, Sharded, held_as

_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # TensorFlow makes a new resource for each use of this name


@dataclass(frozen=True)
class Fallback:
    node: Node
    reason: str
    sharded: bool  # an operand had to be gathered


def is_replicated_resource(node: Node) -> bool:
    """Each device has its own copy of a table. Queues, iterators and the like exist once, on device 0."""
    return "Table" in node.op


class WholeRunner:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._once: dict[Sharded, Sharded] = {}  # a broadcast tensor, and the one on device 0 behind it
        self.fallbacks: list[Fallback] = []

    def is_solitary(self, operands: Iterable[Sharded]) -> bool:
        """Whether one of these is a resource that only device 0 has."""
        makers = (value.producer for value in operands if value.dtype == DType.resource)
        return any(maker is not None and not is_replicated_resource(maker) for maker in makers)

    def run(self, node: Node, operands: Sequence[Sharded], reason: str) -> Sequence[Sharded]:
        builder = self._builder
        self.fallbacks.append(Fallback(node, reason, any(value.tiling.axes for value in operands)))
        has_handles = any(value.dtype == DType.resource for value in operands)
        once = node.effect != Effect.NONE and (self.is_solitary(operands) or not has_handles)
        split = [at for at, value in enumerate(operands) if value.dtype == DType.resource and value.tiling.axes]
        inputs = [self._read(node, value) if at in split else value for at, value in enumerate(operands)]
        inputs = [builder.relayout(value, Tiling.whole(value.rank)) for value in inputs]
        changed = split if node.effect == Effect.WRITES else []
        results = [held_as(value, Tiling.whole(value.rank)) for value in node.outputs]
        updated = [replace(inputs[at]) for at in changed]

        def emit(device: Emitter, refs: list[Ref]) -> list[Ref]:
            for at in split:  # The op works on a whole, temporary copy of each split variable.
                attrs = {"dtype": refs[at].dtype, "shape": ShapeAttr(None), "shared_name": _ANONYMOUS}
                copy = device.op("VarHandleOp", **attrs)
                device.stateful(device.typed("AssignVariableOp", copy, refs[at]))
                refs[at] = copy
            added = device.node(node.op, refs, node.attrs, [value.dtype for value in results], device.name)
            if node.effect != Effect.NONE:
                device.stateful(added)
            reads = [
                device.stateful(device.typed("ReadVariableOp", refs[at], dtype=inputs[at].dtype)) for at in changed
            ]
            return [*(_with_shape(device, Ref(added, slot), v) for slot, v in enumerate(results)), *map(Ref, reads)]

        used = [self._once.get(value, value) for value in inputs] if once else inputs
        builder.add(Compute(node, used, [*results, *updated], emit, node.effect, once))
        for at, value in zip(changed, updated, strict=True):
            self._assign(node, operands[at], builder.relayout(value, operands[at].tiling))
        return [self._broadcast(node, value) if once else value for value in results]

    def _broadcast(self, node: Node, value: Sharded) -> Sharded:
        if value.dtype == DType.resource:
            return value
        step = Broadcast(node, [value], [replace(value)], tuple(self._builder.mesh))
        self._once[step.outputs[0]] = value
        return self._builder.add(step).outputs[0]

    def _read(self, node: Node, handle: Sharded) -> Sharded:
        assert handle.held is not None
        value = Sharded(f"{node.name}/read", handle.held, handle.shape, node, tiling=handle.tiling)

        def emit(device: Emitter, refs: list[Ref]) -> Ref:
            return Ref(device.stateful(device.typed("ReadVariableOp", refs[0], dtype=value.dtype)))

        return self._builder.add(Compute(node, [handle], [value], emit, Effect.READS)).outputs[0]

    def _assign(self, node: Node, handle: Sharded, value: Sharded) -> None:
        def emit(device: Emitter, refs: list[Ref]) -> list[Ref]:
            device.stateful(device.typed("AssignVariableOp", *refs))
            return []

        self._builder.add(Compute(node, [handle, value], [], emit, Effect.WRITES))


def _with_shape(device: Emitter, ref: Ref, value: Sharded) -> Ref:
    """A dynamic size of such an op is inferred from trials, so the call fails if it turns out otherwise."""
    sizes = {dim: size for dim, size in enumerate(value.dims) if any(s.kind == "input" for s in dims.symbols([size]))}
    if not sizes or value.dtype in HANDLES:
        return ref
    actual = device.op("GatherV2", device.op("Shape", ref, out_type=DType.int32), list(sizes), 0)
    message = f"{value.name} does not have the shape {list(value.dims)}; expand the model with --shape"
    return device.checked(ref, device.op("Equal", actual, list(sizes.values())), message)
