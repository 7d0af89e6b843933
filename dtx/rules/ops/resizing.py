"""Resizing images. Along a split dimension, each device fetches the rows that it interpolates
between.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtx.emit import Ref
from dtx.ir import Dim, DType, Node, Requirement, dims, requirements
from dtx.rules.declaration import UNSPLIT, UNUSED, Dims, Entry, Resized, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.exact_floats import EXACT_ON_FLOATS
from dtx.rules.helpers.operands import elements, rebuilt
from dtx.rules.ops.rearranging import fetch_for_blocks
from dtx.sharding import IndexRun
from dtx.spmd import Sharded

_SPATIAL = (1, 2)
_EXACT_CENTRES = 2**23  # Below this index, float32 holds `index + 0.5` exactly.

_NUMPY_OPS = EXACT_ON_FLOATS | {"Minimum": np.minimum, "Maximum": np.maximum}


class _Tap(NamedTuple):
    """For each output row, one input row that it reads. The fields are tensors or NumPy arrays."""

    rows: Any
    weights: Any = None  # None for the only tap of a nearest neighbour


@dataclass(frozen=True)
class _ResizedDim:
    """One spatial dimension of a resize. Its indices are called rows, even along the width."""

    node: Node
    input_size: Dim
    output_size: Dim

    def _taps(self, rows: Any, op: Callable[..., Any], number: Callable[[Any], Any]) -> list[_Tap]:
        """The taps of these output rows, computed in the same floats as the kernel's.

        `op` and `number` either emit nodes or compute with NumPy, so that both agree to the bit.
        """
        align_corners = self.node.attrs["align_corners"]
        half_pixel_centers = self.node.attrs["half_pixel_centers"]
        half = number(0.5)
        corner = dims.minimum(self.output_size - 1, 1) if align_corners else 0
        scale = op("RealDiv", number(self.input_size - corner), number(self.output_size - corner))
        if half_pixel_centers:
            rows = op("AddV2", rows, half)
        position = op("Mul", rows, scale)

        def clamped(row: Any) -> Any:
            return op("Minimum", op("Maximum", row, number(0)), number(self.input_size - 1))

        if "Nearest" in self.node.op:
            if align_corners:
                position = op("AddV2", position, half)
            return [_Tap(clamped(op("Floor", position)))]
        if half_pixel_centers:
            position = op("Sub", position, half)
        fraction = op("Sub", position, op("Floor", position))
        lower = _Tap(clamped(op("Floor", position)), op("Sub", number(1), fraction))
        upper = _Tap(clamped(op("Ceil", position)), fraction)
        return [lower, upper]

    def emit_taps(self, device: Local, outputs: IndexRun, first_input: Dim) -> list[_Tap]:
        """The taps of some output rows as tensors, with input rows counted from `first_input`."""

        def number(value: Any) -> Ref:
            if isinstance(value, float):
                return device.constant(value, DType.float32)
            return device.number(value, DType.float32)

        rows = device.cast(device.op("Range", outputs.start, outputs.stop, 1), DType.float32)
        return [
            _Tap(device.op("Sub", device.cast(tap.rows, DType.int32), first_input), tap.weights)
            for tap in self._taps(rows, device.op, number)
        ]

    def _tap_rows(self, asked: IndexRun) -> NDArray[np.int64] | None:
        """The input row for each tap and each output row, if all sizes and bounds are static."""
        if None in dims.static([self.input_size, self.output_size, asked.start, asked.count]):
            return None
        assert isinstance(self.output_size, int)
        rows = np.arange(self.output_size, dtype=np.float32)
        taps = self._taps(rows, lambda op, *arrays: _NUMPY_OPS[op](*arrays), np.float32)
        return np.array([tap.rows for tap in taps], np.int64)

    def inputs_of(self, outputs: IndexRun) -> IndexRun:
        """The input rows that these output rows read."""
        tap_rows = self._tap_rows(outputs)
        if tap_rows is None:
            return self._bounds_on_inputs(outputs)
        read = tap_rows[:, outputs.start : outputs.stop]
        return (
            IndexRun.between(int(read.min()), int(read.max()) + 1) if read.size else IndexRun(0, 0)
        )

    def _bounds_on_inputs(self, outputs: IndexRun) -> IndexRun:
        """A run that includes what `inputs_of` is to give, for any sizes."""
        factor = dims.quotient(self.output_size, self.input_size)
        is_power_of_two = isinstance(factor, int) and factor.bit_count() == 1
        if not is_power_of_two or self.node.attrs["align_corners"]:
            return _rescaled(outputs, self.output_size, self.input_size)
        # The kernel's floats are then exact, for as long as they can hold a row's centre.
        assert isinstance(factor, int)
        reach = self.output_size // _EXACT_CENTRES + (0 if "Nearest" in self.node.op else 1)
        first = outputs.start // factor - reach
        stop = dims.ceil_divide(outputs.stop, factor) + reach
        return IndexRun.between(first, stop).intersect(IndexRun(0, self.input_size))

    def outputs_of(self, inputs: IndexRun) -> IndexRun:
        """The output rows that read these input rows."""
        tap_rows: Any = self._tap_rows(inputs)
        if tap_rows is None:
            with_neighbours = IndexRun(inputs.start - 1, inputs.count + 2)
            return _rescaled(with_neighbours, self.input_size, self.output_size)
        readers = np.flatnonzero(((tap_rows >= inputs.start) & (tap_rows < inputs.stop)).any(0))
        return (
            IndexRun.between(int(readers[0]), int(readers[-1]) + 1)
            if readers.size
            else IndexRun(0, 0)
        )


def _resized_dims(
    node: Node, input_sizes: Sequence[Dim], output_sizes: Sequence[Dim]
) -> dict[int, _ResizedDim]:
    return {
        dim: _ResizedDim(node, input_size, output_size)
        for dim, input_size, output_size in zip(_SPATIAL, input_sizes, output_sizes, strict=True)
    }


def _rescaled(rows: IndexRun, old_size: Dim, new_size: Dim) -> IndexRun:
    """The rows at the same place in a dimension of another size, with a margin for rounding."""
    start = rows.start * new_size // dims.maximum(old_size, 1)
    stop = rows.stop * new_size // dims.maximum(old_size, 1)
    margin = 2 + 2 * (new_size // _EXACT_CENTRES)
    return IndexRun.between(start - margin, stop + margin + 1).intersect(IndexRun(0, new_size))


def _weighted(device: Local, images: Ref, weights: Ref, dim: int) -> Ref:
    """Multiplies a tensor of rank 4 by one weight for each index of a dimension."""
    column = device.op("Reshape", device.cast(weights, images.dtype), [-1] + [1] * (3 - dim))
    return device.op("Mul", images, column)


def _image_labels(sizes: Sequence[Dim]) -> list[Entry]:
    return [0, Resized(1, sizes[0]), Resized(2, sizes[1]), 3]


def _not_empty(*sizes: Dim) -> list[Requirement]:
    return [requirements.not_empty(size, "an image") for size in sizes]


@rule("ResizeBilinear ResizeNearestNeighbor")
def resize(node: Node) -> Rule:
    images = node.inputs[0]
    input_sizes = images.dims[1:3]
    output_sizes = elements(node.inputs[1])
    resized = _resized_dims(node, input_sizes, output_sizes)

    def unless_copied(device: Local, interpolated: Ref, copied: Ref) -> Ref:
        """TensorFlow's kernel copies an image that keeps its size, so infinity does not become NaN.

        XLA's kernel interpolates even then.
        """
        changes = [new - old for old, new in zip(input_sizes, output_sizes, strict=True)]
        surely_changes = any(isinstance(change, int) and change != 0 for change in changes)
        if node.compiled or surely_changes:
            return interpolated
        keeps_size = device.op("All", device.op("Equal", list(input_sizes), output_sizes), 0)
        return device.op("SelectV2", keeps_size, copied, interpolated)

    def resize_along(device: Local, block: Ref, dim: int) -> Ref:
        outputs = device.range(dim, resized[dim].output_size)
        first_input = resized[dim].inputs_of(outputs).start if device.axes(dim) else 0
        taps = resized[dim].emit_taps(device, outputs, first_input)
        lower = device.op("GatherV2", block, taps[0].rows, dim)
        if len(taps) == 1:
            return lower
        upper = device.op("GatherV2", block, taps[1].rows, dim)
        rise = _weighted(device, device.op("Sub", upper, lower), taps[1].weights, dim)
        return unless_copied(device, device.op("AddV2", lower, rise), lower)

    def emit(device: Local) -> Ref:
        if not any(map(device.axes, _SPATIAL)):
            return device.original_op(device.inputs[0], output_sizes)[0]
        block = device.cast(device.inputs[0], node.outputs[0].dtype)
        # This is the kernel's order, which decides whether infinity becomes NaN.
        for dim in reversed(_SPATIAL):
            block = resize_along(device, block, dim)
        return block

    def needed(dim: int, block: IndexRun) -> list[IndexRun]:
        return [resized[dim].inputs_of(block)]

    def expand(op: Expansion) -> Sequence[Sharded]:
        sizes = dict(zip(_SPATIAL, output_sizes, strict=True))
        return op.local(None, [fetch_for_blocks(op, op.operands[0], sizes, needed, "Halo")])

    return Rule(
        [_image_labels(input_sizes), rebuilt(node.inputs[1])],
        [_image_labels(output_sizes)],
        emit=emit,
        expand=expand,
        expand_if_split=_SPATIAL,
        fails_on_empty=True,
        requires=_not_empty(*input_sizes, *output_sizes, images.dims[3]),
    )


@rule("ResizeBilinearGrad ResizeNearestNeighborGrad")
def resize_gradient(node: Node) -> Rule:
    """Here the input and the output are those of the forward op.

    The second operand is that op's input if it is bilinear, and else the input's height and width.
    """
    upstream, original = node.inputs
    is_bilinear = "Bilinear" in node.op
    input_sizes = original.dims[1:3] if is_bilinear else elements(original)
    output_sizes = upstream.dims[1:3]
    resized = _resized_dims(node, input_sizes, output_sizes)

    def scatter_along(device: Local, gradient: Ref, dim: int) -> Ref:
        """Adds the gradient of each output row to the input rows of this block that it read."""
        block = device.range(dim, resized[dim].input_size)
        if device.axes(dim):
            outputs = resized[dim].outputs_of(block)
        else:
            outputs = IndexRun(0, resized[dim].output_size)
        swap_with_batch = [dim, *range(1, dim), 0, *range(dim + 1, 4)]
        rows = device.op("Transpose", gradient, swap_with_batch)
        sums = []
        for tap in resized[dim].emit_taps(device, outputs, block.start):
            weighted = rows if tap.weights is None else _weighted(device, rows, tap.weights, 0)
            # The sum drops negative segments: the rows before the block, and these beyond it.
            segments = device.op("SelectV2", device.op("Less", tap.rows, block.count), tap.rows, -1)
            sums.append(device.op("UnsortedSegmentSum", weighted, segments, block.count))
        return device.op("Transpose", device.op("AddN", *sums), swap_with_batch)

    def emit(device: Local) -> Sequence[Ref] | Ref:
        gradient = device.inputs[0]
        if not any(map(device.axes, _SPATIAL)):
            if is_bilinear:
                return device.original_op(gradient, device.fill(device.shape(), 0, original.dtype))
            return device.original_op(gradient, input_sizes)
        for dim in _SPATIAL:
            gradient = scatter_along(device, gradient, dim)
        return device.cast(gradient, node.outputs[0].dtype)

    def needed(dim: int, block: IndexRun) -> list[IndexRun]:
        return [resized[dim].outputs_of(block)]

    def expand(op: Expansion) -> Sequence[Sharded]:
        sizes = dict(zip(_SPATIAL, input_sizes, strict=True))
        return op.local(None, [fetch_for_blocks(op, op.operands[0], sizes, needed, "Halo")])

    declared = Rule(
        [_image_labels(output_sizes), UNUSED if is_bilinear else rebuilt(original)],
        [_image_labels(input_sizes)],
        emit=emit,
        fails_on_empty=True,
        requires=[] if is_bilinear else _not_empty(*input_sizes),
    )
    if node.compiled:
        # XLA convolves, and so carries NaN and infinity further than the taps reach.
        declared.unsplit = _SPATIAL
    else:
        declared.expand_if_split = _SPATIAL
        declared.expand = expand
    return declared


@rule("ResizeBicubic ResizeArea")
def resize_unsplit_images(node: Node) -> Rule:
    """Only the batch and the channels are split."""
    result: Dims = [0, *map(Unsplit, elements(node.inputs[1])), 3]
    return Rule([[0, UNSPLIT, UNSPLIT, 3]], [result], fails_on_empty=True, may_fail=True)
