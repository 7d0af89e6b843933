"""Joins the blocks of an expanded model's weights into a checkpoint for the original model.

This is the work of `dtx gather`. It needs no TensorFlow.
"""

import glob
import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.errors import InputError, ModelError
from dtx.files import staging_area
from dtx.ir import HANDLES, DType
from dtx.output.folder import OutputFolder
from dtx.output.guard import FileDestination
from dtx.output.manifest import has_trained_weights
from dtx.output.weights import (
    Block,
    blocks_of,
    checkpoint_of,
    find_model,
    full_ranges,
    keys_of_blocks,
    stored_shape,
)
from dtx.progress import BYTES, SILENT, Progress
from dtx.report.document import Variable
from dtx.seal import is_sealed
from dtx.sharding import Mesh
from dtx.tf.checkpoint import Checkpoint, CheckpointWriter, reader
from dtx.tf.checkpoint.writer import DATA_SUFFIX
from dtx.tf.conventions import block_key_in


@dataclass(frozen=True)
class Gathered:
    """A summary of what `gather` wrote."""

    joined: int  # the tensors that were put together from blocks
    copied: int  # the tensors that the expanded model lacks, and that came from the original
    warnings: list[str]


def gather(
    out: Path,
    prefix: Path,
    model: Path | None = None,
    state: Path | None = None,
    force: bool = False,
    progress: Progress = SILENT,
) -> Gathered:
    """Write the weights of the expanded model `out` as a checkpoint of the original, at `prefix`.

    `model` is the original, if it has moved. `state` is a checkpoint that was saved from the loaded
    `out`, to be read in place of the folder's own.
    """
    folder = OutputFolder(out)
    variables_by_key = _variables_by_checkpoint_key(folder)
    if not variables_by_key:
        raise InputError(
            f"the original of {out} keeps no weights in a checkpoint, so there is nothing to gather"
        )
    warnings = []
    original = None
    if model or folder.model.exists():
        model = find_model(folder, model)
        original = checkpoint_of(model)
    model = model or folder.model
    if original is None:
        warnings.append(
            f"found no checkpoint in {model}, so the new one has no object graph and no tensor "
            "that the signatures leave unused. Say where the original is with --model."
        )
    sharded = Checkpoint(state or folder.checkpoint_prefix)
    sharded.rename(block_key_in)
    sources = [folder.checkpoint_prefix.parent, Path(f"{sharded.prefix}.index"), model]
    destination = _checked_destination(prefix, force, sources)

    # Trained weights get no seal, so that no later run replaces them.
    is_trained = state is not None or has_trained_weights(out)
    copied = 0
    with staging_area(prefix) as staging:
        with CheckpointWriter(staging / "new", seals=not is_trained) as writer:
            sizes = {
                key: sum(variable.bytes for variable in variables)
                for key, variables in variables_by_key.items()
            }
            progress.start("Joining the weights", sum(sizes.values()), BYTES)
            for key, variables in variables_by_key.items():
                _write_joined(writer, key, variables, sharded, original, folder.mesh)
                progress.advance(sizes[key])
            if original is not None:
                copied = _copy_other_tensors(writer, original, variables_by_key, warnings)
        warnings += destination.make_room()
        for suffix in (DATA_SUFFIX, ".index"):
            Path(staging, f"new{suffix}").replace(f"{prefix}{suffix}")
    return Gathered(len(variables_by_key), copied, warnings)


def _variables_by_checkpoint_key(folder: OutputFolder) -> dict[str, list[Variable]]:
    """Group the variables by their key in the original. A TF1 variable's partitions share a key."""
    by_key: dict[str, list[Variable]] = defaultdict(list)
    for variable in folder.variables.values():
        if variable.checkpoint_key:
            by_key[variable.checkpoint_key].append(variable)
    return by_key


def _checked_destination(prefix: Path, force: bool, sources: list[Path]) -> FileDestination:
    """Return the new checkpoint's destination, or raise InputError if it may not be written."""

    def data_files() -> list[Path]:
        return sorted(prefix.parent.glob(f"{glob.escape(prefix.name)}.data-?????-of-?????"))

    def was_gathered(index: Path) -> bool:
        try:
            return is_sealed(Checkpoint(prefix).header)
        except ModelError:
            return False

    destination = FileDestination(
        Path(f"{prefix}.index"), sources, force, is_own=was_gathered, companions=data_files
    )
    destination.check()
    if prefix.is_dir():
        raise InputError(
            f"{prefix} is a folder. "
            f"Give the prefix of the checkpoint's files, as in {prefix / 'weights'}"
        )
    if destination.path.exists() and not force:
        raise InputError(
            f"{destination.path} exists. "
            "Pass --force to replace it, or choose another prefix with -o."
        )
    return destination


def _copy_other_tensors(
    writer: CheckpointWriter, original: Checkpoint, joined: Container[str], warnings: list[str]
) -> int:
    """Copy the original's tensors that were not joined from blocks, and return their number."""
    copied = 0
    for key in original:
        entry = original.entry(key)
        if entry.dtype in HANDLES:
            warnings.append(
                f"{key} is a {entry.dtype} tensor, which dtx cannot copy; it is left out"
            )
        elif key not in joined:
            writer.add(
                key, entry.dtype, entry.shape, original.read_block(key, full_ranges(entry.shape))
            )
            copied += 1
    return copied


def _write_joined(
    writer: CheckpointWriter,
    key: str,
    variables: list[Variable],
    sharded: Checkpoint,
    original: Checkpoint | None,
    mesh: Mesh,
) -> None:
    """Write the tensor `key` from the blocks of one variable, or of its TF1 partitions."""
    first = variables[0]
    if first.is_split_by_key:
        # The keys' blocks and the values' are joined in the same order.
        parts = [sharded.read(block_key) for block_key in keys_of_blocks(first, mesh)]
        writer.add(key, first.dtype, (sum(map(len, parts)), *parts[0].shape[1:]), parts)
        return
    shape = stored_shape(first, sharded, mesh)
    background = None
    if first.checkpoint_offset:
        # The variable is partitioned. Partitions that no signature uses have no blocks, and keep
        # the original's values.
        if original is None:
            raise InputError(
                f"{key} is partitioned, so gathering it needs the original. Give it with --model."
            )
        shape = original.entry(key).shape
        background = original
    blocks = [block for variable in variables for block in blocks_of(variable, sharded, mesh)]
    for block in blocks:
        if not block.fits(sharded, first.dtype, shape):
            raise ModelError(
                f"{block.key} in {sharded.prefix} does not fit the plan. "
                "It comes from another expansion."
            )
    if shape:
        chunks = _joined_chunks(key, first.dtype, shape, blocks, sharded, background)
        writer.add(key, first.dtype, shape, chunks)
    else:
        writer.add(key, first.dtype, shape, [sharded.read(blocks[0].key)])


def _joined_chunks(
    key: str,
    dtype: DType,
    shape: tuple[int, ...],
    blocks: list[Block],
    sharded: Checkpoint,
    background: Checkpoint | None,
) -> Iterator[NDArray[Any]]:
    """Yield the global tensor some rows at a time, so that it never has to fit in memory.

    Elements that no block covers come from `background`.
    """
    row_bytes = max(1, math.prod(shape[1:]) * dtype.size)
    rows_per_chunk = max(1, reader.CHUNK_BYTES // row_bytes)
    for first_row in range(0, shape[0], rows_per_chunk):
        rows = range(first_row, min(first_row + rows_per_chunk, shape[0]))
        if background:
            chunk = _read_rows(background, key, rows)
        else:
            chunk = np.empty((len(rows), *shape[1:]), dtype.numpy)
        for block in blocks:
            _copy_block_into(chunk, rows, block, sharded)
        yield chunk


def _copy_block_into(chunk: NDArray[Any], rows: range, block: Block, sharded: Checkpoint) -> None:
    """Copy what a block holds of the global rows `rows` into `chunk`, which has those rows."""
    columns = _numpy_index(block.ranges[1:])
    # The block stores its ranges of rows, which are equally long, one after another.
    for position, span in enumerate(block.ranges[0]):
        start = max(span.start, rows.start)
        stop = min(span.stop, rows.stop)
        if start >= stop:
            continue
        global_to_local = position * len(span) - span.start
        local_rows = range(start + global_to_local, stop + global_to_local)
        chunk_rows = slice(start - rows.start, stop - rows.start)
        chunk[chunk_rows, *columns] = _read_rows(sharded, block.key, local_rows)


def _numpy_index(ranges: list[list[range]]) -> tuple[Any, ...]:
    """Return a NumPy index that selects the given ranges of each dimension."""
    # Slices copy many times faster than index arrays.
    if all(len(spans) == 1 for spans in ranges):
        return tuple(slice(span.start, span.stop) for (span,) in ranges)
    indices = [np.fromiter(itertools.chain(*spans), int) for spans in ranges]
    return np.ix_(*indices)


def _read_rows(checkpoint: Checkpoint, key: str, rows: range) -> NDArray[Any]:
    row_shape = checkpoint.entry(key).shape[1:]
    flat_chunks = list(checkpoint.read_block(key, [[rows], *full_ranges(row_shape)]))
    return np.concatenate(flat_chunks).reshape(len(rows), *row_shape)
