"""A Builder for passes that add many ops, which spares them the names and the type attributes."""

from typing import Any

from dtx.emit.opdefs import type_op
from dtx.ir import DType, Names, Node, Value
from dtx.ir.editing import Builder


class TypedBuilder(Builder):
    """Names each node `origin/scope/Op`, and infers attributes such as `T` from its operands.

    It knows the ops that `emit/opdefs.py` lists.
    """

    def __init__(self, origin: Node, scope: str) -> None:
        super().__init__(origin)
        self._scope = scope
        self._names = Names()

    def name_for(self, op: str) -> str:
        return self._names.unique(f"{self._scope}/{op}")

    def results(self, op: str, *operands: Value, **attrs: Any) -> list[Value]:
        """Add an op, and return its results."""
        typed_attrs, result_types = type_op(op, [value.dtype for value in operands], attrs)
        return self.node(self.name_for(op), op, operands, typed_attrs, *result_types).outputs

    def op(self, op: str, *operands: Value, **attrs: Any) -> Value:
        """Add an op that has one result, and return that."""
        (result,) = self.results(op, *operands, **attrs)
        return result

    def literal(self, numbers: int | list[int], dtype: DType = DType.int32) -> Value:
        """Add a constant scalar or vector."""
        return self.constant(self.name_for("Const"), numbers, dtype)
