"""The types of fields that several of the report's structs have."""

from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, UnsetType

Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
PerDevice: TypeAlias = Annotated[list[Count], Meta(description="One figure for each device.")]
Shape: TypeAlias = Annotated[
    list[Count | None] | None,
    Meta(description="A null size is dynamic. The shape is null if the rank is unknown."),
]
SpecLine: TypeAlias = Annotated[
    Count | None, Meta(description="A line of the spec; 0 if the spec was not a file.")
]
Origin: TypeAlias = Annotated[
    Literal["spec", "model", "default", "inferred"],
    Meta(
        description="Where a layout comes from. `model` means that the model declares it, and "
        "`default` that it is the split that dtx applies when nothing is pinned."
    ),
]
Outcome: TypeAlias = Literal["passed", "failed", "never validated"]
Kind: TypeAlias = Literal["input", "variable", "tensor", "output"]
MeshSizes: TypeAlias = Annotated[
    dict[str, Count], Meta(description="Devices are numbered row-major over the axes.")
]
MeshOrder: TypeAlias = Annotated[
    list[str], Meta(description="The mesh's axes, in an order that no formatter sorts.")
]
Splits: TypeAlias = Annotated[
    list[str | list[str] | dict[str, Any] | None] | None,
    Meta(description="As in a spec, one entry for each dimension. Null if a spec cannot write it."),
]
StoredPath: TypeAlias = Annotated[
    str,
    Meta(
        pattern=r"^[^\x00]*$",
        description="In a folder's report, relative to that folder. Otherwise as it was given.",
    ),
]
At: TypeAlias = Annotated[
    dict[str, Count | Annotated[list[Count], Meta(min_length=1)]] | UnsetType,
    Meta(
        description="Present if only some devices hold the tensor: "
        "their index or indices along each axis."
    ),
]
