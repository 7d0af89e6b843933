"""Reads the text file that fills a lookup table, as TensorFlow's InitializeTableFromTextFile does.

The rules are those of `TextFileLineIterator` in tensorflow/core/kernels/lookup_util.cc.
"""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.errors import ModelError
from dtx.ir import FLOATS, DType

# What an op's `key_index` and `value_index` may be, besides the number of a column.
_LINE_NUMBER = -1
_WHOLE_LINE = -2


def count_lines(file: Path) -> int:
    with file.open("rb") as lines:
        return sum(1 for _ in lines)


def read_vocabulary(
    file: Path, attrs: Mapping[str, Any], key_dtype: DType, value_dtype: DType
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The distinct keys and their values. `attrs` are those of the op that reads the file."""
    limit = attrs.get("vocab_size", -1)
    entries: dict[Any, Any] = {}
    lines_read = 0
    with file.open("rb") as lines:
        for number, raw in enumerate(itertools.islice(lines, limit if limit >= 0 else None)):
            line = raw.removesuffix(b"\n").replace(b"\r", b"")
            if not line and not raw.endswith(b"\n"):
                break
            try:
                key = _field(line, number, attrs["key_index"], key_dtype, attrs)
                value = _field(line, number, attrs["value_index"], value_dtype, attrs)
                if key in entries and entries[key] != value:
                    raise ValueError("its key has another value in an earlier line")
            except ValueError as error:
                raise ModelError(
                    f"line {number + 1} of {file} is no entry of a table: {error}. Correct it."
                ) from None
            entries[key] = value
            lines_read += 1
    if lines_read < max(limit, 1):
        raise ModelError(
            f"{file} has {lines_read:,} lines, and the model needs {max(limit, 1):,}. "
            "Copy the model's whole folder, or export it again."
        )
    keys = np.array(list(entries), key_dtype.numpy)
    return keys, np.array(list(entries.values()), value_dtype.numpy)


def _field(line: bytes, number: int, index: int, dtype: DType, attrs: Mapping[str, Any]) -> Any:
    if not line:
        raise ValueError("it is empty")
    offset = attrs.get("offset", 0)
    if index == _LINE_NUMBER:
        return number + offset
    text = line
    if index != _WHOLE_LINE:
        columns = line.split(attrs.get("delimiter", "\t").encode()[:1])
        if index >= len(columns):
            raise ValueError(f"it has no column {index}")
        text = columns[index]
    if dtype == DType.string:
        return text
    if dtype in FLOATS:
        return float(text)
    # TensorFlow adds the offset to a column of int32, but not to one of int64.
    parsed = int(text) + (offset if dtype == DType.int32 else 0)
    if not np.iinfo(dtype.numpy).min <= parsed <= np.iinfo(dtype.numpy).max:
        raise ValueError(f"{parsed} is no {dtype}")
    return parsed
