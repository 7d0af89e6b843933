"""The small encodings that a tensor bundle is made of. Damaged input raises ValueError."""

import itertools
from collections.abc import Iterable, Sequence

import google_crc32c


def extend_crc(crc: int, data: bytes) -> int:
    return int(google_crc32c.extend(crc, data))


def masked(crc: int) -> int:
    """A CRC as it is stored."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def varints(*numbers: int) -> bytes:
    encoded = bytearray()
    for number in numbers:
        while number > 0x7F:
            encoded.append(number & 0x7F | 0x80)
            number >>= 7
        encoded.append(number)
    return bytes(encoded)


def read_varints(data: bytes, at: int, count: int) -> tuple[list[int], int]:
    """`count` numbers, and the offset after them."""
    numbers: list[int] = []
    number = shift = 0
    while len(numbers) < count:
        if at >= len(data) or shift > 63:
            raise ValueError("a number is cut short")
        number |= (data[at] & 0x7F) << shift
        shift += 7
        if data[at] < 0x80:
            numbers.append(number)
            number = shift = 0
        at += 1
    return numbers, at


def _lengths_crc(lengths: Iterable[int]) -> int:
    return extend_crc(
        0, b"".join(length.to_bytes(8 if length >> 32 else 4, "little") for length in lengths)
    )


def encode_strings(strings: Sequence[bytes]) -> tuple[bytes, int]:
    """A string tensor as stored (lengths, their checksum, the bytes), and its CRC."""
    lengths = [len(string) for string in strings]
    crc = _lengths_crc(lengths)
    body = masked(crc).to_bytes(4, "little") + b"".join(strings)
    return varints(*lengths) + body, extend_crc(crc, body)


def decode_strings(data: bytes, count: int) -> tuple[list[bytes], int]:
    """The inverse of `encode_strings`."""
    lengths, at = read_varints(data, 0, count)
    if at + 4 + sum(lengths) != len(data):
        raise ValueError("the lengths of its strings do not add up")
    ends = itertools.accumulate(lengths, initial=at + 4)
    return [data[start:stop] for start, stop in itertools.pairwise(ends)], extend_crc(
        _lengths_crc(lengths), data[at:]
    )


def slice_key(name: bytes, extents: Sequence[tuple[int, int]]) -> bytes:
    """The key of one part of a partitioned variable. An extent is (start, length), with -1 for all of it."""
    rank = bytes([1, len(extents)]) if extents else b"\0"
    return (
        b"\0"
        + name
        + b"\0\1"
        + rank
        + b"".join(_ordered(number) for extent in extents for number in extent)
    )


def _ordered(number: int) -> bytes:
    """TensorFlow's order-preserving code for a signed number: as many leading bits are flipped as it has bytes."""
    length = max(number, ~number).bit_length() // 7 + 1
    header = ((1 << length) - 1) << (7 * length)
    return ((number % (1 << 8 * length)) ^ header).to_bytes(length, "big")
