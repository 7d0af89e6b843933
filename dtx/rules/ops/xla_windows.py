"""XLA's convolutions, windowed reductions and padding."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from dtx.emit import Operand, Ref
from dtx.ir import Dim, Node, dims, requirements
from dtx.rules.declaration import UNSPLIT, CannotShard, Entry, Resized, Rule, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import dimension_numbers, elements, integers, labels, replaced
from dtx.rules.helpers.windows import Window
from dtx.rules.traits import Trait
from dtx.sharding import Reducer, Run
from dtx.spmd import Sharded
from dtx.tf import protos

Paddings = list[list[Dim]]  # before and after, for each dimension that has a window


def _spread(size: Dim, spacing: int) -> Dim:
    return size + dims.maximum(size - 1, 0) * (spacing - 1)


class _Sliding:
    """Windows along some dimensions of the first operand, whose labels are their positions."""

    def __init__(self, node: Node) -> None:
        self._shape, self._windows = node.inputs[0].dims, dict[int, Window]()
        self._paddings: dict[int, list[Dim]] = {}
        self._spacings: dict[int, int] = {}
        self.source: dict[int, Entry] = {}
        self.result: dict[int, Entry] = {}

    def add(self, dim: int, width: Dim, stride: int, spacing: int, padding: Sequence[Dim]) -> None:
        """`spacing` is the distance to which the operand's elements are spread before it is padded."""
        self._paddings[dim], self._spacings[dim], size = (
            list(padding),
            spacing,
            _spread(self._shape[dim], spacing),
        )
        count = dims.maximum((size + dims.total(padding) - width) // stride + 1, 0)
        if (width, stride, spacing, *padding) == (1, 1, 1, 0, 0):
            self.source[dim] = self.result[dim] = dim
        else:
            self._windows[dim] = Window(size, width, stride, padding[0], count)
            self.source[dim], self.result[dim] = Resized(dim, self._shape[dim]), Resized(dim, count)

    def _under(self, dim: int, outputs: Run) -> tuple[Run, list[Dim]]:
        """The operand's indices under these outputs' windows, and the padding around them."""
        span, spacing = self._windows[dim].span(outputs), self._spacings[dim]
        inside = Run(0, self._shape[dim], spacing).within(span)
        before = dims.clamp(inside.start - span.start, 0, span.count)
        after = span.count - before - _spread(inside.count, spacing)
        return Run(inside.start // spacing, inside.count), [before, after]

    def declared(self, base: Rule, run: Callable[[Local, Paddings], list[Ref]]) -> Rule:
        """`run` writes the op with other paddings."""

        def windowed(device: Local) -> list[Ref]:
            split = ((dim, window) for dim, window in self._windows.items() if device.axes(dim))
            own = {
                dim: self._under(dim, device.range(dim, window.count))[1] for dim, window in split
            }
            return run(device, list((self._paddings | own).values()))

        def expand(op: Expansion) -> Sequence[Sharded]:
            wanted = {
                dim: (dim, [[self._under(dim, block)[0]] for block in op.blocks(dim, window.count)])
                for dim, window in self._windows.items()
                if op.axes(dim)
            }
            return op.local(windowed, {**op.given, 0: op.fetch(op.given[0], wanted, "Halo")})

        return replace(base, special=list(self._windows), expand=expand, emit_hooks=[windowed])


@rule("XlaPad")
def pad(node: Node) -> Rule:
    sliding, (low, high) = _Sliding(node), map(elements, node.inputs[2:4])
    for dim, gap in enumerate(integers(node.inputs[4])):
        sliding.add(dim, 1, 1, gap + 1, (low[dim], high[dim]))
    sizes = zip(node.inputs[0].dims, low, high, integers(node.inputs[4]), strict=True)
    left = [_spread(size, gap + 1) + before + after for size, before, after, gap in sizes]
    base = Rule([list(sliding.source.values())], [list(sliding.result.values())])
    base.requires = [requirements.not_negative(size, "a padded size") for size in left]
    return sliding.declared(
        base, lambda device, own: device.changed(dict(enumerate(zip(*own, strict=True), 2)))
    )


@rule("XlaReduceWindow")
def reduce_window(node: Node) -> Rule:
    sliding, padding = _Sliding(node), elements(node.inputs[6])
    windows = zip(elements(node.inputs[2]), *map(integers, node.inputs[3:6]), strict=True)
    for dim, (width, stride, spacing, dilation) in enumerate(windows):
        sliding.add(
            dim, (width - 1) * dilation + 1, stride, spacing, padding[2 * dim : 2 * dim + 2]
        )
    base = Rule([list(sliding.source.values())], [list(sliding.result.values())])
    return sliding.declared(base, lambda device, own: device.changed({6: own}))


@rule("XlaConv XlaConvV2", Trait.MISHANDLES_EMPTY)
def convolution(node: Node) -> Rule:
    (image, kernel), numbers = (
        node.inputs[:2],
        dimension_numbers(node, protos.ConvolutionDimensionNumbers),
    )
    if node.attrs.get("batch_group_count", 1) != 1:
        raise CannotShard("it convolves groups of the batch")
    sliding, padding = _Sliding(node), elements(node.inputs[3])
    strides, spacings, dilations = (integers(node.inputs[at]) for at in (2, 4, 5))
    result: dict[int, Entry] = {numbers.output_batch_dimension: "batch"}
    for at, dim in enumerate(numbers.input_spatial_dimensions):
        width = (kernel.dims[numbers.kernel_spatial_dimensions[at]] - 1) * dilations[at] + 1
        sliding.add(dim, width, strides[at], spacings[at], padding[2 * at : 2 * at + 2])
        result[numbers.output_spatial_dimensions[at]] = sliding.result[dim]
    (groups,), features = integers(node.inputs[6]), numbers.input_feature_dimension
    inner, outer = (
        kernel.dims[at]
        for at in (numbers.kernel_input_feature_dimension, numbers.kernel_output_feature_dimension)
    )
    # Whole groups are split, as the channels of a depthwise convolution are.
    read: Entry = ("group", "in") if groups > 1 else "in"
    made: Entry = ("group", "out") if groups > 1 else "out"
    source = {**sliding.source, numbers.input_batch_dimension: "batch", features: read}
    weights = {
        numbers.kernel_input_feature_dimension: "in",
        numbers.kernel_output_feature_dimension: made,
    }
    operands = [replaced(labels(image), source), replaced([UNSPLIT] * kernel.rank, weights)]
    result[numbers.output_feature_dimension] = made
    counts = (
        getattr(entry, "size", None) or image.dims[dim] for dim, entry in sliding.result.items()
    )
    flops = dims.product([2, image.dims[numbers.input_batch_dimension], *kernel.dims, *counts])

    def own_groups(device: Local) -> dict[int, Operand]:
        return {6: device.operand_shape()[features] // inner} if groups > 1 else {}

    base = Rule(
        operands,
        [replaced(labels(image), result)],
        reduce={"in": Reducer.ADD},
        flops=flops,
        fails_on_empty=True,
    )
    base.emit = lambda device: device.changed(own_groups(device))
    if groups > 1:
        base.sizes, base.unsplit = (
            {"group": groups, "in": inner, "out": outer // groups},
            ("in", "out"),
        )
    return sliding.declared(
        base, lambda device, own: device.changed({3: own, **own_groups(device)})
    )
