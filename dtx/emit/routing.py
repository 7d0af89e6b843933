"""Branches that span devices, written with Switch and Merge."""

from collections.abc import Mapping, Sequence

from dtx.emit.emitter import Emitter
from dtx.emit.nodes import Ref, Scope
from dtx.ir import DType


def branch_scope(around: Emitter, predicates: Mapping[int, Ref], side: int) -> Scope:
    """A scope that runs where each real device's predicate equals `side`."""
    scope = Scope(around.scope)

    def admit(ref: Ref, device: int) -> Ref:
        switch = around.on(device).node(
            "Switch", [predicates[device]], {"T": ref.dtype}, [ref.dtype] * 2
        )
        switch.inputs.insert(0, ref)
        switch.scope = scope
        return Ref(switch, side)

    scope.admit = admit
    for device, predicate in predicates.items():
        inner = around.on(device, scope)
        scope.pivots[device] = inner.typed(
            "Identity", admit(around.on(device).admit(predicate), device)
        )
    return scope


def merge(around: Emitter, refs: Sequence[Ref], scopes: Sequence[Scope]) -> Ref:
    """Whichever of these tensors, one from each branch, was computed."""
    node = around.node(
        "Merge", [], {"T": refs[0].dtype, "N": len(refs)}, [refs[0].dtype, DType.int32]
    )
    node.inputs = [
        around.on(around.device, scope).admit(ref) for ref, scope in zip(refs, scopes, strict=True)
    ]
    node.controls.clear()
    return Ref(node)
