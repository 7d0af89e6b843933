"""Join an expanded model's blocks into a checkpoint of the original. Needs no TensorFlow."""

import glob
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.errors import InputError, ModelError
from dtx.files import staging_area
from dtx.ir import HANDLES, DType
from dtx.output.folder import Folder
from dtx.output.guard import FileDestination
from dtx.output.manifest import has_trained_weights
from dtx.output.weights import (
    Block,
    blocks_of,
    checkpoint_of,
    find_model,
    lies_within,
    stored_shape,
    whole,
)
from dtx.report.document import Variable
from dtx.seal import is_sealed
from dtx.sharding import Mesh
from dtx.tf.checkpoint import Checkpoint, CheckpointWriter, reader
from dtx.tf.checkpoint.writer import DATA_SUFFIX
from dtx.tf.conventions import block_key_in


@dataclass(frozen=True)
class Gathered:
    joined: int  # tensors put together from blocks
    copied: int  # tensors that the expanded model does not hold, taken from the original
    warnings: list[str]


def gather(
    out: Path,
    prefix: Path,
    model: Path | None = None,
    state: Path | None = None,
    force: bool = False,
    progress: Callable[[str], None] = lambda _: None,
) -> Gathered:
    """Write the weights in `out`, or in its checkpoint `state`, as a checkpoint of the original model."""
    folder = Folder(out)
    by_key: dict[str, list[Variable]] = defaultdict(
        list
    )  # the partitions of a TF1 variable share a key
    for variable in folder.variables.values():
        if variable.checkpoint_key:
            by_key[variable.checkpoint_key].append(variable)
    if not by_key:
        raise InputError(
            f"the original of {out} keeps no weights in a checkpoint, so there is nothing to gather"
        )
    warnings, source = [], None
    if model or folder.model.exists():
        source = checkpoint_of(model := find_model(folder, model))
    if source is None:
        warnings.append(
            f"found no checkpoint in {model or folder.model}, so the new one has no object graph and no tensor that "
            "the signatures leave unused. Say where the original is with --model."
        )
    stored = Checkpoint(state or folder.prefix)
    stored.rename(block_key_in)
    sources = [folder.prefix.parent, Path(f"{stored.prefix}.index"), model or folder.model]
    destination = _checked_destination(prefix, force, sources)

    copied = 0
    is_trained = state is not None or has_trained_weights(
        out
    )  # Such weights get no seal, and so are never replaced.
    with staging_area(prefix) as stage:
        with CheckpointWriter(stage / "new", seals=not is_trained) as writer:
            for key, variables in by_key.items():
                progress(f"Joining {variables[0].name}")
                _add_joined(writer, key, variables, stored, source, folder.mesh)
            for key in source or ():
                assert source is not None
                if (entry := source.entry(key)).dtype in HANDLES:
                    warnings.append(
                        f"{key} is a {entry.dtype} tensor, which dtx cannot copy; it is left out"
                    )
                elif key not in by_key:
                    writer.add(
                        key, entry.dtype, entry.shape, source.read_block(key, whole(entry.shape))
                    )
                    copied += 1
        warnings += destination.make_room()
        for suffix in (DATA_SUFFIX, ".index"):
            Path(stage, f"new{suffix}").replace(f"{prefix}{suffix}")
    return Gathered(len(by_key), copied, warnings)


def _checked_destination(prefix: Path, force: bool, sources: list[Path]) -> FileDestination:
    def data_files() -> list[Path]:
        return sorted(prefix.parent.glob(f"{glob.escape(prefix.name)}.data-?????-of-?????"))

    def was_gathered(_: Path) -> bool:
        try:
            return is_sealed(Checkpoint(prefix).header)
        except ModelError:
            return False

    destination = FileDestination(Path(f"{prefix}.index"), sources, force, was_gathered, data_files)
    destination.check()
    if prefix.is_dir():
        raise InputError(
            f"{prefix} is a folder. Give the prefix of the checkpoint's files, as in {prefix / 'weights'}"
        )
    if destination.path.exists() and not force:
        raise InputError(
            f"{destination.path} exists. Pass --force to replace it, or choose another prefix with -o."
        )
    return destination


def _add_joined(
    writer: CheckpointWriter,
    key: str,
    variables: list[Variable],
    stored: Checkpoint,
    source: Checkpoint | None,
    mesh: Mesh,
) -> None:
    first = variables[0]
    shape, base = stored_shape(first, stored, mesh), None
    if first.checkpoint_offset:  # Partitions that no signature uses stay as the original has them.
        if source is None:
            raise InputError(
                f"{key} is partitioned, so gathering it needs the original. Give it with --model."
            )
        shape, base = source.entry(key).shape, source
    blocks = [block for variable in variables for block in blocks_of(variable, stored, mesh)]
    for block in blocks:
        entry = stored.entry(block.key)
        if (entry.dtype, entry.shape) != (first.dtype, block.shape) or not lies_within(
            block, shape
        ):
            raise ModelError(
                f"{block.key} in {stored.prefix} does not fit the plan. It comes from another expansion."
            )
    bands = (
        _bands(key, first.dtype, shape, blocks, stored, base)
        if shape
        else [stored.read(blocks[0].key)]
    )
    writer.add(key, first.dtype, shape, bands)


def _bands(
    key: str,
    dtype: DType,
    shape: tuple[int, ...],
    blocks: list[Block],
    stored: Checkpoint,
    base: Checkpoint | None,
) -> Iterator[NDArray[Any]]:
    """The whole tensor, some rows at a time."""
    step = max(1, reader.CHUNK_BYTES // max(1, math.prod(shape[1:]) * dtype.size))
    for top in range(0, shape[0], step):
        rows = range(top, min(top + step, shape[0]))
        band = _rows(base, key, rows) if base else np.empty((len(rows), *shape[1:]), dtype.numpy)
        for block in blocks:
            columns = _index(block.ranges[1:])
            for group, span in enumerate(block.ranges[0]):
                start, stop = max(span.start, rows.start), min(span.stop, rows.stop)
                if start < stop:
                    shift = group * len(span) - span.start
                    band[start - top : stop - top, *columns] = _rows(
                        stored, block.key, range(start + shift, stop + shift)
                    )
        yield band


def _index(ranges: list[list[range]]) -> tuple[Any, ...]:
    """Slices where each dimension is one run, since they copy many times faster than index arrays."""
    if all(len(spans) == 1 for spans in ranges):
        return tuple(slice(span.start, span.stop) for (span,) in ranges)
    return np.ix_(*(np.fromiter(itertools.chain(*spans), int) for spans in ranges))


def _rows(checkpoint: Checkpoint, key: str, rows: range) -> NDArray[Any]:
    trailing = checkpoint.entry(key).shape[1:]
    return np.concatenate(list(checkpoint.read_block(key, [[rows], *whole(trailing)]))).reshape(
        len(rows), *trailing
    )
