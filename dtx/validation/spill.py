"""Keeps the reference's results on disk, since together they can be larger than the model."""

import functools
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dtx.errors import RunError

_LEAST_SPILLED_BYTES = 1 << 16

# Arrays by name. Each lookup may map one from disk, and it takes memory only while it is in use.
Results = Mapping[str, NDArray[Any]]


class Spill:
    """A temporary file of arrays. It has no name, so even a killed process leaves nothing."""

    def __enter__(self) -> Self:
        self._file = tempfile.TemporaryFile(prefix="dtx-")
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def keep(self, arrays: Iterable[tuple[str, NDArray[Any]]]) -> Results:
        return _Kept({name: self._write(array) for name, array in arrays})

    def _write(self, array: NDArray[Any]) -> Callable[[], NDArray[Any]]:
        if array.nbytes < _LEAST_SPILLED_BYTES or array.dtype.hasobject:
            return functools.partial(np.asarray, array)
        offset = self._file.seek(0, 2)
        try:
            self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"cannot keep the original's results in a temporary file: {error.strerror}. "
                "Set TMPDIR to a folder on a larger disk."
            ) from error
        return functools.partial(self._map, offset, array.dtype, array.shape)

    def _map(self, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> NDArray[Any]:
        return np.asarray(np.memmap(self._file, dtype, "r", offset, shape))


def unload(array: NDArray[Any]) -> None:
    """If the array is a view of a spilled one, let go of the pages that have been read."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap):
        owner.madvise(mmap.MADV_DONTNEED)


class _Kept(Results):
    def __init__(self, readers: dict[str, Callable[[], NDArray[Any]]]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)
