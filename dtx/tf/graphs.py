"""What of a GraphDef runs, and whether it is safe to."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dtx.errors import InputError, ModelError
from dtx.ir.traversal import reachable
from dtx.tf import protos
from dtx.tf.conventions import HANDLE_OP, VARIABLE_OPS, split_edge

_UNSAFE = {
    "calls Python": r"PyFunc|PyFuncStateless|EagerPyFunc",
    "writes files": (
        r"WriteFile|Save|SaveSlices|SaveV2|MergeV2Checkpoints|CreateSummary\w+Writer|Write\w*Summary|ImportEvent"
        r"|(Experimental)?DatasetToTFRecord|(Cache|Save|Snapshot\w*|DistributedSave)Dataset\w*|DistributedSave"
        r"|Debug(Identity|NanCount|NumericSummary)\w*|FileSystemSetConfiguration"
    ),
    "opens connections": r"(Try)?Rpc\w*|DataServiceDataset\w*|RegisterDataset\w*",
    "runs a graph that dtx cannot inspect": r"DatasetFromGraph",
    "ends the process": r"Abort",
}
_HARMLESS_STREAMS = re.compile(rb"|stdout|stderr|log\(\w+\)")


def all_nodes(graph: Any) -> Iterator[Any]:
    """The nodes of a graph and of its functions."""
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def listed_strings(graph: Any) -> Iterator[Any]:
    """The elements of each constant that is a list of strings, other than a checkpoint's keys."""
    nodes = list(all_nodes(graph))
    keys = {
        split_edge(edge)[0]
        for node in nodes
        if node.op.startswith("Restore")
        for edge in node.input
    }
    constants = (
        node.attr["value"].tensor for node in nodes if node.op == "Const" and node.name not in keys
    )
    return (tensor.string_val for tensor in constants if tensor.tensor_shape.dim)


def restored_keys(graph: Any) -> dict[str, bytes]:
    """The checkpoint key from which each variable of an expanded model is restored."""
    nodes, keys = {node.name: node for node in graph.node}, {}
    library = {function.signature.name: function for function in graph.library.function}

    def assignments(node: Any) -> Iterator[tuple[str, str]]:
        """A function has copies of the handles. Their shared names end as the names of the graph's own do."""
        if node.op == "AssignVariableOp":
            yield node.input[0], node.input[1]
        elif "f" in node.attr and (function := library.get(node.attr["f"].func.name)):
            operands = dict(
                zip((arg.name for arg in function.signature.input_arg), node.input, strict=False)
            )
            handles = (each for each in function.node_def if each.op == HANDLE_OP)
            names = {
                each.name: each.attr["shared_name"].s.decode().split("/", 2)[-1] for each in handles
            }
            device = node.name.partition("/")[0]
            for handle, value in (
                each.input[:2] for each in function.node_def if each.op == "AssignVariableOp"
            ):
                yield f"{device}/{names.get(split_edge(handle)[0])}", operands.get(value, "")

    for handle, value in (pair for node in graph.node for pair in assignments(node)):
        name, slot = split_edge(value)
        if name in nodes and nodes[name].op == "RestoreV2":
            keys[handle] = (
                nodes[nodes[name].input[1]].attr["value"].tensor.string_val[int(slot or 0)]
            )
    return keys


class Dependencies:
    """Follows data and control edges backward, and from each Recv to its Send."""

    def __init__(self, graph: Any, origin: Path) -> None:
        self._graph = graph
        self._origin = origin
        self.nodes = {node.name: node for node in graph.node}
        self.variables = {node.name for node in graph.node if node.op in VARIABLE_OPS}
        self._sends = {
            node.attr["tensor_name"].s: node.name for node in graph.node if node.op == "Send"
        }
        self._functions = {function.signature.name: function for function in graph.library.function}

    def reach(self, roots: Iterable[str]) -> set[str]:
        """The names of the nodes that run when these tensors or ops are asked for."""
        return reachable((split_edge(root)[0] for root in roots), self._awaited)

    def _awaited(self, name: str) -> Iterator[str]:
        if (node := self.nodes.get(name)) is None:
            raise ModelError(f"{self._origin} is damaged: it has no node {name!r}")
        yield from (split_edge(edge)[0] for edge in node.input)
        if node.op == "Recv":
            if node.attr["tensor_name"].s not in self._sends:
                raise ModelError(
                    f"{self._origin} is damaged: nothing sends what {name!r} waits for"
                )
            yield self._sends[node.attr["tensor_name"].s]

    def sends(self, roots: Iterable[str]) -> list[str]:
        """The Send ops that must run in the same step as these tensors or ops."""
        return (
            sorted(name for name in self.reach(roots) if self.nodes[name].op == "Send")
            if self._sends
            else []
        )

    def pruned(self, roots: Iterable[str], functions: Iterable[str] = ()) -> Any:
        """A graph of only what these tensors, ops and functions need."""
        reached = self.reach(roots)
        graph = protos.GraphDef(versions=self._graph.versions)
        graph.node.extend(node for name, node in self.nodes.items() if name in reached)
        for node in graph.node:
            node.attr.pop("_class", None)  # it may name a node that is gone
        gradients = {entry.function_name: entry for entry in self._graph.library.gradient}
        mentioned = [*functions, *(name for node in graph.node for name in _mentioned(node))]
        called = called_functions(self._functions, mentioned, gradients)
        graph.library.function.extend(
            function for name, function in self._functions.items() if name in called
        )
        graph.library.gradient.extend(entry for name, entry in gradients.items() if name in called)
        return graph


def called_functions(
    library: Mapping[str, Any], names: Iterable[str], gradients: Any = ()
) -> set[str]:
    """Those of the library that these names lead to."""

    def callees(name: str) -> Iterator[str]:
        if name in library:
            yield from (callee for node in library[name].node_def for callee in _mentioned(node))
            yield from [gradients[name].gradient_func] if name in gradients else []

    return reachable(names, callees) & library.keys()


def functions_of(nodes: Iterable[Any], library: Mapping[str, Any]) -> set[str]:
    return called_functions(library, (name for node in nodes for name in _mentioned(node)))


def _mentioned(node: Any) -> Iterator[str]:
    """Every name by which a node could call a function."""
    yield node.op
    pending = list(node.attr.values())
    while pending:
        value = pending.pop()
        for function in [value.func] if value.HasField("func") else value.list.func:
            yield function.name
            pending.extend(function.attr.values())


def refuse_unsafe_ops(graph: Any, origin: Path) -> None:
    """Raise InputError if running the graph could reach outside the process."""
    examples: dict[str, Any] = {}
    for node in all_nodes(graph):
        if node.op != "PrintV2" or not _prints_to_console(node):
            examples.setdefault(node.op, node)
    found = [
        f"{node.name} ({op}) {effect}"
        for op, node in examples.items()
        for effect, pattern in _UNSAFE.items()
        if re.fullmatch(pattern, "WriteFile" if op == "PrintV2" else op)
    ]
    if found:
        raise InputError(f"{origin} was not run. If you trust it, pass --allow-unsafe-ops.", *found)


def _prints_to_console(node: Any) -> bool:
    stream = node.attr.get("output_stream")
    return stream is None or (
        stream.HasField("s") and _HARMLESS_STREAMS.fullmatch(stream.s) is not None
    )
