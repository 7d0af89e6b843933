"""Parts of the linked graph, copied into FunctionDefs whose nodes keep their devices."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dtx.emit import DeviceNode, Ref
from dtx.ir import DType, PartialShape
from dtx.ir.traversal import reachable
from dtx.lowering.tf_devices import HOST_DEVICE
from dtx.tf.ops.catalog import OpCatalog
from dtx.tf.serialize import FunctionName, write_node, write_shape

Typed = tuple[DType, PartialShape]


class Copier:
    def __init__(self, graph: Any, nodes: Sequence[DeviceNode], catalog: OpCatalog) -> None:
        """`graph` is the GraphDef that was written from `nodes`."""
        self._library, self._catalog = graph.library, catalog
        self._definitions = dict(zip(nodes, graph.node, strict=True))

    def copy(
        self,
        name: str,
        args: Sequence[tuple[Typed, Sequence[Ref]]],
        results: Sequence[Ref],
        awaited: Sequence[DeviceNode] = (),
    ) -> None:
        """Add the function that leads to `results` and `awaited`. Each argument takes the place of some tensors."""
        function = self.declare(name, [typed for typed, _ in args])
        edges = {ref: f"arg_{at}" for at, (_, refs) in enumerate(args) for ref in refs}

        def sources(node: DeviceNode) -> Iterator[DeviceNode]:
            yield from (ref.node for ref in node.inputs if ref not in edges)
            yield from node.controls

        needed = reachable([*(ref.node for ref in results), *awaited], sources)
        nodes = [node for node in self._definitions if node in needed]
        for node in nodes:
            for slot, label in enumerate(self._labels(node)):
                edges.setdefault(Ref(node, slot), f"{node.name}:{label}")
        for node in nodes:
            copy = function.node_def.add()
            copy.CopyFrom(self._definitions[node])
            copy.input[: len(node.inputs)] = [edges[ref] for ref in node.inputs]
            if "use_node_name_sharing" in self._info(node).defaults:
                copy.attr[
                    "use_node_name_sharing"
                ].b = True  # Or the loader gives each function a table of its own.
        finish(
            function, [(ref.dtype, edges[ref]) for ref in results], [node.name for node in awaited]
        )

    def declare(self, name: str, args: Sequence[Typed]) -> Any:
        """Add an empty function, whose arguments are called arg_0, arg_1 and so on."""
        function = self._library.function.add()
        function.signature.name, function.signature.is_stateful = name, True
        for at, (dtype, shape) in enumerate(args):
            function.signature.input_arg.add(name=f"arg_{at}", type=dtype.value)
            write_shape(function.arg_attr[at].attr["_output_shapes"].list.shape.add(), shape)
        return function

    def _info(self, node: DeviceNode) -> Any:
        info = self._catalog.get(node.op)
        assert info is not None, f"the model was loaded without a definition of {node.op}"
        return info

    def _labels(self, node: DeviceNode) -> list[str]:
        info = self._info(node)
        return [label for label, _ in info.results(info.defaults | node.attrs)]


def add_node(
    function: Any, name: str, op: str, inputs: Sequence[str], attrs: Mapping[str, Any]
) -> None:
    """On the host. Left to itself, TensorFlow would pass all that a call takes or returns through the first GPU."""
    write_node(function.node_def.add(), name, op, inputs, HOST_DEVICE, attrs)


def add_call(
    function: Any,
    name: str,
    callee: str,
    operands: Sequence[tuple[DType, str]],
    dtypes: Sequence[DType],
    after: str = "",
) -> None:
    attrs = {
        "f": FunctionName(callee),
        "Tin": [dtype for dtype, _ in operands],
        "Tout": list(dtypes),
    }
    inputs = [*(edge for _, edge in operands), *([f"^{after}"] if after else [])]
    add_node(function, name, "StatefulPartitionedCall", inputs, attrs)


def finish(
    function: Any, results: Sequence[tuple[DType, str]], awaited: Sequence[str] = ()
) -> None:
    for at, (dtype, edge) in enumerate(results):
        function.signature.output_arg.add(name=f"result_{at}", type=dtype.value)
        function.ret[f"result_{at}"] = edge
    for at, node in enumerate(awaited):
        function.signature.control_output.append(f"effect_{at}")
        function.control_ret[f"effect_{at}"] = node
