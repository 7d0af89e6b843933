"""Read tensors, or blocks of them, from a checkpoint."""

import contextlib
import hashlib
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from dtx.errors import ModelError, nearest
from dtx.ir import HANDLES, DType
from dtx.tf import protos
from dtx.tf.checkpoint.encoding import decode_strings, extend_crc, masked, slice_key
from dtx.tf.checkpoint.table import read_table

CHUNK_BYTES = 32 << 20
_MAX_RANK = 32


@dataclass(frozen=True)
class _Part:
    """A stored box of a tensor. Only a partitioned variable has more than one."""

    box: tuple[range, ...]
    shard: int
    offset: int
    size: int
    checksum: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.box))


@dataclass(frozen=True)
class Entry:
    dtype: DType
    shape: tuple[int, ...]
    parts: tuple[_Part, ...]


class Checkpoint:
    """The checkpoint whose files start with `prefix`. Data files are opened only to read a tensor."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        self._index = Path(f"{prefix}.index")
        with _reading(self._index):
            data = self._index.read_bytes()
            self._table = read_table(data)
            self.header = self._table.pop(b"", b"")
            header = protos.BundleHeaderProto.FromString(self.header)
            if header.num_shards < 1:
                raise ValueError("it has no header")
        if header.endianness:
            raise ModelError(
                f"{self._index} was written on a big-endian machine, which dtx does not support"
            )
        self.fingerprint = hashlib.sha256(data).digest()
        self._shards: int = header.num_shards
        self._keys = {
            key.decode(errors="replace"): key for key in self._table if not key.startswith(b"\0")
        }
        self._verified: set[str] = set()
        # Blocks of one tensor are read in turn, and often need the same rows.
        self._last_read: tuple[object, NDArray[Any]] | None = None

    def rename(self, new_name: Callable[[str], str]) -> None:
        """From now on, know its tensors by other keys."""
        self._keys = {new_name(key): stored for key, stored in self._keys.items()}

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def entry(self, key: str) -> Entry:
        if key not in self._keys:
            raise ModelError(
                f"the checkpoint {self.prefix} holds no tensor {key!r}.{nearest(key, self._keys)}"
            )
        with _reading(self._index, key):
            stored = protos.BundleEntryProto.FromString(self._table[self._keys[key]])
            dtype, shape = DType(stored.dtype), tuple(dim.size for dim in stored.shape.dim)
            if (
                len(shape) > _MAX_RANK
                or min(shape, default=0) < 0
                or math.prod(filter(None, shape)) >> 56
            ):
                raise ValueError("its shape is impossible")
            if stored.slices:
                parts = tuple(
                    self._sliced_part(key, piece, dtype, shape) for piece in stored.slices
                )
                _check_sharding(parts, shape)
            else:
                parts = (self._part(stored, dtype, tuple(map(range, shape))),)
        return Entry(dtype, shape, parts)

    def _sliced_part(self, key: str, piece: Any, dtype: DType, shape: tuple[int, ...]) -> _Part:
        extents = [
            (extent.start, extent.length if extent.HasField("length") else -1)
            for extent in piece.extent
        ]
        stored = self._table.get(slice_key(self._keys[key], extents))
        box = tuple(
            range(size) if length < 0 else range(start, start + length)
            for (start, length), size in zip(extents, shape, strict=True)
        )
        if stored is None or any(
            span.start < 0 or span.stop > size for span, size in zip(box, shape, strict=True)
        ):
            raise ValueError("one of its partitions is missing")
        return self._part(protos.BundleEntryProto.FromString(stored), dtype, box)

    def _part(self, stored: Any, dtype: DType, box: tuple[range, ...]) -> _Part:
        count = math.prod(map(len, box))
        fits = stored.size >= count if dtype.numpy.hasobject else stored.size == count * dtype.size
        if not fits or stored.offset < 0 or not 0 <= stored.shard_id < self._shards:
            raise ValueError("its shape does not fit its place in the data")
        return _Part(box, stored.shard_id, stored.offset, stored.size, stored.crc32c)

    def verify(self, key: str) -> None:
        """Raise ModelError unless the tensor matches its checksum. Each is checked once."""
        if key in self._verified:
            return
        entry = self.entry(key)
        if entry.dtype in HANDLES:
            raise ModelError(
                f"{key!r} in {self.prefix} is a {entry.dtype} tensor, which dtx cannot read"
            )
        for part in entry.parts:
            with _reading(self._data_file(part), key):
                crc = 0
                if entry.dtype is DType.string:
                    _, crc = decode_strings(self._bytes(part, 0, part.size), math.prod(part.shape))
                else:
                    for start in range(0, part.size, CHUNK_BYTES):
                        crc = extend_crc(
                            crc, self._bytes(part, start, min(CHUNK_BYTES, part.size - start))
                        )
                if masked(crc) != part.checksum:
                    raise ValueError("it fails its checksum")
        self._verified.add(key)

    def read(self, key: str) -> NDArray[Any]:
        """The whole tensor. Strings come as an object array of bytes."""
        self.verify(key)
        entry = self.entry(key)
        whole = np.empty(math.prod(entry.shape), entry.dtype.numpy)
        at = 0
        for chunk in self.read_block(key, [[range(size)] for size in entry.shape]):
            whole[at : at + chunk.size] = chunk
            at += chunk.size
        return whole.reshape(entry.shape)

    def read_block(self, key: str, ranges: Sequence[Sequence[range]]) -> Iterator[NDArray[Any]]:
        """A block's elements in row-major order, as flat read-only chunks of at most CHUNK_BYTES.

        `ranges` holds, for each dimension, the ascending runs of indices that are wanted.
        """
        self.verify(key)
        entry = self.entry(key)
        wanted = [[span for span in spans if span] for spans in ranges]
        if any(
            s.start < 0 or s.stop > size
            for spans, size in zip(wanted, entry.shape, strict=True)
            for s in spans
        ):
            raise ValueError(f"{ranges} lies outside the shape {entry.shape} of {key!r}")
        if not all(wanted):
            return
        if not wanted:
            yield self._box(key, entry, ()).ravel()
            return
        # Read whole rows of the first dimension whose rows fit in a chunk, and cut them in memory.
        row_bytes = [
            math.prod(entry.shape[dim + 1 :]) * entry.dtype.size for dim in range(len(wanted))
        ]
        dim = next(dim for dim, size in enumerate(row_bytes) if size <= CHUNK_BYTES)
        step = CHUNK_BYTES // row_bytes[dim]
        trailing = tuple(map(range, entry.shape[dim + 1 :]))
        for place in itertools.product(*(itertools.chain(*spans) for spans in wanted[:dim])):
            for rows in (
                span[at : at + step] for span in wanted[dim] for at in range(0, len(span), step)
            ):
                chunk = self._box(
                    key, entry, (*(range(index, index + 1) for index in place), rows, *trailing)
                )
                for axis in range(dim + 1, len(wanted)):
                    pieces = [
                        chunk[(*[slice(None)] * axis, slice(s.start, s.stop))] for s in wanted[axis]
                    ]
                    chunk = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)
                yield chunk.ravel()

    def _box(self, key: str, entry: Entry, box: tuple[range, ...]) -> NDArray[Any]:
        """A box that is one run in row-major order, and so is one run in each part too."""
        if self._last_read and self._last_read[0] == (key, box):
            return self._last_read[1]
        self._last_read = None
        if len(entry.parts) == 1:
            array = self._run(key, entry.dtype, entry.parts[0], box)
        else:
            array = np.empty(tuple(map(len, box)), entry.dtype.numpy)
            for part in entry.parts:
                if all(common := _overlap(box, part.box)):
                    places = zip(common, box, strict=True)
                    target = tuple(
                        slice(span.start - whole.start, span.stop - whole.start)
                        for span, whole in places
                    )
                    array[target] = self._run(key, entry.dtype, part, common)
        array.flags.writeable = False
        self._last_read = ((key, box), array)
        return array

    def _run(self, key: str, dtype: DType, part: _Part, box: tuple[range, ...]) -> NDArray[Any]:
        first = 0
        for span, whole in zip(box, part.box, strict=True):
            first = first * len(whole) + span.start - whole.start
        shape = tuple(map(len, box))
        count = math.prod(shape)
        with _reading(self._data_file(part), key):
            if dtype is DType.string:
                strings, _ = decode_strings(self._bytes(part, 0, part.size), math.prod(part.shape))
                return np.array(strings[first : first + count], object).reshape(shape)
            return np.frombuffer(
                self._bytes(part, first * dtype.size, count * dtype.size), dtype.numpy
            ).reshape(shape)

    def _data_file(self, part: _Part) -> Path:
        return Path(f"{self.prefix}.data-{part.shard:05}-of-{self._shards:05}")

    def _bytes(self, part: _Part, start: int, count: int) -> bytes:
        # Not mmap: the pages that it touches would count as the process's memory.
        with self._data_file(part).open("rb") as file:
            if part.offset + part.size > os.fstat(file.fileno()).st_size:
                raise ValueError("the file is cut short")
            file.seek(part.offset + start)
            return file.read(count)


def _overlap(first: tuple[range, ...], second: tuple[range, ...]) -> tuple[range, ...]:
    return tuple(
        range(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )


def _check_sharding(parts: Sequence[_Part], shape: tuple[int, ...]) -> None:
    covered = sum(math.prod(part.shape) for part in parts)
    if covered != math.prod(shape) or any(
        all(_overlap(a.box, b.box)) for a, b in itertools.combinations(parts, 2)
    ):
        raise ValueError("its partitions do not add up to the whole")


@contextlib.contextmanager
def _reading(path: Path, key: str | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot read the checkpoint file {path}: {error.strerror}") from error
    except (ValueError, DecodeError) as error:
        place = "" if key is None else f" at the tensor {key!r}"
        raise ModelError(
            f"{path} is damaged{place}: {error}. Copy or export the model again."
        ) from error
