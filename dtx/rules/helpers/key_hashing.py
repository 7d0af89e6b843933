"""Hashes the keys of a split lookup table into buckets. A block is a range of the buckets.

The checkpoint is written in NumPy and the lookups run in TensorFlow, so each step exists in both.
Saved states depend on the hash, which therefore must not change.
"""

import itertools
from typing import Any

import farmhash
import numpy as np
from numpy.typing import NDArray

from dtx.emit import Emitter, Ref
from dtx.ir import DType
from dtx.sharding import block_range

_BUCKET_BITS = 16
KEY_BUCKETS = 1 << _BUCKET_BITS
# 2**64 over the golden ratio, as an int64. The high bits of its multiples spread evenly, also for
# ids that are consecutive or share a factor.
_MULTIPLIER = 0x9E3779B97F4A7C15 - (1 << 64)


def buckets_in(block: int, ways: int) -> range:
    """The buckets of one of a table's blocks."""
    start, stop = block_range(KEY_BUCKETS, ways, block)
    assert isinstance(start, int) and isinstance(stop, int)
    return range(start, stop)


def buckets_of(keys: NDArray[Any]) -> NDArray[np.int64]:
    """The bucket of each of a vector of keys."""
    if keys.dtype.hasobject:
        hashes = (farmhash.Fingerprint64(key) % KEY_BUCKETS for key in keys)
        return np.fromiter(hashes, np.int64, len(keys))
    return ((keys.astype(np.int64) * _MULTIPLIER) >> (64 - _BUCKET_BITS)) % KEY_BUCKETS


def emit_buckets(emitter: Emitter, keys: Ref) -> Ref:
    """`buckets_of`, in the graph."""
    if keys.dtype == DType.string:
        return emitter.op("StringToHashBucketFast", keys, num_buckets=KEY_BUCKETS)
    multiplier, shift, buckets = (
        emitter.constant(number, DType.int64)
        for number in (_MULTIPLIER, 64 - _BUCKET_BITS, KEY_BUCKETS)
    )
    product = emitter.op("Mul", emitter.cast(keys, DType.int64), multiplier)
    return emitter.op("FloorMod", emitter.op("RightShift", product, shift), buckets)


def filler_entry(block: range, key_dtype: DType, value_dtype: DType) -> list[NDArray[Any]]:
    """A key from outside a block of buckets, and a value. No lookup in the block can find it.

    TensorFlow refuses to fill an immutable table with nothing, so each of its blocks gets this.
    """
    assert len(block) < KEY_BUCKETS
    for number in itertools.count():
        key = np.array([b"%d" % number if key_dtype == DType.string else number], key_dtype.numpy)
        if int(buckets_of(key)[0]) not in block:
            break
    return [key, np.full(1, b"" if value_dtype == DType.string else 0, value_dtype.numpy)]
