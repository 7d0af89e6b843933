"""Relates the blocks in an expanded model's checkpoint to the tensors in the original's."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from dtx.errors import InputError
from dtx.files import model_folder, refuse_url
from dtx.ir import DType
from dtx.output.folder import OutputFolder
from dtx.report.document import Variable
from dtx.sharding import Layout, Mesh
from dtx.tf.checkpoint import Checkpoint
from dtx.tf.conventions import checkpoint_prefix, has_checkpoint


@dataclass(frozen=True)
class Block:
    """One shard of a weight, as the expanded model's checkpoint stores it."""

    key: str  # its key in that checkpoint
    device: int  # the first device that holds it
    ranges: list[list[range]]  # for each dimension, its indices in the original's tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, spans)) for spans in self.ranges)

    def fits(self, sharded: Checkpoint, dtype: DType, global_shape: tuple[int, ...]) -> bool:
        """Return whether `sharded` holds this block as a slice of a tensor of the given type."""
        entry = sharded.entry(self.key)
        if entry.dtype != dtype or entry.shape != self.shape:
            return False
        if len(self.ranges) != len(global_shape):
            return False
        stops = [spans[-1].stop for spans in self.ranges]
        return all(stop <= size for stop, size in zip(stops, global_shape, strict=True))


def find_model(folder: OutputFolder, model: Path | None) -> Path:
    """Return the original of an expanded model: a SavedModel's folder, or a GraphDef file.

    `model`, if given, overrides the path in the report.
    """
    path = model or folder.model
    refuse_url(path)
    if not path.exists():
        raise InputError(f"the original model {path} does not exist. Say where it is with --model.")
    return model_folder(path)


def checkpoint_of(model: Path) -> Checkpoint | None:
    return Checkpoint(checkpoint_prefix(model)) if has_checkpoint(model) else None


def full_ranges(shape: Sequence[int]) -> list[list[range]]:
    """Return the ranges with which `Checkpoint.read_block` reads an entire tensor."""
    return [[range(size)] for size in shape]


def block_ranges(
    layout: Layout, shape: Sequence[int], offsets: Sequence[int], mesh: Mesh, device: int
) -> list[list[range]]:
    """Return, for each dimension, the indices of a device's block in the original's tensor.

    `offsets` is where a partition of a TF1 variable starts in that tensor, and is otherwise empty.
    """
    dim_layouts = layout.for_shape(shape).dims
    offsets = offsets or [0] * len(shape)
    ranges = []
    for dim_layout, size, offset in zip(dim_layouts, shape, offsets, strict=True):
        spans = dim_layout.ranges(size, mesh, device)
        ranges.append([range(span.start + offset, span.stop + offset) for span in spans])
    return ranges


def stored_shape(variable: Variable, sharded: Checkpoint, mesh: Mesh) -> tuple[int, ...]:
    """Return a variable's global shape, taking it from the checkpoint if it is dynamic."""
    if variable.shape is None or None in variable.shape:
        # Such a variable is never split, so its block has the global shape.
        return sharded.entry(variable.block_key(mesh, 0)).shape
    return tuple(size or 0 for size in variable.shape)


def blocks_of(variable: Variable, sharded: Checkpoint, mesh: Mesh) -> Iterator[Block]:
    """Yield a variable's blocks, leaving out replicas and empty blocks."""
    shape = stored_shape(variable, sharded, mesh)
    # The devices of one group along the layout's axes hold each block exactly once.
    devices = mesh.groups(variable.layout.axes, variable.holders(mesh))[0]
    for device in devices:
        ranges = block_ranges(variable.layout, shape, variable.checkpoint_offset, mesh, device)
        block = Block(variable.block_key(mesh, device), device, ranges)
        if 0 not in block.shape:
            yield block


def verify_blocks(folder: OutputFolder) -> None:
    """Raise ModelError if the expanded model's checkpoint is missing or fails a checksum."""
    needs_checkpoint = any(variable.checkpoint_key for variable in folder.variables.values())
    if needs_checkpoint or checkpoint_of(folder.path):
        sharded = Checkpoint(folder.checkpoint_prefix)
        for key in sharded:
            sharded.verify(key)


def first_changed_weight(folder: OutputFolder, model: Path) -> tuple[Variable, int] | None:
    """Return a variable and a device whose stored block differs from the original, if any does.

    Comparing outputs could miss such a change, since the inputs may never reach that block.
    """
    original = checkpoint_of(model)
    sharded = checkpoint_of(folder.path)
    if original is None or sharded is None:
        return None
    for variable in folder.variables.values():
        key = variable.checkpoint_key
        if key is None or key not in original:
            continue
        entry = original.entry(key)
        for block in blocks_of(variable, sharded, folder.mesh):
            if not block.fits(sharded, entry.dtype, entry.shape):
                return variable, block.device
            actual = sharded.read_block(block.key, full_ranges(block.shape))
            expected = original.read_block(key, block.ranges)
            if _digest(actual) != _digest(expected):
                return variable, block.device
    return None


def _digest(chunks: Iterator[NDArray[Any]]) -> bytes:
    """Hash a tensor that is read in chunks. The result does not depend on the chunks' sizes."""
    digest = hashlib.sha256()
    for chunk in chunks:
        holds_strings = chunk.dtype.hasobject
        digest.update("".join(map(repr, chunk)).encode() if holds_strings else chunk.tobytes())
    return digest.digest()
