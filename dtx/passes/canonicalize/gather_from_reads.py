"""Look up rows in a plain read of a variable, if nothing ever changes that variable.

After one `ResourceGather`, TensorFlow copies the whole variable on every dense read. A tied
embedding, which is both gathered from and multiplied with, would be copied in each call.

    y = ResourceGather(table, ids)    ->    t = ReadVariableOp(table)
                                            y = GatherV2(t, ids, 0)
"""

from dtx.ir import DType, Effect, Function, Node
from dtx.ir.editing import Builder, mutate, read_node, replace_nodes
from dtx.passes.context import PassContext


def gather_from_reads(function: Function, context: PassContext) -> None:
    if function is context.model.initializer:  # It runs once.
        return

    def rewrite(node: Node) -> list[Node] | None:
        if node.op != "ResourceGather":
            return None
        table, indices = node.inputs
        batch_dims = node.attrs.get("batch_dims", 0)
        if not table.content_dtype or table in context.written or batch_dims < 0:
            return None

        read = read_node(f"{node.name}/read", table)
        builder = Builder(node)
        axis = builder.constant("axis", batch_dims)
        attrs = {
            "batch_dims": batch_dims,
            "Tparams": node.attrs["dtype"],
            "Tindices": node.attrs["Tindices"],
            "Taxis": DType.int32,
        }
        mutate(node, "GatherV2", [read.outputs[0], indices, axis], attrs)
        node.effect = Effect.NONE
        return [read, *builder.nodes, node]

    replace_nodes(function.graph, rewrite)
