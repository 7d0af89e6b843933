"""The ops of object detectors that treat each image by itself: crops, warps and suppression."""

from collections.abc import Sequence

from dtx.emit import Ref
from dtx.ir import Dim, Node, Span, dims
from dtx.rules.declaration import UNSPLIT, Dims, Entry, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local, with_own_shape
from dtx.rules.helpers.operands import elements, rebuilt
from dtx.rules.helpers.routing import Delivery, Router, table_span
from dtx.rules.traits import Trait
from dtx.sharding import Reducer
from dtx.spmd import Sharded

_IMAGE = "image"
_CROPS: Dims = ["box", UNSPLIT, UNSPLIT, "channel"]
_BOXES: Dims = ["box", UNSPLIT]
_BOX_INDICES: Dims = ["box"]


class _Crops:
    """What CropAndResize shares with its gradients.

    Each box names its image. Where the images are split, a box goes to the device that has that
    image, and nothing is sent if it is known to be there already.
    """

    def __init__(self, node: Node, image_count: Dim, indices_at: int, *per_box: int) -> None:
        """`per_box` are the positions of the other operands that have a row for each box."""
        span, self._are_local = table_span(node, indices_at, image_count)
        self._router = Router(_IMAGE, span if self._are_local else Span(image_count))
        self._indices_at = indices_at
        self._routed = (indices_at, *per_box)
        self.rule = Rule(
            [],
            [],
            routed=[_IMAGE],
            indexes_locally=self._are_local,
            expand=self._expand,
            emit_hooks=[self._router.owners, self.own_images],
            fails_on_empty=True,
            may_fail=True,
        )
        self.images: Entry = self.rule.label_span(_IMAGE, self._router.span)
        self._gives_images = node.op == "CropAndResizeGradImage"

    def own_images(self, device: Local) -> list[Ref]:
        first = self._router.owned_indices(device).start
        indices = device.shifted(device.inputs[self._indices_at], -first)
        shape = {3: device.shape()} if self._gives_images else {}
        return device.with_operands({self._indices_at: indices, **shape})

    def _expand(self, op: Expansion) -> Sequence[Sharded] | Sharded:
        delivery = self._router.deliver(op, *(op.operands[position] for position in self._routed))
        operands = {**op.operands, **dict(zip(self._routed, delivery.tensors, strict=True))}
        if self._gives_images:
            return op.local(self.own_images, operands)
        return self._answer(op, operands, delivery)

    def _answer(self, op: Expansion, operands: dict[int, Sharded], delivery: Delivery) -> Sharded:
        result = op.result()
        answers = delivery.answers(op, result)
        if answers is not result and "channel" in self.rule.reduce:
            answers.per_device_axes = op.axes("channel")
        op.local(self.own_images, operands, [answers], is_main=True)
        return delivery.send_back(answers, result)


@rule("CropAndResize", Trait.GATHERS)
def crop(node: Node) -> Rule:
    crops = _Crops(node, node.inputs[0].dims[0], 2, 1)
    crops.rule.operands = [[crops.images, UNSPLIT, UNSPLIT, "channel"], _BOXES, _BOX_INDICES]
    crops.rule.results = [["box", *map(Unsplit, elements(node.inputs[3])), "channel"]]
    crops.rule.reduce = {_IMAGE: Reducer.PICK}
    return crops.rule


@rule("CropAndResizeGradBoxes")
def crop_gradient_of_boxes(node: Node) -> Rule:
    crops = _Crops(node, node.inputs[1].dims[0], 3, 0, 2)
    images = [crops.images, UNSPLIT, UNSPLIT, "channel"]
    crops.rule.operands = [_CROPS, images, _BOXES, _BOX_INDICES]
    crops.rule.results = [["box", Unsplit(4)]]
    crops.rule.reduce = {_IMAGE: Reducer.ADD, "channel": Reducer.ADD}
    return crops.rule


@rule("CropAndResizeGradImage")
def crop_gradient_of_images(node: Node) -> Rule:
    count, height, width, channels = elements(node.inputs[3])
    crops = _Crops(node, count, 2, 0, 1)
    crops.rule.operands = [_CROPS, _BOXES, _BOX_INDICES, rebuilt(node.inputs[3])]
    crops.rule.results = [[crops.images, Unsplit(height), Unsplit(width), "channel"]]
    crops.rule.sizes = {**crops.rule.sizes, "channel": channels}
    crops.rule.reduce = {"box": Reducer.ADD}
    crops.rule.emit = with_own_shape(3)
    return crops.rule


@rule("ExtractGlimpse ExtractGlimpseV2")
def glimpse(node: Node) -> Rule:
    """The noise that fills a glimpse beyond the image's edge has no seed, so any is as good."""
    size = map(Unsplit, elements(node.inputs[1]))
    return Rule(
        [[_IMAGE, UNSPLIT, UNSPLIT, "channel"], None, [_IMAGE, UNSPLIT]],
        [[_IMAGE, *size, "channel"]],
        fails_on_empty=True,
        may_fail=True,
    )


@rule("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def warp(node: Node) -> Rule:
    """There is a transform for each image, or one for all."""
    images, _, size = node.inputs[:3]
    return Rule(
        [[_IMAGE, UNSPLIT, UNSPLIT, "channel"], [_IMAGE, UNSPLIT]],
        [[_IMAGE, *map(Unsplit, elements(size)), "channel"]],
        sizes={_IMAGE: images.dims[0]},
        broadcasts=[_IMAGE],
        fails_on_empty=True,
        may_fail=True,
    )


@rule("CombinedNonMaxSuppression")
def suppress(node: Node) -> Rule:
    _, scores, per_class, in_all = node.inputs[:4]
    (kept,) = elements(in_all)
    if node.attrs["pad_per_class"]:
        kept = dims.minimum(kept, elements(per_class)[0] * scores.dims[2])
    detections: Dims = [_IMAGE, Unsplit(kept)]
    return Rule(
        [[_IMAGE, UNSPLIT, UNSPLIT, UNSPLIT], [_IMAGE, UNSPLIT, UNSPLIT]],
        [[*detections, Unsplit(4)], detections, detections, [_IMAGE]],
        fails_on_empty=True,
        may_fail=True,
    )
