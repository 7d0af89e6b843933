"""Adding ops to a graph, for a rewrite."""

from typing import Any

import numpy as np

from dtx.emit.opdefs import type_op
from dtx.ir import DType, Graph, Names, Node, Value


class Adder:
    """Adds ops before one that they serve, and names them `served/scope/Op`."""

    def __init__(self, graph: Graph, served: Node, scope: str) -> None:
        self._nodes, self._served, self._scope, self._names = graph.nodes, served, scope, Names()

    def __call__(self, op: str, *operands: Value, **attrs: Any) -> list[Value]:
        return self.node(
            op, list(operands), *type_op(op, [each.dtype for each in operands], attrs)
        ).outputs

    def node(
        self, op: str, operands: list[Value], attrs: dict[str, Any], dtypes: list[DType]
    ) -> Node:
        node = self._served.part(self._names.unique(f"{self._scope}/{op}"), op, operands, attrs)
        for dtype in dtypes:
            node.add_output(dtype)
        self._nodes.insert(self._nodes.index(self._served), node)
        return node

    def constant(self, numbers: int | list[int], dtype: DType = DType.int32) -> Value:
        array = np.array(numbers, dtype.numpy)
        (value,) = self.node("Const", [], {"value": array, "dtype": dtype}, [dtype]).outputs
        value.shape, value.constant = array.shape, array
        return value
