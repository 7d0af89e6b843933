"""Rewrites of neighbouring ops after which less has to move. Each says whether shapes must be inferred again."""

from collections.abc import Callable

from dtx.ir import Dim, Function, Graph, Node, Value
from dtx.ir.editing import Users
from dtx.passes.context import PassContext


def fuse_into_convolutions(function: Function, context: PassContext) -> None:
    graph = function.graph
    if _run(graph, context.pinned.__contains__):
        context.invalidate_shapes(function)


def _run(graph: Graph, is_pinned: Callable[[Value], bool]) -> bool:
    """Fold Pad, or SpaceToBatchND and BatchToSpaceND, into a Conv2D, so that one halo exchange serves."""
    uses, absorbed = Users(graph), set[Node]()

    def sole_producer(value: Value, op: str) -> Node | None:
        fits = (
            value.producer is not None
            and value.producer.op == op
            and uses.count(value) == 1
            and not is_pinned(value)
        )
        return value.producer if fits else None

    for node in graph.walk():
        if _is_unpadded_convolution(node) and (pad := sole_producer(node.inputs[0], "Pad")):
            amounts = _known(pad.inputs[1])
            if amounts and not any(amounts[:2] + amounts[6:]):
                absorbed |= _become(node, node, pad, amounts, node.attrs["dilations"])
        elif node.op == "BatchToSpaceND" and (conv := sole_producer(node.inputs[0], "Conv2D")):
            spread = sole_producer(conv.inputs[0], "SpaceToBatchND")
            if (
                spread
                and _is_unpadded_convolution(conv)
                and {*conv.attrs["strides"], *conv.attrs["dilations"]} == {1}
            ):
                steps, paddings, crops = (
                    _known(spread.inputs[1]),
                    _known(spread.inputs[2]),
                    _known(node.inputs[2]),
                )
                # Of a dynamic size, only SpaceToBatchND itself can check that the steps divide it.
                is_checked = None not in (spread.inputs[0].static_shape or [None])[1:3]
                if (
                    is_checked
                    and len(steps) == 2
                    and steps == _known(node.inputs[1])
                    and paddings
                    and crops
                ):
                    amounts = [
                        padding - crop for padding, crop in zip(paddings, crops, strict=True)
                    ]
                    absorbed |= _become(node, conv, spread, [0, 0, *amounts, 0, 0], [1, *steps, 1])
    for each in graph.graphs():
        each.nodes = [node for node in each.nodes if node not in absorbed]
    return bool(absorbed)


def _is_unpadded_convolution(node: Node) -> bool:
    return (
        node.op == "Conv2D"
        and node.attrs["padding"] == "VALID"
        and node.attrs["data_format"] == "NHWC"
    )


def _known(value: Value) -> list[Dim]:
    return value.constant.ravel().tolist() if value.constant is not None and value.is_known else []


def _become(
    node: Node, conv: Node, first: Node, amounts: list[Dim], dilations: list[Dim]
) -> set[Node]:
    """Returns the nodes that it has absorbed."""
    if not all(isinstance(number, int) and number >= 0 for number in (*amounts, *dilations)):
        return set()
    node.op, node.inputs = "Conv2D", [first.inputs[0], conv.inputs[1]]
    node.attrs = conv.attrs | {
        "padding": "EXPLICIT",
        "explicit_paddings": amounts,
        "dilations": dilations,
    }
    return {conv, first} - {node}
