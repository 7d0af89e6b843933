"""Reducers and comparators, as the functions that TensorFlow's XLA ops take."""

import hashlib
from typing import Any

from dtx.ir import Graph
from dtx.ir.traversal import in_order
from dtx.tf import protos
from dtx.tf.ops.catalog import core_op
from dtx.tf.ops.registry import core_ops
from dtx.tf.serialize import write_node


def as_function(graph: Graph) -> Any | None:
    """It takes along the constants that it uses from outside. None if it needs more, or holds what XLA refuses there.

    Its name follows from its body, so that layers which are alike still share their compiled code.
    """
    values = in_order(graph.results, lambda value: value.producer.inputs if value.producer else ())
    nodes = list(dict.fromkeys(value.producer for value in values if value.producer))
    if any(
        node.regions or node.op not in core_ops() or core_op(node.op).stateful for node in nodes
    ):
        return None
    if any(value.producer is None and value not in graph.args for value in values):
        return None
    function, edges = protos.FunctionDef(), {arg: f"arg_{at}" for at, arg in enumerate(graph.args)}
    for arg, name in edges.items():
        function.signature.input_arg.add(name=name, type=arg.dtype.value)
    for at, node in enumerate(nodes):
        write_node(
            function.node_def.add(),
            f"node_{at}",
            node.op,
            map(edges.__getitem__, node.inputs),
            "",
            node.attrs,
        )
        labels = (label for label, _ in core_op(node.op).results(node.attrs))
        edges |= {
            value: f"node_{at}:{label}" for value, label in zip(node.outputs, labels, strict=True)
        }
    for at, result in enumerate(graph.results):
        function.signature.output_arg.add(name=f"result_{at}", type=result.dtype.value)
        function.ret[f"result_{at}"] = edges[result]
    digest = hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()
    function.signature.name = f"dtx_scalars_{digest[:24]}"
    return function
