"""Queries on a GraphDef: which nodes and functions a fetch runs, and whether they are safe."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from dtx.errors import InputError, ModelError
from dtx.ir.traversal import reachable
from dtx.tf import protos
from dtx.tf.attributes import read_tensor
from dtx.tf.conventions import HANDLE_OP, VARIABLE_OPS, split_edge

# For each effect outside the process, a pattern for the ops that have it.
_UNSAFE_OPS = {
    "calls Python": r"PyFunc|PyFuncStateless|EagerPyFunc",
    "writes files": (
        r"WriteFile|Save|SaveSlices|SaveV2|MergeV2Checkpoints"
        r"|CreateSummary\w+Writer|Write\w*Summary|ImportEvent"
        r"|(Experimental)?DatasetToTFRecord"
        r"|(Cache|Save|Snapshot\w*|DistributedSave)Dataset\w*|DistributedSave"
        r"|Debug(Identity|NanCount|NumericSummary)\w*|FileSystemSetConfiguration"
    ),
    "opens connections": r"(Try)?Rpc\w*|DataServiceDataset\w*|RegisterDataset\w*",
    "runs a graph that dtx cannot inspect": r"DatasetFromGraph",
    "ends the process": r"Abort",
}
_CONSOLE_STREAMS = re.compile(rb"|stdout|stderr|log\(\w+\)")


def all_nodes(graph: Any) -> Iterator[Any]:
    """The nodes of a graph and of its functions."""
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def functions_by_name(graph: Any) -> dict[str, Any]:
    """The FunctionDefs in a graph's library."""
    return {function.signature.name: function for function in graph.library.function}


def constant_value(node: Any) -> NDArray[Any] | None:
    """The value of a Const node. None for any other node."""
    return read_tensor(node.attr["value"].tensor) if node.op == "Const" else None


def listed_strings(graph: Any) -> Iterator[Any]:
    """Yields the strings of each constant that is not a scalar, apart from checkpoint keys."""
    nodes = list(all_nodes(graph))
    restore_operands: set[str] = set()
    for node in nodes:
        if node.op.startswith("Restore"):
            restore_operands.update(split_edge(edge)[0] for edge in node.input)
    for node in nodes:
        if node.op == "Const" and node.name not in restore_operands:
            tensor = node.attr["value"].tensor
            if tensor.tensor_shape.dim:
                yield tensor.string_val


def redirect_paths(graph: Any, old: Path, new: Path) -> None:
    """Makes the constants that name a file in the folder `old` name that file in `new`."""
    prefix = bytes(old)
    for node in all_nodes(graph):
        if node.op == "Const":
            strings = node.attr["value"].tensor.string_val
            if len(strings) == 1 and strings[0].startswith(prefix):
                strings[0] = bytes(new) + strings[0].removeprefix(prefix)


def restored_keys(graph: Any) -> dict[str, bytes]:
    """The checkpoint key from which each variable of an expanded model is restored."""
    nodes = {node.name: node for node in graph.node}
    library = functions_by_name(graph)
    keys = {}
    for node in graph.node:
        for handle, value in _assignments(node, library):
            producer_name, slot = split_edge(value)
            producer = nodes.get(producer_name)
            if producer is not None and producer.op == "RestoreV2":
                key_list = nodes[producer.input[1]].attr["value"].tensor.string_val
                keys[handle] = key_list[int(slot or 0)]
    return keys


def _assignments(node: Any, library: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields the handle and the value of each assignment by a node, or by the function it calls.

    Both are named as in the graph around the node.
    """
    if node.op == "AssignVariableOp":
        yield node.input[0], node.input[1]
        return
    if "f" not in node.attr or node.attr["f"].func.name not in library:
        return
    function = library[node.attr["f"].func.name]
    arg_names = [arg.name for arg in function.signature.input_arg]
    operands = dict(zip(arg_names, node.input, strict=False))
    # A function has its own copies of the handles. The shared name of a copy ends with the name
    # of the graph's handle, less the device.
    handle_names = {
        inner.name: inner.attr["shared_name"].s.decode().split("/", 2)[-1]
        for inner in function.node_def
        if inner.op == HANDLE_OP
    }
    device = node.name.partition("/")[0]
    for inner in function.node_def:
        if inner.op == "AssignVariableOp":
            handle, value = inner.input[:2]
            yield f"{device}/{handle_names.get(split_edge(handle)[0])}", operands.get(value, "")


class Dependencies:
    """Finds what a fetch needs, by data and control edges, and from each Recv to its Send.

    The `roots` of each method are the names of the tensors or ops that are fetched.
    """

    def __init__(self, graph: Any, origin: Path) -> None:
        """`origin` is the path that error messages give for the graph."""
        self._graph = graph
        self._origin = origin
        self.nodes = {node.name: node for node in graph.node}
        self.variables = {node.name for node in graph.node if node.op in VARIABLE_OPS}
        self._senders = {
            node.attr["tensor_name"].s: node.name for node in graph.node if node.op == "Send"
        }
        self._functions = functions_by_name(graph)

    def needed_nodes(self, roots: Iterable[str]) -> set[str]:
        """The names of the nodes that run."""
        return reachable((split_edge(root)[0] for root in roots), self._predecessors)

    def _predecessors(self, name: str) -> Iterator[str]:
        node = self.nodes.get(name)
        if node is None:
            raise ModelError(f"{self._origin} is damaged: it has no node {name!r}")
        for edge in node.input:
            yield split_edge(edge)[0]
        if node.op == "Recv":
            sender = self._senders.get(node.attr["tensor_name"].s)
            if sender is None:
                raise ModelError(
                    f"{self._origin} is damaged: nothing sends what {name!r} waits for"
                )
            yield sender

    def needed_sends(self, roots: Iterable[str]) -> list[str]:
        """The Send ops that must be run along with the roots, since no edge leads to them."""
        if not self._senders:
            return []
        return sorted(name for name in self.needed_nodes(roots) if self.nodes[name].op == "Send")

    def pruned(self, roots: Iterable[str], functions: Iterable[str] = ()) -> Any:
        """A new GraphDef with only what the roots, and the functions of these names, need."""
        reached = self.needed_nodes(roots)
        graph = protos.GraphDef(versions=self._graph.versions)
        graph.node.extend(node for name, node in self.nodes.items() if name in reached)
        for node in graph.node:
            node.attr.pop("_class", None)  # This colocation may name a node that is gone.

        gradients = {entry.function_name: entry for entry in self._graph.library.gradient}
        callees = [*functions, *_possible_callees(graph.node)]
        called = called_functions(self._functions, callees, gradients)
        graph.library.function.extend(
            function for name, function in self._functions.items() if name in called
        )
        graph.library.gradient.extend(entry for name, entry in gradients.items() if name in called)
        return graph


def called_functions(
    library: Mapping[str, Any], names: Iterable[str], gradients: Mapping[str, Any] | None = None
) -> set[str]:
    """Those of `names` that are in the library, and all functions that they call in turn.

    `gradients` holds GradientDefs by function name. A function's gradient counts as called.
    """

    def callees(name: str) -> Iterator[str]:
        if name in library:
            yield from _possible_callees(library[name].node_def)
            if gradients and name in gradients:
                yield gradients[name].gradient_func

    return reachable(names, callees) & library.keys()


def functions_of(nodes: Iterable[Any], library: Mapping[str, Any]) -> set[str]:
    """The names of the functions that these NodeDefs call, directly or not."""
    return called_functions(library, _possible_callees(nodes))


def _possible_callees(nodes: Iterable[Any]) -> Iterator[str]:
    """Yields every name by which these nodes could call a function: their ops and attributes."""
    for node in nodes:
        yield node.op
        attrs = list(node.attr.values())
        while attrs:
            attr = attrs.pop()
            functions = [attr.func] if attr.HasField("func") else attr.list.func
            for function in functions:
                yield function.name
                attrs.extend(function.attr.values())


def refuse_unsafe_ops(graph: Any, origin: Path) -> None:
    """Raises InputError if running the graph could have effects outside the process."""
    first_of_op: dict[str, Any] = {}
    for node in all_nodes(graph):
        if not _prints_to_console(node):
            first_of_op.setdefault(node.op, node)
    findings = []
    for op, node in first_of_op.items():
        # A PrintV2 that does not print to the console writes to a file.
        acts_as = "WriteFile" if op == "PrintV2" else op
        for effect, pattern in _UNSAFE_OPS.items():
            if re.fullmatch(pattern, acts_as):
                findings.append(f"{node.name} ({op}) {effect}")
    if findings:
        message = f"{origin} was not run. If you trust it, pass --allow-unsafe-ops."
        raise InputError(message, *findings)


def _prints_to_console(node: Any) -> bool:
    if node.op != "PrintV2":
        return False
    stream = node.attr.get("output_stream")
    if stream is None:
        return True
    return stream.HasField("s") and _CONSOLE_STREAMS.fullmatch(stream.s) is not None
