"""Recognising what a module's tensors are: constants, and the several ops that JAX writes for one of TensorFlow's."""

from typing import Any, TypeAlias

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from numpy.typing import NDArray

from dtx.ir import FLOATS, DType
from dtx.load.stablehlo.reading import Op, Tensor

# An op's kind and its operands; a name, which stands for one tensor throughout; or a constant's number.
Pattern: TypeAlias = tuple[Any, ...] | str | int
BROADCASTS = ("broadcast_in_dim", "dynamic_broadcast_in_dim")

_QUOTIENT, _REST = ("divide", "a", "b"), ("remainder", "a", "b")
_ROUNDED_UP = ("and", ("NE", ("sign", "a"), ("sign", "b")), ("NE", _REST, 0))
FLOOR_DIVIDE = ("select", _ROUNDED_UP, ("subtract", _QUOTIENT, 1), _QUOTIENT)
_OF_OTHER_SIGN = ("and", ("NE", ("LT", _REST, 0), ("LT", "b", 0)), ("NE", _REST, 0))
FLOOR_REMAINDER = ("select", _OF_OTHER_SIGN, ("add", _REST, "b"), _REST)
_UNLESS_ZERO = ("select", ("EQ", "b", 0), 1, "b")


def _dense(op: Op) -> Any:
    """The bindings have no class for complex elements, and give narrow ones only packed."""
    attr = (
        None if op.results[0].is_narrow or "complex" in op.results[0].held_as else op.attr("value")
    )
    return attr if isinstance(attr, ir.DenseElementsAttr) else None


def elements_of(op: Op) -> NDArray[Any] | None:
    """Those of a constant; one, if all are alike. None where the bindings do not hand them over."""
    dtype, shape = op.results[0].dtype, [size or 0 for size in op.results[0].shape]
    if (attr := _dense(op)) is None:
        return None
    if attr.is_splat and dtype in FLOATS:
        return np.array(attr.get_splat_value().value, dtype.numpy)
    if dtype.numpy.isbuiltin == 1:
        array = np.asarray(memoryview(attr), dtype.numpy)
        return np.array(array.flat[0] if attr.is_splat else array)
    # Of a type that NumPy itself lacks, MLIR gives the bytes only as it prints a large constant: in hexadecimal.
    digits = str(attr).partition('"0x')[2].partition('"')[0]
    return np.frombuffer(bytes.fromhex(digits), dtype.numpy).reshape(shape) if digits else None


def uniform(tensor: Tensor) -> Any:
    """The number that all its elements are known to be, or None."""
    if (op := tensor.maker) is None:
        return None
    if op.kind == "constant":
        array = elements_of(op) if (attr := _dense(op)) is not None and attr.is_splat else None
        return None if array is None else array.item()
    if op.kind in (*BROADCASTS, "reshape"):
        return uniform(op.operands[0])
    if op.kind == "convert":  # Every type holds 0 and 1.
        number = uniform(op.operands[0])
        return (
            number
            if number in (0, 1) or op.operands[0].type == tensor.type or _widens(op)
            else None
        )
    if op.kind == "concatenate":
        numbers = set(map(uniform, op.operands))
        return numbers.pop() if len(numbers) == 1 else None
    found = match(_UNLESS_ZERO, tensor)
    return (uniform(found["b"]) or None) if found else None


def _widens(op: Op) -> bool:
    return (op.operands[0].dtype, op.results[0].dtype) == (DType.int32, DType.int64)


def is_positive(tensor: Tensor) -> bool:
    return (uniform(tensor) or 0) > 0


def direction(op: Op) -> str:
    return str(stablehlo.ComparisonDirectionAttr(op.attr("comparison_direction")).value)


def match(pattern: Pattern, tensor: Tensor) -> dict[str, Tensor] | None:
    """What the pattern's names stand for. An op on scalars may have been broadcast since."""
    found: dict[str, Tensor] = {}

    def fits(part: Pattern, each: Tensor) -> bool:
        if isinstance(part, int):
            return bool(uniform(each) == part)
        if isinstance(part, str):
            first = found.setdefault(part, each)
            return first is each or (uniform(each) is not None and uniform(each) == uniform(first))
        while (op := each.maker) and op.kind in BROADCASTS and not op.operands[0].rank:
            each = op.operands[0]
        if op is None or part[0] != (direction(op) if op.kind == "compare" else op.kind):
            return False
        return all(map(fits, part[1:], op.operands))

    return found if fits(pattern, tensor) else None


def combiner(op: Op) -> str:
    """The kind of the one op that its reducer applies to its two arguments, if that is all it does."""
    body = op.blocks[0]
    inner = body.results[0].maker
    return inner.kind if inner and len(body.args) == 2 and {*inner.operands} == {*body.args} else ""
