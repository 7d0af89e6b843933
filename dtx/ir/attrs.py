"""Attribute values that have no plain Python form."""

from dataclasses import dataclass

from dtx.ir.graph import PartialShape


@dataclass(frozen=True)
class ShapeAttr:
    """A shape attribute. The wrapper tells it from a list of integers."""

    dims: PartialShape


@dataclass(frozen=True)
class RawAttr:
    """A serialized AttrValue that dtx copies to the output without reading it."""

    serialized: bytes
    functions: tuple[str, ...] = ()  # the library functions that it refers to
