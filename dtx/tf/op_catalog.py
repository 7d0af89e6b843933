"""The definitions of ops: their results and default attributes."""

from typing import Any

from dtx.ir import DType
from dtx.tf.attributes import read_attr, read_dtype
from dtx.tf.registry import installed_ops

_TENSORFLOW_2_8 = 987  # as a GraphDef's producer


class OpInfo:
    def __init__(self, definition: Any) -> None:
        self.definition, self.stateful = definition, bool(definition.is_stateful)
        self.defaults = {a.name: read_attr(a.default_value) for a in definition.attr if a.HasField("default_value")}
        self.references = sum(arg.is_ref for arg in definition.input_arg)  # leading operands that are TF1 variables

    def check(self, attrs: dict[str, Any], operands: int) -> None:
        """Raises ValueError unless a node has all its attributes and the right number of operands."""
        if missing := [attr.name for attr in self.definition.attr if attr.name not in attrs]:
            raise ValueError(f"it lacks the attribute {missing[0]}")
        expected = sum(
            len(attrs[arg.type_list_attr]) if arg.type_list_attr else attrs[arg.number_attr] if arg.number_attr else 1
            for arg in self.definition.input_arg
        )
        if operands != expected:
            raise ValueError(f"it has {operands} operands, not {expected}")

    def results(self, attrs: dict[str, Any]) -> list[tuple[str, DType]]:
        """The type of each result, with the name by which a function body refers to it."""
        found: list[tuple[str, DType]] = []
        for arg in self.definition.output_arg:
            if arg.type_list_attr:
                dtypes = attrs[arg.type_list_attr]
            else:
                dtype = attrs[arg.type_attr] if arg.type_attr else read_dtype(arg.type)
                dtypes = [dtype] * (attrs[arg.number_attr] if arg.number_attr else 1)
            found += [(f"{arg.name}:{at}", dtype) for at, dtype in enumerate(dtypes)]
        return found


class OpCatalog:
    """Looks in the export's own list first. That list omits the ops of loop bodies, and a GraphDef has none.

    An old export's list lacks attributes that rules read, so there the installed definitions come first.
    """

    def __init__(self, exported: Any, producer: int = 0) -> None:
        self._is_old = producer < _TENSORFLOW_2_8
        self._exported = {definition.name: definition for definition in exported.op}
        self._known: dict[str, OpInfo | None] = {}

    def get(self, op: str) -> OpInfo | None:
        if op not in self._known:
            exported = self._exported.get(op)
            definition = exported if exported and not self._is_old else installed_ops().get(op, exported)
            self._known[op] = definition and OpInfo(definition)
        return self._known[op]
