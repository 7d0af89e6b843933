"""A graph as text, with a line for each node."""

from collections.abc import Iterable, Iterator

from dtx.ir.graph import Graph, Value


def graph_lines(graph: Graph, head: str = "graph") -> Iterator[str]:
    yield f"{head}({', '.join(map(repr, graph.args))})"
    for node in graph.nodes:
        known = [
            value.constant.tolist()
            for value in node.outputs
            if node.is_constant and value.constant is not None
        ]
        operands = str(known[0])[:80] if known else _names(node.inputs)
        after = (
            f" after {', '.join(control.name for control in node.controls)}"
            if node.controls
            else ""
        )
        yield f"  {', '.join(map(repr, node.outputs)) or node.name} = {node.op}({operands}){after}"
        for at, region in enumerate(node.regions):
            yield from (f"    {line}" for line in graph_lines(region, node.region_name(at)))
    yield f"  return {_names(graph.results)}".rstrip()


def _names(values: Iterable[Value]) -> str:
    return ", ".join(value.name for value in values)
