"""Reads and writes the sorted table in a checkpoint's .index file, which has LevelDB's format.

The file is a series of blocks of entries, an index block that points to those, and a footer that
points to the index block. Each pointer, or handle, is an offset and a size. Damaged input raises
ValueError.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence

import cramjam

from dtx.tf.checkpoint.encoding import (
    checksum_bytes,
    ends_with_checksum,
    extend_crc,
    read_varints,
    varints,
)

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5  # after each block: one byte for its compression, and its checksum
_RESTART_INTERVAL = 16  # Every 16th key is written in full, as a start for binary search.
_ENTRIES_PER_BLOCK = 1024
_MAX_KEY_BYTES = 4096
_UNCOMPRESSED = 0
_SNAPPY = 1
_MAX_SNAPPY_RATIO = 22  # At best, 3 bytes stand for 64.


def read_table(data: bytes) -> dict[bytes, bytes]:
    if len(data) < _FOOTER_BYTES or not data.endswith(_MAGIC):
        raise ValueError("it is cut short, or is not a checkpoint index")
    # The footer's first handle is that of a block of metadata, which checkpoints do not use.
    handles, _ = read_varints(data[-_FOOTER_BYTES:], 0, 4)
    index_offset, index_size = handles[2:]
    table: dict[bytes, bytes] = {}
    previous_end = 0
    for _, handle in _read_block(data, index_offset, index_size):
        (offset, size), _ = read_varints(handle, 0, 2)
        if offset < previous_end:
            raise ValueError("its blocks overlap")
        previous_end = offset + size
        table.update(_read_block(data, offset, size))
    return table


def _read_block(data: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Yields the keys and values of one block. `_block` describes the format."""
    stored = data[offset : offset + size + _TRAILER_BYTES]
    if size < 4 or len(stored) != size + _TRAILER_BYTES:
        raise ValueError("a block lies outside the file")
    if not ends_with_checksum(stored):
        raise ValueError("a block fails its checksum")
    block = _decompress(stored[:size], compression=stored[size])
    restart_count = int.from_bytes(block[-4:], "little")
    entries_end = len(block) - 4 * (restart_count + 1)

    position = 0
    key = b""
    while position < entries_end:
        (shared_length, suffix_length, value_length), position = read_varints(block, position, 3)
        if shared_length > len(key) or shared_length + suffix_length > _MAX_KEY_BYTES:
            raise ValueError("a key is malformed")
        value_start = position + suffix_length
        key = key[:shared_length] + block[position:value_start]
        position = value_start + value_length
        yield key, block[value_start:position]
    if position != entries_end:
        raise ValueError("an entry runs past its block")


def _decompress(block: bytes, compression: int) -> bytes:
    if compression == _UNCOMPRESSED:
        return block
    max_size = _MAX_SNAPPY_RATIO * len(block)
    try:
        if compression != _SNAPPY or cramjam.snappy.decompress_raw_len(block) > max_size:
            raise ValueError("a block is compressed, but not with Snappy")
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise ValueError(f"a compressed block is corrupt ({error})") from error


def write_table(table: Mapping[bytes, bytes]) -> bytes:
    data = bytearray()
    entries = sorted(table.items())
    index = []
    for start in range(0, len(entries), _ENTRIES_PER_BLOCK):
        block_entries = entries[start : start + _ENTRIES_PER_BLOCK]
        last_key, _ = block_entries[-1]
        index.append((last_key, _append_block(data, block_entries)))
    metadata_handle = _append_block(data, [])
    index_handle = _append_block(data, index)
    footer = (metadata_handle + index_handle).ljust(_FOOTER_BYTES - len(_MAGIC), b"\0") + _MAGIC
    return bytes(data) + footer


def _append_block(data: bytearray, entries: Sequence[tuple[bytes, bytes]]) -> bytes:
    """Appends a block and its trailer to `data`, and returns the block's handle."""
    block = _block(entries)
    handle = varints(len(data), len(block))
    checked = block + bytes([_UNCOMPRESSED])
    data.extend(checked + checksum_bytes(extend_crc(0, checked)))
    return handle


def _block(entries: Sequence[tuple[bytes, bytes]]) -> bytes:
    """Encodes sorted entries. Each key leaves out the prefix that it shares with the one before.

    The block ends with the offsets of the keys that are written in full, and their count.
    """
    block = bytearray()
    restarts = [0]
    previous_key = b""
    for number, (key, value) in enumerate(entries):
        if number > 0 and number % _RESTART_INTERVAL == 0:
            restarts.append(len(block))
            previous_key = b""
        differences = (index for index, byte in enumerate(previous_key) if key[index] != byte)
        shared_length = next(differences, len(previous_key))
        suffix = key[shared_length:]
        block += varints(shared_length, len(suffix), len(value)) + suffix + value
        previous_key = key
    return bytes(block) + struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))
