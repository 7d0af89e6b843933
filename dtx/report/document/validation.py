"""What the report says of a validation."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from dtx.report.document.fields import Count
from dtx.report.document.tiles import TiledCall


class Match(Struct):
    """How closely one output or variable agrees with the original model's."""

    passed: bool
    error: Annotated[float | None, Meta(description="Null if shapes or NaNs differ.")]
    tolerance: Annotated[float, Meta(description="0 means exact.")]
    device: Count | UnsetType | None = UNSET
    problem: str | UnsetType = UNSET


class Compared(Struct):
    """The results of validating one signature."""

    passed: bool
    calls: Count
    outputs: dict[str, Match]
    variables: dict[str, Match]
    other_sizes: Annotated[
        list[str], Meta(description="The inputs' sizes in each further call.")
    ] = []
    tiled_call: (
        Annotated[TiledCall, Meta(description="Present if the signature has loops over tiles.")]
        | UnsetType
    ) = UNSET


class NotCompared(Struct):
    """An output or a variable that validation could not compare, and why."""

    signature: str
    name: str
    reason: str


class Divergence(Struct):
    """Why a validation did not pass, and where the two models first differ if they do."""

    message: str
    signature: str | None = None
    tensor: str | None = None
    op: str | None = None
    device: Count | None = None

    @property
    def is_mismatch(self) -> bool:
        """Whether results differ. If not, the failure is that nothing could be compared."""
        return bool(self.signature or self.tensor)


class Validation(Struct):
    """The outcome of running the expanded model against the original."""

    passed: bool
    ran_on: str
    signatures: dict[str, Compared]
    warnings: list[str]
    not_compared: list[NotCompared]
    first_divergence: Divergence | None
    inputs: str | None
    expected: (
        Annotated[
            str, Meta(description="The file of recorded outputs that stood for the original.")
        ]
        | UnsetType
    ) = UNSET
