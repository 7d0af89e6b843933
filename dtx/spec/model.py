"""What a spec holds. A line of None means a flag, and line 0 a spec that was given as a mapping."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeAlias, TypeVar

from dtx.sharding import Layout, Mesh

T = TypeVar("T")


@dataclass(frozen=True)
class Pin:
    """The layout asked for whatever `key` matches."""

    key: str
    layout: Layout
    line: int


@dataclass(frozen=True)
class PlaceEntry:
    """The indices along some axes of the devices that are to hold whatever `key` matches."""

    key: str
    at: tuple[tuple[str, int], ...]
    line: int


@dataclass(frozen=True)
class Stages:
    """The axis along which the model is cut into consecutive parts."""

    axis: str
    stated_batches: int | None = None  # A search chooses their number if it is not stated.
    line: int | None = None

    @property
    def micro_batches(self) -> int:
        return self.stated_batches or 1


@dataclass(frozen=True)
class Sizes:
    """The sizes given for the inputs that `key` matches. None leaves a size as it is."""

    key: str
    sizes: tuple[int | None, ...]
    line: int | None


@dataclass(frozen=True)
class Runs:
    """How often each side of a branch is taken, by its name."""

    sides: tuple[tuple[str, int], ...]


Amount: TypeAlias = (
    float | tuple[int | None, ...] | Runs
)  # a number, a shape or a vector, or the runs of a branch


@dataclass(frozen=True)
class Assumption:
    """What costs take the loops, tensors or branches that `key` matches to be."""

    key: str
    value: Amount
    line: int | None


@dataclass(frozen=True)
class Limit(Generic[T]):
    value: T
    line: int


@dataclass(frozen=True)
class Limits:
    """What `dtx check` enforces. Sizes are in bytes."""

    max_communication: Limit[int] | None = None
    max_device_weights: Limit[int] | None = None
    max_device_memory: Limit[int] | None = None
    max_replicated_variable: Limit[int] | None = None
    max_collectives: Limit[int] | None = None
    allow_fallbacks: Limit[bool] | None = None
    allow_guesses: Limit[bool] | None = None


@dataclass(frozen=True)
class Spec:
    """A parsed spec. An entry with a fault is left out, and described in `faults`."""

    path: Path | None = None
    mesh: Mesh | None = None
    shapes: tuple[Sizes, ...] = ()
    samples: tuple[Sizes, ...] = ()
    assume: tuple[Assumption, ...] = ()
    inputs: tuple[Pin, ...] = ()
    variables: tuple[Pin, ...] = ()
    tensors: tuple[Pin, ...] = ()
    outputs: tuple[Pin, ...] = ()
    limits: Limits = Limits()
    faults: tuple[str, ...] = ()
    stages: Stages | None = None
    place: tuple[PlaceEntry, ...] = ()
    quotes: Mapping[int, str] = field(
        default_factory=dict, compare=False
    )  # entries as written, by their first lines

    @property
    def pins(self) -> tuple[Pin, ...]:
        return (*self.inputs, *self.variables, *self.tensors, *self.outputs)

    @property
    def pinned_axes(self) -> list[str]:
        return [axis for pin in self.pins for axis in pin.layout.axes]

    @property
    def placing_axes(self) -> list[str]:
        """Those of `stages` and `place`."""
        named = (axis for home in self.place for axis, _ in home.at)
        return list(dict.fromkeys([*([self.stages.axis] if self.stages else []), *named]))

    def where(self, line: int | None) -> str:
        """The place to name in a message about an entry."""
        if line is None:
            return "the command line"
        return f"{self.path}:{line}" if self.path and line else "the spec"
