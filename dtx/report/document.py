"""The structs of report.json, which is also the manifest of an expanded folder.

The JSON schema and the checks on reading follow from these types, and `dtx schema report` prints
their docstrings and descriptions. They are a stored format: names and values must not change, and
a field that is added needs a default, so that the files of earlier releases still open.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import UNSET, Meta, Struct, UnsetType, field

from dtx.ir import DType
from dtx.report.tiles_document import TiledCall, TiledTensor, Tiling
from dtx.sharding import Layout, Mesh, Place
from dtx.text import guess_mark, shape_text, size_text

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
_Splits: TypeAlias = Annotated[
    list[str | list[str] | dict[str, Any] | None] | None,
    Meta(description="As in a spec, one entry for each dimension. Null if a spec cannot write it."),
]
_Path: TypeAlias = Annotated[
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

    splits: _Splits = field(name="layout")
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


class Variable(ComputedEntry):
    """A weight of the model, with where it came from and where its blocks are."""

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
    """A lookup table that calls change, and that is loaded from two of the variables."""

    node: Annotated[str, Meta(description="One of the copies that calls use.")]
    keys: str
    values: str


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
            description="The idle share of all devices' time, at dtx plan's default rates.",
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
    device_activation_bytes: PerDevice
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
    locked: Annotated[
        list[str],
        Meta(description="The variables and tables that concurrent calls use one at a time."),
    ] = []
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


class SpecEntry(Struct):
    """An entry of the spec file, kept so that the report can quote it."""

    line: Count
    text: Annotated[
        str,
        Meta(description="As in the file, on one line or several. A very long one is shortened."),
    ]


class Source(Struct):
    """The model, the spec and the options that the plan was made from."""

    model: _Path
    spec: _Path | None
    tags: list[str] | None
    fetch: list[str]
    device_type: Annotated[str, Meta(pattern="^(cpu|gpu)$")]
    spec_entries: Annotated[
        list[SpecEntry], Meta(description="The entries that a spec_line can refer to.")
    ] = []
    has_assumptions: (
        Annotated[bool, Meta(description="Whether costs rest on entries under `assume`.")]
        | UnsetType
    ) = UNSET


class Advice(Struct):
    """A warning about something in the plan that is valid but probably unwanted."""

    code: str
    message: str
    spec_line: SpecLine = None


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


class Report(Struct, kw_only=True):
    """A plan, as in report.json. Sizes are in bytes. Keys may be added within one format."""

    format: Literal[1]
    dtx: Annotated[str, Meta(description="The version that wrote the report.")]
    source: Source
    mesh: MeshSizes
    mesh_order: MeshOrder | UnsetType = UNSET
    device_weight_bytes: PerDevice
    variables: dict[str, Variable]
    tables: Annotated[
        dict[str, Table], Meta(description="The tables that --save-state keeps.")
    ] = {}
    set_at_load: Annotated[
        list[str], Meta(description="The variables that the model's init op assigns.")
    ] = []
    signatures: Annotated[dict[str, Signature], Meta(min_length=1)]
    warnings: list[Advice]
    validation: Annotated[Validation | None, Meta(description="Null until a validation has run.")]
    trained: (
        Annotated[bool, Meta(description="Whether dtx run --save-state changed the weights.")]
        | UnsetType
    ) = UNSET
    validation_before_saving: (
        Annotated[
            Outcome,
            Meta(description="In a saved state: how the folder that it came from had validated."),
        ]
        | UnsetType
    ) = UNSET
    files: (
        Annotated[
            dict[str, str],
            Meta(description="In a folder's report only: a checksum of each file that dtx wrote."),
        ]
        | UnsetType
    ) = UNSET
