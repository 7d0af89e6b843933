"""Matches a spec's `variables` against lookup tables, and checks that those can be split so."""

from collections.abc import Sequence

from dtx.analysis.analysis import Analysis
from dtx.ir import Model, Table
from dtx.rules import Trait, has
from dtx.sharding import Layout
from dtx.spec import Pin, Spec, match


def separate_entries(model: Model, spec: Spec) -> tuple[Sequence[Pin], Sequence[Pin]]:
    """The entries for weights, and the others. A glob that matches a weight is for weights only."""
    if not model.tables:
        return spec.variables, []
    names = {weight: weight.names for weight in model.weights}
    others = [entry for entry in spec.variables if not match([entry], names, "", spec, [])]
    return [entry for entry in spec.variables if entry not in others], others


def why_not_split(table: Table, layout: Layout, analysis: Analysis, spec: Spec) -> str | None:
    """Why a table cannot have a layout that splits it, with the way out. None if it can."""
    replicate = "Pin it as replicated."
    if not table.handle.rank:
        return f"a table of this kind ({table.creator.op}) cannot be split. {replicate}"
    if len(layout.dims) != 1 or layout.dims[0].groups > 1:
        return f"a lookup table is split by key alone. Write [{', '.join(layout.axes[:1])}]."
    if placing := [axis for axis in layout.axes if axis in spec.placing_axes]:
        return f"the axis {placing[0]} places ops, and cannot split a table. Use another axis."
    for function in analysis.model.all_functions:
        for node in function.graph.walk():
            if table.handle not in node.inputs:
                continue
            factors = analysis.factors.get(node)
            if factors is None or not factors.operands[node.inputs.index(table.handle)]:
                reason = analysis.fallbacks.get(node, "it has no rule for one")
                return f"{node.name} ({node.op}) cannot use a split table, as {reason}. {replicate}"
            is_own_file = table.filled_from_file is not None and table.file is not None
            if has(node, Trait.FILLS_TABLE_FROM_FILE) and not is_own_file:
                return f"it is not filled from one of the model's assets alone. {replicate}"
    return None
