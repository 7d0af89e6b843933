"""Max and average pooling, and their gradients."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dtx.emit import Ref
from dtx.ir import FLOATS, Dim, DType, Node, dims, requirements
from dtx.rules.declaration import CannotShard, Rule, rule
from dtx.rules.expansion import Expansion, Local, with_own_shape
from dtx.rules.helpers.operands import elements, integers, rebuilt
from dtx.rules.helpers.windows import Geometry, overhang, pad
from dtx.rules.traits import Trait
from dtx.spmd import Sharded


class _Pooling(Geometry):
    def __init__(self, node: Node, image: Sequence[Dim]) -> None:
        in_operands = node.op.endswith("V2")
        ksize, strides = (
            map(integers, node.inputs[-2:])
            if in_operands
            else (node.attrs["ksize"], node.attrs["strides"])
        )
        channel = 1 if node.attrs["data_format"][1] == "C" else len(image) - 1
        if {ksize[0], ksize[channel], strides[0], strides[channel]} != {1} or "VECT" in node.attrs[
            "data_format"
        ]:
            raise CannotShard("it pools over the batch or the channels")
        super().__init__(
            node.attrs,
            image,
            [k for dim, k in enumerate(ksize) if dim not in (0, channel)],
            strides,
        )
        self.x, self.y = self.image(channel), self.image(channel, is_output=True)
        self._attrs = {
            "ksize": ksize,
            "strides": strides,
            "padding": "VALID",
            "data_format": node.attrs["data_format"],
        }

    def options(self, *outputs: Sequence[Dim]) -> dict[str, Any]:
        return {
            "special": self.special,
            "fails_on_empty": True,
            "requires": self.requirements(*outputs),
        }

    def pool(self, device: Local, kind: str, padded: Ref) -> Ref:
        return device.op(f"{kind}Pool{'3D' if self.rank == 5 else ''}", padded, **self._attrs)

    def edge_corrected(self, device: Local, ref: Ref, backward: bool = False) -> Ref:
        """An average counts only real inputs, so divide by their share of each window."""
        spans = self.spans(device, backward)
        amounts = {dim: overhang(span, self.windows[dim].size) for dim, span in spans.items()}
        if not any(amount != 0 for pair in amounts.values() for amount in pair):
            return ref
        real = [
            spans[dim].count - amounts[dim][0] - amounts[dim][1] if dim in spans else 1
            for dim in range(self.rank)
        ]
        share = self.pool(
            device, "Avg", pad(device, device.fill(real, 1, DType.float32), self.rank, amounts)
        )
        return device.op("RealDiv", ref, device.cast(share, ref.dtype))


def _lowest(dtype: DType) -> Any:
    return -math.inf if dtype in FLOATS else np.iinfo(dtype.numpy).min


@rule("MaxPool MaxPoolV2 MaxPool3D AvgPool AvgPool3D")
def pool(node: Node) -> Rule:
    p, is_max = _Pooling(node, node.inputs[0].dims), node.op.startswith("Max")

    def windowed(device: Local) -> Ref:
        padded = p.padded(device, device.inputs[0], _lowest(node.inputs[0].dtype) if is_max else 0)
        pooled = device.changed({0: padded}, **p.unpadded)[0]
        return pooled if is_max else p.edge_corrected(device, pooled)

    def expand(op: Expansion) -> Sequence[Sharded]:
        return op.local(windowed, {**op.given, 0: p.with_halo(op, op.given[0])})

    return Rule([p.x], [p.y], expand=expand, emit_hooks=[windowed], **p.options())


@rule(
    "MaxPoolGrad MaxPoolGradV2 MaxPool3DGrad MaxPoolGradGrad MaxPoolGradGradV2 MaxPool3DGradGrad",
    Trait.MISHANDLES_EMPTY,
)
def max_pool_gradient(node: Node) -> Rule:
    """Under a spatial split the pooled operand is computed again, which is cheaper than fetching it."""
    p, backward = _Pooling(node, node.inputs[0].dims), "GradGrad" not in node.op

    def windowed(device: Local) -> Ref:
        image = p.padded(device, device.inputs[0], _lowest(node.inputs[0].dtype), backward)
        gradient = device.inputs[2] if backward else p.padded(device, device.inputs[2])
        result = device.changed(
            {0: image, 1: p.pool(device, "Max", image), 2: gradient}, **p.unpadded
        )[0]
        return p.cropped(device, result) if backward else result

    def expand(op: Expansion) -> Sequence[Sharded]:
        gradient = p.with_touching(op, op.given[2]) if backward else p.with_halo(op, op.given[2])
        rest = {at: value for at, value in op.given.items() if at > 2}
        return op.local(windowed, {0: p.with_halo(op, op.given[0], backward), 2: gradient, **rest})

    options = p.options(*(value.dims for value in node.inputs[1 : 3 if backward else 2]))
    options["requires"] += (
        [] if backward else map(requirements.equal, node.inputs[0].dims, node.inputs[2].dims)
    )
    given, result = (p.y, p.x) if backward else (p.x, p.y)
    return Rule([p.x, p.y, given], [result], expand=expand, emit_hooks=[windowed], **options)


@rule("AvgPoolGrad AvgPool3DGrad")
def average_pool_gradient(node: Node) -> Rule:
    p = _Pooling(node, sizes := elements(node.inputs[0]))

    def windowed(device: Local) -> Ref:
        gradient = p.edge_corrected(device, device.inputs[0], backward=True)
        return p.cropped(device, device.same(p.span_shape(device), gradient, **p.unpadded)[0])

    def expand(op: Expansion) -> Sequence[Sharded]:
        return op.local(windowed, [p.with_touching(op, op.given[1])])

    options = p.options(node.inputs[1].dims)
    if node.op == "AvgPoolGrad":
        pixels = dims.product(
            size for dim, size in enumerate(node.inputs[1].dims) if dim != p.channel
        )
        options["requires"].append(
            requirements.not_empty(sizes[p.channel], "the channels").unless(-pixels)
        )
    options["sizes"] = {dim: sizes[dim] for dim in (0, p.channel)}
    operands, emit = [rebuilt(node.inputs[0]), p.y], with_own_shape(0)
    return Rule(operands, [p.x], emit=emit, expand=expand, emit_hooks=[windowed], **options)
