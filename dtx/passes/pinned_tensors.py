"""Finding the tensors that no fusion may remove, because the spec refers to them."""

from dtx.ir import Model, Value
from dtx.ir.editing import Users
from dtx.spec import Spec, match
from dtx.spec.globs import canonical


def pinned_tensors(model: Model, spec: Spec) -> set[Value]:
    """The tensors that the spec gives a layout, or a place that a fusion would lose."""
    if not spec.tensors and not spec.place:
        return set()
    names = {value: [value.name] for node in model.nodes for value in node.outputs}
    # Faults are dropped here. Planning matches the same keys against all names, and reports them.
    pinned = set(match(spec.tensors, names, "tensor", spec, []))
    placed = match(spec.place, names, "tensor", spec, [])
    users = [Users(function.graph) for function in model.functions] if placed else []

    for value, entry in placed.items():
        is_named_exactly = canonical(entry.key) == value.name
        # A glob over a layer places the fused op's result as well, so the op still runs there.
        results = (result for each in users for user in each.of(value) for result in user.outputs)
        users_stay = all(
            result in placed and placed[result].indices == entry.indices for result in results
        )
        if is_named_exactly or not users_stay:
            pinned.add(value)
    return pinned
