"""Splits the channels of a convolution whose number of groups is known only at run time.

With one group, which is nearly always the case, each device works on its own channels. With
several, a block of channels may end in the middle of a group. A device then works on all groups,
and keeps its own block of the result. No branch chooses between the two ways: both are the same
ops, with sizes that depend on the number of groups.
"""

from collections.abc import Sequence

from dtx.emit import Ref
from dtx.ir import Dim, Requirement, dims, requirements
from dtx.rules.expansion import Expansion, Local
from dtx.sharding import IndexRun, select_run
from dtx.spmd import Label


class Groups:
    """The groups of a convolution whose rule labels its channels "in" and "out".

    If their number is static, the rule's labels account for the groups, and the methods that fetch,
    pad and slice change nothing.
    """

    def __init__(self, channels: Dim, kernel: Sequence[Dim], is_dynamic: bool) -> None:
        """`channels` is the image's number of channels, and `kernel` is the filter's shape."""
        self.channels = channels
        self.is_dynamic = is_dynamic
        self._rank = len(kernel)
        self._depth = kernel[-2]  # the input channels of one group
        self._outputs = kernel[-1]
        self._count = channels // self._depth if is_dynamic and self._depth != 0 else 1
        self._are_several = dims.clamp(self._count - 1, 0, 1)  # 1 or 0 at run time

    def requirements(self) -> list[Requirement]:
        """What must hold unless there is exactly one group."""
        channels, depth, count = self.channels, self._depth, self._count
        of_several_groups = [
            Requirement(count - 2, "the channels must be one group or more", (channels, depth)),
            requirements.equal(channels, count * depth, "the channels must be whole groups"),
            Requirement(-(self._outputs % count), "the groups must divide the outputs", (count,)),
        ]
        is_one_group = -dims.distance(channels, depth)  # This holds if it is not negative.
        return [requirement.unless(is_one_group) for requirement in of_several_groups]

    def fetches(
        self, op: Expansion, dim: int, size: Dim
    ) -> dict[int, tuple[Label, list[list[IndexRun]]]]:
        """What each device must fetch of the image's or the filter's input channels."""
        if not self._is_split(op, "in"):
            return {}
        return {dim: ("in", [[self._worked_on(block, size)] for block in op.blocks("in", size)])}

    def own_channels(self, device: Local, dim: int) -> Ref:
        """The fetched image, with only each group's channels that meet the filter's block."""
        image = device.inputs[0]
        if not self._is_split(device, "in"):
            return image
        shape = device.operand_shape()
        before, after = shape[:dim], shape[dim + 1 :]
        block = device.range("in", self._depth)
        fetched_depth = self._worked_on(block, self._depth).count
        grouped = device.op("Reshape", image, [*before, self._count, fetched_depth, *after])
        kept = device.select(grouped, self._rank + 1, {dim + 1: self._kept(block)})
        return device.op("Reshape", kept, [*before, self._count * block.count, *after])

    def with_all_outputs(self, device: Local, ref: Ref, dim: int) -> Ref:
        """A block of output channels, padded with zeros for the other devices' if there are groups.

        That puts the device's own output channels in their right groups.
        """
        if not self._is_split(device, "out"):
            return ref
        block = device.range("out", self._outputs)
        amounts = [
            block.start * self._are_several,
            (self._outputs - block.stop) * self._are_several,
        ]
        paddings = [amounts if index == dim else [0, 0] for index in range(self._rank)]
        # This is a PadV2 since oneDNN takes any Pad before a Conv2D to be that of the image, and
        # ends the process if it is the filter's.
        return device.op("PadV2", ref, paddings, device.constant(0, ref.dtype))

    def computed_shape(
        self, device: Local, shape: Sequence[Dim], dim: int, label: Label
    ) -> list[Dim]:
        """The shape of the result that a device computes, given that of the block it keeps."""
        computed = list(shape)
        if self._is_split(device, label):
            size = self._size(label)
            computed[dim] = self._worked_on(device.range(label, size), size).count
        return computed

    def own_block(self, device: Local, ref: Ref, dim: int, label: Label) -> Ref:
        """The block that a device keeps of the result that it computed."""
        if not self._is_split(device, label):
            return ref
        block = device.range(label, self._size(label))
        return device.select(ref, self._rank, {dim: self._kept(block)})

    def _is_split(self, where: Expansion | Local, label: Label) -> bool:
        return self.is_dynamic and bool(where.axes(label))

    def _size(self, label: Label) -> Dim:
        return self.channels if label == "in" else self._outputs

    def _worked_on(self, block: IndexRun, size: Dim) -> IndexRun:
        """The channels that a device works on: all with several groups, and its block with one."""
        return select_run(self._are_several, IndexRun(0, size), block)

    def _kept(self, block: IndexRun) -> IndexRun:
        """Where a device's block lies among the channels that it works on."""
        return IndexRun(block.start * self._are_several, block.count)
