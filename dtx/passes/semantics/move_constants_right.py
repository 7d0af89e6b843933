"""TODO"""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from dtx.ir import FLOATS, Function, Value
from dtx.passes.context import PassContext
from dtx.rules.helpers.operands import made_by


def move_constants_right(function: Function, context: PassContext) -> None:
    """XLA makes `Maximum(x, 0)` of `Maximum(0, x)`. That matters, since on a CPU only the first operand's NaN stays."""
    graph = function.graph
    weights = context.model.weights
    large_constants = {
        weight.handle: weight.array for weight in weights if weight.array is not None
    }
    for node in graph.walk():
        is_extreme = (
            node.compiled and node.op in ("Maximum", "Minimum") and node.outputs[0].dtype in FLOATS
        )
        if is_extreme and _is_uniform_constant(node.inputs[0], large_constants):
            node.inputs.reverse()


def _is_uniform_constant(value: Value, large_constants: Mapping[Value, NDArray[Any]]) -> bool:
    if maker := made_by(value, "Fill"):
        return _is_uniform_constant(maker.inputs[1], large_constants)
    if maker := made_by(value, "BroadcastTo", "Cast", "ExpandDims", "Reshape"):
        return _is_uniform_constant(maker.inputs[0], large_constants)
    if maker := made_by(value, "Const", "ReadVariableOp"):
        array = large_constants.get(maker.inputs[0]) if maker.inputs else maker.outputs[0].constant
        return array is not None and array.size > 0 and bool((array == array.flat[0]).all())
    return made_by(value, "ZerosLike", "OnesLike") is not None
