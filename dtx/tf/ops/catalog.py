"""The definitions of ops: their results and default attributes."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from dtx.ir import DType
from dtx.tf.attributes import read_attr, read_dtype
from dtx.tf.ops import custom_ops
from dtx.tf.ops.registry import core_ops, installed_op


class OpInfo:
    def __init__(self, definition: Any) -> None:
        self.definition, self.stateful = definition, bool(definition.is_stateful)
        self.defaults = {
            a.name: read_attr(a.default_value)
            for a in definition.attr
            if a.HasField("default_value")
        }
        self.references = sum(
            arg.is_ref for arg in definition.input_arg
        )  # leading operands that are TF1 variables

    def attrs_of(self, node: Any) -> dict[str, Any]:
        """With the defaults, and without the notes that start with an underscore."""
        return self.defaults | {
            key: read_attr(attr) for key, attr in node.attr.items() if key[:1] != "_"
        }

    def check(self, attrs: dict[str, Any], operands: int) -> None:
        """Raises ValueError unless a node has all its attributes and the right number of operands."""
        if missing := [attr.name for attr in self.definition.attr if attr.name not in attrs]:
            raise ValueError(f"it lacks the attribute {missing[0]}")
        expected = sum(_length(arg, attrs) for arg in self.definition.input_arg)
        if operands != expected:
            raise ValueError(f"it has {operands} operands, not {expected}")

    def operands(self, attrs: Mapping[str, Any]) -> list[str]:
        """The name of each. Those of a list share one."""
        return [arg.name for arg in self.definition.input_arg for _ in range(_length(arg, attrs))]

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


def _length(arg: Any, attrs: Mapping[str, Any]) -> int:
    return (
        len(attrs[arg.type_list_attr]) if arg.type_list_attr else int(attrs.get(arg.number_attr, 1))
    )


class OpCatalog:
    """The installed definitions come first, since an export's own list lacks the attributes that were added later."""

    def __init__(self, exported: Any) -> None:
        self._exported = {definition.name: definition for definition in exported.op}
        self._known: dict[str, OpInfo | None] = {}

    def get(self, op: str) -> OpInfo | None:
        if op not in self._known:
            # Without a flag that registers it, a custom op can still be planned if the export defines it.
            exported = None if op in core_ops() else self._exported.get(op)
            definition = (
                exported
                if exported and not custom_ops.chosen().steps
                else installed_op(op) or exported
            )
            self._known[op] = definition and OpInfo(definition)
        return self._known[op]


@functools.cache
def core_op(op: str) -> OpInfo:
    return OpInfo(core_ops()[op])


def accepts(kernel: Any, attrs: Mapping[str, Any]) -> bool:
    """Whether a kernel is for a node with these attributes."""
    for constraint in kernel.constraint:
        value = (attrs if constraint.name in attrs else OpInfo(installed_op(kernel.op)).defaults)[
            constraint.name
        ]
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, DType):
                if item.value not in constraint.allowed_values.list.type:
                    return False
            elif item not in read_attr(constraint.allowed_values):
                return False
    return True


def strip_default_attrs(nodes: Iterable[Any]) -> None:
    """A runtime that is older than an attribute refuses a node that spells it out. Every loader fills defaults in."""

    @functools.cache
    def defaults(op: str) -> list[tuple[str, Any]]:
        listed = core_ops()[op].attr if op in core_ops() else ()
        return [
            (attr.name, attr.default_value) for attr in listed if attr.HasField("default_value")
        ]

    for node in nodes:
        for name, value in defaults(node.op):
            if node.attr.get(name) == value:
                del node.attr[name]
