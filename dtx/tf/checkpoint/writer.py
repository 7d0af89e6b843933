"""Write a checkpoint, one tensor at a time."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dtx.ir import DType
from dtx.seal import sealed_proto
from dtx.tf import protos
from dtx.tf.checkpoint.encoding import encode_strings, extend_crc, masked
from dtx.tf.checkpoint.table import write_table

DATA_SUFFIX = ".data-00000-of-00001"


class CheckpointWriter:
    """A context manager. The index is written last, and only if nothing failed."""

    def __init__(self, prefix: Path, seals: bool = False) -> None:
        """With `seals`, its header shows that dtx wrote it."""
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
        """Store a tensor whose elements come in row-major order, in chunks of any shape."""
        if key.encode() in self._table:
            raise ValueError(f"the checkpoint already holds {key!r}")
        offset = self._data.tell()
        crc = count = 0
        if dtype is DType.string:
            strings = [string for chunk in chunks for string in np.asarray(chunk, object).flat]
            data, crc = encode_strings(strings)
            self._data.write(data)
            count = len(strings)
        else:
            for chunk in chunks:
                if chunk.dtype != dtype.numpy:
                    raise ValueError(f"{key!r} is {dtype}, but was given {chunk.dtype}")
                data = chunk.tobytes()
                self._data.write(data)
                crc = extend_crc(crc, data)
                count += chunk.size
        if count != math.prod(shape):
            raise ValueError(f"{key!r} has the shape {list(shape)}, but was given {count} elements")
        self._table[key.encode()] = protos.BundleEntryProto(
            dtype=dtype.value,
            shape={"dim": [{"size": size} for size in shape]},
            offset=offset,
            size=self._data.tell() - offset,
            crc32c=masked(crc),
        ).SerializeToString()
