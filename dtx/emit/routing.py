"""Builds branches that span devices, from TensorFlow's Switch and Merge ops."""

from collections.abc import Mapping, Sequence

from dtx.emit.emitter import Emitter
from dtx.emit.nodes import Ref, Scope
from dtx.ir import DType


def branch_scope(outer: Emitter, predicates: Mapping[int, Ref], side: int) -> Scope:
    """A scope that runs on each real device if that device's predicate equals `side`, 0 or 1.

    Tensors from outside enter it through a Switch.
    """
    scope = Scope(outer.scope)

    def capture(ref: Ref, device: int) -> Ref:
        plain = outer.on(device).as_integers(ref)  # Switch has no kernel for 16-bit codes.
        switch = outer.on(device).node(
            "Switch", [predicates[device]], {"T": plain.dtype}, [plain.dtype, plain.dtype]
        )
        switch.inputs.insert(0, plain)
        switch.scope = scope
        return outer.on(device, scope).bitcast(Ref(switch, side), ref.dtype)

    scope.capture = capture
    for device, predicate in predicates.items():
        switched = capture(outer.on(device).capture(predicate), device)
        scope.pivots[device] = outer.on(device, scope).typed_node("Identity", switched)
    return scope


def merge(outer: Emitter, refs: Sequence[Ref], scopes: Sequence[Scope]) -> Ref:
    """Given one tensor for each branch's scope, returns that of the branch that was taken."""
    dtype = refs[0].dtype
    # The operands are set afterwards, since they must stay in their own scopes.
    node = outer.node("Merge", [], {"T": dtype, "N": len(refs)}, [dtype, DType.int32])
    node.inputs = [
        outer.on(outer.device, scope).capture(ref) for ref, scope in zip(refs, scopes, strict=True)
    ]
    node.controls.clear()
    return Ref(node)
