"""The blocks in an expanded model's checkpoint, and where they lie in the original's."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from dtx.errors import InputError
from dtx.files import model_folder, refuse_url
from dtx.output.folder import Folder
from dtx.report.document import Variable
from dtx.sharding import Layout, Mesh
from dtx.tf.checkpoint import Checkpoint
from dtx.tf.conventions import checkpoint_prefix, has_checkpoint


@dataclass(frozen=True)
class Block:
    key: str
    device: int  # the first that holds it
    ranges: list[list[range]]  # its indices in the original's tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, spans)) for spans in self.ranges)


def find_model(folder: Folder, model: Path | None) -> Path:
    """The original: a SavedModel's folder, or a GraphDef file."""
    refuse_url(path := model or folder.model)
    if not path.exists():
        raise InputError(f"the original model {path} does not exist. Say where it is with --model.")
    return model_folder(path)


def checkpoint_of(model: Path) -> Checkpoint | None:
    return Checkpoint(checkpoint_prefix(model)) if has_checkpoint(model) else None


def whole(shape: Sequence[int]) -> list[list[range]]:
    return [[range(size)] for size in shape]


def block_ranges(
    layout: Layout, shape: Sequence[int], offsets: Sequence[int], mesh: Mesh, device: int
) -> list[list[range]]:
    """A device's indices in the original's tensor, where a partition of a variable starts at `offsets`."""
    return [
        [
            range(span.start + offset, span.stop + offset)
            for span in split.ranges(size, mesh, device)
        ]
        for split, size, offset in zip(
            layout.for_shape(shape).dims, shape, offsets or [0] * len(shape), strict=True
        )
    ]


def stored_shape(variable: Variable, stored: Checkpoint, mesh: Mesh) -> tuple[int, ...]:
    if variable.shape is None or None in variable.shape:  # such a variable is never split
        return stored.entry(variable.block_key(mesh, 0)).shape
    return tuple(size or 0 for size in variable.shape)


def blocks_of(variable: Variable, stored: Checkpoint, mesh: Mesh) -> Iterator[Block]:
    """Each distinct block that is not empty."""
    shape = stored_shape(variable, stored, mesh)
    for device in mesh.groups(variable.layout.axes, variable.holders(mesh))[0]:
        ranges = block_ranges(variable.layout, shape, variable.checkpoint_offset, mesh, device)
        if all((block := Block(variable.block_key(mesh, device), device, ranges)).shape):
            yield block


def verify_blocks(folder: Folder) -> None:
    """Raise ModelError if the expanded model's checkpoint is missing or fails a checksum."""
    if any(variable.checkpoint_key for variable in folder.variables.values()) or checkpoint_of(
        folder.path
    ):
        stored = Checkpoint(folder.prefix)
        for key in stored:
            stored.verify(key)


def first_changed_weight(folder: Folder, model: Path) -> tuple[Variable, int] | None:
    """A weight, and a device, whose stored block is not exactly the original's. Inputs may never reach it."""
    source, stored = checkpoint_of(model), checkpoint_of(folder.path)
    if source is None or stored is None:
        return None
    for variable in folder.variables.values():
        if variable.checkpoint_key is None or variable.checkpoint_key not in source:
            continue
        entry = source.entry(variable.checkpoint_key)
        for block in blocks_of(variable, stored, folder.mesh):
            held = stored.entry(block.key)
            if (held.dtype, held.shape) != (entry.dtype, block.shape) or not lies_within(
                block, entry.shape
            ):
                return variable, block.device
            want = source.read_block(variable.checkpoint_key, block.ranges)
            if _digest(stored.read_block(block.key, whole(held.shape))) != _digest(want):
                return variable, block.device
    return None


def lies_within(block: Block, shape: tuple[int, ...]) -> bool:
    stops = [spans[-1].stop for spans in block.ranges]
    return len(stops) == len(shape) and all(
        stop <= size for stop, size in zip(stops, shape, strict=True)
    )


def _digest(chunks: Iterator[NDArray[Any]]) -> bytes:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(
            "".join(map(repr, chunk)).encode() if chunk.dtype.hasobject else chunk.tobytes()
        )
    return digest.digest()
