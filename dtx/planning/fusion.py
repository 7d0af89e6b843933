"""Folding what only prepares a convolution's input into the convolution, so that one halo exchange serves."""

from __future__ import annotations

from collections.abc import Callable

from dtx.ir.dims import Dim
from dtx.ir.graph import Graph, Node, Value


def fuse_into_convolutions(graph: Graph, is_pinned: Callable[[Value], bool]) -> bool:
    """Rewrite Pad, Conv2D and SpaceToBatchND, Conv2D, BatchToSpaceND. Shapes must be inferred again if this is true."""
    uses, changed = graph.uses(), False

    def sole_producer(value: Value, op: str) -> Node | None:
        fits = value.producer is not None and value.producer.op == op and uses[value] == 1 and not is_pinned(value)
        return value.producer if fits else None

    for node in graph.walk():
        if _is_unpadded_convolution(node) and (pad := sole_producer(node.inputs[0], "Pad")):
            amounts = _known(pad.inputs[1])
            if amounts and not any(amounts[:2] + amounts[6:]):
                changed |= _become(node, node, pad, amounts, node.attrs["dilations"])
        elif node.op == "BatchToSpaceND" and (conv := sole_producer(node.inputs[0], "Conv2D")):
            spread = sole_producer(conv.inputs[0], "SpaceToBatchND")
            if spread and _is_unpadded_convolution(conv) and {*conv.attrs["strides"], *conv.attrs["dilations"]} == {1}:
                steps, paddings, crops = _known(spread.inputs[1]), _known(spread.inputs[2]), _known(node.inputs[2])
                if len(steps) == 2 and steps == _known(node.inputs[1]) and paddings and crops:
                    amounts = [padding - crop for padding, crop in zip(paddings, crops, strict=True)]
                    changed |= _become(node, conv, spread, [0, 0, *amounts, 0, 0], [1, *steps, 1])
    return changed


def _is_unpadded_convolution(node: Node) -> bool:
    return node.op == "Conv2D" and node.attrs["padding"] == "VALID" and node.attrs["data_format"] == "NHWC"


def _known(value: Value) -> list[Dim]:
    return value.constant.ravel().tolist() if value.constant is not None and value.is_known else []


def _become(node: Node, conv: Node, first: Node, amounts: list[Dim], dilations: list[Dim]) -> bool:
    if not all(isinstance(number, int) and number >= 0 for number in (*amounts, *dilations)):
        return False
    node.op, node.inputs = "Conv2D", [first.inputs[0], conv.inputs[1]]
    node.attrs = conv.attrs | {"padding": "EXPLICIT", "explicit_paddings": amounts, "dilations": dilations}
    return True
