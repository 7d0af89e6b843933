"""Convolutions and their gradients, split by batch, by space or by channels."""

from collections.abc import Sequence
from typing import Any

from dtx.emit import Operand, Ref
from dtx.ir import Dim, DType, Node, Value, dims, requirements
from dtx.rules.declaration import UNUSED, Entry, Resized, Rule, Unsplit, Unused, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.grouped_convolution import Groups
from dtx.rules.helpers.operands import elements, rebuilt
from dtx.rules.helpers.windows import Geometry
from dtx.rules.traits import Trait, mark
from dtx.sharding import Reducer
from dtx.spmd import Label, Sharded

# These take a tensor only for its shape. Each is written as its twin, which takes the sizes.
_TWINS = {
    "Conv2DBackpropInputV2": "Conv2DBackpropInput",
    "Conv2DBackpropFilterV2": "Conv2DBackpropFilter",
    "Conv3DBackpropInput": "Conv3DBackpropInputV2",
    "Conv3DBackpropFilter": "Conv3DBackpropFilterV2",
}


mark(
    "Conv2D* Conv3D* DepthwiseConv2dNative*", Trait.MISHANDLES_EMPTY
)  # oneDNN gives the operand's shape


class _Convolution(Geometry):
    """The labels of the input `x`, the filter `f` and the output `y`, whichever of them is the result."""

    def __init__(
        self, node: Node, image: Sequence[Dim], kernel: Sequence[Dim], *outputs: Sequence[Dim]
    ) -> None:
        super().__init__(node.attrs, image, kernel[:-2], node.attrs["strides"])
        self.sizes: dict[Label, Dim] = {"in": kernel[-2], "out": kernel[-1]}
        channels = image[self.channel]
        count = dims.quotient(channels, kernel[-2])
        is_known = isinstance(count, int) and (
            count < 2 or dims.quotient(kernel[-1], count) is not None
        )
        is_dynamic = not is_known and not node.op.startswith(
            "Depthwise"
        )  # the groups, or the outputs of each
        self.groups = Groups(channels, kernel, is_dynamic)
        source: Entry = "in"
        target: Entry = "out"
        filter_target: Entry = "out"
        if node.op.startswith("Depthwise"):
            target = ("in", "out")
        elif is_dynamic:
            source = Resized("in", channels)
        elif isinstance(count, int) and count > 1:
            self.sizes |= {"group": count, "out": kernel[-1] // count}
            source, target, filter_target = ("group", "in"), ("group", "out"), ("group", "out")
        self.x, self.y = self.image(source), self.image(target, is_output=True)
        self.f: list[Entry] = [*map(Unsplit, kernel[:-2]), "in", filter_target]
        flops = dims.product(
            [2, image[0], *kernel, *(window.count for window in self.windows.values())]
        )
        self.options: dict[str, Any] = {
            "special": self.special,
            "fails_on_empty": True,
            "flops": flops,
        }
        self.options["requires"] = self.requirements(*outputs)
        if is_dynamic:
            self.options["requires"] += self.groups.requirements()
            self.options |= {"special": [*self.special, "in"], "ranged": ["out"]}
            self.options["usually_equal"] = (
                [] if isinstance(count, int) else [(kernel[-2], channels)]
            )

    def fetched_image(self, op: Expansion, image: Sharded) -> Sharded:
        """With its halos, and with the channels of all groups."""
        channels = self.groups.fetches(op, self.channel, self.groups.channels)
        return op.fetch(image, self.halos(op) | channels, "Halo")

    def own_image(self, device: Local) -> Ref:
        """What a device convolves, from its block of the `fetched_image`."""
        return self.padded(device, self.groups.own_channels(device, self.channel))


def _sizes_of(node: Node, value: Value) -> tuple[list[Dim], Unused | None]:
    return (list(value.dims), UNUSED) if node.op in _TWINS else (elements(value), rebuilt(value))


def _gradient(device: Local, *operands: Operand, **attrs: object) -> Ref:
    node = device.origin
    if node.op not in _TWINS:
        return device.same(*operands, **attrs)[0]
    refs = [each if isinstance(each, Ref) else device.ints(each, DType.int32) for each in operands]
    return Ref(device.like_origin(_TWINS[node.op], refs, attrs))


@rule("Conv2D Conv3D DepthwiseConv2dNative")
def convolution(node: Node) -> Rule:
    c = _Convolution(node, node.inputs[0].dims, node.inputs[1].dims)

    c.options["requires"] += [
        requirements.not_empty(size, "the filter") for size in node.inputs[1].dims
    ]

    def convolved(device: Local, image: Ref, **attrs: Any) -> Ref:
        kernel = c.groups.with_all_outputs(device, device.inputs[1], c.rank - 1)
        return c.groups.own_part(device, device.same(image, kernel, **attrs)[0], c.channel, "out")

    def unsplit(device: Local) -> Ref:
        return convolved(device, device.inputs[0])

    def windowed(device: Local) -> Ref:
        return convolved(device, c.own_image(device), **c.unpadded)

    def expand(op: Expansion) -> Sequence[Sharded]:
        return op.local(windowed, [c.fetched_image(op, op.given[0]), op.given[1]])

    summed: dict[Label, Reducer] = {"in": Reducer.ADD}
    return Rule(
        [c.x, c.f],
        [c.y],
        c.sizes,
        summed,
        emit=unsplit,
        expand=expand,
        emit_hooks=[windowed],
        **c.options,
    )


@rule("Conv2DBackpropInput Conv2DBackpropInputV2 Conv3DBackpropInput Conv3DBackpropInputV2")
@rule("DepthwiseConv2dNativeBackpropInput")
def input_gradient(node: Node) -> Rule:
    """This is also the transposed convolution."""
    image, sizes_operand = _sizes_of(node, node.inputs[0])
    kernel, batch = node.inputs[1].dims, node.inputs[2].dims[0]
    if len(image) == 2:  # Only height and width are given.
        image.insert(0 if node.attrs["data_format"] == "NCHW" else 2, kernel[-2])
        image.insert(0, batch)
    c = _Convolution(node, [batch, *image[1:]], kernel, node.inputs[2].dims)
    depth = image[c.channel] if c.groups.is_dynamic else kernel[-2] * c.sizes.get("group", 1)
    c.options["requires"] += [
        requirements.equal(image[0], batch, "the batch of its result must be its operand's"),
        requirements.equal(image[c.channel], depth, "the channels must be the filter's"),
    ]

    def transposed(
        device: Local, shape: Sequence[Dim], weights: Ref, gradient: Ref, **attrs: Any
    ) -> Ref:
        weights = c.groups.with_all_outputs(device, weights, c.rank - 1)
        gradient = c.groups.with_all_outputs(device, gradient, c.channel)
        wide = c.groups.widened(device, shape, c.channel, "in")
        return c.groups.own_part(
            device, _gradient(device, wide, weights, gradient, **attrs), c.channel, "in"
        )

    def unsplit(device: Local) -> Ref:
        return transposed(device, device.shape(), device.inputs[1], device.inputs[2])

    def windowed(device: Local) -> Ref:
        return c.cropped(
            device, transposed(device, c.span_shape(device), *device.inputs.values(), **c.unpadded)
        )

    def expand(op: Expansion) -> Sequence[Sharded]:
        weights = op.fetch(op.given[1], c.groups.fetches(op, c.rank - 2, kernel[-2]))
        return op.local(windowed, [weights, c.with_touching(op, op.given[2])])

    summed: dict[Label, Reducer] = {"out": Reducer.ADD}
    operands = [sizes_operand, c.f, c.y]
    return Rule(
        operands,
        [c.x],
        c.sizes,
        summed,
        emit=unsplit,
        expand=expand,
        emit_hooks=[windowed],
        **c.options,
    )


@rule("Conv2DBackpropFilter Conv2DBackpropFilterV2 Conv3DBackpropFilter Conv3DBackpropFilterV2")
@rule("DepthwiseConv2dNativeBackpropFilter")
def filter_gradient(node: Node) -> Rule:
    kernel, sizes_operand = _sizes_of(node, node.inputs[1])
    c = _Convolution(node, node.inputs[0].dims, kernel, node.inputs[2].dims)

    def correlated(device: Local, image: Ref, gradient: Ref, **attrs: Any) -> Ref:
        gradient = c.groups.with_all_outputs(device, gradient, c.channel)
        wide = c.groups.widened(device, device.shape(), c.rank - 1, "out")
        return c.groups.own_part(
            device, _gradient(device, image, wide, gradient, **attrs), c.rank - 1, "out"
        )

    def unsplit(device: Local) -> Ref:
        return correlated(device, device.inputs[0], device.inputs[2])

    def windowed(device: Local) -> Ref:
        return correlated(device, c.own_image(device), device.inputs[1], **c.unpadded)

    def expand(op: Expansion) -> Sequence[Sharded]:
        return op.local(windowed, [c.fetched_image(op, op.given[0]), op.given[2]])

    summed: dict[Label, Reducer] = dict.fromkeys((0, *c.windows), Reducer.ADD)
    operands = [c.x, sizes_operand, c.y]
    return Rule(
        operands,
        [c.f],
        c.sizes,
        summed,
        emit=unsplit,
        expand=expand,
        emit_hooks=[windowed],
        **c.options,
    )
