"""The tensors that a rewrite must not fuse away, because the spec says something of them."""

from collections import defaultdict

from dtx.ir import Model, Value
from dtx.spec import PlaceEntry, Spec, match


def pinned_tensors(model: Model, spec: Spec) -> set[Value]:
    """Those with a layout, and those with a place that a fusion into their users would lose."""
    names = {value: [value.name] for node in model.nodes for value in node.outputs}
    # Faults are reported when the plan matches the same keys, against all that they may name.
    pinned = match(spec.tensors, names, "tensor", spec, [])
    placed = match(spec.place, names, "tensor", spec, [])
    results: dict[Value, list[Value]] = defaultdict(list)  # of the ops that use each tensor
    for node in model.nodes:
        for value in node.inputs:
            results[value] += node.outputs

    def is_place_of_its_own(value: Value, entry: PlaceEntry) -> bool:
        """A glob over a whole layer also places the result of the fused op, which then runs there."""
        if entry.key.removesuffix(":0") == value.name:
            return True
        return any(
            result not in placed or placed[result].at != entry.at for result in results[value]
        )

    return {
        *pinned,
        *(value for value, entry in placed.items() if is_place_of_its_own(value, entry)),
    }
