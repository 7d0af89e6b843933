"""What XLA can compile, by TensorFlow's own list of its kernels."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from dtx.ir import DType
from dtx.tf.ops.catalog import accepts, core_op
from dtx.tf.ops.registry import core_ops, kernels_with_xla

MUST_COMPILE = "_XlaMustCompile"  # an attribute of a call
# What loading notes on the ops that stand for a StableHLO module's, for their rules.
WHY_WHOLE = "_dtx_why_whole"
UNOPENED = "_dtx_unopened"
ELEMENTWISE = "_dtx_elementwise"
SHAPED_LIKE = "_dtx_shaped_like"  # for each result, the operand that has its dynamic sizes, or -1
COMBINER = (
    "_dtx_combiner"  # StableHLO's name of the one op that a reducer applies, if that is all it does
)
SIZE_CHECK = "SizeCheck"  # the op that stands for an assertion on shapes
CLAMPS = "_dtx_clamps"  # on a slice: XLA learns its start only at run time, and then moves that so that the slice fits


def must_compile(node: Any) -> bool:
    """TensorFlow asks the NodeDef that calls, whatever the function says of itself."""
    return MUST_COMPILE in node.attr and bool(node.attr[MUST_COMPILE].b)


@functools.cache
def _kernels(device: str) -> dict[str, list[Any]]:
    found = defaultdict(list)
    for kernel in kernels_with_xla():
        if kernel.device_type == device and kernel.op in core_ops():
            found[kernel.op].append(kernel)
    return dict(found)


def has_kernel(op: str, attrs: Mapping[str, Any], device_type: str) -> bool:
    return any(
        accepts(kernel, attrs) for kernel in _kernels(f"XLA_{device_type.upper()}_JIT").get(op, ())
    )


def runs_without_xla(op: str, attrs: Mapping[str, Any]) -> bool:
    """Whether TensorFlow has a kernel of its own for these types. Where a GPU has none, the CPU's runs."""
    return any(
        accepts(kernel, attrs)
        for device in ("CPU", "DEFAULT")
        for kernel in _kernels(device).get(op, ())
    )


def fixed_operands(op: str, attrs: Mapping[str, Any]) -> list[int]:
    """The positions of the operands that XLA compiles into the code. It compiles again for each new value of one."""
    names = {name for kernel in _kernels("XLA_CPU").get(op, ()) for name in kernel.host_memory_arg}
    return (
        [at for at, name in enumerate(core_op(op).operands(attrs)) if name in names]
        if names
        else []
    )


def sizing_operands(op: str, attrs: Mapping[str, Any]) -> list[int]:
    """Those of them that XLA cannot do without. It can move a slice of a known size at run time."""
    return [at for at in fixed_operands(op, attrs) if (op, at) != ("Slice", 1)]


def ordinal(writer: Any, floats: Any) -> Any:
    """Integers in XLA's total order of floats: from -NaN, by -0.0 and 0.0, to NaN. `writer` adds the nodes."""
    width = 8 * floats.dtype.size
    bits = writer.op("Bitcast", floats, type=DType[f"int{width}"])
    zero, mask = (writer.constant(number, bits.dtype) for number in (0, 2 ** (width - 1) - 1))
    return writer.op(
        "SelectV2", writer.op("Less", bits, zero), writer.op("BitwiseXor", bits, mask), bits
    )
