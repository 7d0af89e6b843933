"""Quantising, dequantising and fake quantisation.

These ops work on each element by itself, given a range for the whole tensor or for each channel.
"""

from collections.abc import Sequence

from dtx.emit import Ref
from dtx.ir import Node, Value
from dtx.rules.declaration import CannotShard, Dims, Entry, Rule, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import axis_in, labels
from dtx.sharding import IndexRun, Reducer
from dtx.spmd import Label, Sharded

_LOW, _HIGH = -1, -2  # The keys under which a hook finds a tensor's extremes, beside the operands.


def _channels(node: Node, attribute: str = "axis") -> list[Entry]:
    """The labels of a range: none if one serves the whole tensor, which the axis -1 stands for."""
    axis = node.attrs.get(attribute, -1)
    return [] if axis == -1 else [axis_in(axis, node.inputs[0].rank)]


def _ranges(values: Sequence[Value], channels: Dims) -> list[Dims | None]:
    """The entries for the operands that give ranges. A whole tensor's need not be a scalar."""
    return [channels or None for _ in values]


def _summed_but(dims: Dims, channels: Dims) -> dict[Label, Reducer]:
    return {label: Reducer.ADD for label in range(len(dims)) if label not in channels}


@rule("QuantizeV2")
def quantize(node: Node) -> Rule:
    """The op also returns the range that it has used, which does not depend on the elements."""
    dims = labels(node.inputs[0])
    channels = _channels(node)
    if channels:
        count = node.inputs[0].dims[node.attrs["axis"]]
        if not isinstance(count, int) or count == 1 or node.attrs["mode"] == "MIN_FIRST":
            raise CannotShard("it treats one channel differently from several")

    def emit(device: Local) -> list[Ref]:
        # For a block of one channel, the kernel returns scalars.
        quantized, *bounds = device.unchanged()
        return [quantized, *(device.op("Reshape", bound, device.shape(1)) for bound in bounds)]

    operands = [dims, *_ranges(node.inputs[1:], channels)]
    return Rule(operands, [dims, channels, channels], emit=emit, may_fail=True)


@rule("Dequantize")
def dequantize(node: Node) -> Rule:
    dims = labels(node.inputs[0])
    channels = _channels(node)
    # This mode accepts one channel but not several, so a block must not hide that there are more.
    unsplit = [node.attrs["axis"]] if channels and node.attrs["mode"] == "MIN_FIRST" else []
    operands = [dims, *_ranges(node.inputs[1:], channels)]
    return Rule(operands, [dims], unsplit=unsplit)


@rule("UniformQuantize UniformDequantize")
def uniform(node: Node) -> Rule:
    dims = labels(node.inputs[0])
    ranges = _ranges(node.inputs[1:], _channels(node, "quantization_axis"))
    return Rule([dims, *ranges], [dims], fails_on_empty=True)


@rule("UniformRequantize")
def uniform_requantize(node: Node) -> Rule:
    dims = labels(node.inputs[0])
    old = _ranges(node.inputs[1:3], _channels(node, "input_quantization_axis"))
    new = _ranges(node.inputs[3:], _channels(node, "output_quantization_axis"))
    return Rule([dims, *old, *new], [dims], fails_on_empty=True)


def _fake_channels(node: Node) -> list[Entry]:
    return labels(node.inputs[0])[-1:] if "PerChannel" in node.op else []


@rule("FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(node: Node) -> Rule:
    dims = labels(node.inputs[0])
    ranges = _ranges(node.inputs[1:], _fake_channels(node))
    return Rule([dims, *ranges], [dims], fails_on_empty=True)


@rule("FakeQuantWithMinMaxVarsGradient FakeQuantWithMinMaxVarsPerChannelGradient")
def fake_quantize_gradient(node: Node) -> Rule:
    """The gradient of a bound is the sum over the elements that lie beyond it."""
    dims = labels(node.inputs[0])
    channels = _fake_channels(node)
    return Rule(
        [dims, dims, *_ranges(node.inputs[2:], channels)],
        [dims, channels, channels],
        reduce=_summed_but(dims, channels),
        fails_on_empty=True,
    )


@rule("QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4")
def round_trip(node: Node) -> Rule:
    """If no range is given, the op takes that of its elements. The devices then find it first."""
    dims = labels(node.inputs[0])
    channels = _channels(node)
    operands = [dims, *_ranges(node.inputs[1:3], channels)]
    declared = Rule(operands, [dims], fails_on_empty=True, may_fail=True)
    within_channel = [dim for dim in range(len(dims)) if dim not in channels]
    if node.attrs["range_given"] or not within_channel:
        return declared

    def with_extremes(device: Local) -> Ref:
        """Runs the op on the block with the extremes appended. A given range would also clamp."""
        dim = within_channel[0]
        shape = list(device.shape())
        length, shape[dim] = shape[dim], 1
        extremes = [device.op("BroadcastTo", device.inputs[key], shape) for key in (_LOW, _HIGH)]
        (rounded,) = device.with_operands({0: device.concat([device.inputs[0], *extremes], dim)})
        return device.select(rounded, len(shape), {dim: IndexRun(0, length)})

    def expand(op: Expansion) -> Sequence[Sharded]:
        low = op.reduced(op.apply("Min", op.operands[0], within_channel, keep_dims=True))
        high = op.reduced(op.apply("Max", op.operands[0], within_channel, keep_dims=True))
        return op.local(with_extremes, {**op.operands, _LOW: low, _HIGH: high})

    declared.expand_if_split = within_channel
    declared.expand = expand
    declared.emit_hooks = [with_extremes]
    return declared


@rule("QuantizeAndDequantizeV4Grad")
def round_trip_gradient(node: Node) -> Rule:
    """The gradients of the bounds are zeros."""
    dims = labels(node.inputs[0])
    channels = _channels(node)
    operands = [dims, dims, *_ranges(node.inputs[2:], channels)]
    return Rule(operands, [dims, channels, channels], fails_on_empty=True)
