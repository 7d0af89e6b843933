"""Divides the keys and the values of a lookup table into the blocks that a checkpoint stores."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.errors import ModelError
from dtx.ir import Table, Weight
from dtx.rules.helpers.key_hashing import buckets_in, buckets_of, filler_entry
from dtx.tf.checkpoint import Checkpoint
from dtx.tf.vocabularies import read_vocabulary

Entries = Sequence[NDArray[Any]]  # keys, and their values


def split_entries(entries: Entries, ways: int) -> Iterator[Entries]:
    """Yields the entries of each block in turn."""
    if ways == 1:
        yield entries
        return
    buckets = buckets_of(entries[0])
    for block in range(ways):
        own = buckets_in(block, ways)
        is_own = (own.start <= buckets) & (buckets < own.stop)
        yield [array[is_own] for array in entries]


def stored_blocks(table: Table, ways: int, original: Checkpoint | None) -> Iterator[Entries]:
    """Yields what each block of a table is restored from."""
    for block, entries in enumerate(split_entries(_read_entries(table, original), ways)):
        if ways > 1 and not table.is_mutable:
            filler = filler_entry(buckets_in(block, ways), table.key_dtype, table.dtype)
            entries = [np.concatenate(pair) for pair in zip(entries, filler, strict=True)]
        yield entries


def _read_entries(table: Table, original: Checkpoint | None) -> Entries:
    if table.contents is None:
        assert table.file is not None and table.filled_from_file is not None
        attrs = table.filled_from_file.attrs
        return read_vocabulary(table.file, attrs, table.key_dtype, table.dtype)

    def read(weight: Weight) -> NDArray[Any]:
        if weight.array is not None:
            return weight.array
        assert original is not None and weight.checkpoint_key is not None
        return original.read(weight.checkpoint_key)

    keys, values = map(read, table.contents)
    if keys.shape[:1] != values.shape[:1]:
        raise ModelError(
            f"the checkpoint holds other numbers of keys and of values for {table.name}. "
            "Export the model again."
        )
    return keys, values
