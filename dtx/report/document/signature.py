"""What the report says of one signature: its transfers, loops, stages and costs."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType, field

from dtx.report.document.entries import Input, Output, Tensor
from dtx.report.document.fields import At, Count, Kind, Origin, PerDevice, Shape, SpecLine
from dtx.report.document.tiles import Tiling
from dtx.sharding import Place
from dtx.text import guess_mark, size_text


class Cause(Struct):
    """A pin or a place that leads to a layout or a transfer. Lists have the nearest first."""

    kind: Kind
    name: str
    layout: str
    origin: Origin
    spec_line: SpecLine

    @property
    def spec_lines(self) -> list[int]:
        return [self.spec_line] if self.spec_line else []

    @property
    def is_place(self) -> bool:
        """Whether the cause is a place, such as `at stage=1`, rather than a pinned layout."""
        return self.layout.startswith("at ")


class Transfer(Struct):
    """A collective or a send: one step that moves a tensor between devices."""

    kind: str
    axes: list[str]
    bytes: Annotated[Count, Meta(description="Sent by all devices, over all repeats.")]
    repeats: Annotated[Count, Meta(description="Iterations of the loops around it.")]
    tensor: str
    weight: Annotated[str | None, Meta(description="The weight that the tensor is a copy of.")]
    shape: Shape
    before: str = field(name="from")
    after: str = field(name="to")
    whole: Annotated[bool, Meta(description="Whether it makes a split tensor replicated.")]
    causes: list[Cause]
    cause_node: Annotated[
        str, Meta(description="The op that needs it, or that began the reduction.")
    ]
    cause_op: str
    node: Annotated[str, Meta(description="The op at which it happens.")]
    op: str
    layer: str
    widened: Annotated[
        bool, Meta(description="Partial results of float16 or bfloat16 travel as float32.")
    ] = False
    guessed: Annotated[bool, Meta(description="Whether its bytes depend on a guess.")] = False
    repeats_guessed: bool = False
    size_guessed: Annotated[
        bool, Meta(description="Whether its bytes in one iteration depend on a guess.")
    ] = False
    loop: Annotated[str, Meta(description="The innermost loop around it.")] | UnsetType = UNSET
    from_at: At = UNSET
    to_at: At = UNSET

    @property
    def source_place(self) -> Place:
        return Place.parse(self.from_at or {})

    @property
    def target_place(self) -> Place:
        return Place.parse(self.to_at or {})

    def bytes_text(self) -> str:
        return guess_mark(self.guessed) + size_text(self.bytes)

    def layout_texts(self) -> tuple[str, str]:
        """The layouts before and after, each with its place."""
        return self.source_place.appended_to(self.before), self.target_place.appended_to(self.after)

    def __str__(self) -> str:
        """Baselines store this text as a key and compare it, so it must not be reworded."""
        return f"{self.kind} over {', '.join(self.axes)}"


class WholeOp(Struct):
    """A fallback: an op that runs replicated, on unsplit operands."""

    node: str
    op: str
    reason: str
    sharded: Annotated[bool, Meta(description="Whether an operand had to be gathered.")]
    has_rule: Annotated[
        bool, Meta(description="Whether only the layouts of its operands make it run replicated.")
    ] = False


class LiveTensor(Struct):
    """A tensor that is in memory at the peak, with its size on that one device."""

    tensor: str
    bytes: Count
    causes: list[Cause]


class Guess(Struct):
    """A size or a count that the model does not declare and the spec does not give."""

    name: str
    what: str
    section: Annotated[str, Meta(description="The spec section for it: samples or assume.")]
    line: Annotated[
        str, Meta(description="The entry that would give it there, with the guessed value.")
    ]
    affects: Annotated[
        list[str], Meta(description="Some of memory, work, traffic and collectives.")
    ]


class Loop(Struct):
    """How often a loop runs."""

    turns: Annotated[Count, Meta(description="The number of iterations that costs assume.")]
    bounded: Annotated[
        bool, Meta(description="Whether a counter ends it, at a limit that follows from sizes.")
    ]


class LeftOut(Struct):
    """An op that XLA does not compile, and why."""

    node: str
    op: str
    reason: str
    was_compiled: Annotated[bool, Meta(description="Whether the original model compiled it.")]


class Compiled(Struct):
    """What XLA compiles of a signature.

    Reads and writes of variables, and dtx's own checks, stay outside and are not listed.
    """

    pieces: Annotated[Count, Meta(description="The most compiled calls that one device has.")]
    ops: Annotated[Count, Meta(description="How many of the model's ops are in them.")]
    whole: Annotated[list[str], Meta(description="The loops and branches compiled as one unit.")]
    left_out: Annotated[
        list[LeftOut],
        Meta(description="Ops inside a listed loop or branch may still be compiled."),
    ]


class Stage(Struct):
    """A pipeline stage. Its bytes are those of its fullest device, its work of its busiest."""

    layers: Annotated[
        list[str], Meta(description="Its layers with a product or a lookup, in the model's order.")
    ]
    weight_bytes: Count
    activation_bytes: Count
    flops: Count
    busy_share: Annotated[
        float, Meta(ge=0, description="The share of a call's time that it works.")
    ]


class Staging(Struct):
    """How a signature is divided into pipeline stages along a mesh axis."""

    axis: str
    micro_batches: Count
    stages: Annotated[list[Stage], Meta(min_length=1)]
    idle_share: Annotated[
        float,
        Meta(
            ge=0,
            le=1,
            description="The idle share of all devices' time, at the given rates or the default.",
        ),
    ]


class Signature(Struct):
    """The plan of one signature: its layouts, transfers and costs."""

    scope: Annotated[str, Meta(description="The scope of its nodes, below device_K/.")]
    inputs: dict[str, Input]
    outputs: dict[str, Output]
    tensors: dict[str, Tensor]
    collectives: list[Transfer]
    fallbacks: Annotated[list[WholeOp], Meta(description="The ops that run replicated.")]
    updates: Annotated[list[str], Meta(description="The variables that a call changes.")]
    loops_counted_once: Annotated[
        list[str], Meta(description="Loops whose length is unknown and not given in the spec.")
    ]
    communication_bytes: Annotated[
        Count, Meta(description="All that crosses between devices in one call.")
    ]
    peak_device_bytes: Annotated[
        Count, Meta(description="Weights and peak live activations on the fullest device.")
    ]
    device_activation_bytes: Annotated[
        PerDevice, Meta(description="The peak beside the weights, in a call or in loading.")
    ]
    device_flops: PerDevice
    device_sent_bytes: PerDevice
    largest_at_peak: list[LiveTensor]
    largest_at_peak_on: (
        Annotated[
            Count,
            Meta(description="The fullest device. If absent, the one with the most activations."),
        ]
        | UnsetType
    ) = UNSET
    overhead_at_peak: Annotated[
        Count, Meta(description="What that device needs beside its weights and its live tensors.")
    ] = 0
    locked: Annotated[
        list[str],
        Meta(description="The variables and tables that concurrent calls use one at a time."),
    ] = []
    estimated_seconds: (
        Annotated[float, Meta(ge=0, description="For one call. Present only if rates were given.")]
        | UnsetType
    ) = UNSET
    compiled: (
        Annotated[Compiled, Meta(description="Present only if expanded with compilation.")]
        | UnsetType
    ) = UNSET
    guesses: list[Guess] = []
    loops: dict[str, Loop] = {}
    updated_tables: (
        Annotated[list[str], Meta(description="The lookup tables that a call changes.")] | UnsetType
    ) = UNSET
    rows_may_mix: (
        Annotated[
            str | None,
            Meta(
                description="Why requests may not share a call, or null if the rows of a batch are "
                "proved independent. Present only in a folder's report."
            ),
        ]
        | UnsetType
    ) = UNSET
    staging: (
        Annotated[Staging, Meta(description="Present only if the spec has `stages`.")] | UnsetType
    ) = UNSET
    tiling: (
        Annotated[Tiling, Meta(description="Present only if an input has `tiles`.")] | UnsetType
    ) = UNSET

    @property
    def guessed(self) -> set[str]:
        """The names of the costs that depend on a guess."""
        return {cost for guess in self.guesses for cost in guess.affects}

    @property
    def changes_state(self) -> bool:
        """Whether a call changes variables or lookup tables."""
        return bool(self.updates or self.updated_tables)

    @property
    def may_loop_forever(self) -> bool:
        """Whether a loop ends only when its data says so, and thus might never end."""
        has_unbounded_loop = any(not loop.bounded for loop in self.loops.values())
        return has_unbounded_loop or bool(self.loops_counted_once)

    @property
    def collective_count(self) -> int:
        return sum(transfer.repeats for transfer in self.collectives)
