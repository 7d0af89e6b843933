"""Turns the sharding annotations of a JAX export into layouts for the annotated tensors."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from dtx.analysis.analysis import Analysis
from dtx.ir import Function, Node, Value
from dtx.ir.traversal import source
from dtx.rules import Trait, has
from dtx.sharding import Layout, Mesh
from dtx.sharding.exported import EXPORTED_SHARDING, ExportedSharding


def exported_layouts(
    analysis: Analysis,
    outputs: Sequence[Mapping[str, Value]],
    mesh: Mesh,
    reserved_axes: Collection[str],
) -> dict[Value, Layout]:
    """The layouts of the annotations that fit the mesh.

    If none of them splits anything, all are ignored: they would only turn off the default of data
    parallelism.
    """
    layouts = {}
    # `outputs` may have one more entry, for the initializer.
    for function, function_outputs in zip(analysis.model.functions, outputs, strict=False):
        for value, annotation in _annotations(function, function_outputs):
            layout = annotation.layout(mesh, reserved_axes)
            if layout is not None:
                layouts[value] = layout
    return layouts if any(layout.axes for layout in layouts.values()) else {}


def _annotations(
    function: Function, outputs: Mapping[str, Value]
) -> Iterator[tuple[Value, ExportedSharding]]:
    """Each annotated tensor of known rank, with its annotation."""
    outputs_of_copy: dict[Node, list[Value]] = defaultdict(list)
    for result, output in zip(function.graph.results, outputs.values(), strict=True):
        for node in _copies_leading_to(result):
            outputs_of_copy[node].append(output)
    for node in function.graph.walk():
        if EXPORTED_SHARDING in node.attrs:
            for value in _annotated_values(node, function, outputs_of_copy):
                if value.shape is not None:
                    yield value, node.attrs[EXPORTED_SHARDING]


def _annotated_values(
    node: Node, function: Function, outputs_of_copy: Mapping[Node, list[Value]]
) -> Sequence[Value]:
    """The tensors that a node's annotation applies to.

    That of a StableHLO module's result applies to the function's outputs that return the result.
    That of a module's argument applies to the input or the variable that is passed for it.
    """
    role = node.attrs[EXPORTED_SHARDING].role
    if role == "result":
        return outputs_of_copy.get(node, node.outputs)
    if role == "argument":
        passed = source(node.outputs[0])
        if passed in function.graph.args:
            return [passed]
        if passed.producer and has(passed.producer, Trait.READS_VARIABLE):
            return passed.producer.inputs
    return node.outputs


def _copies_leading_to(value: Value) -> Iterator[Node]:
    """The chain of Identity-like ops that ends in this value, from the last to the first."""
    while value.producer and value.producer.is_copy:
        yield value.producer
        value = value.producer.inputs[0]
