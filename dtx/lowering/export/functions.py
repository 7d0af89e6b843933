"""Builds the FunctionDefs of the object graph, by hand or as copies of the linked graph's nodes.

Unlike an outlined function, each of these spans devices, and its nodes name their own.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dtx.emit import DeviceNode, Ref
from dtx.ir import DType, PartialShape
from dtx.ir.traversal import reachable
from dtx.lowering.tf_devices import HOST_DEVICE
from dtx.tf.function_defs import Edge, add_arguments, add_results, argument_name, result_names
from dtx.tf.ops.catalog import OpCatalog, OpInfo
from dtx.tf.serialize import FunctionName, write_node, write_shape


class TensorType(NamedTuple):
    dtype: DType
    shape: PartialShape


class Parameter(NamedTuple):
    """An argument of a copied function, and the tensors of the graph that it replaces."""

    type: TensorType
    replaces: Sequence[Ref]


class FunctionWriter:
    """Adds a stateful function to a library, and then its nodes, one by one."""

    def __init__(self, library: Any, name: str, arg_types: Sequence[TensorType] = ()) -> None:
        self.name = name
        self.proto = library.function.add()
        self.proto.signature.name = name
        self.proto.signature.is_stateful = True
        add_arguments(self.proto, [arg.dtype for arg in arg_types])
        self.args: list[Edge] = []
        for position, arg in enumerate(arg_types):
            shapes = self.proto.arg_attr[position].attr["_output_shapes"].list.shape
            write_shape(shapes.add(), arg.shape)
            self.args.append(Edge(arg.dtype, argument_name(position)))

    def add_node(self, name: str, op: str, inputs: Sequence[str], attrs: Mapping[str, Any]) -> None:
        """Adds a node on the host.

        If it had no device, TensorFlow would pass all that a call takes or returns through the
        first GPU.
        """
        write_node(self.proto.node_def.add(), name, op, inputs, HOST_DEVICE, attrs)

    def add_constant(self, name: str, value: Any, dtype: DType) -> Edge:
        self.add_node(name, "Const", [], {"dtype": dtype, "value": np.array(value, dtype.numpy)})
        return Edge(dtype, f"{name}:output:0")

    def add_call(
        self,
        name: str,
        callee: str,
        operands: Sequence[Edge],
        result_types: Sequence[DType] = (),
        after: Iterable[str] = (),
    ) -> list[Edge]:
        """Adds a call that runs once the nodes named in `after` have, and returns its results."""
        attrs = {
            "f": FunctionName(callee),
            "Tin": [operand.dtype for operand in operands],
            "Tout": list(result_types),
        }
        inputs = [*(operand.name for operand in operands), *(f"^{node}" for node in after)]
        self.add_node(name, "StatefulPartitionedCall", inputs, attrs)
        return [Edge(dtype, f"{name}:output:{slot}") for slot, dtype in enumerate(result_types)]

    def finish(self, results: Iterable[Edge], effects: Iterable[str] = ()) -> None:
        """Sets the results, and the names of the nodes that must run although none needs them."""
        add_results(self.proto, results)
        for position, node in enumerate(effects):
            name = f"effect_{position}"
            self.proto.signature.control_output.append(name)
            self.proto.control_ret[name] = node


class GraphFunctions:
    """Adds functions to the library of `graph`, the GraphDef that was written from `nodes`."""

    def __init__(self, graph: Any, nodes: Sequence[DeviceNode], catalog: OpCatalog) -> None:
        self._library = graph.library
        self._catalog = catalog
        self._node_defs = dict(zip(nodes, graph.node, strict=True))

    def declare(self, name: str, arg_types: Sequence[TensorType] = ()) -> FunctionWriter:
        """Adds an empty function."""
        return FunctionWriter(self._library, name, arg_types)

    def copy_subgraph(
        self,
        name: str,
        parameters: Sequence[Parameter] = (),
        results: Sequence[Ref] = (),
        effects: Sequence[DeviceNode] = (),
    ) -> None:
        """Adds a function with a copy of each node that leads to the results and the effects."""
        function = self.declare(name, [parameter.type for parameter in parameters])
        tensor_names: dict[Ref, str] = {}
        for parameter, arg in zip(parameters, function.args, strict=True):
            tensor_names |= dict.fromkeys(parameter.replaces, arg.name)

        def unreplaced_sources(node: DeviceNode) -> Iterator[DeviceNode]:
            yield from (ref.node for ref in node.inputs if ref not in tensor_names)
            yield from node.controls

        needed = reachable([*(ref.node for ref in results), *effects], unreplaced_sources)
        nodes = [node for node in self._node_defs if node in needed]

        # All results are named first, since a loop's back edge comes from a later node.
        for node in nodes:
            for slot, result in enumerate(result_names(node.name, self._op_of(node), node.attrs)):
                tensor_names.setdefault(Ref(node, slot), result)
        for node in nodes:
            copy = function.proto.node_def.add()
            copy.CopyFrom(self._node_defs[node])
            copy.input[: len(node.inputs)] = [tensor_names[ref] for ref in node.inputs]
            if "use_node_name_sharing" in self._op_of(node).defaults:
                # Otherwise the loader gives each function a table of its own.
                copy.attr["use_node_name_sharing"].b = True
        function.finish(
            results=[Edge(ref.dtype, tensor_names[ref]) for ref in results],
            effects=[node.name for node in effects],
        )

    def _op_of(self, node: DeviceNode) -> OpInfo:
        info = self._catalog.get(node.op)
        assert info is not None, f"the model was loaded without a definition of {node.op}"
        return info
