"""Reads TFRecord files without TensorFlow.

A record is its length, a checksum of the length, its bytes, and a checksum of the bytes.
"""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from dtx.errors import InputError
from dtx.tf.checkpoint.encoding import CHECKSUM_BYTES, ends_with_checksum

_LENGTH_BYTES = 8
_MAX_RECORD_BYTES = (1 << 31) - 1
_GZIP_MAGIC = b"\x1f\x8b"


def read_records(path: Path) -> Iterator[bytes]:
    """Yields the records of a file that is plain, or compressed with gzip as TFX writes them.

    Raises ValueError if the file is damaged.
    """
    try:
        with path.open("rb") as file:
            # A plain file's first length may happen to start with the same bytes as a gzip file.
            head = file.peek()[: _LENGTH_BYTES + CHECKSUM_BYTES]
            is_gzipped = head.startswith(_GZIP_MAGIC) and not ends_with_checksum(head)
            stream = gzip.GzipFile(fileobj=file) if is_gzipped else file
            while stream.peek(1):
                length = int.from_bytes(_read_checked(stream, _LENGTH_BYTES), "little")
                if length > _MAX_RECORD_BYTES:
                    raise ValueError("a record is longer than 2 GiB")
                yield _read_checked(stream, length)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(error) from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _read_checked(stream: io.BufferedIOBase, count: int) -> bytes:
    """Reads `count` bytes, and verifies the checksum that follows them."""
    data = stream.read(count + CHECKSUM_BYTES)
    if len(data) < count + CHECKSUM_BYTES:
        raise ValueError("it is cut short")
    if not ends_with_checksum(data):
        raise ValueError("a record fails its checksum")
    return data[:count]
