"""Softmax, cross-entropy and batch normalisation. Along a split dimension, only statistics move."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dtx.emit import Ref
from dtx.ir import Dim, DType, Node, dims, requirements
from dtx.rules.declaration import UNUSED, Dims, Rule, Unsplit, Unused, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import broadcast, labels, single_labels
from dtx.rules.helpers.routing import checked_indices
from dtx.rules.traits import Trait
from dtx.spmd import Sharded


class _SoftmaxTerms(NamedTuple):
    """The intermediate values of a stable softmax. They are float32 for 16-bit logits."""

    shifted: Sharded  # the logits minus their maximum
    exponentials: Sharded
    total: Sharded  # the sum of the exponentials


def _softmax_terms(op: Expansion, logits: Sharded) -> _SoftmaxTerms:
    wide = op.widened(logits)
    maximum = op.widened(op.apply("Max", logits, -1, keep_dims=True))
    shifted = op.apply("Sub", wide, maximum)
    exponentials = op.apply("Exp", shifted)
    total = op.reduced(op.apply("Sum", exponentials, -1, keep_dims=True))
    return _SoftmaxTerms(shifted, exponentials, total)


def class_mask(op: Expansion, targets: Sharded, classes: Dim) -> Sharded:
    """A boolean one-hot matrix that is true at each row's target class."""
    on = op.constant(True, DType.bool)
    off = op.constant(False, DType.bool)
    return op.apply("OneHot", targets, classes, on, off, axis=-1)


@rule("Softmax LogSoftmax")
def softmax(node: Node) -> Rule:
    value = node.inputs[0]

    def expand(op: Expansion) -> Sharded:
        shifted, exponentials, total = _softmax_terms(op, op.operands[0])
        if node.op == "Softmax":
            return op.cast(op.apply("RealDiv", exponentials, total), value.dtype)
        return op.cast(op.apply("Sub", shifted, op.apply("Log", total)), value.dtype)

    entries = labels(value)
    return Rule(
        [entries], [entries], expand_if_split=[value.rank - 1], expand=expand, decomposes=True
    )


@rule("SoftmaxCrossEntropyWithLogits")
def cross_entropy(node: Node) -> Rule:
    """The results are the loss and its gradient. Dimension 0 is the batch, and 1 the classes."""
    dtype = node.outputs[0].dtype

    def expand(op: Expansion) -> list[Sharded]:
        shifted, exponentials, total = _softmax_terms(op, op.operands[0])
        targets = op.widened(op.operands[1])
        negative_logs = op.apply("Sub", op.apply("Log", total), shifted)
        loss = op.apply("Sum", op.apply("Mul", targets, negative_logs), -1)
        gradient = op.apply("Sub", op.apply("RealDiv", exponentials, total), targets)
        return [op.cast(loss, dtype), op.cast(gradient, dtype)]

    operands, result = broadcast([value.dims for value in node.inputs])
    shapes_agree = node.inputs[0].shape == node.inputs[1].shape
    return Rule(
        operands,
        [[0], result],
        unsplit=() if shapes_agree else [1],
        expand_if_split=[1],
        expand=expand,
        decomposes=True,
        broadcasts=single_labels(result),
        fails_on_empty=True,
    )


def _nan_unless_in_range(op: Expansion, targets: Sharded, classes: Dim, dtype: DType) -> Sharded:
    """For each target, 0 if it is one of the classes, and NaN if it is not."""
    lowest = op.constant(0, targets.dtype)
    limit = op.constant(classes, targets.dtype)
    is_valid = op.apply(
        "LogicalAnd", op.apply("GreaterEqual", targets, lowest), op.apply("Less", targets, limit)
    )
    return op.apply("SelectV2", is_valid, op.constant(0, dtype), op.constant(math.nan, dtype))


@rule("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(node: Node) -> Rule:
    """The results are the loss and its gradient."""
    classes = node.inputs[0].dims[1]
    dtype = node.inputs[0].dtype

    def check_targets(device: Local) -> Ref:
        return checked_indices(device, device.inputs[0], classes)

    def expand(op: Expansion) -> list[Sharded]:
        shifted, exponentials, total = _softmax_terms(op, op.operands[0])
        targets = op.operands[1]
        checked = op.tensor(targets.dtype, targets.dims, targets.sharding)
        op.local(check_targets, [targets], [checked], fails_on_empty=False)
        is_target = class_mask(op, checked, classes)
        negative_logs = op.apply("Sub", op.apply("Log", total), shifted)
        losses = op.apply("SelectV2", is_target, negative_logs, op.constant(0, total.dtype))
        loss = op.apply("Sum", losses, -1)
        probabilities = op.apply("RealDiv", exponentials, total)
        gradient = op.apply("Sub", probabilities, op.cast(is_target, total.dtype))
        if node.compiled:
            # XLA answers a target out of range with NaN.
            penalty = _nan_unless_in_range(op, targets, classes, total.dtype)
            loss = op.apply("AddV2", loss, penalty)
            gradient = op.apply("AddV2", gradient, op.apply("ExpandDims", penalty, 1))
        return [op.cast(loss, dtype), op.cast(gradient, dtype)]

    declared = Rule.parse("bc,b->b,bc")
    declared.expand_if_split = ["c"]
    declared.expand = expand
    declared.emit_hooks = [check_targets]
    declared.index_operand = (1, classes)
    declared.requires = [requirements.not_empty(classes, "the classes")]
    declared.may_fail = True
    declared.fails_on_empty = True
    return declared


class _Channels:
    """The channel dimension of a batch normalisation's image, and the dimensions around it."""

    def __init__(self, node: Node) -> None:
        image = node.inputs[0]
        self.dim = 1 if node.attrs["data_format"][1] == "C" else image.rank - 1
        self.other_dims = [dim for dim in range(image.rank) if dim != self.dim]
        self.sample_count = dims.product(image.dims[dim] for dim in self.other_dims)
        self._shape = [size if dim == self.dim else 1 for dim, size in enumerate(image.dims)]

    def broadcastable(self, op: Expansion, vector: Sharded) -> Sharded:
        """A vector with an element for each channel, reshaped to broadcast over the image."""
        return op.apply("Reshape", vector, self._shape)

    def scaled(self, op: Expansion, image: Sharded, vector: Sharded) -> Sharded:
        return op.apply("Mul", image, self.broadcastable(op, vector))


def _inverse_deviation(op: Expansion, variance: Sharded) -> Sharded:
    epsilon = op.constant(op.node.attrs["epsilon"], variance.dtype)
    return op.apply("Rsqrt", op.apply("AddV2", variance, epsilon))


def _moving_average(op: Expansion, old: Sharded, new: Sharded, factor: float) -> Sharded:
    kept = op.apply("Mul", old, op.constant(1 - factor, new.dtype))
    added = op.apply("Mul", new, op.constant(factor, new.dtype))
    return op.apply("AddV2", kept, added)


def differs_on_gpu(op: str, attrs: Mapping[str, Any]) -> bool:
    """Whether an op must stay off its GPU kernel: it is decomposed, or else runs on the CPU.

    In training, a batch normalisation's kernel there passes `rsqrt(variance + epsilon)` to that of
    its gradient, and not the variance. That would be wrong if only one of them were decomposed.
    """
    return op.startswith("FusedBatchNorm") and bool(attrs["is_training"])


@rule("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", Trait.MISHANDLES_EMPTY)
def batch_norm(node: Node) -> Rule:
    """The operands are the image, the scale, the offset, and the running mean and variance.

    The results are the image, the new running mean and variance, the mean and the variance that
    the gradient uses, and in V3 some scratch space.
    """
    channels = _Channels(node)
    is_training = node.attrs["is_training"]
    average_factor = node.attrs["exponential_avg_factor"]

    def only_image(device: Local) -> Ref:
        return device.unchanged()[0]

    def expand_inference(op: Expansion) -> list[Sharded]:
        # The statistics bypass the kernel, which would give NaN for them on an empty block.
        (image,) = op.local(only_image, op.operands, [op.result()])
        mean = op.operands[3]
        variance = op.operands[4]
        return [image, mean, variance, mean, variance]

    def expand_training(op: Expansion) -> list[Sharded]:
        image = op.widened(op.operands[0])
        mean = op.reduced(op.apply("Mean", image, channels.other_dims))
        centred = op.apply("Sub", image, channels.broadcastable(op, mean))
        variance = op.reduced(op.apply("Mean", op.apply("Square", centred), channels.other_dims))
        gain = op.apply("Mul", op.operands[1], _inverse_deviation(op, variance))
        scaled = channels.scaled(op, centred, gain)
        shifted = op.apply("AddV2", scaled, channels.broadcastable(op, op.operands[2]))
        result = op.cast(shifted, node.outputs[0].dtype)

        # The running variance has Bessel's correction.
        count = op.constant(channels.sample_count, image.dtype)
        degrees_of_freedom = op.constant(dims.maximum(channels.sample_count - 1, 1), image.dtype)
        running_mean = mean
        running_variance = op.apply("Mul", variance, op.apply("RealDiv", count, degrees_of_freedom))
        if average_factor != 1:
            running_mean = _moving_average(op, op.operands[3], running_mean, average_factor)
            running_variance = _moving_average(op, op.operands[4], running_variance, average_factor)
        return [result, running_mean, running_variance, mean, variance]

    def expand(op: Expansion) -> list[Sharded]:
        scratch = op.constant(0, DType.float32)
        results = expand_training(op) if is_training else expand_inference(op)
        return [*results, scratch][: len(node.outputs)]

    image_labels = labels(node.inputs[0])
    vector: Dims = [channels.dim]
    # Running statistics that the op does not read may be empty.
    running = None if is_training and average_factor == 1 else vector
    results = [image_labels, vector, vector, vector, vector, []]
    return Rule(
        [image_labels, vector, vector, running, running],
        results[: len(node.outputs)],
        expand_if_split=channels.other_dims,
        expand=expand,
        decomposes=is_training,
        emit_hooks=[only_image],
        fails_on_empty=True,
    )


@rule("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3", Trait.MISHANDLES_EMPTY)
def batch_norm_gradient(node: Node) -> Rule:
    """The operands are the upstream gradient, the image, the scale, the mean and the variance.

    V3 also takes the forward op's scratch space. The results are the gradients of the image, the
    scale and the offset, and two empty placeholders.
    """
    channels = _Channels(node)
    takes_scratch = len(node.inputs) > 5

    def expand(op: Expansion) -> Sequence[Sharded]:
        upstream = op.widened(op.operands[0])
        inverse_deviation = _inverse_deviation(op, op.operands[4])
        centred = op.apply(
            "Sub", op.widened(op.operands[1]), channels.broadcastable(op, op.operands[3])
        )
        normalized = channels.scaled(op, centred, inverse_deviation)
        offset_grad = op.apply("Sum", upstream, channels.other_dims)
        scale_grad = op.apply("Sum", op.apply("Mul", upstream, normalized), channels.other_dims)
        if node.attrs["is_training"]:
            # In training, the gradient also flows through the batch's variance and mean.
            offset_grad = op.reduced(offset_grad)
            scale_grad = op.reduced(scale_grad)
            via_variance = channels.scaled(op, normalized, scale_grad)
            via_both = op.apply("AddV2", via_variance, channels.broadcastable(op, offset_grad))
            count = op.constant(channels.sample_count, via_both.dtype)
            upstream = op.apply("Sub", upstream, op.apply("RealDiv", via_both, count))
        gain = op.apply("Mul", op.operands[2], inverse_deviation)
        image_grad = op.cast(channels.scaled(op, upstream, gain), node.outputs[0].dtype)
        placeholder = op.constant([], scale_grad.dtype)
        return [image_grad, scale_grad, offset_grad, placeholder, placeholder]

    def emit(device: Local) -> list[Ref]:
        if takes_scratch:
            return device.with_operands({5: device.constant(0, DType.float32)})
        return device.unchanged()

    image = labels(node.inputs[0])
    vector: Dims = [channels.dim]
    operands: list[Dims | Unused] = [image, image, vector, vector, vector]
    if takes_scratch:
        operands.append(UNUSED)
    return Rule(
        operands,
        [image, vector, vector, [Unsplit(0)], [Unsplit(0)]],
        emit=emit,
        expand_if_split=channels.other_dims,
        expand=expand,
        decomposes=True,
        fails_on_empty=True,
    )
