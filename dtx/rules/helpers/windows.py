"""The geometry of the sliding windows of convolutions and poolings, and the halos that they need.

A device computes one range of the outputs. The inputs under those outputs' windows are its own
block and a halo from its neighbours. Deriving the halo from that range covers strides, dilation,
uneven blocks, padding, corners, and halos that are wider than a neighbour's block.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dtx.emit import Emitter, Ref
from dtx.ir import Dim, Requirement, dims, requirements
from dtx.rules.declaration import Entry, Resized
from dtx.rules.expansion import Expansion, Local
from dtx.sharding import IndexRun
from dtx.spmd import Label, Sharded


@dataclass(frozen=True)
class Window:
    """One spatial dimension of a convolution or a pooling."""

    size: Dim  # the length of the input
    width: Dim  # the length of the window, with its dilation
    stride: int
    padding_before: Dim  # the padding before the input
    count: Dim  # the length of the output
    min_size: Dim = 0  # the shortest input that TensorFlow accepts

    @classmethod
    def of(
        cls, size: Dim, width: Dim, stride: int, padding: str, explicit: Sequence[int]
    ) -> Window:
        """From TensorFlow's `padding` attribute, and the two explicit amounts if there are any."""
        if padding == "SAME":
            count = dims.ceil_divide(size, stride)
            total_padding = dims.maximum((count - 1) * stride + width - size, 0)
            return cls(size, width, stride, padding_before=total_padding // 2, count=count)
        before, after = explicit or (0, 0)
        count = (size + before + after - width) // stride + 1
        # TensorFlow rounds toward zero, so an input that is a little too short gives no outputs.
        if stride > 1 and not dims.at_most(width, stride + before + after):
            count = dims.maximum(count, 0)
        least = width - before - after - 2 * stride + 1
        return cls(size, width, stride, before, count, least)

    @property
    def is_pointwise(self) -> bool:
        """Whether each output depends only on the input at the same index."""
        return self.width == 1 and self.stride == 1 and self.count == self.size

    def padding(self) -> list[Dim]:
        """The padding that the windows reach, before and after an input that has outputs."""
        reach = (self.count - 1) * self.stride + self.width - self.padding_before
        return [self.padding_before, dims.maximum(reach - self.size, 0)]

    def inputs_under(self, outputs: IndexRun) -> IndexRun:
        """The input indices under these outputs' windows. Those of padding are out of range."""
        length = (outputs.count - 1) * self.stride + self.width
        has_outputs = dims.minimum(outputs.count, 1)
        return IndexRun(outputs.start * self.stride - self.padding_before, length * has_outputs)

    def without_padding(self, inputs: IndexRun) -> IndexRun:
        """These input indices, without those of padding."""
        return inputs.intersect(IndexRun(0, self.size))

    def outputs_touching(self, inputs: IndexRun) -> IndexRun:
        """The outputs whose windows touch these input indices."""
        all_outputs = IndexRun(0, self.count)
        if inputs == IndexRun(0, self.size):
            return all_outputs
        first = dims.ceil_divide(inputs.start + self.padding_before - self.width + 1, self.stride)
        last = (inputs.stop - 1 + self.padding_before) // self.stride
        has_inputs = dims.minimum(inputs.count, 1)
        return IndexRun(first, (last - first + 1) * has_inputs).intersect(all_outputs)


def overhang(run: IndexRun, size: Dim) -> list[Dim]:
    """How many indices of a run lie before 0, and how many lie at or beyond `size`."""
    return [dims.clamp(-run.start, 0, run.count), dims.clamp(run.stop - size, 0, run.count)]


def pad(
    device: Emitter, ref: Ref, rank: int, amounts: Mapping[int, Sequence[Dim]], value: Any = 0
) -> Ref:
    """Pad some dimensions with `value`, each by its amounts before and after."""
    if all(amount == 0 for pair in amounts.values() for amount in pair):
        return ref
    paddings = [amounts.get(dim, (0, 0)) for dim in range(rank)]
    if not value:
        return device.op("Pad", ref, paddings)
    return device.op("PadV2", ref, paddings, device.constant(value, ref.dtype))


class Geometry:
    """The windows of one op, by dimension. The label of a spatial dimension is its position.

    Input and output always mean those of the forward op. With `backward`, a device computes its
    block of the input's gradient, and so works on the windows that touch that block.
    """

    def __init__(
        self,
        attrs: Mapping[str, Any],
        shape: Sequence[Dim],
        widths: Sequence[Dim],
        strides: Sequence[int],
    ):
        """`shape` is the input's. `widths` has the undilated window of each spatial dimension."""
        self.rank = len(shape)
        is_channels_first = attrs.get("data_format", "NHWC")[1] == "C"
        self.channel = 1 if is_channels_first else self.rank - 1
        spatial_dims = [dim for dim in range(1, self.rank) if dim != self.channel]
        dilations = attrs.get("dilations") or [1] * self.rank
        padding = attrs["padding"]
        explicit = attrs["explicit_paddings"] if padding == "EXPLICIT" else []

        self.windows: dict[int, Window] = {}
        for dim, width in zip(spatial_dims, widths, strict=True):
            dilated = (width - 1) * dilations[dim] + 1
            amounts = explicit[2 * dim : 2 * dim + 2]
            self.windows[dim] = Window.of(shape[dim], dilated, strides[dim], padding, amounts)
        # The dimensions that need a halo if they are split.
        self.halo_dims = [dim for dim, window in self.windows.items() if not window.is_pointwise]
        # The attributes with which the op runs on a block that is already padded.
        self.unpadded_attrs: dict[str, Any] = {"padding": "VALID"}
        if "explicit_paddings" in attrs:
            self.unpadded_attrs["explicit_paddings"] = []

    # For the rule.

    def requirements(self, *outputs: Sequence[Dim]) -> list[Requirement]:
        """What the op demands of its input's sizes, and of operands with the output's shape."""
        large_enough = "the image must not be smaller than the window"
        same_size = "an operand must have the output's size"
        demands = []
        for dim, window in self.windows.items():
            demands.append(requirements.at_most(window.min_size, window.size, large_enough))
            demands += [
                requirements.equal(shape[dim], window.count, same_size) for shape in outputs
            ]
        return demands

    def image(self, channel: Entry, is_output: bool = False) -> list[Entry]:
        """The rule's entries for the op's input, or for its output."""
        entries: list[Entry] = list(range(self.rank))
        entries[self.channel] = channel
        for dim, window in self.windows.items():
            entries[dim] = Resized(dim, window.count if is_output else window.size)
        return entries

    # For all devices: the exchanges.

    def _outputs_of_blocks(self, op: Expansion, backward: bool) -> dict[int, list[IndexRun]]:
        """For each split dimension, the outputs that each of its blocks works on."""
        outputs = {}
        for dim, window in self.windows.items():
            if not op.axes(dim):
                continue
            if backward:
                outputs[dim] = [
                    window.outputs_touching(block) for block in op.blocks(dim, window.size)
                ]
            else:
                outputs[dim] = op.blocks(dim, window.count)
        return outputs

    def halos(
        self, op: Expansion, backward: bool = False
    ) -> dict[int, tuple[Label, list[list[IndexRun]]]]:
        """What to fetch of the input: for each split dimension, all under each block's windows."""
        wanted: dict[int, tuple[Label, list[list[IndexRun]]]] = {}
        for dim, blocks in self._outputs_of_blocks(op, backward).items():
            window = self.windows[dim]
            wanted[dim] = (
                dim,
                [[window.without_padding(window.inputs_under(outputs))] for outputs in blocks],
            )
        return wanted

    def with_halo(self, op: Expansion, image: Sharded, backward: bool = False) -> Sharded:
        """An input-shaped tensor in which each block holds all under its device's windows."""
        return op.fetch(image, self.halos(op, backward), "Halo")

    def with_touching(self, op: Expansion, gradient: Sharded) -> Sharded:
        """An output-shaped tensor, in which each block holds the outputs that its inputs affect."""
        wanted = {
            dim: (dim, [[outputs] for outputs in blocks])
            for dim, blocks in self._outputs_of_blocks(op, backward=True).items()
        }
        return op.fetch(gradient, wanted, "Halo")

    # For one device.

    def outputs(self, device: Local, backward: bool = False) -> dict[int, IndexRun]:
        """For each spatial dimension, the outputs that this device works on."""
        outputs = {}
        for dim, window in self.windows.items():
            if backward:
                outputs[dim] = window.outputs_touching(device.range(dim, window.size))
            else:
                outputs[dim] = device.range(dim, window.count)
        return outputs

    def spans(self, device: Local, backward: bool = False) -> dict[int, IndexRun]:
        """For each spatial dimension, the inputs under this device's windows, padding included."""
        outputs = self.outputs(device, backward)
        return {dim: window.inputs_under(outputs[dim]) for dim, window in self.windows.items()}

    def partly_padded(self, device: Local, ref: Ref) -> tuple[Ref, dict[str, Any]]:
        """A block from `with_halo`, and the attributes with which the op pads the rest of it.

        The op takes over the amounts that are static. That often leaves nothing to pad, which saves
        a copy: a tile in the middle of an image has no edge along the dimension that is divided.
        """
        paddings: list[Dim] = [0] * (2 * self.rank)
        remaining = {}
        for dim, span in self.spans(device).items():
            window = self.windows[dim]
            amounts = overhang(span, window.size) if device.axes(dim) else window.padding()
            has_elements = dims.at_most(1, window.without_padding(span).count)
            if None in dims.static(amounts) or (device.axes(dim) and not has_elements):
                remaining[dim] = overhang(span, window.size)
            else:
                paddings[2 * dim : 2 * dim + 2] = amounts
        padded = pad(device, ref, self.rank, remaining)
        if not any(paddings):
            return padded, self.unpadded_attrs
        return padded, {"padding": "EXPLICIT", "explicit_paddings": paddings}

    def padded(self, device: Local, ref: Ref, value: Any = 0, backward: bool = False) -> Ref:
        """A block from `with_halo`, padded so that the op needs no padding of its own."""
        spans = self.spans(device, backward)
        amounts = {dim: overhang(span, self.windows[dim].size) for dim, span in spans.items()}
        if backward:
            # A gradient op checks sizes exactly, so inputs that no window reaches must go. The
            # fetch has already left them out of the split dimensions.
            kept = {}
            for dim, window in self.windows.items():
                if not device.axes(dim):
                    reached = window.without_padding(spans[dim])
                    if reached.count != window.size:
                        kept[dim] = reached
            ref = device.select(ref, self.rank, kept)
        return pad(device, ref, self.rank, amounts, value)

    def span_shape(self, device: Local) -> list[Dim]:
        """The shape of the padded input under the windows that touch this device's block of it."""
        spans = self.spans(device, backward=True)
        return [
            spans[dim].count if dim in spans else size for dim, size in enumerate(device.shape())
        ]

    def cropped(self, device: Local, ref: Ref) -> Ref:
        """This device's block of the input's gradient, from a tensor of the shape `span_shape`."""
        kept = {}
        amounts = {}  # Inputs that no window reaches have the gradient 0.
        for dim, span in self.spans(device, backward=True).items():
            block = device.range(dim, self.windows[dim].size)
            if block != span:
                in_span = IndexRun(block.start - span.start, block.count)
                kept[dim] = in_span.intersect(IndexRun(0, span.count))
                amounts[dim] = overhang(in_span, span.count)
        return pad(device, device.select(ref, self.rank, kept), self.rank, amounts)
