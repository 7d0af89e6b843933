"""In code that the original compiles, put the constant of a `Maximum` or `Minimum` on the right.

XLA makes that swap itself, and it matters: on a CPU only the first operand's NaN is propagated. A
compiled piece of the expanded model has other constants than the original's function had, so the
swap cannot be left to XLA.

    y = Maximum(0, x)    ->    y = Maximum(x, 0)
"""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from dtx.ir import FLOATS, Function, Value
from dtx.passes.context import PassContext
from dtx.rules.helpers.operands import made_by


def move_constants_right(function: Function, context: PassContext) -> None:
    # The importer has turned large constants into weights.
    weights = context.model.weights
    large_constants = {each.handle: each.array for each in weights if each.array is not None}
    for node in function.graph.walk():
        if not node.compiled or node.op not in ("Maximum", "Minimum"):
            continue
        if node.outputs[0].dtype in FLOATS and _is_splat(node.inputs[0], large_constants):
            node.inputs.reverse()


def _is_splat(value: Value, large_constants: Mapping[Value, NDArray[Any]]) -> bool:
    """Whether it is a constant whose elements are all equal."""
    if fill := made_by(value, "Fill"):
        return _is_splat(fill.inputs[1], large_constants)
    if view := made_by(value, "BroadcastTo", "Cast", "ExpandDims", "Reshape"):
        return _is_splat(view.inputs[0], large_constants)
    if constant := made_by(value, "Const"):
        return _is_uniform(constant.outputs[0].constant)
    if read := made_by(value, "ReadVariableOp"):
        return _is_uniform(large_constants.get(read.inputs[0]))
    return made_by(value, "ZerosLike", "OnesLike") is not None


def _is_uniform(array: NDArray[Any] | None) -> bool:
    return array is not None and array.size > 0 and bool((array == array.flat[0]).all())
