"""TODO"""

import numpy as np

from dtx.ir import DType, Effect, Function, constant_node
from dtx.ir.editing import read_node
from dtx.passes.context import PassContext


def gather_from_reads(function: Function, context: PassContext) -> None:
    """Look up rows in a plain read of a variable that nothing changes.

    After one ResourceGather, TensorFlow copies a variable on every read, as a tied embedding's in each call.
    """
    graph = function.graph
    top, written = graph, context.written
    if function is context.model.initializer:
        return
    for graph in top.graphs():
        nodes = []
        for node in graph.nodes:
            batch = node.attrs.get("batch_dims", 0)
            if (
                node.op == "ResourceGather"
                and node.inputs[0].held
                and node.inputs[0] not in written
                and batch >= 0
            ):
                nodes.append(read := read_node(f"{node.name}/read", node.inputs[0]))
                nodes.append(
                    axis := constant_node(
                        f"{node.name}/axis", np.array(batch, np.int32), DType.int32
                    )
                )
                node.op, node.effect, node.inputs = (
                    "GatherV2",
                    Effect.NONE,
                    [*read.outputs, node.inputs[1], *axis.outputs],
                )
                types = {
                    "Tparams": node.attrs["dtype"],
                    "Tindices": node.attrs["Tindices"],
                    "Taxis": DType.int32,
                }
                node.attrs = {"batch_dims": batch, **types}
            nodes.append(node)
        graph.nodes = nodes
