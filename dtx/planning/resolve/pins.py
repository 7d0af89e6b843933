"""Finds the pinned tensors: those whose layout is fixed by the spec, by the model or by default."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dtx.analysis.analysis import Analysis
from dtx.errors import Fault, InputError
from dtx.ir import DType, Function, Table, Value, dims
from dtx.planning.resolve.exported_shardings import exported_layouts
from dtx.planning.resolve.table_pins import separate_entries, why_not_split
from dtx.rules import Trait, has
from dtx.sharding import MAX_RUNS, DimLayout, Layout, Mesh
from dtx.spec import Pin, Spec, match


@dataclass(frozen=True)
class Pinned:
    """A layout that propagation must not change, and where it comes from."""

    layout: Layout  # with one entry for each dimension
    # "model" stands for a DTensor Relayout op, or a sharding annotation in a JAX export.
    origin: Literal["spec", "model", "default"]
    key: str = ""  # the key of the spec's entry, or the name of the model's op or tensor
    line: int | None = None  # in the spec


class _Section(NamedTuple):
    """A section of the spec that pins layouts."""

    entries: Sequence[Pin]
    names: Mapping[Value, Sequence[str]]  # of the tensors that its entries may match
    noun: str  # what messages call such a tensor


def output_values(function: Function) -> dict[str, Value]:
    """A new Value for each output, so that its layout can differ from the returned tensor's."""
    return {
        key: Value(key, result.dtype, result.shape, content_dtype=result.content_dtype)
        for key, result in zip(function.output_keys, function.graph.results, strict=True)
    }


def tensor_names(analysis: Analysis) -> dict[Value, list[str]]:
    """The intermediate tensors that a spec may name, with their names."""
    tensors: list[Value] = []
    for function in analysis.model.functions:
        for node in function.graph.walk():
            tensors += node.outputs
        tensors += analysis.folded[function]
    return {value: [value.name] for value in tensors if value.dtype != DType.resource}


def resolve_pins(
    analysis: Analysis,
    outputs: Sequence[Mapping[str, Value]],
    spec: Spec,
    mesh: Mesh,
    faults: list[Fault],
) -> dict[Value, Pinned]:
    """The pins of the spec, and below those the model's. Mistakes are added to `faults`.

    `outputs` has the `output_values` of each function.
    """
    model = analysis.model
    weight_names = {weight.handle: weight.names for weight in model.weights}
    output_names = {value: [key] for values in outputs for key, value in values.items()}
    for_weights, for_tables = separate_entries(model, spec)
    sections = [
        _Section(spec.inputs, model.input_names, "input"),
        _Section(for_weights, weight_names, "variable"),
        _Section(spec.tensors, tensor_names(analysis) if spec.tensors else {}, "tensor"),
        _Section(spec.outputs, output_names, "output"),
    ]
    pins = _pins_of_relayout_ops(analysis, mesh, faults)
    for value, layout in exported_layouts(analysis, outputs, mesh, spec.placing_axes).items():
        pins[value] = Pinned(_fit_layout(layout, value), "model", value.name)
    for section in sections:
        pins |= _pins_of_section(section, spec, faults)
    return pins | _pins_of_tables(analysis, for_tables, spec, faults)


def default_pins(layouts: Mapping[Value, Layout]) -> dict[Value, Pinned]:
    """The pins for the layouts of a `DefaultSplit`."""
    return {
        value: Pinned(_fit_layout(layout, value), "default") for value, layout in layouts.items()
    }


def _pins_of_section(section: _Section, spec: Spec, faults: list[Fault]) -> dict[Value, Pinned]:
    pins = {}
    reported: set[Pin] = set()  # A glob gets one message, however many tensors it does not fit.
    for value, entry in match(section.entries, section.names, section.noun, spec, faults).items():
        try:
            pins[value] = Pinned(_fit_layout(entry.layout, value), "spec", entry.key, entry.line)
        except InputError as error:
            if entry not in reported:
                name = section.names[value][0]
                faults.append(spec.fault(entry.line, f"{section.noun} {name}: {error}"))
            reported.add(entry)
    return pins


def _pins_of_tables(
    analysis: Analysis, entries: Sequence[Pin], spec: Spec, faults: list[Fault]
) -> dict[Value, Pinned]:
    # No entry matches a weight, but a misspelt one may have been meant to.
    names = {variable: variable.names for variable in analysis.model.variables}
    pins = {}
    for table, entry in match(entries, names, "variable", spec, faults).items():
        assert isinstance(table, Table)
        layout = Layout((DimLayout(),) * table.handle.rank)
        if entry.layout.axes:
            layout = Layout(entry.layout.dims)
            if obstacle := why_not_split(table, layout, analysis, spec):
                faults.append(spec.fault(entry.line, f"table {table.name}: {obstacle}"))
                continue
        pins[table.handle] = Pinned(layout, "spec", entry.key, entry.line)
    return pins


def _pins_of_relayout_ops(
    analysis: Analysis, mesh: Mesh, faults: list[Fault]
) -> dict[Value, Pinned]:
    """The layouts that a DTensor program wrote into its graph."""
    pins = {}
    for node in analysis.model.nodes:
        if not has(node, Trait.PINS_LAYOUT) or "sharding_specs:match" in node.attrs["layout"]:
            continue
        result = node.outputs[0]
        try:
            layout = Layout.parse(node.attrs["layout"])
            layout.check_axes(mesh)
            # DTensor may leave out trailing dimensions.
            padded = Layout(layout.dims, ellipsis=len(layout.dims))
            pins[result] = Pinned(_fit_layout(padded, result), "model", node.name)
        except InputError as error:
            faults.append(Fault(f"the model's Relayout op {node.name}: {error}"))
    return pins


def _fit_layout(layout: Layout, value: Value) -> Layout:
    """The layout with one entry for each of the tensor's dimensions. Raises if it does not fit."""
    if value.shape is None:
        if layout.axes:
            raise InputError(
                "its rank is not known, so it cannot be split; give the inputs' sizes with --shape"
            )
        return Layout()
    if any(dim_layout.groups > MAX_RUNS for dim_layout in layout.dims):
        raise InputError(f"a dimension can have at most {MAX_RUNS} groups")
    return layout.for_shape(dims.static(value.shape))
