"""What the report says of tiles."""

from typing import Annotated

from msgspec import Meta, Struct

from dtx.report.document.fields import Count
from dtx.text import shape_text


class Tile(Struct):
    """The largest tile that a loop has of a tensor, at the sample sizes."""

    shape: Annotated[list[Count], Meta(description="With its margins.")]
    margins: Annotated[
        list[Count], Meta(description="For each dimension, the most that is added on one side.")
    ]
    bytes: Count

    def margins_text(self) -> str:
        return shape_text(self.margins) if any(self.margins) else "none"


class TiledTensor(Tile):
    """The largest tile of a tensor that loops compute."""

    kept: Annotated[bool, Meta(description="Whether the tensor also exists in full.")]
    loops: Annotated[list[str], Meta(description="The loops that compute it.")]


class TileLoop(Struct):
    """A loop in which a device goes through its blocks tile by tile."""

    name: str
    tiles: Count
    ops: Annotated[Count, Meta(description="How many of the model's ops a tile passes through.")]
    reads: Annotated[
        dict[str, Tile], Meta(description="By name, the full tensors that it slices tiles from.")
    ]
    results: Annotated[list[str], Meta(description="The tensors that it puts together.")]

    def widest_read(self) -> tuple[str, Tile] | None:
        """The tile that it reads with the widest margins, or else the largest."""
        return max(
            self.reads.items(), key=lambda read: (sum(read[1].margins), read[1].bytes), default=None
        )


class UntiledOp(Struct):
    """An op on large tensors that runs in one piece, although tiles reach it."""

    node: str
    op: str
    reason: str
    bytes: Annotated[
        Count,
        Meta(description="Of its tensors on one device, except the model's inputs and outputs."),
    ]


class Tiling(Struct):
    """How a signature goes through its inputs in tiles."""

    counts: Annotated[
        dict[str, list[Annotated[int, Meta(ge=1)]]],
        Meta(description="By input, a device's number of tiles along each dimension."),
    ]
    loops: list[TileLoop]
    untiled_ops: list[UntiledOp]
    untiled_activation_bytes: Annotated[
        Count, Meta(description="The highest peak of any device, if there were no tiles.")
    ]
    untiled_flops: Annotated[
        Count, Meta(description="The work of the busiest device, if there were no tiles.")
    ]


class TiledCall(Struct):
    """The main call with which a signature that has tiles was validated."""

    sizes: Annotated[str, Meta(description="The inputs' sizes, in the notation of --shape.")]
    tiles: Annotated[
        Count, Meta(description="Into how many that divides the first device's block.")
    ]
    reduced: Annotated[
        bool, Meta(description="Whether the sizes are below those of the samples or given inputs.")
    ]
