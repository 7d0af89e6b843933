"""TFRecord files, read without TensorFlow. Each record is its length and its bytes, with a checksum after either."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from dtx.errors import InputError
from dtx.tf.checkpoint.encoding import extend_crc, masked

_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4
_MAX_RECORD_BYTES = (1 << 31) - 1


def read_records(path: Path) -> Iterator[bytes]:
    """Of a plain file, or one that is compressed with gzip, as TFX writes them. Damage raises ValueError."""
    try:
        with path.open("rb") as file:
            head = file.peek()[: _LENGTH_BYTES + _CHECKSUM_BYTES]
            is_packed = head.startswith(b"\x1f\x8b") and not _is_intact(head)
            stream = gzip.GzipFile(fileobj=file) if is_packed else file
            while stream.peek(1):
                if (
                    length := int.from_bytes(_read(stream, _LENGTH_BYTES), "little")
                ) > _MAX_RECORD_BYTES:
                    raise ValueError("a record is longer than 2 GiB")
                yield _read(stream, length)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(error) from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _is_intact(checked: bytes) -> bool:
    return masked(extend_crc(0, checked[:-_CHECKSUM_BYTES])) == int.from_bytes(
        checked[-_CHECKSUM_BYTES:], "little"
    )


def _read(stream: io.BufferedIOBase, count: int) -> bytes:
    if len(checked := stream.read(count + _CHECKSUM_BYTES)) < count + _CHECKSUM_BYTES:
        raise ValueError("it is cut short")
    if not _is_intact(checked):
        raise ValueError("a record fails its checksum")
    return checked[:count]
