"""XLA's convolutions, windowed reductions and padding."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dtx.emit import Operand, Ref
from dtx.ir import Dim, Node, dims, requirements
from dtx.rules.declaration import UNSPLIT, CannotShard, Entry, Resized, Rule, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import dimension_numbers, elements, integers, labels, replaced
from dtx.rules.helpers.windows import Window
from dtx.rules.ops.rearranging import fetch_for_blocks
from dtx.rules.traits import Trait
from dtx.sharding import IndexRun, Reducer
from dtx.spmd import Sharded
from dtx.tf import protos

# The amounts before and after, for each dimension that has a window.
Paddings = list[list[Dim]]


def _dilated(size: Dim, dilation: int) -> Dim:
    """The extent of this many elements if they are `dilation` apart."""
    return size + dims.maximum(size - 1, 0) * (dilation - 1)


class _Footprint(NamedTuple):
    """What lies under the windows of some outputs, along one dimension."""

    inputs: IndexRun
    padding: list[Dim]  # before and after the inputs


class _SlidingWindows:
    """Windows along some dimensions of an op's first operand. Each label is its dimension.

    Unlike the windows of `Geometry`, these may slide over an operand that is itself dilated.
    """

    def __init__(self, node: Node) -> None:
        self._shape = node.inputs[0].dims
        # Only the dimensions along which an output is more than the input at its own index.
        self._windows: dict[int, Window] = {}
        self._paddings: dict[int, list[Dim]] = {}
        self._base_dilations: dict[int, int] = {}
        self.operand_labels: dict[int, Entry] = {}
        self.result_labels: dict[int, Entry] = {}

    def add(
        self, dim: int, width: Dim, stride: int, base_dilation: int, padding: Sequence[Dim]
    ) -> None:
        """The operand is dilated by `base_dilation` first, and then padded."""
        self._paddings[dim] = list(padding)
        self._base_dilations[dim] = base_dilation
        is_pointwise = (width, stride, base_dilation, *padding) == (1, 1, 1, 0, 0)
        if is_pointwise:
            self.operand_labels[dim] = self.result_labels[dim] = dim
            return
        size = _dilated(self._shape[dim], base_dilation)
        count = dims.maximum((size + dims.total(padding) - width) // stride + 1, 0)
        self._windows[dim] = Window(size, width, stride, padding[0], count)
        self.operand_labels[dim] = Resized(dim, self._shape[dim])
        self.result_labels[dim] = Resized(dim, count)

    def _footprint(self, dim: int, outputs: IndexRun) -> _Footprint:
        span = self._windows[dim].inputs_under(outputs)
        dilation = self._base_dilations[dim]
        inside = IndexRun(0, self._shape[dim], dilation).intersect(span)
        before = dims.clamp(inside.start - span.start, 0, span.count)
        after = span.count - before - _dilated(inside.count, dilation)
        return _Footprint(IndexRun(inside.start // dilation, inside.count), [before, after])

    def plain_rule(self) -> Rule:
        """The labels of an op that has a window along every dimension."""
        return Rule([list(self.operand_labels.values())], [list(self.result_labels.values())])

    def with_halos(
        self, declared: Rule, emit_with_paddings: Callable[[Local, Paddings], list[Ref]]
    ) -> Rule:
        """Adds to a rule that each block fetches its halos, and pads only at the tensor's edges."""
        output_sizes = {dim: window.count for dim, window in self._windows.items()}

        def windowed(device: Local) -> list[Ref]:
            paddings = dict(self._paddings)
            for dim, size in output_sizes.items():
                if device.axes(dim):
                    paddings[dim] = self._footprint(dim, device.range(dim, size)).padding
            return emit_with_paddings(device, list(paddings.values()))

        def needed(dim: int, block: IndexRun) -> list[IndexRun]:
            return [self._footprint(dim, block).inputs]

        def expand(op: Expansion) -> Sequence[Sharded]:
            fetched = fetch_for_blocks(op, op.operands[0], output_sizes, needed, "Halo")
            return op.local(windowed, {**op.operands, 0: fetched})

        declared.expand_if_split = list(self._windows)
        declared.expand = expand
        declared.emit_hooks = [windowed]
        return declared


@rule("XlaPad")
def pad(node: Node) -> Rule:
    """Padding is a window of width 1. Interior padding dilates the operand."""
    low = elements(node.inputs[2])
    high = elements(node.inputs[3])
    interior = integers(node.inputs[4])
    sliding = _SlidingWindows(node)
    requires = []
    amounts = zip(node.inputs[0].dims, low, high, interior, strict=True)
    for dim, (size, before, after, gap) in enumerate(amounts):
        sliding.add(dim, width=1, stride=1, base_dilation=gap + 1, padding=(before, after))
        padded_size = _dilated(size, gap + 1) + before + after
        requires.append(requirements.not_negative(padded_size, "a padded size"))

    def emit_with_paddings(device: Local, paddings: Paddings) -> list[Ref]:
        befores = [before for before, _ in paddings]
        afters = [after for _, after in paddings]
        return device.with_operands({2: befores, 3: afters})

    declared = sliding.plain_rule()
    declared.requires = requires
    return sliding.with_halos(declared, emit_with_paddings)


@rule("XlaReduceWindow")
def reduce_window(node: Node) -> Rule:
    padding = elements(node.inputs[6])
    widths = elements(node.inputs[2])
    strides, base_dilations, window_dilations = map(integers, node.inputs[3:6])
    sliding = _SlidingWindows(node)
    windows = zip(widths, strides, base_dilations, window_dilations, strict=True)
    for dim, (width, stride, base_dilation, window_dilation) in enumerate(windows):
        extent = (width - 1) * window_dilation + 1
        sliding.add(dim, extent, stride, base_dilation, padding[2 * dim : 2 * dim + 2])

    def emit_with_paddings(device: Local, paddings: Paddings) -> list[Ref]:
        return device.with_operands({6: paddings})

    return sliding.with_halos(sliding.plain_rule(), emit_with_paddings)


@rule("XlaConv XlaConvV2", Trait.MISHANDLES_EMPTY)
def convolution(node: Node) -> Rule:
    """With several feature groups, the channels are split only by group, as if depthwise."""
    image, kernel = node.inputs[:2]
    numbers = dimension_numbers(node, protos.ConvolutionDimensionNumbers)
    if node.attrs.get("batch_group_count", 1) != 1:
        raise CannotShard("it convolves groups of the batch")
    padding = elements(node.inputs[3])
    strides = integers(node.inputs[2])
    base_dilations = integers(node.inputs[4])
    window_dilations = integers(node.inputs[5])
    (groups,) = integers(node.inputs[6])
    inputs_per_group = kernel.dims[numbers.kernel_input_feature_dimension]
    outputs = kernel.dims[numbers.kernel_output_feature_dimension]

    input_channels: Entry = ("group", "in") if groups > 1 else "in"
    output_channels: Entry = ("group", "out") if groups > 1 else "out"
    image_labels: dict[int, Entry] = {
        numbers.input_batch_dimension: "batch",
        numbers.input_feature_dimension: input_channels,
    }
    kernel_labels: dict[int, Entry] = {
        numbers.kernel_input_feature_dimension: "in",
        numbers.kernel_output_feature_dimension: output_channels,
    }
    result_labels: dict[int, Entry] = {
        numbers.output_batch_dimension: "batch",
        numbers.output_feature_dimension: output_channels,
    }
    sliding = _SlidingWindows(node)
    output_area = []
    for i, dim in enumerate(numbers.input_spatial_dimensions):
        extent = (kernel.dims[numbers.kernel_spatial_dimensions[i]] - 1) * window_dilations[i] + 1
        sliding.add(dim, extent, strides[i], base_dilations[i], padding[2 * i : 2 * i + 2])
        image_labels[dim] = sliding.operand_labels[dim]
        entry = sliding.result_labels[dim]
        result_labels[numbers.output_spatial_dimensions[i]] = entry
        output_size = entry.size if isinstance(entry, Resized) else None
        output_area.append(output_size or image.dims[dim])

    def local_group_count(device: Local) -> dict[int, Operand]:
        """The operand to replace, if a device has only some of the groups."""
        if groups <= 1:
            return {}
        return {6: device.operand_shape()[numbers.input_feature_dimension] // inputs_per_group}

    def emit(device: Local) -> list[Ref]:
        return device.with_operands(local_group_count(device))

    def emit_with_paddings(device: Local, paddings: Paddings) -> list[Ref]:
        return device.with_operands({3: paddings, **local_group_count(device)})

    batch = image.dims[numbers.input_batch_dimension]
    declared = Rule(
        [replaced(labels(image), image_labels), replaced([UNSPLIT] * kernel.rank, kernel_labels)],
        [replaced(labels(image), result_labels)],
        reduce={"in": Reducer.ADD},
        emit=emit,
        flops=dims.product([2, batch, *kernel.dims, *output_area]),
        fails_on_empty=True,
    )
    if groups > 1:
        declared.sizes = {"group": groups, "in": inputs_per_group, "out": outputs // groups}
        declared.unsplit = ("in", "out")
    return sliding.with_halos(declared, emit_with_paddings)
