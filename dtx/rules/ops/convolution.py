"""Convolutions and their gradients, split by batch, by space or by channels."""

from collections.abc import Mapping, Sequence
from typing import Any

from dtx.emit import Operand, Ref
from dtx.ir import Dim, DType, Node, Value, dims, requirements
from dtx.rules.declaration import (
    UNUSED,
    Dims,
    Entry,
    Resized,
    Rule,
    Unsplit,
    Unused,
    rule,
)
from dtx.rules.expansion import EmitHook, ExpandHook, Expansion, Local
from dtx.rules.helpers.grouped_convolution import Groups
from dtx.rules.helpers.operands import elements, rebuilt
from dtx.rules.helpers.windows import Geometry, overhang
from dtx.rules.traits import Trait, mark
from dtx.sharding import Reducer
from dtx.spmd import Label, Sharded

# These gradient ops take a tensor only for its shape. Each is emitted as the equivalent op that
# takes the sizes.
_EQUIVALENT_WITH_SIZES = {
    "Conv2DBackpropInputV2": "Conv2DBackpropInput",
    "Conv2DBackpropFilterV2": "Conv2DBackpropFilter",
    "Conv3DBackpropInput": "Conv3DBackpropInputV2",
    "Conv3DBackpropFilter": "Conv3DBackpropFilterV2",
}

# A depthwise convolution with a dilation, which TensorFlow's own CPU kernel would ignore.
DILATED_DEPTHWISE = "DepthwiseConv2dNativeDilated"

# For an empty operand, oneDNN gives a result of the operand's shape.
mark("Conv2D* Conv3D* DepthwiseConv2dNative*", Trait.MISHANDLES_EMPTY)


class _Convolution(Geometry):
    """The labels and sizes that a convolution shares with its two gradients.

    "Input", "filter" and "output" are those of the forward op, whichever of them is the result.
    The channels have the labels "in" and "out", and "group" if there are known to be several.
    """

    def __init__(
        self,
        node: Node,
        image: Sequence[Dim],
        kernel: Sequence[Dim],
        *output_shapes: Sequence[Dim],
    ) -> None:
        """`output_shapes` are those of the operands that must have the output's shape."""
        super().__init__(node.attrs, image, kernel[:-2], node.attrs["strides"])
        self._kernel = kernel
        channels = image[self.channel]
        filter_in = kernel[-2]
        filter_out = kernel[-1]
        self.sizes: dict[Label, Dim] = {"in": filter_in, "out": filter_out}

        is_depthwise = node.op.startswith("Depthwise")
        self._group_count = group_count = dims.quotient(channels, filter_in)
        # Both the number of groups and the number of outputs of each must be known.
        are_groups_known = isinstance(group_count, int) and (
            group_count < 2 or dims.quotient(filter_out, group_count) is not None
        )
        self.groups = Groups(channels, kernel, not are_groups_known and not is_depthwise)

        input_channels: Entry = "in"
        output_channels: Entry = "out"
        filter_outputs: Entry = "out"
        if is_depthwise:
            output_channels = ("in", "out")
        elif self.groups.is_dynamic:
            input_channels = Resized("in", channels)
        elif isinstance(group_count, int) and group_count > 1:
            self.sizes |= {"group": group_count, "out": filter_out // group_count}
            input_channels = ("group", "in")
            output_channels = filter_outputs = ("group", "out")
        self.input_labels = self.image(input_channels)
        self.output_labels = self.image(output_channels, is_output=True)
        self.filter_labels: list[Entry] = [*map(Unsplit, kernel[:-2]), "in", filter_outputs]

        output_area = [window.count for window in self.windows.values()]
        self._flops = dims.product([2, image[0], *kernel, *output_area])
        self.requires = self.requirements(*output_shapes)
        if self.groups.is_dynamic:
            self.requires += self.groups.requirements()

    def rule(
        self,
        operands: Sequence[Dims | Unused | None],
        result: Dims,
        summed: Sequence[Label],
        emit: EmitHook,
        expand: ExpandHook,
        windowed: EmitHook,
    ) -> Rule:
        """`expand` fetches what a block needs of other blocks, and then runs `windowed`."""
        reduce: Mapping[Label, Reducer] = dict.fromkeys(summed, Reducer.ADD)
        declared = Rule(
            operands,
            [result],
            sizes=self.sizes,
            reduce=reduce,
            emit=emit,
            expand=expand,
            emit_hooks=[windowed],
            expand_if_split=self.halo_dims,
            fails_on_empty=True,
            flops=self._flops,
            requires=self.requires,
        )
        if self.groups.is_dynamic:
            declared.expand_if_split = [*self.halo_dims, "in"]
            declared.contiguous = ["out"]
            if not isinstance(self._group_count, int):
                declared.usually_equal = [(self._kernel[-2], self.groups.channels)]
        return declared

    def fetch_image(self, op: Expansion, image: Sharded) -> Sharded:
        """Brings each block of the input its halos, and the channels of all groups."""
        channels = self.groups.fetches(op, self.channel, self.groups.channels)
        return op.fetch(image, self.halos(op) | channels, "Halo")

    def local_image(self, device: Local) -> Ref:
        """What a device convolves without padding, made from its block of `fetch_image`."""
        return self.padded(device, self.groups.own_channels(device, self.channel))


def _result_shape(node: Node, operand: Value) -> tuple[list[Dim], Unused | None]:
    """The shape of a gradient's result, and the rule's entry for the operand that gives it."""
    if node.op in _EQUIVALENT_WITH_SIZES:
        return list(operand.dims), UNUSED
    return elements(operand), rebuilt(operand)


def _emit_gradient(device: Local, *operands: Operand, **attrs: object) -> Ref:
    """Emits the model's gradient op, given its result's shape as sizes."""
    op = device.origin.op
    if op not in _EQUIVALENT_WITH_SIZES:
        return device.original_op(*operands, **attrs)[0]
    refs = [
        operand if isinstance(operand, Ref) else device.ints(operand, DType.int32)
        for operand in operands
    ]
    return Ref(device.like_origin(_EQUIVALENT_WITH_SIZES[op], refs, attrs))


@rule("Conv2D Conv3D DepthwiseConv2dNative")
def convolution(node: Node) -> Rule:
    kernel = node.inputs[1].dims
    conv = _Convolution(node, node.inputs[0].dims, kernel)
    conv.requires += [requirements.not_empty(size, "the filter") for size in kernel]

    def convolve(device: Local, image: Ref, **attrs: Any) -> Ref:
        weights = conv.groups.with_all_outputs(device, device.inputs[1], conv.rank - 1)
        output = device.original_op(image, weights, **attrs)[0]
        return conv.groups.own_block(device, output, conv.channel, "out")

    def emit(device: Local) -> Ref:
        return convolve(device, device.inputs[0])

    def windowed(device: Local) -> Ref:
        if node.op == "Conv2D":
            block = conv.groups.own_channels(device, conv.channel)
            image, attrs = conv.partly_padded(device, block)
            return convolve(device, image, **attrs)
        return convolve(device, conv.local_image(device), **conv.unpadded_attrs)

    def expand(op: Expansion) -> Sequence[Sharded]:
        return op.local(windowed, [conv.fetch_image(op, op.operands[0]), op.operands[1]])

    operands = [conv.input_labels, conv.filter_labels]
    return conv.rule(
        operands, conv.output_labels, summed=["in"], emit=emit, expand=expand, windowed=windowed
    )


@rule(DILATED_DEPTHWISE, Trait.INTERNAL)
def dilated_depthwise(node: Node) -> Rule:
    """Each device takes one halo, and then writes the dilation as the model did: it moves the
    phases of its block into the batch, convolves, and moves them back.
    """
    conv = _Convolution(node, node.inputs[0].dims, node.inputs[1].dims)
    dilations = node.attrs["dilations"][1:3]

    def by_phases(device: Local) -> Ref:
        paddings = []
        crops: list[list[Dim]] = []
        for (dim, span), dilation in zip(conv.spans(device).items(), dilations, strict=True):
            before, after = overhang(span, conv.windows[dim].size)
            to_multiple = -span.count % dilation
            paddings.append([before, after + to_multiple])
            crops.append([0, to_multiple])
        phases = device.op("SpaceToBatchND", device.inputs[0], dilations, paddings)
        attrs = {**conv.unpadded_attrs, "dilations": [1] * 4}
        output = device.like_origin("DepthwiseConv2dNative", [phases, device.inputs[1]], attrs)
        return device.op("BatchToSpaceND", Ref(output), dilations, crops)

    def expand(op: Expansion) -> Sequence[Sharded]:
        return op.local(by_phases, [conv.fetch_image(op, op.operands[0]), op.operands[1]])

    operands = [conv.input_labels, conv.filter_labels]
    return conv.rule(
        operands, conv.output_labels, summed=[], emit=by_phases, expand=expand, windowed=by_phases
    )


@rule("Conv2DBackpropInput Conv2DBackpropInputV2 Conv3DBackpropInput Conv3DBackpropInputV2")
@rule("DepthwiseConv2dNativeBackpropInput")
def input_gradient(node: Node) -> Rule:
    """The gradient of a convolution's input, which is also the transposed convolution."""
    image, shape_operand = _result_shape(node, node.inputs[0])
    kernel = node.inputs[1].dims
    batch = node.inputs[2].dims[0]
    if len(image) == 2:
        # Only height and width are given.
        if node.attrs["data_format"] == "NCHW":
            image = [batch, kernel[-2], *image]
        else:
            image = [batch, *image, kernel[-2]]
    conv = _Convolution(node, [batch, *image[1:]], kernel, node.inputs[2].dims)
    channels = image[conv.channel]
    expected = channels if conv.groups.is_dynamic else kernel[-2] * conv.sizes.get("group", 1)
    conv.requires += [
        requirements.equal(image[0], batch, "the batch of its result must be its operand's"),
        requirements.equal(channels, expected, "the channels must be the filter's"),
    ]

    def backpropagate(
        device: Local, shape: Sequence[Dim], weights: Ref, gradient: Ref, **attrs: Any
    ) -> Ref:
        weights = conv.groups.with_all_outputs(device, weights, conv.rank - 1)
        gradient = conv.groups.with_all_outputs(device, gradient, conv.channel)
        computed_shape = conv.groups.computed_shape(device, shape, conv.channel, "in")
        result = _emit_gradient(device, computed_shape, weights, gradient, **attrs)
        return conv.groups.own_block(device, result, conv.channel, "in")

    def emit(device: Local) -> Ref:
        return backpropagate(device, device.shape(), device.inputs[1], device.inputs[2])

    def windowed(device: Local) -> Ref:
        weights, gradient = device.inputs.values()
        result = backpropagate(
            device, conv.span_shape(device), weights, gradient, **conv.unpadded_attrs
        )
        return conv.cropped(device, result)

    def expand(op: Expansion) -> Sequence[Sharded]:
        weights = op.fetch(op.operands[1], conv.groups.fetches(op, conv.rank - 2, kernel[-2]))
        return op.local(windowed, [weights, conv.with_touching(op, op.operands[2])])

    operands = [shape_operand, conv.filter_labels, conv.output_labels]
    return conv.rule(
        operands, conv.input_labels, summed=["out"], emit=emit, expand=expand, windowed=windowed
    )


@rule("Conv2DBackpropFilter Conv2DBackpropFilterV2 Conv3DBackpropFilter Conv3DBackpropFilterV2")
@rule("DepthwiseConv2dNativeBackpropFilter")
def filter_gradient(node: Node) -> Rule:
    kernel, shape_operand = _result_shape(node, node.inputs[1])
    conv = _Convolution(node, node.inputs[0].dims, kernel, node.inputs[2].dims)

    def backpropagate(device: Local, image: Ref, gradient: Ref, **attrs: Any) -> Ref:
        gradient = conv.groups.with_all_outputs(device, gradient, conv.channel)
        computed_shape = conv.groups.computed_shape(device, device.shape(), conv.rank - 1, "out")
        result = _emit_gradient(device, image, computed_shape, gradient, **attrs)
        return conv.groups.own_block(device, result, conv.rank - 1, "out")

    def emit(device: Local) -> Ref:
        return backpropagate(device, device.inputs[0], device.inputs[2])

    def windowed(device: Local) -> Ref:
        return backpropagate(
            device, conv.local_image(device), device.inputs[1], **conv.unpadded_attrs
        )

    def expand(op: Expansion) -> Sequence[Sharded]:
        return op.local(windowed, [conv.fetch_image(op, op.operands[0]), op.operands[2]])

    return conv.rule(
        [conv.input_labels, shape_operand, conv.output_labels],
        conv.filter_labels,
        summed=[0, *conv.windows],
        emit=emit,
        expand=expand,
        windowed=windowed,
    )
