"""The shardings that a JAX export states, and the tensors that they are for."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from dtx.analysis.analysis import Analysis
from dtx.ir import Node, Value
from dtx.ir.traversal import source
from dtx.rules import Trait, has
from dtx.sharding import Layout, Mesh
from dtx.sharding.exported import EXPORTED_SHARDING, ExportedSharding


def stated_layouts(
    analysis: Analysis,
    outputs: Sequence[Mapping[str, Value]],
    mesh: Mesh,
    reserved: Collection[str],
) -> dict[Value, Layout]:
    """Those that fit the mesh. If they split nothing there, they would only keep the default from doing so."""
    fitted = (
        (value, stated.layout(mesh, reserved)) for value, stated in _shardings(analysis, outputs)
    )
    layouts = {value: layout for value, layout in fitted if layout is not None}
    return layouts if any(layout.axes for layout in layouts.values()) else {}


def _shardings(
    analysis: Analysis, outputs: Sequence[Mapping[str, Value]]
) -> Iterator[tuple[Value, ExportedSharding]]:
    """That of a module's argument is for the input or variable behind it, and that of a result for its output."""

    def copies(value: Value) -> Iterator[Node]:
        while (node := value.producer) and node.is_copy:
            yield node
            value = node.inputs[0]

    for function, ends in zip(analysis.model.functions, outputs, strict=False):
        given: dict[Node, list[Value]] = {}
        for result, output in zip(function.graph.results, ends.values(), strict=True):
            for node in copies(result):
                given.setdefault(node, []).append(output)
        for node in (node for node in function.graph.walk() if EXPORTED_SHARDING in node.attrs):
            stated, first = node.attrs[EXPORTED_SHARDING], source(node.outputs[0])
            targets = node.outputs
            if stated.role == "result":
                targets = given.get(node, targets)
            elif stated.role == "argument" and first in function.graph.args:
                targets = [first]
            elif (
                stated.role == "argument"
                and first.producer
                and has(first.producer, Trait.READS_VARIABLE)
            ):
                targets = first.producer.inputs
            yield from ((value, stated) for value in targets if value.shape is not None)
