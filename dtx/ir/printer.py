"""A graph as text, with a line for each node. Dumps and the tests of passes use it."""

from collections.abc import Iterable, Iterator

from dtx.ir.graph import Graph, Node, Value

_LONGEST_CONSTANT = 80  # characters


def graph_lines(graph: Graph, head: str = "graph") -> Iterator[str]:
    """The lines of a graph. A value is `name: dtype[shape]`, with `[*]` for an unknown rank."""
    yield f"{head}({_definitions(graph.args)})"
    for node in graph.nodes:
        yield f"  {_node_line(node)}"
        for position, region in enumerate(node.regions):
            for line in graph_lines(region, node.region_name(position)):
                yield f"    {line}"
    yield f"  return {_names(graph.results)}".rstrip()


def _node_line(node: Node) -> str:
    results = _definitions(node.outputs) or node.name
    line = f"{results} = {node.op}({_operands(node)})"
    if node.controls:
        line += f" after {', '.join(control.name for control in node.controls)}"
    # Some passes only set such a mark. All attributes would drown the rest.
    marks = [f"{key}={value}" for key, value in sorted(node.attrs.items()) if _is_shown(key, value)]
    if marks:
        line += f" {{{', '.join(marks)}}}"
    return line


def _is_shown(key: str, value: object) -> bool:
    return key.startswith("_") and isinstance(value, int)


def _operands(node: Node) -> str:
    constant = node.outputs[0].constant if node.is_constant else None
    if constant is None:
        return _names(node.inputs)
    # Enough elements to fill the line, without making text of a large tensor.
    shown = constant if constant.size <= _LONGEST_CONSTANT else constant.flat[:_LONGEST_CONSTANT]
    return str(shown.tolist())[:_LONGEST_CONSTANT]


def _definitions(values: Iterable[Value]) -> str:
    return ", ".join(map(repr, values))


def _names(values: Iterable[Value]) -> str:
    return ", ".join(value.name for value in values)
