"""The form in which lowering holds a sharded tensor: a list with one block for each device."""

from collections.abc import Callable, Mapping, Sequence

from dtx.emit import Ref
from dtx.sharding import Mesh, Place

# Indexed by device. A device outside the tensor's place has the block of the member that it would
# get the tensor from.
Blocks = list[Ref]


def blocks_at(
    place: Place, mesh: Mesh, block_of: Callable[[int], Ref] | Mapping[int, Ref]
) -> Blocks:
    """A tensor's blocks, given that of each member of its place. A function is called in order."""
    if callable(block_of):
        block_of = {device: block_of(device) for device in place.members(mesh)}
    return [block_of[holder] for holder in place.nearest_members(mesh)]


def blocks_by_tensor(
    place: Place, mesh: Mesh, results: Mapping[int, Sequence[Ref]]
) -> list[Blocks]:
    """The blocks of several tensors, given each member's block of each."""
    by_device = [results[holder] for holder in place.nearest_members(mesh)]
    return [list(blocks) for blocks in zip(*by_device, strict=True)]
