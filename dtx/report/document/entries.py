"""What the report says of one input, output, variable, table or intermediate tensor."""

import math
from collections.abc import Sequence
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType, field

from dtx.ir import DType
from dtx.report.document.fields import (
    At,
    Count,
    Origin,
    Shape,
    SpecLine,
    Splits,
)
from dtx.report.document.tiles import TiledTensor
from dtx.sharding import Layout, Mesh, Place
from dtx.text import shape_text


class TypedEntry(Struct):
    """The element type and the global shape of a tensor."""

    dtype_name: str = field(name="dtype")
    shape: Shape

    @property
    def dtype(self) -> DType:
        return DType[self.dtype_name]

    def type_text(self) -> str:
        return f"{self.dtype_name}{shape_text(self.shape)}"


class LayoutEntry(TypedEntry, kw_only=True):
    """A tensor's type with its layout, and its place if only some devices hold it."""

    splits: Splits = field(name="layout")
    at: At = UNSET

    @property
    def place(self) -> Place:
        return Place.parse(self.at or {})

    def holders(self, mesh: Mesh) -> Sequence[int]:
        """The devices that hold a block or a copy of the tensor."""
        return self.place.members(mesh)

    @property
    def layout(self) -> Layout:
        # A tensor of unknown rank is replicated, and that layout fits any rank.
        return Layout.parse(None if self.shape is None else self.splits)

    def layout_text(self) -> str:
        return self.place.appended_to(str(Layout.parse(self.splits)))

    def block_bytes(self, shape: Sequence[int], mesh: Mesh, device: int) -> int:
        """The size of a device's block, if the tensor has this shape."""
        return math.prod(self.layout.local_shape(shape, mesh, device)) * self.dtype.size


class SampledEntry(LayoutEntry):
    """A tensor with a layout, and the sample shape at which its costs are counted."""

    sample_shape: Annotated[list[Count] | None, Meta(description="The sizes that costs assume.")]


class PlannedEntry(SampledEntry, kw_only=True):
    """A tensor of a plan, with the shape of its blocks and the origin of its layout."""

    local_shape: Annotated[Shape, Meta(description="The shape of the largest block.")]
    origin: Origin
    spec_line: SpecLine
    place_line: (
        Annotated[Count, Meta(description="The line under `place` that matches, if any.")]
        | UnsetType
    ) = UNSET

    @property
    def spec_lines(self) -> list[int]:
        return [line for line in (self.spec_line, self.place_line) if line]

    def cells(self) -> tuple[str, str, str, str]:
        """The cells of a table row: global type, layout, shape on a device, and origin."""
        lines = ", ".join(map(str, self.spec_lines))
        origin = f"line {lines}" if lines else self.origin
        return self.type_text(), self.layout_text(), shape_text(self.local_shape), origin


class ComputedEntry(PlannedEntry, kw_only=True):
    """A tensor whose value the model may compute, so that it can depend on random ops."""

    random: Annotated[bool, Meta(description="Whether it depends on a stateful random op.")]
    repeatable: (
        Annotated[bool, Meta(description="Validation can give those ops the original's numbers.")]
        | UnsetType
    ) = UNSET

    @property
    def is_comparable(self) -> bool:
        """Whether validation can compare the value with the original model's."""
        return not self.random or self.repeatable is True


class Input(PlannedEntry, kw_only=True):
    """An input of a signature."""

    index_limit: Annotated[int | None, Meta(description="The elements are indices below this.")]
    aliases: Annotated[list[str], Meta(description="Other keys that name the same tensor.")] = []


class Output(ComputedEntry):
    """An output of a signature. `tensor` names the tensor that it returns."""

    tensor: str


class TableFacts(Struct):
    """What is particular to a lookup table. Its `dtype` is that of its values."""

    key_dtype: str
    holders: Annotated[list[Count], Meta(description="The devices that have a copy or a block.")]
    contents: Annotated[
        list[str], Meta(description="Its keys and its values, if `table_contents` has them.")
    ]


class Variable(ComputedEntry):
    """A weight or a lookup table of the model, with where it came from and where its blocks are."""

    bytes: Count
    device_bytes: Annotated[Count, Meta(description="The size of the largest block.")]
    names: Annotated[
        list[str], Meta(min_length=1, description="Every name that a spec may use for it.")
    ]
    handle: Annotated[str | None, Meta(description="Its node, below device_K/.")]
    checkpoint_key: Annotated[str | None, Meta(description="Its key in the original checkpoint.")]
    checkpoint_offset: Annotated[
        list[Count],
        Meta(description="If it is a partition of the tensor under that key, its offset there."),
    ]
    source_node: str
    table: (
        Annotated[TableFacts, Meta(description="Present for a table, whose size is its entries.")]
        | UnsetType
    ) = UNSET

    def type_text(self) -> str:
        values = super().type_text()
        return f"table {self.table.key_dtype}->{values}" if self.table else values

    def holders(self, mesh: Mesh) -> Sequence[int]:
        return self.table.holders if self.table else super().holders(mesh)

    @property
    def is_split_by_key(self) -> bool:
        """Whether it holds the keys or the values of a split table, whose blocks vary in length."""
        return bool(self.layout.axes) and None in (self.shape or ())

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_replicated(self) -> bool:
        return self.device_bytes == self.bytes and not self.at

    def block_key(self, mesh: Mesh, device: int) -> str:
        """The key of a device's block in the expanded model's checkpoint."""
        return self.layout.block_key(self.name, mesh, device)

    def node(self, device: int) -> str:
        """The name of the variable's handle on a device."""
        return f"device_{device}/{self.handle}"


class Table(Struct):
    """A lookup table that calls change, and that is loaded from two stored tensors."""

    node: Annotated[str, Meta(description="One of the copies that calls use, or the first block.")]
    keys: str
    values: str
    other_blocks: Annotated[list[str], Meta(description="If it is split, a node for each.")] = []


class Tensor(ComputedEntry):
    """An intermediate tensor: a result of one of the model's ops."""

    described: Annotated[str, Meta(description="The layout as text, with any pending reduction.")]
    device_bytes: Annotated[
        Count, Meta(description="The size of the largest block, or tile if no block exists.")
    ]
    pending: Annotated[
        list[str], Meta(description="The axes over which it is still to be reduced.")
    ]
    op: str
    operands: list[str]
    in_control_flow: bool
    tile: (
        Annotated[TiledTensor, Meta(description="Present if a loop computes it tile by tile.")]
        | UnsetType
    ) = UNSET

    def layout_text(self) -> str:
        return self.place.appended_to(self.described)

    def cells(self) -> tuple[str, str, str, str]:
        type_text, layout, block, origin = super().cells()
        if self.tile and not self.tile.kept:
            block = f"tiles of {shape_text(self.tile.shape)}"
        return type_text, layout, block, origin
