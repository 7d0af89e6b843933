"""The sorted table in a checkpoint's .index file, which has LevelDB's format. Damaged input raises ValueError."""

import struct
from collections.abc import Iterator, Mapping, Sequence

import cramjam

from dtx.tf.checkpoint.encoding import extend_crc, masked, read_varints, varints

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5  # after each block: its compression and its checksum
_RESTART_INTERVAL = 16  # every so often a key is written in full, for binary search
_BLOCK_ENTRIES = 1024
_MAX_KEY_BYTES = 4096
_PLAIN, _SNAPPY = 0, 1
_SNAPPY_RATIO = 22  # at best, 3 bytes stand for 64


def read_table(data: bytes) -> dict[bytes, bytes]:
    if len(data) < _FOOTER_BYTES or not data.endswith(_MAGIC):
        raise ValueError("it is cut short, or is not a checkpoint index")
    (_, _, offset, size), _ = read_varints(data[-_FOOTER_BYTES:], 0, 4)
    table: dict[bytes, bytes] = {}
    end = 0
    for _, handle in _read_block(data, offset, size):
        (offset, size), _ = read_varints(handle, 0, 2)
        if offset < end:
            raise ValueError("its blocks overlap")
        end = offset + size
        table.update(_read_block(data, offset, size))
    return table


def _read_block(data: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    stored = data[offset : offset + size + _TRAILER_BYTES]
    if size < 4 or len(stored) != size + _TRAILER_BYTES:
        raise ValueError("a block lies outside the file")
    if masked(extend_crc(0, stored[:-4])) != int.from_bytes(stored[-4:], "little"):
        raise ValueError("a block fails its checksum")
    stored = _decompressed(stored[:size], stored[size])
    end = len(stored) - 4 - 4 * int.from_bytes(stored[-4:], "little")
    at, key = 0, b""
    while at < end:
        (shared, own, length), at = read_varints(stored, at, 3)
        if shared > len(key) or shared + own > _MAX_KEY_BYTES:
            raise ValueError("a key is malformed")
        key = key[:shared] + stored[at : at + own]
        yield key, stored[at + own : at + own + length]
        at += own + length
    if at != end:
        raise ValueError("an entry runs past its block")


def _decompressed(block: bytes, codec: int) -> bytes:
    if codec == _PLAIN:
        return block
    try:
        if codec != _SNAPPY or cramjam.snappy.decompress_raw_len(block) > _SNAPPY_RATIO * len(
            block
        ):
            raise ValueError("a block is compressed, but not with Snappy")
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise ValueError(f"a compressed block is corrupt ({error})") from error


def write_table(table: Mapping[bytes, bytes]) -> bytes:
    data = bytearray()

    def append(entries: Sequence[tuple[bytes, bytes]]) -> bytes:
        block = _block(entries) + b"\0"
        handle = varints(len(data), len(block) - 1)
        data.extend(block + masked(extend_crc(0, block)).to_bytes(4, "little"))
        return handle

    ordered = sorted(table.items())
    blocks = [ordered[at : at + _BLOCK_ENTRIES] for at in range(0, len(ordered), _BLOCK_ENTRIES)]
    index = [(entries[-1][0], append(entries)) for entries in blocks]
    footer = append([]) + append(index)
    return bytes(data) + footer.ljust(_FOOTER_BYTES - len(_MAGIC), b"\0") + _MAGIC


def _block(entries: Sequence[tuple[bytes, bytes]]) -> bytes:
    block, restarts, previous = bytearray(), [0], b""
    for number, (key, value) in enumerate(entries):
        if number and number % _RESTART_INTERVAL == 0:
            restarts.append(len(block))
            previous = b""
        shared = next((at for at, byte in enumerate(previous) if key[at] != byte), len(previous))
        block += varints(shared, len(key) - shared, len(value)) + key[shared:] + value
        previous = key
    return bytes(block) + struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))
