"""The type of a tensor that callers feed. TensorFlow holds them to the graph, whatever a signature says."""

from typing import Any

from dtx.ir import PartialShape, Value
from dtx.load.ordering import SIGNATURE, missing_edge
from dtx.tf.attributes import noted_shapes, read_dtype, read_shape
from dtx.tf.conventions import split_edge
from dtx.tf.ops.catalog import OpCatalog
from dtx.tf.signatures import Entry

_LAST_VAGUE_PRODUCER = (
    21  # up to this version, a placeholder whose shape is not fully known states an empty one
)


class Feeds:
    def __init__(self, meta_graph: Any) -> None:
        self._nodes = {node.name: node for node in meta_graph.graph_def.node}
        self._catalog = OpCatalog(meta_graph.meta_info_def.stripped_op_list)
        self._producer = meta_graph.graph_def.versions.producer

    def value(self, key: str, entry: Entry) -> Value:
        name, slot = split_edge(entry.tensor)
        try:
            node, at = self._nodes[name], int(slot or 0)
            info = self._catalog.get(node.op)
            dtype = info.results(info.attrs_of(node))[at][1] if info else read_dtype(entry.dtype)
        except (LookupError, TypeError, ValueError):
            raise missing_edge(SIGNATURE, entry.tensor) from None
        shape = next(iter(noted_shapes(node)[at:]), None)
        if node.op.startswith("Placeholder") and "shape" in node.attr:
            own = read_shape(node.attr["shape"].shape)
            is_vague = (
                own == () and node.op == "Placeholder" and self._producer <= _LAST_VAGUE_PRODUCER
            )
            shape = shape if is_vague else _narrowed(own, shape)
        stated = entry.shape or None  # Exporters write an empty shape for an unknown one too.
        return Value(key, dtype, declared=stated if shape is None else shape)


def _narrowed(shape: PartialShape, other: PartialShape) -> PartialShape:
    if shape is None or other is None or len(shape) != len(other):
        return other if shape is None else shape
    return tuple(
        second if first is None else first for first, second in zip(shape, other, strict=True)
    )
