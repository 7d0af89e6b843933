"""Reads op definitions: operands, results, default attributes, and the types that kernels take."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dtx.ir import DType
from dtx.tf.attributes import read_attr, read_dtype
from dtx.tf.ops import custom_ops
from dtx.tf.ops.registry import core_ops, installed_op, is_core


class OpResult(NamedTuple):
    """One result of a node."""

    label: str  # how a function body refers to it after the node's name, as "output:0"
    dtype: DType


class OpInfo:
    """What an OpDef says about the nodes of its op."""

    def __init__(self, definition: Any) -> None:
        self.definition = definition
        self.stateful = bool(definition.is_stateful)
        self.defaults = {
            attr.name: read_attr(attr.default_value)
            for attr in definition.attr
            if attr.HasField("default_value")
        }
        # How many of the leading operands are TF1 reference variables.
        self.reference_count = len([arg for arg in definition.input_arg if arg.is_ref])

    def attrs_of(self, node: Any) -> dict[str, Any]:
        """A NodeDef's attributes, with defaults filled in and without the private `_` ones."""
        given = {key: read_attr(attr) for key, attr in node.attr.items() if not key.startswith("_")}
        return self.defaults | given

    def check(self, attrs: dict[str, Any], operand_count: int) -> None:
        """Raises ValueError if a node lacks an attribute, or has the wrong number of operands."""
        for attr in self.definition.attr:
            if attr.name not in attrs:
                raise ValueError(f"it lacks the attribute {attr.name}")
        expected = sum(_tensor_count(arg, attrs) for arg in self.definition.input_arg)
        if operand_count != expected:
            raise ValueError(f"it has {operand_count} operands, not {expected}")

    def operand_names(self, attrs: Mapping[str, Any]) -> list[str]:
        """The name of each operand. The tensors of a list argument all have its name."""
        names = []
        for arg in self.definition.input_arg:
            names += [arg.name] * _tensor_count(arg, attrs)
        return names

    def results(self, attrs: dict[str, Any]) -> list[OpResult]:
        """The results of a node with these attributes, which must include the defaults."""
        results = []
        for arg in self.definition.output_arg:
            for index, dtype in enumerate(_tensor_types(arg, attrs)):
                results.append(OpResult(f"{arg.name}:{index}", dtype))
        return results


def _tensor_count(arg: Any, attrs: Mapping[str, Any]) -> int:
    """How many tensors an argument of an OpDef stands for."""
    if arg.type_list_attr:
        return len(attrs[arg.type_list_attr])
    return int(attrs.get(arg.number_attr, 1))


def _tensor_types(arg: Any, attrs: Mapping[str, Any]) -> list[DType]:
    """The type of each tensor that an argument of an OpDef stands for."""
    if arg.type_list_attr:
        return list(attrs[arg.type_list_attr])
    dtype = attrs[arg.type_attr] if arg.type_attr else read_dtype(arg.type)
    count: int = attrs[arg.number_attr] if arg.number_attr else 1
    return [dtype] * count


class OpCatalog:
    """The op definitions for one model: those that are installed, or else the model's own.

    Installed ones come first, since a model's list lacks the attributes that were added later.
    """

    def __init__(self, exported: Any) -> None:
        """`exported` is the OpList that came with the model."""
        self._exported = {definition.name: definition for definition in exported.op}
        self._known: dict[str, OpInfo | None] = {}

    def get(self, op: str) -> OpInfo | None:
        if op not in self._known:
            definition = self._find_definition(op)
            self._known[op] = None if definition is None else OpInfo(definition)
        return self._known[op]

    def _find_definition(self, op: str) -> Any | None:
        exported = None if is_core(op) else self._exported.get(op)
        # A custom op that no flag registers can still be planned, if the model defines it.
        if exported is not None and custom_ops.chosen().is_empty:
            return exported
        return installed_op(op) or exported


@functools.cache
def core_op(op: str) -> OpInfo:
    """The definition of an op in TensorFlow's C library. Raises KeyError for any other."""
    return OpInfo(core_ops()[op])


def kernel_accepts(kernel: Any, attrs: Mapping[str, Any]) -> bool:
    """Whether a node with these attributes meets all constraints of a KernelDef."""
    for constraint in kernel.constraint:
        if constraint.name in attrs:
            value = attrs[constraint.name]
        else:
            value = OpInfo(installed_op(kernel.op)).defaults[constraint.name]
        items = value if isinstance(value, list) else [value]
        if not all(_is_allowed(item, constraint.allowed_values) for item in items):
            return False
    return True


def _is_allowed(item: object, allowed_values: Any) -> bool:
    if isinstance(item, DType):  # Compared by number, since the list may have types that dtx lacks.
        return item.value in allowed_values.list.type
    return item in read_attr(allowed_values)


def strip_default_attrs(nodes: Iterable[Any]) -> None:
    """Removes the attributes that have their default values from these NodeDefs.

    A runtime that is older than an attribute rejects a node that has it, and every loader fills
    the defaults in again.
    """

    @functools.cache
    def defaults(op: str) -> dict[str, Any]:
        if not is_core(op):
            return {}
        attrs = core_ops()[op].attr
        return {attr.name: attr.default_value for attr in attrs if attr.HasField("default_value")}

    for node in nodes:
        for name, default in defaults(node.op).items():
            if node.attr.get(name) == default:
                del node.attr[name]
