"""Fold explicit padding, and TF1's form of a dilation, into the convolution itself.

Split by rows, a `Pad` shifts the blocks and so moves data, and the convolution then exchanges halos
again. `SpaceToBatchND` and `BatchToSpaceND` move far more. Fused, one halo exchange serves.

    y = Conv2D(Pad(x, p), w)                              ->    y = Conv2D(x, w) with padding p
    y = BatchToSpaceND(Conv2D(SpaceToBatchND(x, d), w))   ->    y = Conv2D(x, w) with dilation d

The second also holds for a depthwise convolution.
"""

from collections.abc import Container
from typing import NamedTuple

from dtx.ir import Dim, Function, Graph, Node, Value, dims
from dtx.ir.editing import Users, mutate, remove_nodes
from dtx.passes.context import PassContext
from dtx.rules.ops.convolution import DILATED_DEPTHWISE

# For each kind of convolution, the op that also pads and dilates.
_FUSED = {"Conv2D": "Conv2D", "DepthwiseConv2dNative": DILATED_DEPTHWISE}


class _Match(NamedTuple):
    """A chain of ops that equals one convolution."""

    first: Node  # the Pad or the SpaceToBatchND, which takes the image
    convolution: Node
    paddings: list[Dim]  # before and after each of the four dimensions
    dilations: list[Dim]


def fuse_into_convolutions(function: Function, context: PassContext) -> None:
    graph = function.graph
    if not any(map(_is_unpadded_convolution, graph.walk())):
        return
    matcher = _Matcher(graph, context.pinned)
    fused: set[Node] = set()
    for node in graph.walk():
        match = matcher.padded(node) or matcher.dilated(node)
        if match and _are_static_amounts([*match.paddings, *match.dilations]):
            attrs = match.convolution.attrs | {
                "padding": "EXPLICIT",
                "explicit_paddings": match.paddings,
                "dilations": match.dilations,
            }
            operands = [match.first.inputs[0], match.convolution.inputs[1]]
            mutate(node, _FUSED[match.convolution.op], operands, attrs)
            fused |= {match.first, match.convolution} - {node}
    if fused:
        remove_nodes(graph, fused)
        context.invalidate_shapes(function)


class _Matcher:
    """Matches the chains that end at a node."""

    def __init__(self, graph: Graph, pinned: Container[Value]) -> None:
        self._users = Users(graph)
        self._pinned = pinned

    def padded(self, node: Node) -> _Match | None:
        if node.op != "Conv2D" or not _is_unpadded_convolution(node):
            return None
        pad = self._fusible_producer(node, "Pad")
        if pad is None:
            return None
        paddings = _known(pad.inputs[1])
        pads_batch_or_channels = any(paddings[:2] + paddings[6:])
        if not paddings or pads_batch_or_channels:
            return None
        return _Match(pad, node, paddings, node.attrs["dilations"])

    def dilated(self, node: Node) -> _Match | None:
        if node.op != "BatchToSpaceND":
            return None
        convolution = self._fusible_producer(node, *_FUSED)
        if convolution is None or not _is_unpadded_convolution(convolution):
            return None
        if {*convolution.attrs["strides"], *convolution.attrs["dilations"]} != {1}:
            return None
        to_batch = self._fusible_producer(convolution, "SpaceToBatchND")
        if to_batch is None:
            return None

        dilations = _known(to_batch.inputs[1])
        paddings = _known(to_batch.inputs[2])
        crops = _known(node.inputs[2])
        if len(dilations) != 2 or dilations != _known(node.inputs[1]) or not paddings or not crops:
            return None
        if not _divides_evenly(to_batch.inputs[0], dilations, paddings):
            return None
        net_paddings = [padding - crop for padding, crop in zip(paddings, crops, strict=True)]
        return _Match(to_batch, convolution, [0, 0, *net_paddings, 0, 0], [1, *dilations, 1])

    def _fusible_producer(self, node: Node, *ops: str) -> Node | None:
        """The producer of a node's first operand, if it is of these and nothing else needs it."""
        value = node.inputs[0]
        if value.producer is None or value.producer.op not in ops:
            return None
        is_private = self._users.count(value) == 1 and value not in self._pinned
        return value.producer if is_private else None


def _is_unpadded_convolution(node: Node) -> bool:
    if node.op not in _FUSED:
        return False
    return bool(node.attrs["padding"] == "VALID" and node.attrs["data_format"] == "NHWC")


def _divides_evenly(image: Value, dilations: list[Dim], paddings: list[Dim]) -> bool:
    """Whether SpaceToBatchND is sure to accept an image. Otherwise it must stay, to check that."""
    if image.shape is None:
        return True
    padded = [image.dims[1] + sum(paddings[:2]), image.dims[2] + sum(paddings[2:])]
    return None not in map(dims.quotient, padded, dilations)


def _known(value: Value) -> list[Dim]:
    """Its elements, or [] unless all are known."""
    if value.constant is None or not value.is_known:
        return []
    return list(value.constant.ravel().tolist())


def _are_static_amounts(numbers: list[Dim]) -> bool:
    """Whether they can be a convolution's attributes."""
    return all(isinstance(number, int) and number >= 0 for number in numbers)
