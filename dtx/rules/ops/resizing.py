"""Resizing images. Along a split dimension, each device fetches the rows that it interpolates between."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dtx.emit import Ref
from dtx.ir import Dim, DType, Node, Requirement, dims, requirements
from dtx.rules.declaration import UNSPLIT, UNUSED, Entry, Resized, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local, with_own_shape
from dtx.rules.helpers.operands import elements, rebuilt
from dtx.sharding import Reducer, Run
from dtx.spmd import Sharded

_SPATIAL = (1, 2)
_IMAGES: list[Entry] = [UNSPLIT, UNSPLIT, UNSPLIT, "channel"]
_NUMPY: dict[str, Callable[..., Any]] = {
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Minimum": np.minimum,
    "Maximum": np.maximum,
}


@dataclass(frozen=True)
class _Axis:
    """One dimension of a resize, from `size` rows to `count`."""

    node: Node
    size: Dim
    count: Dim

    def taps(
        self, rows: Any, op: Callable[..., Any], number: Callable[[Any], Any]
    ) -> list[tuple[Any, Any]]:
        """For these output rows, the input rows that each draws on and their weights, in the kernel's own floats.

        `op` and `number` either emit nodes or compute with NumPy, so that both agree to the bit.
        """
        attrs, half = self.node.attrs, number(0.5)
        corner = dims.minimum(self.count - 1, 1) if attrs["align_corners"] else 0
        scale = op("RealDiv", number(self.size - corner), number(self.count - corner))
        place = op("Mul", op("AddV2", rows, half) if attrs["half_pixel_centers"] else rows, scale)

        def inside(index: Any) -> Any:
            return op("Minimum", op("Maximum", index, number(0)), number(self.size - 1))

        if "Nearest" in self.node.op:
            return [
                (
                    inside(
                        op("Floor", op("AddV2", place, half) if attrs["align_corners"] else place)
                    ),
                    None,
                )
            ]
        place = op("Sub", place, half) if attrs["half_pixel_centers"] else place
        weight = op("Sub", place, op("Floor", place))
        return [
            (inside(op("Floor", place)), op("Sub", number(1), weight)),
            (inside(op("Ceil", place)), weight),
        ]

    def device_taps(self, device: Local, rows: Run, first: Dim) -> list[tuple[Ref, Ref | None]]:
        """The taps as tensors, with the input rows counted from `first`."""

        def number(value: Any) -> Ref:
            return (
                device.constant(value, DType.float32)
                if isinstance(value, float)
                else device.number(value, DType.float32)
            )

        taps = self.taps(
            device.cast(device.op("Range", rows.start, rows.stop, 1), DType.float32),
            device.op,
            number,
        )
        return [
            (device.op("Sub", device.cast(index, DType.int32), first), weight)
            for index, weight in taps
        ]

    def _table(self) -> Any:
        rows = np.arange(self.count, dtype=np.float32)  # type: ignore[arg-type]
        return np.array(
            [index for index, _ in self.taps(rows, lambda op, *xs: _NUMPY[op](*xs), np.float32)],
            np.int64,
        )

    def sources(self, rows: Run) -> Run:
        """The input rows that these output rows draw on."""
        if not isinstance(self.size, int) or not isinstance(self.count, int):
            return _scaled(rows, self.count, self.size)
        used = self._table()[:, rows.start : rows.stop]
        return Run.between(int(used.min()), int(used.max()) + 1) if used.size else Run(0, 0)

    def targets(self, rows: Run) -> Run:
        """The output rows that draw on these input rows."""
        if not isinstance(self.size, int) or not isinstance(self.count, int):
            return _scaled(Run(rows.start - 1, rows.count + 2), self.size, self.count)
        table = self._table()
        users = np.flatnonzero(((table >= rows.start) & (table < rows.stop)).any(0))
        return Run.between(int(users[0]), int(users[-1]) + 1) if users.size else Run(0, 0)


def _scaled(rows: Run, before: Dim, after: Dim) -> Run:
    """The rows at the same place in a dimension of another size, with a margin for rounding."""
    start, stop = (end * after // dims.maximum(before, 1) for end in (rows.start, rows.stop))
    return Run.between(start - 2, stop + 3).within(Run(0, after))


def _along(device: Local, weights: Ref, dim: int, dtype: DType) -> Ref:
    return device.op("Reshape", device.cast(weights, dtype), [-1] + [1] * (3 - dim))


def _image(sizes: Sequence[Dim]) -> list[Entry]:
    return [0, Resized(1, sizes[0]), Resized(2, sizes[1]), 3]


def _not_empty(*sizes: Dim) -> list[Requirement]:
    return [requirements.not_empty(size, "an image") for size in sizes]


@rule("ResizeBilinear ResizeNearestNeighbor")
def resize(node: Node) -> Rule:
    before, after = node.inputs[0].dims[1:3], elements(node.inputs[1])
    axes = {
        dim: _Axis(node, size, count)
        for dim, size, count in zip(_SPATIAL, before, after, strict=True)
    }

    def unless_copied(device: Local, interpolated: Ref, copied: Ref) -> Ref:
        """TensorFlow's kernel copies an image that keeps its size, so that infinity stays. XLA's does not."""
        changes = [count - size for size, count in zip(before, after, strict=True)]
        if node.compiled or any(isinstance(change, int) and change for change in changes):
            return interpolated
        is_copied = device.op("All", device.op("Equal", list(before), after), 0)
        return device.op("SelectV2", is_copied, copied, interpolated)

    def emit(device: Local) -> Ref:
        if not any(map(device.axes, _SPATIAL)):
            return device.same(device.inputs[0], after)[0]
        image = device.cast(device.inputs[0], node.outputs[0].dtype)
        for dim in reversed(
            _SPATIAL
        ):  # In the kernel's own order, which decides whether infinity becomes NaN.
            rows = device.range(dim, axes[dim].count)
            first = axes[dim].sources(rows).start if device.axes(dim) else 0
            (index, _), *second = axes[dim].device_taps(device, rows, first)
            lower = device.op("GatherV2", image, index, dim)
            for index, weight in second:
                assert weight is not None
                rise = device.op("Sub", device.op("GatherV2", image, index, dim), lower)
                between = device.op(
                    "AddV2", lower, device.op("Mul", rise, _along(device, weight, dim, image.dtype))
                )
                lower = unless_copied(device, between, lower)
            image = lower
        return image

    def expand(op: Expansion) -> Sequence[Sharded]:
        wanted = {
            d: (d, [[a.sources(rows)] for rows in op.blocks(d, a.count)])
            for d, a in axes.items()
            if op.axes(d)
        }
        return op.local(None, [op.fetch(op.given[0], wanted, "Halo")])

    operands = [_image(before), rebuilt(node.inputs[1])]
    requires = _not_empty(*before, *after, node.inputs[0].dims[3])
    return Rule(
        operands,
        [_image(after)],
        emit=emit,
        expand=expand,
        special=_SPATIAL,
        fails_on_empty=True,
        requires=requires,
    )


@rule("ResizeBilinearGrad ResizeNearestNeighborGrad")
def resize_gradient(node: Node) -> Rule:
    is_bilinear, after = "Bilinear" in node.op, node.inputs[0].dims[1:3]
    before = node.inputs[1].dims[1:3] if is_bilinear else elements(node.inputs[1])
    axes = {
        dim: _Axis(node, size, count)
        for dim, size, count in zip(_SPATIAL, before, after, strict=True)
    }

    def emit(device: Local) -> Sequence[Ref] | Ref:
        gradient = device.inputs[0]
        if not any(map(device.axes, _SPATIAL)):
            return device.same(
                gradient,
                device.fill(device.shape(), 0, node.inputs[1].dtype) if is_bilinear else before,
            )
        for dim in _SPATIAL:
            block, order = (
                device.range(dim, axes[dim].size),
                [dim, *range(1, dim), 0, *range(dim + 1, 4)],
            )
            targets = axes[dim].targets(block) if device.axes(dim) else Run(0, axes[dim].count)
            rows, parts = device.op("Transpose", gradient, order), []
            for index, weight in axes[dim].device_taps(device, targets, block.start):
                share = (
                    rows
                    if weight is None
                    else device.op("Mul", rows, _along(device, weight, 0, rows.dtype))
                )
                own = device.op(
                    "SelectV2", device.op("Less", index, block.count), index, -1
                )  # Negatives are dropped.
                parts.append(device.op("UnsortedSegmentSum", share, own, block.count))
            gradient = device.op("Transpose", device.op("AddN", *parts), order)
        return device.cast(gradient, node.outputs[0].dtype)

    def expand(op: Expansion) -> Sequence[Sharded]:
        wanted = {
            d: (d, [[a.targets(rows)] for rows in op.blocks(d, a.size)])
            for d, a in axes.items()
            if op.axes(d)
        }
        return op.local(None, [op.fetch(op.given[0], wanted, "Halo")])

    operands = [_image(after), UNUSED if is_bilinear else rebuilt(node.inputs[1])]
    requires = [] if is_bilinear else _not_empty(*before)
    declared = Rule(operands, [_image(before)], emit=emit, fails_on_empty=True, requires=requires)
    if node.compiled:  # XLA convolves, and so spreads NaN and infinity further than the taps reach.
        return replace(declared, unsplit=_SPATIAL)
    return replace(declared, expand=expand, special=_SPATIAL)


@rule("ResizeBicubic ResizeArea")
def resize_whole_images(node: Node) -> Rule:
    return Rule(
        [[0, UNSPLIT, UNSPLIT, 3]],
        [[0, *map(Unsplit, elements(node.inputs[1])), 3]],
        fails_on_empty=True,
        fails=True,
    )


@rule("CropAndResize")
def crop(node: Node) -> Rule:
    """A box may be of any image, so each device needs them all."""
    crops: list[Entry] = ["box", *map(Unsplit, elements(node.inputs[3])), "channel"]
    return Rule([_IMAGES, ["box", UNSPLIT], ["box"]], [crops], fails_on_empty=True, fails=True)


@rule("CropAndResizeGradBoxes")
def crop_gradient_of_boxes(_: Node) -> Rule:
    operands: list[list[Entry]] = [
        ["box", UNSPLIT, UNSPLIT, "channel"],
        _IMAGES,
        ["box", UNSPLIT],
        ["box"],
    ]
    return Rule(
        operands,
        [["box", Unsplit(4)]],
        reduce={"channel": Reducer.ADD},
        fails_on_empty=True,
        fails=True,
    )


@rule("CropAndResizeGradImage")
def crop_gradient_of_images(node: Node) -> Rule:
    sizes = elements(node.inputs[3])
    crops: list[list[Entry]] = [["box", UNSPLIT, UNSPLIT, "channel"], ["box", UNSPLIT], ["box"]]
    operands = [*crops, rebuilt(node.inputs[3])]
    result: list[Entry] = [*map(Unsplit, sizes[:3]), "channel"]
    declared = Rule(
        operands, [result], {"channel": sizes[3]}, {"box": Reducer.ADD}, emit=with_own_shape(3)
    )
    declared.fails_on_empty = declared.fails = True
    return declared
