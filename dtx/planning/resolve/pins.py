"""Finding the tensors that a spec pins, and checking the layouts against them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from dtx.analysis.analysis import Analysis
from dtx.errors import InputError
from dtx.ir import DType, Function, Value, dims
from dtx.planning.resolve.exported_shardings import stated_layouts
from dtx.rules import Trait, has
from dtx.sharding import MAX_RUNS, DimLayout, Layout, Mesh
from dtx.spec import Pin, Spec, match


@dataclass(frozen=True)
class Pinned:
    layout: Layout  # with one entry for each dimension
    origin: Literal[
        "spec", "model", "default"
    ]  # "model" is a Relayout op, or a sharding in a module
    key: str = ""
    line: int | None = None


def output_values(function: Function) -> dict[str, Value]:
    """A stand-in for each output, since an output's layout need not be that of the tensor behind it."""
    pairs = zip(function.output_keys, function.graph.results, strict=True)
    return {key: Value(key, value.dtype, value.shape, held=value.held) for key, value in pairs}


def tensor_names(analysis: Analysis) -> dict[Value, list[str]]:
    """The intermediate results that a spec may name."""
    return {
        value: [value.name]
        for function in analysis.model.functions
        for values in (*(node.outputs for node in function.graph.walk()), analysis.folded[function])
        for value in values
        if value.dtype != DType.resource
    }


def resolve_pins(
    analysis: Analysis,
    outputs: Sequence[Mapping[str, Value]],
    spec: Spec,
    mesh: Mesh,
    faults: list[str],
) -> dict[Value, Pinned]:
    model = analysis.model
    inputs = model.input_names
    sections: list[tuple[Sequence[Pin], Mapping[Value, Sequence[str]], str]] = [
        (spec.inputs, inputs, "input"),
        (spec.variables, {weight.handle: weight.names for weight in model.weights}, "variable"),
        (spec.tensors, tensor_names(analysis) if spec.tensors else {}, "tensor"),
        (spec.outputs, {value: [key] for each in outputs for key, value in each.items()}, "output"),
    ]
    pins = _relayout_ops(analysis, mesh, faults)
    for value, layout in stated_layouts(analysis, outputs, mesh, spec.placing_axes).items():
        pins[value] = Pinned(_fitted(layout, value), "model", value.name)
    for entries, names, kind in sections:
        failed: set[Pin] = set()
        for value, entry in match(entries, names, kind, spec, faults).items():
            try:
                pins[value] = Pinned(_fitted(entry.layout, value), "spec", entry.key, entry.line)
            except InputError as error:
                if entry not in failed:
                    faults.append(f"{spec.where(entry.line)}: {kind} {names[value][0]}: {error}")
                failed.add(entry)
    free = [axis for axis in mesh if axis not in spec.placing_axes]
    if free and not pins and not any(entries for entries, _, _ in sections):
        first = Layout((DimLayout((free[0],)),), rest=1)
        batches = (
            value
            for each in model.functions
            for value in each.graph.args
            if value not in each.composite_inputs
        )
        pins = {value: Pinned(_fitted(first, value), "default") for value in batches if value.rank}
    return pins


def _fitted(layout: Layout, value: Value) -> Layout:
    if value.shape is None:
        if layout.axes:
            raise InputError(
                "its rank is not known, so it cannot be split; give the inputs' sizes with --shape"
            )
        return Layout()
    if any(split.groups > MAX_RUNS for split in layout.dims):
        raise InputError(f"a dimension can have at most {MAX_RUNS} groups")
    return layout.for_shape(dims.static(value.shape))


def _relayout_ops(analysis: Analysis, mesh: Mesh, faults: list[str]) -> dict[Value, Pinned]:
    """The layouts that a DTensor program wrote into its graph."""
    pins = {}
    for node in analysis.model.nodes:
        if has(node, Trait.STATES_LAYOUT) and "sharding_specs:match" not in node.attrs["layout"]:
            try:
                layout = Layout.parse(node.attrs["layout"])
                layout.check_axes(mesh)
                padded = Layout(
                    layout.dims, len(layout.dims)
                )  # DTensor may leave out trailing dimensions.
                pins[node.outputs[0]] = Pinned(_fitted(padded, node.outputs[0]), "model", node.name)
            except InputError as error:
                faults.append(f"the model's Relayout op {node.name}: {error}")
    return pins
