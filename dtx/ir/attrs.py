"""Attribute values that have no plain Python form."""

from dataclasses import dataclass

from dtx.ir.graph import PartialShape


@dataclass(frozen=True)
class ShapeAttr:
    dims: PartialShape


@dataclass(frozen=True)
class RawAttr:
    """A serialized AttrValue that dtx hands on unread. `functions` are those that it names."""

    serialized: bytes
    functions: tuple[str, ...] = ()
