"""Splitting the channels of a convolution whose number of groups is known only at run time.

With one group, as there nearly always is, each device works on its own channels. With more, a block of channels need
not be whole groups. A device then works on all groups, and keeps its part. Sizes choose between the two ways.
"""

from collections.abc import Sequence

from dtx.emit import Ref
from dtx.ir import Dim, Requirement, dims, requirements
from dtx.rules.expansion import Expansion, Local
from dtx.sharding import Run
from dtx.spmd import Label


class Groups:
    """Of the labels "in" and "out". Unless it `is_dynamic`, the labels cover the groups, and this changes nothing."""

    def __init__(self, channels: Dim, kernel: Sequence[Dim], is_dynamic: bool) -> None:
        self.channels, self.is_dynamic = channels, is_dynamic
        self._rank, self._depth, self._outputs = len(kernel), kernel[-2], kernel[-1]
        self._count = channels // self._depth if is_dynamic and self._depth != 0 else 1
        self._are_several = dims.clamp(self._count - 1, 0, 1)

    def requirements(self) -> list[Requirement]:
        channels, depth = self.channels, self._depth
        of_several = [
            Requirement(
                self._count - 2, "the channels must be one group or more", (channels, depth)
            ),
            requirements.equal(channels, self._count * depth, "the channels must be whole groups"),
            Requirement(
                -(self._outputs % self._count), "the groups must divide the outputs", (self._count,)
            ),
        ]
        return [each.unless(-dims.distance(channels, depth)) for each in of_several]

    def _is_split(self, where: Expansion | Local, label: Label) -> bool:
        return self.is_dynamic and bool(where.axes(label))

    def _span(self, block: Run, size: Dim) -> Run:
        """The block with one group, and all indices with several."""
        return Run(
            block.start * (1 - self._are_several),
            block.count + self._are_several * (size - block.count),
        )

    def _block(self, device: Local, label: Label) -> tuple[Run, Dim]:
        """This device's block of the image's channels or of the outputs, and how many there are."""
        size = self.channels if label == "in" else self._outputs
        return device.range(label, size), size

    def fetches(
        self, op: Expansion, dim: int, size: Dim
    ) -> dict[int, tuple[Label, list[list[Run]]]]:
        """What each device needs of the image's or the filter's input channels."""
        if not self._is_split(op, "in"):
            return {}
        return {dim: ("in", [[self._span(block, size)] for block in op.blocks("in", size)])}

    def own_channels(self, device: Local, dim: int) -> Ref:
        """Of the fetched image, each group's channels that meet this device's block of the filter."""
        if not self._is_split(device, "in"):
            return device.inputs[0]
        shape, block = device.operand_shape(), device.range("in", self._depth)
        before, after = shape[:dim], shape[dim + 1 :]
        held = self._span(block, self._depth).count
        grouped = device.op("Reshape", device.inputs[0], [*before, self._count, held, *after])
        own = device.select(
            grouped, self._rank + 1, {dim + 1: Run(block.start * self._are_several, block.count)}
        )
        return device.op("Reshape", own, [*before, self._count * block.count, *after])

    def with_all_outputs(self, device: Local, ref: Ref, dim: int) -> Ref:
        """With several groups, zeros stand in for the other devices' outputs, so that its own are in their groups."""
        if not self._is_split(device, "out"):
            return ref
        block, size = self._block(device, "out")
        amounts = [block.start * self._are_several, (size - block.stop) * self._are_several]
        paddings = [amounts if each == dim else [0, 0] for each in range(self._rank)]
        # oneDNN takes any Pad before a Conv2D for that of the image, and ends the process if it is the filter's.
        return device.op("PadV2", ref, paddings, device.constant(0, ref.dtype))

    def widened(self, device: Local, shape: Sequence[Dim], dim: int, label: Label) -> list[Dim]:
        """The shape of the result that a device computes, given that of the block which it keeps."""
        if not self._is_split(device, label):
            return list(shape)
        return [*shape[:dim], self._span(*self._block(device, label)).count, *shape[dim + 1 :]]

    def own_part(self, device: Local, ref: Ref, dim: int, label: Label) -> Ref:
        if not self._is_split(device, label):
            return ref
        block, _ = self._block(device, label)
        return device.select(
            ref, self._rank, {dim: Run(block.start * self._are_several, block.count)}
        )
