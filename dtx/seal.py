"""Seals: a checksum on a file's last line, which shows that dtx wrote it and nobody edited it."""

import hashlib

_PREFIX = b"# dtx replaces this file only while it matches the checksum "
_DIGITS = 16
# The bytes of a seal, with its line break.
LENGTH = len(_PREFIX) + _DIGITS + 1
# The protobuf tag of a bytes field with the number 2047. No message of TensorFlow's has that field,
# so parsers skip it.
_UNKNOWN_FIELD = b"\xfa\x7f"


def sealed(content: bytes) -> bytes:
    """Append a seal. It reads as a comment in YAML and in protobuf's text format."""
    digest = hashlib.sha256(content).hexdigest()[:_DIGITS]
    return content + _PREFIX + digest.encode() + b"\n"


def sealed_proto(serialized: bytes) -> bytes:
    """Append a seal to a binary protobuf message, as an unknown field."""
    return sealed(serialized + _UNKNOWN_FIELD + bytes([LENGTH]))


def ends_in_a_seal(tail: bytes) -> bool:
    """Return whether a file's last bytes look like a seal, without verifying the checksum."""
    return tail[-LENGTH:].startswith(_PREFIX)


def is_sealed(content: bytes) -> bool:
    """Return whether `content` ends in a seal with the right checksum."""
    return sealed(content[:-LENGTH]) == content
