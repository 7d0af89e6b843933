"""A module's products, convolutions, reductions and sorts."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from dtx.ir import INDICES, DType, Value
from dtx.load.stablehlo.building import Builder, NotCovered, Operand
from dtx.load.stablehlo.ops import patterns
from dtx.load.stablehlo.ops.elementwise import EQUALS, REALS
from dtx.load.stablehlo.ops.table import as_attr, renamed, writes
from dtx.load.stablehlo.reading import Op, Tensor
from dtx.tf import protos
from dtx.tf.ops.xla import COMBINER

REDUCTIONS = {
    **{("add", dtype): "Sum" for dtype in REALS | INDICES},
    **{("multiply", dtype): "Prod" for dtype in REALS | INDICES},
    **{("maximum", dtype): "Max" for dtype in REALS | INDICES},
    **{("minimum", dtype): "Min" for dtype in REALS | INDICES},
    ("and", DType.bool): "All",
    ("or", DType.bool): "Any",
}


def _product_attrs(op: Op) -> dict[str, object]:
    if op.attr("algorithm") is not None or any(
        each.dtype == DType.bool for each in (*op.operands, *op.results)
    ):
        raise NotCovered
    precisions = [stablehlo.PrecisionAttr(each).value for each in op.attr("precision_config") or ()]
    config = as_attr(protos.PrecisionConfig(operand_precision=precisions))
    return {"precision_config": config, "preferred_element_type": op.results[0].dtype}


@writes("dot_general", computes=True)
def dot_general(builder: Builder, op: Op) -> Value:
    numbers = renamed(
        stablehlo.DotDimensionNumbers(op.attr("dot_dimension_numbers")),
        protos.DotDimensionNumbers,
        lhs_batch_dimensions="lhs_batching_dimensions",
        rhs_batch_dimensions="rhs_batching_dimensions",
    )
    return builder.op(
        "XlaDotV2", *builder.operands(op), dimension_numbers=numbers, **_product_attrs(op)
    )


@writes("dot", computes=True)
def dot(builder: Builder, op: Op) -> Value:
    summed = {
        "lhs_contracting_dimensions": [op.operands[0].rank - 1],
        "rhs_contracting_dimensions": [0],
    }
    numbers = as_attr(protos.DotDimensionNumbers(**summed))
    return builder.op(
        "XlaDotV2", *builder.operands(op), dimension_numbers=numbers, **_product_attrs(op)
    )


def _paddings(op: Op, count: int) -> list[list[int]]:
    return np.reshape(op.numbers("padding", [0] * 2 * count), (count, 2)).tolist()  # type: ignore[no-any-return]


@writes("convolution dynamic_conv", computes=True)
def convolution(builder: Builder, op: Op) -> Value:
    numbers = stablehlo.ConvDimensionNumbers(op.attr("dimension_numbers"))
    image, kernel, spatial = (
        op.operands[0],
        builder.full(op.operands[1]),
        list(numbers.input_spatial_dimensions),
    )
    strides, spacings, dilations = (
        op.numbers(key, [1] * len(spatial))
        for key in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    if any(op.numbers("window_reversal")) or op.number("batch_group_count") > 1 or not spatial:
        raise NotCovered
    paddings: Any = _paddings(op, len(spatial))
    if len(op.operands) > 2:
        paddings = builder.cast(builder.full(op.operands[2]), DType.int32)
    elif (
        set(spacings) == {1}
        and np.min(paddings) >= 0
        and (margins := _zero_margins(image, spatial))
    ):
        assert image.maker is not None  # One halo exchange then serves both ops.
        image, paddings = image.maker.operands[0], np.add(paddings, margins).tolist()
    operands = (
        builder.full(image),
        kernel,
        strides,
        paddings,
        spacings,
        dilations,
        op.number("feature_group_count"),
    )
    stated = renamed(numbers, protos.ConvolutionDimensionNumbers)
    return builder.op("XlaConvV2", *operands, dimension_numbers=stated, **_product_attrs(op))


def _zero_margins(image: Tensor, spatial: Sequence[int]) -> list[tuple[int, int]]:
    """What a `pad` has put around these dimensions, if it has added zeros there and done nothing else."""
    pad = image.maker
    if (
        pad is None
        or pad.kind != "pad"
        or patterns.uniform(pad.operands[1]) != 0
        or any(pad.numbers("interior_padding"))
    ):
        return []
    margins = list(
        zip(pad.numbers("edge_padding_low"), pad.numbers("edge_padding_high"), strict=True)
    )
    fits = all(
        min(pair) >= 0 if dim in spatial else not any(pair) for dim, pair in enumerate(margins)
    )
    return [margins[dim] for dim in spatial] if fits else []


def _is_neutral(start: Tensor, kind: str) -> bool:
    limits = np.iinfo(start.dtype.numpy) if start.dtype in INDICES else None
    low, high = (limits.min, limits.max) if limits else (-math.inf, math.inf)
    neutral = {"add": 0, "or": 0, "multiply": 1, "and": 1, "maximum": low, "minimum": high}
    return bool(patterns.uniform(start) == neutral[kind])


def _keeps_types(op: Op) -> bool:
    """A reducer may also work in a wider type than its operands have."""
    return all(
        operand.dtype == result.dtype
        for operand, result in zip(op.operands, op.results, strict=False)
    )


@writes("reduce", computes=True)
def reduce(builder: Builder, op: Op) -> Value | list[Value]:
    if not _keeps_types(op):
        raise NotCovered
    values, axes, count = builder.operands(op), op.numbers("dimensions"), len(op.results)
    kind, dtype = patterns.combiner(op), op.results[0].dtype
    if (kind, dtype) in REDUCTIONS:
        result = builder.op(REDUCTIONS[kind, dtype], values[0], axes)
        return (
            result
            if _is_neutral(op.operands[1], kind)
            else builder.op(EQUALS[kind, dtype], result, values[1])
        )
    operands = tuple(values[:count]), tuple(values[count:])
    return builder.ops(
        "XlaVariadicReduceV2", *operands, dimensions_to_reduce=axes, reducer=builder.function(op)
    )


@writes("reduce_window @stablehlo.dynamic_reduce_window", computes=True)
def reduce_window(builder: Builder, op: Op) -> Value:
    if len(op.results) > 1 or not op.results[0].rank or not _keeps_types(op):
        raise NotCovered
    rank, keys = (
        op.results[0].rank,
        ("window_dimensions", "window_strides", "base_dilations", "window_dilations"),
    )
    stated: list[Operand] = [*(op.numbers(key, [1] * rank) for key in keys), _paddings(op, rank)]
    kind = patterns.combiner(op)
    is_plain = (kind, op.results[0].dtype) in REDUCTIONS and _is_neutral(op.operands[1], kind)
    attrs = {"computation": builder.function(op), COMBINER: kind if is_plain else ""}
    window = builder.indices(*op.operands[2:]) or stated
    return builder.op("XlaReduceWindow", *map(builder.full, op.operands[:2]), *window, **attrs)


@writes("sort")
def sort(builder: Builder, op: Op) -> list[Value]:
    axis = (-1 if op.attr("dimension") is None else op.number("dimension")) % op.results[0].rank
    attrs = {"comparator": builder.function(op), "is_stable": bool(op.attr("is_stable"))}
    return builder.ops("XlaVariadicSort", tuple(builder.operands(op)), axis, **attrs)


@writes("chlo.top_k @mhlo.topk @stablehlo.dynamic_top_k")
def top_k(builder: Builder, op: Op) -> list[Value]:
    stated = op.attr("mhlo.attributes")
    takes_least = (
        stated is not None and "largest" in stated and not ir.BoolAttr(stated["largest"]).value
    )
    if takes_least or op.operands[0].dtype not in REALS | INDICES:
        raise NotCovered
    count = op.results[0].shape[-1]
    k = builder.cast(builder.full(op.operands[1]), DType.int32) if count is None else count
    return builder.ops("TopKV2", builder.full(op.operands[0]), k)
