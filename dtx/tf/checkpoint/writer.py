"""Writes a checkpoint, one tensor at a time."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dtx.ir import DType
from dtx.seal import sealed_proto
from dtx.tf import protos
from dtx.tf.checkpoint.encoding import encode_strings, extend_crc, masked
from dtx.tf.checkpoint.table import write_table

DATA_SUFFIX = ".data-00000-of-00001"


class _Written(NamedTuple):
    elements: int
    crc: int


class CheckpointWriter:
    """A context manager that writes a checkpoint. The index comes last, and only on success."""

    def __init__(self, prefix: Path, seals: bool = False) -> None:
        """With `seals`, the header carries a seal that shows that dtx wrote the checkpoint."""
        self._prefix = prefix
        header = protos.BundleHeaderProto(num_shards=1, version={"producer": 1}).SerializeToString()
        self._table: dict[bytes, bytes] = {b"": sealed_proto(header) if seals else header}

    def __enter__(self) -> Self:
        self._prefix.parent.mkdir(parents=True, exist_ok=True)
        self._data = Path(f"{self._prefix}{DATA_SUFFIX}").open("wb")
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._data.close()
        if failure is None:
            Path(f"{self._prefix}.index").write_bytes(write_table(self._table))

    def add(
        self, key: str, dtype: DType, shape: Sequence[int], chunks: Iterable[NDArray[Any]]
    ) -> None:
        """Stores a tensor whose elements come in row-major order, in chunks of any shape."""
        if key.encode() in self._table:
            raise ValueError(f"the checkpoint already holds {key!r}")
        offset = self._data.tell()
        if dtype is DType.string:
            written = self._write_strings(chunks)
        else:
            written = self._write_numbers(key, dtype, chunks)
        if written.elements != math.prod(shape):
            raise ValueError(
                f"{key!r} has the shape {list(shape)}, but was given {written.elements} elements"
            )
        entry = protos.BundleEntryProto(
            dtype=dtype.value,
            shape={"dim": [{"size": size} for size in shape]},
            offset=offset,
            size=self._data.tell() - offset,
            crc32c=masked(written.crc),
        )
        self._table[key.encode()] = entry.SerializeToString()

    def _write_strings(self, chunks: Iterable[NDArray[Any]]) -> _Written:
        strings = [string for chunk in chunks for string in np.asarray(chunk, object).flat]
        data, crc = encode_strings(strings)
        self._data.write(data)
        return _Written(len(strings), crc)

    def _write_numbers(self, key: str, dtype: DType, chunks: Iterable[NDArray[Any]]) -> _Written:
        elements = crc = 0
        for chunk in chunks:
            if chunk.dtype != dtype.numpy:
                raise ValueError(f"{key!r} is {dtype}, but was given {chunk.dtype}")
            data = chunk.tobytes()
            self._data.write(data)
            crc = extend_crc(crc, data)
            elements += chunk.size
        return _Written(elements, crc)
