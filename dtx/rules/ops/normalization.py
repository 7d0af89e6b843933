"""Softmax, cross-entropy and batch normalisation. Along a split dimension, only their statistics move."""

import math
from collections.abc import Sequence
from dataclasses import replace

from dtx.emit import Ref
from dtx.ir import DType, Node, dims, requirements
from dtx.rules.declaration import UNUSED, Dims, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import broadcast, labels, plain
from dtx.rules.helpers.routing import checked_indices
from dtx.rules.traits import Trait
from dtx.spmd import Sharded


def _softmax_parts(op: Expansion, logits: Sharded) -> tuple[Sharded, Sharded, Sharded]:
    """The logits less their maximum, the exponentials of that, and their sum. Halves give float32."""
    shifted = op.apply(
        "Sub", op.widened(logits), op.widened(op.apply("Max", logits, -1, keep_dims=True))
    )
    powers = op.apply("Exp", shifted)
    return shifted, powers, op.settled(op.apply("Sum", powers, -1, keep_dims=True))


@rule("Softmax LogSoftmax")
def softmax(node: Node) -> Rule:
    value = node.inputs[0]

    def expand(op: Expansion) -> Sharded:
        shifted, powers, total = _softmax_parts(op, op.given[0])
        if node.op == "Softmax":
            return op.cast(op.apply("RealDiv", powers, total), value.dtype)
        return op.cast(op.apply("Sub", shifted, op.apply("Log", total)), value.dtype)

    return Rule([labels(value)], [labels(value)], special=[value.rank - 1], expand=expand)


@rule("SoftmaxCrossEntropyWithLogits")
def cross_entropy(node: Node) -> Rule:
    def expand(op: Expansion) -> list[Sharded]:
        shifted, powers, total = _softmax_parts(op, op.given[0])
        targets = op.widened(op.given[1])
        losses = op.apply("Mul", targets, op.apply("Sub", op.apply("Log", total), shifted))
        results = (
            op.apply("Sum", losses, -1),
            op.apply("Sub", op.apply("RealDiv", powers, total), targets),
        )
        return [op.cast(each, node.outputs[0].dtype) for each in results]

    operands, result = broadcast([value.dims for value in node.inputs])
    whole = () if node.inputs[0].shape == node.inputs[1].shape else [1]
    return Rule(
        operands,
        [[0], result],
        unsplit=whole,
        special=[1],
        expand=expand,
        broadcasts=plain(result),
        fails_on_empty=True,
    )


@rule("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(node: Node) -> Rule:
    classes, dtype = node.inputs[0].dims[1], node.inputs[0].dtype

    def check(device: Local) -> Ref:
        return checked_indices(device, device.inputs[0], classes)

    def expand(op: Expansion) -> list[Sharded]:
        shifted, powers, total = _softmax_parts(op, op.given[0])
        given = op.given[1]
        targets = op.local(
            check,
            [given],
            [op.tensor(given.dtype, given.dims, given.sharding)],
            fails_on_empty=False,
        )[0]
        chosen = op.apply(
            "OneHot",
            targets,
            classes,
            *(op.constant(b, DType.bool) for b in (True, False)),
            axis=-1,
        )
        losses = op.apply("Sub", op.apply("Log", total), shifted)
        loss = op.apply(
            "Sum", op.apply("SelectV2", chosen, losses, op.constant(0, total.dtype)), -1
        )
        gradient = op.apply("Sub", op.apply("RealDiv", powers, total), op.cast(chosen, total.dtype))
        if node.compiled:  # XLA answers a label out of range with NaN.
            lowest, limit = (op.constant(bound, given.dtype) for bound in (0, classes))
            is_valid = op.apply(
                "LogicalAnd",
                op.apply("GreaterEqual", given, lowest),
                op.apply("Less", given, limit),
            )
            penalty = op.apply(
                "SelectV2",
                is_valid,
                op.constant(0, total.dtype),
                op.constant(math.nan, total.dtype),
            )
            loss = op.apply("AddV2", loss, penalty)
            gradient = op.apply("AddV2", gradient, op.apply("ExpandDims", penalty, 1))
        return [op.cast(loss, dtype), op.cast(gradient, dtype)]

    declared = Rule.parse(
        "bc,b->b,bc",
        special="c",
        expand=expand,
        emit_hooks=[check],
        fails_on_empty=True,
        indexes=(1, classes),
    )
    return replace(declared, requires=[requirements.not_empty(classes, "the classes")], fails=True)


class _Channels:
    """Moves between an image and its per-channel statistics."""

    def __init__(self, node: Node) -> None:
        image = node.inputs[0]
        self.dim = 1 if node.attrs["data_format"][1] == "C" else image.rank - 1
        self.others = [dim for dim in range(image.rank) if dim != self.dim]
        self.count = dims.product(image.dims[dim] for dim in self.others)
        self._shape = [size if dim == self.dim else 1 for dim, size in enumerate(image.dims)]

    def spread(self, op: Expansion, vector: Sharded) -> Sharded:
        return op.apply("Reshape", vector, self._shape)

    def scaled(self, op: Expansion, image: Sharded, vector: Sharded) -> Sharded:
        return op.apply("Mul", image, self.spread(op, vector))


def _inverse_deviation(op: Expansion, variance: Sharded) -> Sharded:
    return op.apply(
        "Rsqrt", op.apply("AddV2", variance, op.constant(op.node.attrs["epsilon"], variance.dtype))
    )


@rule("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", Trait.MISHANDLES_EMPTY)
def batch_norm(node: Node) -> Rule:
    channels, image = _Channels(node), labels(node.inputs[0])
    training, momentum = node.attrs["is_training"], node.attrs["exponential_avg_factor"]

    def only_image(device: Local) -> Ref:
        return device.unchanged()[0]

    def expand(op: Expansion) -> list[Sharded]:
        reserve = [op.constant(0, DType.float32)] * (len(node.outputs) - 5)
        if not training:  # On an empty block the kernel would report NaN statistics.
            return [
                *op.local(only_image, op.given, [op.result()]),
                *[op.given[3], op.given[4]] * 2,
                *reserve,
            ]
        x = op.widened(op.given[0])
        mean = op.settled(op.apply("Mean", x, channels.others))
        centred = op.apply("Sub", x, channels.spread(op, mean))
        variance = op.settled(op.apply("Mean", op.apply("Square", centred), channels.others))
        scaled = channels.scaled(
            op, centred, op.apply("Mul", op.given[1], _inverse_deviation(op, variance))
        )
        y = op.cast(
            op.apply("AddV2", scaled, channels.spread(op, op.given[2])), node.outputs[0].dtype
        )
        sizes = [
            op.constant(size, x.dtype)
            for size in (channels.count, dims.maximum(channels.count - 1, 1))
        ]
        running = [mean, op.apply("Mul", variance, op.apply("RealDiv", *sizes))]
        for at in range(2 if momentum != 1 else 0):
            old = op.apply("Mul", op.given[3 + at], op.constant(1 - momentum, x.dtype))
            running[at] = op.apply(
                "AddV2", old, op.apply("Mul", running[at], op.constant(momentum, x.dtype))
            )
        return [y, *running, mean, variance, *reserve]

    vector: Dims = [channels.dim]
    estimates = None if training and momentum == 1 else vector  # They may be empty then.
    results = [image, *[vector] * 4, []][: len(node.outputs)]
    operands = [image, vector, vector, estimates, estimates]
    return Rule(
        operands,
        results,
        special=channels.others,
        expand=expand,
        emit_hooks=[only_image],
        fails_on_empty=True,
    )


@rule("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3", Trait.MISHANDLES_EMPTY)
def batch_norm_grad(node: Node) -> Rule:
    channels, image = _Channels(node), labels(node.inputs[0])

    def expand(op: Expansion) -> Sequence[Sharded]:
        upstream, inverse = op.widened(op.given[0]), _inverse_deviation(op, op.given[4])
        normal = channels.scaled(
            op, op.apply("Sub", op.widened(op.given[1]), channels.spread(op, op.given[3])), inverse
        )
        of_offset = op.apply("Sum", upstream, channels.others)
        of_scale = op.apply("Sum", op.apply("Mul", upstream, normal), channels.others)
        if node.attrs["is_training"]:
            of_offset, of_scale = op.settled(of_offset), op.settled(of_scale)
            through = op.apply(
                "AddV2", channels.scaled(op, normal, of_scale), channels.spread(op, of_offset)
            )
            upstream = op.apply(
                "Sub",
                upstream,
                op.apply("RealDiv", through, op.constant(channels.count, through.dtype)),
            )
        of_x = op.cast(
            channels.scaled(op, upstream, op.apply("Mul", op.given[2], inverse)),
            node.outputs[0].dtype,
        )
        return [of_x, of_scale, of_offset, *[op.constant([], of_scale.dtype)] * 2]

    def emit(device: Local) -> list[Ref]:
        return device.changed(
            {5: device.constant(0, DType.float32)} if len(node.inputs) > 5 else {}
        )

    vector: Dims = [channels.dim]
    operands = [image, image, vector, vector, vector, UNUSED][: len(node.inputs)]
    results = [image, vector, vector, [Unsplit(0)], [Unsplit(0)]]
    return Rule(
        operands,  # type: ignore[arg-type]
        results,
        emit=emit,
        special=channels.others,
        expand=expand,
        fails_on_empty=True,
    )
