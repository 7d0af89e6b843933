"""The geometry of sliding windows, and the halos that follow from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dtx.emit import Emitter, Ref
from dtx.ir import Dim, Requirement, dims, requirements
from dtx.rules.declaration import Entry, Resized
from dtx.rules.expansion import Expansion, Local
from dtx.sharding import Run
from dtx.spmd import Label, Sharded


@dataclass(frozen=True)
class Window:
    """One spatial dimension of a convolution or a pooling."""

    size: Dim  # of the input
    width: Dim  # of the window, with its dilation
    stride: int
    before: Dim
    count: Dim  # of the output
    least: Dim = 0  # the smallest input that TensorFlow takes

    @classmethod
    def of(
        cls, size: Dim, width: Dim, stride: int, padding: str, explicit: Sequence[int]
    ) -> Window:
        if padding == "SAME":
            count = dims.ceil_divide(size, stride)
            return cls(
                size,
                width,
                stride,
                dims.maximum((count - 1) * stride + width - size, 0) // 2,
                count,
            )
        before, after = explicit or (0, 0)
        count = (size + before + after - width) // stride + 1
        # TensorFlow rounds toward zero, so an input that is a little too small gives an empty output.
        is_rounded = stride > 1 and not dims.at_most(width, stride + before + after)
        least = width - before - after - 2 * stride + 1
        return cls(
            size, width, stride, before, dims.maximum(count, 0) if is_rounded else count, least
        )

    @property
    def is_pointwise(self) -> bool:
        return self.width == 1 and self.stride == 1 and self.count == self.size

    def span(self, outputs: Run) -> Run:
        """The input indices under these outputs' windows, padding included."""
        count = ((outputs.count - 1) * self.stride + self.width) * dims.minimum(outputs.count, 1)
        return Run(outputs.start * self.stride - self.before, count)

    def reach(self, inputs: Run) -> Run:
        """The outputs whose windows touch these input indices."""
        if inputs == Run(0, self.size):
            return Run(0, self.count)
        first = dims.ceil_divide(inputs.start + self.before - self.width + 1, self.stride)
        last = (inputs.stop - 1 + self.before) // self.stride
        touching = Run(first, (last - first + 1) * dims.minimum(inputs.count, 1))
        return touching.within(Run(0, self.count))


def overhang(run: Run, size: Dim) -> list[Dim]:
    """How much of a run lies before index 0, and how much beyond `size`."""
    return [dims.clamp(-run.start, 0, run.count), dims.clamp(run.stop - size, 0, run.count)]


def pad(
    device: Emitter, ref: Ref, rank: int, amounts: Mapping[int, Sequence[Dim]], value: Any = 0
) -> Ref:
    if not any(amount != 0 for pair in amounts.values() for amount in pair):
        return ref
    paddings = [amounts.get(dim, (0, 0)) for dim in range(rank)]
    return (
        device.op("PadV2", ref, paddings, device.constant(value, ref.dtype))
        if value
        else device.op("Pad", ref, paddings)
    )


class Geometry:
    """The windows of one op, by dimension. Each dimension's label is its position.

    A halo follows from a device's range of outputs. That covers stride, dilation, uneven blocks and
    padding, corners, and halos wider than a neighbour's block.
    """

    def __init__(
        self,
        attrs: Mapping[str, Any],
        shape: Sequence[Dim],
        widths: Sequence[Dim],
        strides: Sequence[int],
    ):
        self.rank = len(shape)
        self.channel = 1 if attrs.get("data_format", "NHWC")[1] == "C" else self.rank - 1
        spatial = [dim for dim in range(1, self.rank) if dim != self.channel]
        dilations = attrs.get("dilations") or [1] * self.rank
        explicit = attrs["explicit_paddings"] if attrs["padding"] == "EXPLICIT" else []
        self.windows = {
            dim: Window.of(
                shape[dim],
                (width - 1) * dilations[dim] + 1,
                strides[dim],
                attrs["padding"],
                explicit[2 * dim : 2 * dim + 2],
            )
            for dim, width in zip(spatial, widths, strict=True)
        }
        self.special = [dim for dim, window in self.windows.items() if not window.is_pointwise]
        self.unpadded: dict[str, Any] = {"padding": "VALID"} | (
            {"explicit_paddings": []} if "explicit_paddings" in attrs else {}
        )

    def requirements(self, *outputs: Sequence[Dim]) -> list[Requirement]:
        """Of the input, and of the operands that must have the output's shape."""
        found = []
        for dim, window in self.windows.items():
            found.append(
                requirements.at_most(
                    window.least, window.size, "the image must not be smaller than the window"
                )
            )
            found += [
                requirements.equal(
                    shape[dim], window.count, "an operand must have the output's size"
                )
                for shape in outputs
            ]
        return found

    def image(self, channel: Entry, is_output: bool = False) -> list[Entry]:
        """The labels of the op's input, or of its output."""
        entries: list[Entry] = list(range(self.rank))
        entries[self.channel] = channel
        for dim, window in self.windows.items():
            entries[dim] = Resized(dim, window.count if is_output else window.size)
        return entries

    def outputs(self, device: Local, backward: bool = False) -> dict[int, Run]:
        """The windows that a device works on: its block of the output, or those that touch its block of the input."""
        return {
            dim: window.reach(device.range(dim, window.size))
            if backward
            else device.range(dim, window.count)
            for dim, window in self.windows.items()
        }

    def _block_outputs(self, op: Expansion, backward: bool) -> dict[int, list[Run]]:
        return {
            dim: [window.reach(run) for run in op.blocks(dim, window.size)]
            if backward
            else op.blocks(dim, window.count)
            for dim, window in self.windows.items()
            if op.axes(dim)
        }

    def halos(
        self, op: Expansion, backward: bool = False
    ) -> dict[int, tuple[Label, list[list[Run]]]]:
        """For each split dimension of the input, what lies under each block's windows."""
        return {
            dim: (
                dim,
                [
                    [self.windows[dim].span(run).within(Run(0, self.windows[dim].size))]
                    for run in runs
                ],
            )
            for dim, runs in self._block_outputs(op, backward).items()
        }

    def with_halo(self, op: Expansion, image: Sharded, backward: bool = False) -> Sharded:
        """An input-shaped tensor, each block holding what lies under its device's windows."""
        return op.fetch(image, self.halos(op, backward), "Halo")

    def with_touching(self, op: Expansion, gradient: Sharded) -> Sharded:
        """An output-shaped tensor, each block holding the windows that touch its device's inputs."""
        blocks = self._block_outputs(op, backward=True)
        return op.fetch(
            gradient, {dim: (dim, [[run] for run in runs]) for dim, runs in blocks.items()}, "Halo"
        )

    def spans(self, device: Local, backward: bool = False) -> dict[int, Run]:
        return {
            dim: self.windows[dim].span(run) for dim, run in self.outputs(device, backward).items()
        }

    def padded(self, device: Local, ref: Ref, value: Any = 0, backward: bool = False) -> Ref:
        """A block from `with_halo`, padded so that the op needs no padding of its own."""
        spans = self.spans(device, backward)
        amounts = {dim: overhang(span, self.windows[dim].size) for dim, span in spans.items()}
        if (
            backward
        ):  # A gradient op checks sizes exactly, so inputs that no window reaches must go.
            unsplit = {
                d: s.within(Run(0, self.windows[d].size))
                for d, s in spans.items()
                if not device.axes(d)
            }
            ref = device.select(
                ref,
                self.rank,
                {d: s for d, s in unsplit.items() if s.count != self.windows[d].size},
            )
        return pad(device, ref, self.rank, amounts, value)

    def span_shape(self, device: Local) -> list[Dim]:
        """The shape of the input under the windows that touch this device's block of the result."""
        spans = self.spans(device, backward=True)
        return [
            spans[dim].count if dim in spans else size for dim, size in enumerate(device.shape())
        ]

    def cropped(self, device: Local, ref: Ref) -> Ref:
        """The device's block of an input gradient, from one of `span_shape`."""
        runs, amounts = {}, {}
        for dim, span in self.spans(device, backward=True).items():
            block = device.range(dim, self.windows[dim].size)
            if block != span:
                local = Run(block.start - span.start, block.count)
                runs[dim], amounts[dim] = (
                    local.within(Run(0, span.count)),
                    overhang(local, span.count),
                )
        return pad(device, device.select(ref, self.rank, runs), self.rank, amounts)
