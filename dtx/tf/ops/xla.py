"""What XLA can compile, by TensorFlow's list of kernels, and dtx's attributes for compiled ops."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from dtx.ir import DType
from dtx.tf.ops.catalog import core_op, kernel_accepts
from dtx.tf.ops.registry import is_core, kernels_with_xla

# TensorFlow's attribute of a call that is to be compiled.
MUST_COMPILE = "_XlaMustCompile"

# Attributes that loading puts on the nodes for a StableHLO module, and that their rules read:

# On an XlaCallModule: the reason why it runs replicated.
WHY_REPLICATED = "_dtx_why_whole"
# On an XlaCallModule: it is the model's own, whose module dtx could not translate.
UNOPENED = "_dtx_unopened"
# On an XlaCallModule: it holds one elementwise op, and takes operands of any sizes.
ELEMENTWISE = "_dtx_elementwise"
# On an XlaCallModule: for each result, the position of the operand with its dynamic sizes, or -1.
SHAPED_LIKE = "_dtx_shaped_like"
# On an op with a reducer: StableHLO's name of the op that it applies, if that is all it does.
COMBINER = "_dtx_combiner"

# The op that stands for a module's assertion on shapes.
SIZE_CHECK = "SizeCheck"
# An attribute of a slice whose start XLA learns only at run time, and then clamps to fit.
CLAMPS = "_dtx_clamps"


def must_compile(node: Any) -> bool:
    """Whether a call is compiled. TensorFlow asks the calling NodeDef, and not the function."""
    return MUST_COMPILE in node.attr and bool(node.attr[MUST_COMPILE].b)


@functools.cache
def _kernels_by_op(device: str) -> dict[str, list[Any]]:
    kernels = defaultdict(list)
    for kernel in kernels_with_xla():
        if kernel.device_type == device and is_core(kernel.op):
            kernels[kernel.op].append(kernel)
    return dict(kernels)


def _has_kernel_on(device: str, op: str, attrs: Mapping[str, Any]) -> bool:
    return any(kernel_accepts(kernel, attrs) for kernel in _kernels_by_op(device).get(op, ()))


def has_kernel(op: str, attrs: Mapping[str, Any], device_type: str) -> bool:
    """Whether XLA can compile the op with these attributes for "cpu" or "gpu"."""
    return _has_kernel_on(f"XLA_{device_type.upper()}_JIT", op, attrs)


def runs_without_xla(op: str, attrs: Mapping[str, Any]) -> bool:
    """Whether TensorFlow has a kernel of its own. A CPU's is enough: a GPU falls back to it."""
    return _has_kernel_on("CPU", op, attrs) or _has_kernel_on("DEFAULT", op, attrs)


def constant_operands(op: str, attrs: Mapping[str, Any]) -> list[int]:
    """The positions of the operands that XLA treats as compile-time constants.

    XLA compiles again for each new value of one.
    """
    kernels = _kernels_by_op("XLA_CPU").get(op, ())
    constant_names = {name for kernel in kernels for name in kernel.host_memory_arg}
    if not constant_names:
        return []
    names = core_op(op).operand_names(attrs)
    return [position for position, name in enumerate(names) if name in constant_names]


def required_constant_operands(op: str, attrs: Mapping[str, Any]) -> list[int]:
    """The positions of the compile-time constants without which XLA cannot compile the op.

    The start of a `Slice` is not one: XLA can move a slice of a known size at run time.
    """
    return [position for position in constant_operands(op, attrs) if (op, position) != ("Slice", 1)]


def total_order_key(writer: Any, floats: Any) -> Any:
    """Maps floats to integers that sort in XLA's total order: -NaN < ... < -0.0 < 0.0 < ... < NaN.

    `writer` adds the nodes, through its methods `op` and `constant`.
    """
    width = 8 * floats.dtype.size
    bits = writer.op("Bitcast", floats, type=DType[f"int{width}"])
    zero = writer.constant(0, bits.dtype)
    all_but_sign = writer.constant(2 ** (width - 1) - 1, bits.dtype)
    is_negative = writer.op("Less", bits, zero)
    flipped = writer.op("BitwiseXor", bits, all_but_sign)
    return writer.op("SelectV2", is_negative, flipped, bits)
