"""Max and average pooling, and their gradients."""

from collections.abc import Sequence

from dtx.emit import Ref
from dtx.ir import Dim, DType, Node, Requirement, dims, requirements
from dtx.rules.declaration import CannotShard, Dims, Rule, Unused, rule
from dtx.rules.expansion import EmitHook, ExpandHook, Expansion, Local, with_own_shape
from dtx.rules.helpers.operands import elements, integers, rebuilt
from dtx.rules.helpers.windows import Geometry, overhang, pad
from dtx.rules.ops.reduction import identity_of
from dtx.rules.traits import Trait
from dtx.sharding import Reducer
from dtx.spmd import Sharded


class _Pooling(Geometry):
    """The windows of a pooling, and the labels of the forward op's input and output."""

    def __init__(self, node: Node, image: Sequence[Dim]) -> None:
        if node.op.endswith("V2"):
            ksize, strides = map(integers, node.inputs[-2:])
        else:
            ksize = node.attrs["ksize"]
            strides = node.attrs["strides"]
        data_format = node.attrs["data_format"]
        channel = 1 if data_format[1] == "C" else len(image) - 1
        is_only_spatial = {ksize[0], ksize[channel], strides[0], strides[channel]} == {1}
        if not is_only_spatial or "VECT" in data_format:
            raise CannotShard("it pools over the batch or the channels")
        widths = [width for dim, width in enumerate(ksize) if dim not in (0, channel)]
        super().__init__(node.attrs, image, widths, strides)
        self.input_labels = self.image(channel)
        self.output_labels = self.image(channel, is_output=True)
        self._valid_attrs = {
            "ksize": ksize,
            "strides": strides,
            "padding": "VALID",
            "data_format": data_format,
        }

    def rule(
        self,
        operands: Sequence[Dims | Unused | None],
        result: Dims,
        requires: Sequence[Requirement],
        expand: ExpandHook,
        windowed: EmitHook,
    ) -> Rule:
        """`expand` fetches the halos, and then runs `windowed`."""
        return Rule(
            operands,
            [result],
            expand_if_split=self.halo_dims,
            expand=expand,
            emit_hooks=[windowed],
            requires=requires,
            fails_on_empty=True,
        )

    def pool(self, device: Local, kind: str, padded: Ref) -> Ref:
        """Emits a "Max" or an "Avg" pooling of a block that is already padded."""
        op = f"{kind}Pool3D" if self.rank == 5 else f"{kind}Pool"
        return device.op(op, padded, **self._valid_attrs)

    def edge_corrected(self, device: Local, averages: Ref, backward: bool = False) -> Ref:
        """Divides by the fraction of each window that is not padding, which no average counts."""
        spans = self.spans(device, backward)
        paddings = {dim: overhang(span, self.windows[dim].size) for dim, span in spans.items()}
        if all(before == 0 and after == 0 for before, after in paddings.values()):
            return averages
        unpadded_shape: list[Dim] = [1] * self.rank
        for dim, (before, after) in paddings.items():
            unpadded_shape[dim] = spans[dim].count - before - after
        ones = device.fill(unpadded_shape, 1, DType.float32)
        fractions = self.pool(device, "Avg", pad(device, ones, self.rank, paddings))
        return device.op("RealDiv", averages, device.cast(fractions, averages.dtype))


@rule("MaxPool MaxPoolV2 MaxPool3D AvgPool AvgPool3D")
def pool(node: Node) -> Rule:
    image = node.inputs[0]
    pooling = _Pooling(node, image.dims)
    is_max = node.op.startswith("Max")

    def windowed(device: Local) -> Ref:
        filler = identity_of(Reducer.MAX, image.dtype) if is_max else 0
        padded = pooling.padded(device, device.inputs[0], filler)
        pooled = device.with_operands({0: padded}, **pooling.unpadded_attrs)[0]
        return pooled if is_max else pooling.edge_corrected(device, pooled)

    def expand(op: Expansion) -> Sequence[Sharded]:
        return op.local(windowed, {**op.operands, 0: pooling.with_halo(op, op.operands[0])})

    requires = pooling.requirements()
    return pooling.rule([pooling.input_labels], pooling.output_labels, requires, expand, windowed)


def _window_operands(op: Expansion) -> dict[int, Sharded]:
    """The `ksize` and the `strides`, which the V2 gradients of max pooling take as operands."""
    return {position: value for position, value in op.operands.items() if position > 2}


def _padded_for_max(pooling: _Pooling, device: Local, backward: bool = False) -> Ref:
    lowest = identity_of(Reducer.MAX, device.origin.inputs[0].dtype)
    return pooling.padded(device, device.inputs[0], lowest, backward)


@rule("MaxPoolGrad MaxPoolGradV2 MaxPool3DGrad", Trait.MISHANDLES_EMPTY)
def max_pool_gradient(node: Node) -> Rule:
    """Under a spatial split, recomputing the forward op's output is cheaper than fetching it."""
    image, output, upstream = node.inputs[:3]
    pooling = _Pooling(node, image.dims)

    def windowed(device: Local) -> Ref:
        padded = _padded_for_max(pooling, device, backward=True)
        pooled = pooling.pool(device, "Max", padded)
        result = device.with_operands({0: padded, 1: pooled}, **pooling.unpadded_attrs)[0]
        return pooling.cropped(device, result)

    def expand(op: Expansion) -> Sequence[Sharded]:
        gradient = pooling.with_touching(op, op.operands[2])
        with_halo = pooling.with_halo(op, op.operands[0], backward=True)
        return op.local(windowed, {0: with_halo, 2: gradient, **_window_operands(op)})

    operands = [pooling.input_labels, pooling.output_labels, pooling.output_labels]
    requires = pooling.requirements(output.dims, upstream.dims)
    return pooling.rule(operands, pooling.input_labels, requires, expand, windowed)


@rule("MaxPoolGradGrad MaxPoolGradGradV2 MaxPool3DGradGrad", Trait.MISHANDLES_EMPTY)
def max_pool_second_gradient(node: Node) -> Rule:
    """The upstream gradient has the image's shape, and the result has that of the pooled image."""
    image, output, upstream = node.inputs[:3]
    pooling = _Pooling(node, image.dims)

    def windowed(device: Local) -> Ref:
        padded = _padded_for_max(pooling, device)
        gradient = pooling.padded(device, device.inputs[2])
        pooled = pooling.pool(device, "Max", padded)
        return device.with_operands({0: padded, 1: pooled, 2: gradient}, **pooling.unpadded_attrs)[
            0
        ]

    def expand(op: Expansion) -> Sequence[Sharded]:
        gradient = pooling.with_halo(op, op.operands[2])
        with_halo = pooling.with_halo(op, op.operands[0])
        return op.local(windowed, {0: with_halo, 2: gradient, **_window_operands(op)})

    operands = [pooling.input_labels, pooling.output_labels, pooling.input_labels]
    requires = pooling.requirements(output.dims)
    requires += map(requirements.equal, image.dims, upstream.dims)
    return pooling.rule(operands, pooling.output_labels, requires, expand, windowed)


@rule("AvgPoolGrad AvgPool3DGrad")
def average_pool_gradient(node: Node) -> Rule:
    shape_operand, upstream = node.inputs
    image = elements(shape_operand)
    pooling = _Pooling(node, image)
    channel = pooling.channel

    def windowed(device: Local) -> Ref:
        gradient = pooling.edge_corrected(device, device.inputs[0], backward=True)
        result = device.original_op(pooling.span_shape(device), gradient, **pooling.unpadded_attrs)[
            0
        ]
        return pooling.cropped(device, result)

    def expand(op: Expansion) -> Sequence[Sharded]:
        return op.local(windowed, [pooling.with_touching(op, op.operands[1])])

    requires = pooling.requirements(upstream.dims)
    if node.op == "AvgPoolGrad":
        pixels = dims.product(size for dim, size in enumerate(upstream.dims) if dim != channel)
        requires.append(requirements.not_empty(image[channel], "the channels").unless(-pixels))
    operands = [rebuilt(shape_operand), pooling.output_labels]
    declared = pooling.rule(operands, pooling.input_labels, requires, expand, windowed)
    declared.sizes = {0: image[0], channel: image[channel]}
    declared.emit = with_own_shape(0)
    return declared
