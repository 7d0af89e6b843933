"""The encodings within a checkpoint: checksums, varints, string tensors and partition keys.

Damaged input raises ValueError.
"""

import itertools
from collections.abc import Iterable, Sequence

import google_crc32c

CHECKSUM_BYTES = 4


def extend_crc(crc: int, data: bytes) -> int:
    """The CRC-32C of the bytes that gave `crc`, followed by `data`. Start from 0."""
    return int(google_crc32c.extend(crc, data))


def masked(crc: int) -> int:
    """A CRC in the scrambled form in which TensorFlow and LevelDB store it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def checksum_bytes(crc: int) -> bytes:
    """A CRC as it is written after the data that it covers."""
    return masked(crc).to_bytes(CHECKSUM_BYTES, "little")


def ends_with_checksum(data: bytes) -> bool:
    """Whether the last bytes are the checksum of all before them."""
    return data[-CHECKSUM_BYTES:] == checksum_bytes(extend_crc(0, data[:-CHECKSUM_BYTES]))


def varints(*numbers: int) -> bytes:
    """Encodes numbers as protobuf does: 7 bits to a byte, whose top bit says that more follow."""
    encoded = bytearray()
    for number in numbers:
        while number > 0x7F:
            encoded.append(number & 0x7F | 0x80)
            number >>= 7
        encoded.append(number)
    return bytes(encoded)


def read_varints(data: bytes, offset: int, count: int) -> tuple[list[int], int]:
    """Decodes `count` numbers from this offset on, and returns them with the offset after them."""
    numbers: list[int] = []
    number = shift = 0
    while len(numbers) < count:
        if offset >= len(data) or shift > 63:
            raise ValueError("a number is cut short")
        byte = data[offset]
        offset += 1
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            numbers.append(number)
            number = shift = 0
    return numbers, offset


def encode_strings(strings: Sequence[bytes]) -> tuple[bytes, int]:
    """The stored form of a string tensor, and its CRC.

    That form is the lengths as varints, a checksum of the lengths, and then the strings.
    """
    lengths = [len(string) for string in strings]
    crc = _crc_of_lengths(lengths)
    body = checksum_bytes(crc) + b"".join(strings)
    return varints(*lengths) + body, extend_crc(crc, body)


def decode_strings(data: bytes, count: int) -> tuple[list[bytes], int]:
    """The strings of a stored tensor of `count` elements, and its CRC."""
    lengths, body_start = read_varints(data, 0, count)
    strings_start = body_start + CHECKSUM_BYTES
    if strings_start + sum(lengths) != len(data):
        raise ValueError("the lengths of its strings do not add up")
    boundaries = itertools.accumulate(lengths, initial=strings_start)
    strings = [data[start:stop] for start, stop in itertools.pairwise(boundaries)]
    return strings, extend_crc(_crc_of_lengths(lengths), data[body_start:])


def _crc_of_lengths(lengths: Iterable[int]) -> int:
    """The CRC covers the lengths as 32-bit or 64-bit integers, and not as the stored varints."""
    encoded = (length.to_bytes(8 if length >= 1 << 32 else 4, "little") for length in lengths)
    return extend_crc(0, b"".join(encoded))


def slice_key(name: bytes, extents: Sequence[tuple[int, int]]) -> bytes:
    """The key of one partition of a partitioned variable.

    Each dimension has an extent (start, length), in which a length of -1 means all of it.
    """
    rank = bytes([1, len(extents)]) if extents else b"\0"
    key = b"\0" + name + b"\0\1" + rank
    for start, length in extents:
        key += _ordered_code(start) + _ordered_code(length)
    return key


def _ordered_code(number: int) -> bytes:
    """TensorFlow's order-preserving encoding of a signed number.

    It is the two's complement, with as many leading bits flipped as it has bytes.
    """
    length = max(number, ~number).bit_length() // 7 + 1
    twos_complement = number % (1 << 8 * length)
    leading_bits = ((1 << length) - 1) << (7 * length)
    return (twos_complement ^ leading_bits).to_bytes(length, "big")
