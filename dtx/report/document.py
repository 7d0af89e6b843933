"""report.json, which is also the manifest of an expanded folder. Its schema and its checks follow from these types."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import UNSET, Meta, Struct, UnsetType, field

from dtx.ir import DType
from dtx.sharding import Layout, Mesh, Place
from dtx.text import rough, shape_text, size

Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
PerDevice: TypeAlias = Annotated[list[Count], Meta(description="One figure for each device.")]
Shape: TypeAlias = Annotated[
    list[Count | None] | None,
    Meta(description="A null size is dynamic. The whole is null if the rank is unknown."),
]
SpecLine: TypeAlias = Annotated[
    Count | None, Meta(description="A line of the spec; 0 if the spec was not a file.")
]
Origin: TypeAlias = Annotated[
    Literal["spec", "model", "default", "inferred"],
    Meta(
        description="model is a layout that the export states, default the split made when nothing is pinned."
    ),
]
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
At: TypeAlias = Annotated[
    dict[str, Count | Annotated[list[Count], Meta(min_length=1)]] | UnsetType,
    Meta(
        description="Only if some devices alone hold it: their index along each axis, or their indices."
    ),
]


class Typed(Struct):
    dtype_name: str = field(name="dtype")
    shape: Shape

    @property
    def dtype(self) -> DType:
        return DType[self.dtype_name]

    def type_text(self) -> str:
        return f"{self.dtype_name}{shape_text(self.shape)}"


class Laid(Typed, kw_only=True):
    splits: _Splits = field(name="layout")
    at: At = UNSET

    @property
    def place(self) -> Place:
        return Place.parse(self.at or {})

    def holders(self, mesh: Mesh) -> Sequence[int]:
        return self.place.members(mesh)

    @property
    def layout(self) -> Layout:
        return Layout.parse(
            None if self.shape is None else self.splits
        )  # Of unknown rank, it is whole at any.

    def layout_text(self) -> str:
        return self.place.beside(str(Layout.parse(self.splits)))


class Sampled(Laid):
    sample_shape: Annotated[list[Count] | None, Meta(description="The sizes that costs assume.")]


class Placed(Sampled, kw_only=True):
    local_shape: Annotated[Shape, Meta(description="The first block.")]
    origin: Origin
    spec_line: SpecLine
    place_line: (
        Annotated[Count, Meta(description="Only if a line under `place` matches it.")] | UnsetType
    ) = UNSET

    @property
    def spec_lines(self) -> list[int]:
        return [line for line in (self.spec_line, self.place_line) if line]

    def cells(self) -> tuple[str, str, str, str]:
        """As tables show it: the global type, the layout, the first block, and where the layout is from."""
        origin = f"line {', '.join(map(str, self.spec_lines))}" if self.spec_lines else self.origin
        return self.type_text(), self.layout_text(), shape_text(self.local_shape), origin


class Computed(Placed, kw_only=True):
    random: Annotated[bool, Meta(description="It depends on a stateful random op.")]
    repeatable: (
        Annotated[bool, Meta(description="Validation can give those ops the original's numbers.")]
        | UnsetType
    ) = UNSET

    @property
    def is_comparable(self) -> bool:
        return not self.random or self.repeatable is True


class Input(Placed, kw_only=True):
    index_limit: Annotated[int | None, Meta(description="Its elements are indices below this.")]
    aliases: Annotated[list[str], Meta(description="Other keys that name the same tensor.")] = []


class Output(Computed):
    tensor: str


class Variable(Computed):
    bytes: Count
    device_bytes: Annotated[Count, Meta(description="The largest block.")]
    names: Annotated[list[str], Meta(min_length=1, description="All that a spec may call it.")]
    handle: Annotated[str | None, Meta(description="Its node, below device_K/.")]
    checkpoint_key: Annotated[str | None, Meta(description="Its key in the original checkpoint.")]
    checkpoint_offset: Annotated[
        list[Count], Meta(description="Of a partition, in the tensor under that key.")
    ]
    source_node: str

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_replicated(self) -> bool:
        return self.device_bytes == self.bytes and not self.at

    def block_key(self, mesh: Mesh, device: int) -> str:
        return self.layout.block_key(self.name, mesh, device)

    def node(self, device: int) -> str:
        return f"device_{device}/{self.handle}"


class Table(Struct):
    """A lookup table that calls change, and that is loaded from two of the variables."""

    node: Annotated[str, Meta(description="One of the copies that calls use.")]
    keys: str
    values: str


class Tensor(Computed):
    described: Annotated[str, Meta(description="The layout as text, with any pending reduction.")]
    device_bytes: Annotated[Count, Meta(description="The largest block.")]
    pending: Annotated[
        list[str], Meta(description="The axes over which it is still to be reduced.")
    ]
    op: str
    operands: list[str]
    in_control_flow: bool

    def layout_text(self) -> str:
        return self.place.beside(self.described)


class Cause(Struct):
    """A pin behind a layout or a transfer. In a list of them, the nearest comes first."""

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
        return self.layout.startswith("at ")


class Transfer(Struct):
    kind: str
    axes: list[str]
    bytes: Annotated[Count, Meta(description="Sent by all devices, over all repeats.")]
    repeats: Annotated[Count, Meta(description="Turns of the loops around it.")]
    tensor: str
    weight: Annotated[str | None, Meta(description="The weight that the tensor is a copy of.")]
    shape: Shape
    before: str = field(name="from")
    after: str = field(name="to")
    whole: Annotated[bool, Meta(description="It gathers a split tensor whole.")]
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
    guessed: Annotated[bool, Meta(description="Its bytes rest on a guess.")] = False
    repeats_guessed: bool = False
    size_guessed: Annotated[bool, Meta(description="Its bytes in one turn rest on a guess.")] = (
        False
    )
    loop: Annotated[str, Meta(description="The innermost loop around it, if any.")] | UnsetType = (
        UNSET
    )
    from_at: At = UNSET
    to_at: At = UNSET

    def bytes_text(self) -> str:
        return rough(self.guessed) + size(self.bytes)

    def ends(self) -> tuple[str, str]:
        """The layouts before and after, each with its place."""
        return Place.parse(self.from_at or {}).beside(self.before), Place.parse(
            self.to_at or {}
        ).beside(self.after)

    def __str__(self) -> str:
        return f"{self.kind} over {', '.join(self.axes)}"


class WholeOp(Struct):
    node: str
    op: str
    reason: str
    sharded: Annotated[bool, Meta(description="An operand had to be gathered.")]
    has_rule: Annotated[
        bool, Meta(description="Only the layouts of its operands make it run whole.")
    ] = False


class LiveTensor(Struct):
    tensor: str
    bytes: Count
    causes: list[Cause]


class Guess(Struct):
    """A size or a count that neither the model nor the spec states."""

    name: str
    what: str
    section: Annotated[str, Meta(description="Of the spec: samples or assume.")]
    line: Annotated[
        str, Meta(description="The entry there that settles it, with the value that costs take.")
    ]
    affects: Annotated[
        list[str], Meta(description="Some of memory, work, traffic and collectives.")
    ]


class Loop(Struct):
    turns: Annotated[Count, Meta(description="As costs count them.")]
    bounded: Annotated[
        bool, Meta(description="A counter ends it, after turns that follow from sizes.")
    ]


class LeftOut(Struct):
    node: str
    op: str
    reason: str
    was_compiled: Annotated[bool, Meta(description="The original compiled it.")]


class Compiled(Struct):
    """What XLA compiles. Reads and writes of variables, and dtx's own checks, stay outside and are not listed."""

    pieces: Annotated[Count, Meta(description="The most compiled calls that one device has.")]
    ops: Annotated[Count, Meta(description="How many of the model's ops are in them.")]
    whole: Annotated[list[str], Meta(description="The loops and branches that are compiled whole.")]
    left_out: Annotated[
        list[LeftOut],
        Meta(description="Of a loop or a branch, the ops inside may still be compiled."),
    ]


class Stage(Struct):
    """Its figures are those of its fullest or busiest device."""

    layers: Annotated[
        list[str], Meta(description="Those with a product or a lookup, in the model's order.")
    ]
    weight_bytes: Count
    activation_bytes: Count
    flops: Count
    busy_share: Annotated[float, Meta(ge=0, description="Of the time of a call.")]


class Staging(Struct):
    axis: str
    micro_batches: Count
    stages: Annotated[list[Stage], Meta(min_length=1)]
    idle_share: Annotated[
        float,
        Meta(ge=0, le=1, description="Of all devices' time, at the default rates of dtx plan."),
    ]


class Signature(Struct):
    scope: Annotated[str, Meta(description="The scope of its nodes, below device_K/.")]
    inputs: dict[str, Input]
    outputs: dict[str, Output]
    tensors: dict[str, Tensor]
    collectives: list[Transfer]
    fallbacks: Annotated[list[WholeOp], Meta(description="Ops that run whole.")]
    updates: Annotated[list[str], Meta(description="The variables that a call changes.")]
    loops_counted_once: Annotated[
        list[str], Meta(description="Loops of unknown length that the spec does not state.")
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
    locked: Annotated[
        list[str],
        Meta(description="The variables and tables at which concurrent calls take turns."),
    ] = []
    compiled: (
        Annotated[Compiled, Meta(description="Only of an expanded model that was to compile.")]
        | UnsetType
    ) = UNSET

    guesses: list[Guess] = []
    loops: dict[str, Loop] = {}
    updated_tables: (
        Annotated[list[str], Meta(description="The lookup tables that a call changes.")] | UnsetType
    ) = UNSET
    staging: Annotated[Staging, Meta(description="Only if the spec has `stages`.")] | UnsetType = (
        UNSET
    )

    @property
    def guessed(self) -> set[str]:
        """The costs that rest on a guess."""
        return {cost for guess in self.guesses for cost in guess.affects}

    @property
    def has_endless_loop(self) -> bool:
        """Whether only its data may end one."""
        return bool(self.loops_counted_once) or not all(
            loop.bounded for loop in self.loops.values()
        )

    @property
    def collective_count(self) -> int:
        return sum(transfer.repeats for transfer in self.collectives)


class SpecEntry(Struct):
    line: Count
    text: Annotated[
        str,
        Meta(
            description="As the file has it, with any further lines. A very long one is cut short."
        ),
    ]


class Source(Struct):
    model: Annotated[str, Meta(pattern=r"^[^\x00]*$")]
    spec: str | None
    tags: list[str] | None
    fetch: list[str]
    device_type: Annotated[str, Meta(pattern="^(cpu|gpu)$")]
    spec_entries: Annotated[
        list[SpecEntry], Meta(description="Those that a spec_line can name.")
    ] = []


class Advice(Struct):
    """What is valid in the plan, but poor."""

    code: str
    message: str
    spec_line: SpecLine = None


class Match(Struct):
    passed: bool
    error: Annotated[float | None, Meta(description="Null if shapes or NaNs differ.")]
    tolerance: Annotated[float, Meta(description="0 means exact.")]
    device: Count | UnsetType | None = UNSET
    problem: str | UnsetType = UNSET


class Compared(Struct):
    passed: bool
    calls: Count
    outputs: dict[str, Match]
    variables: dict[str, Match]
    other_sizes: Annotated[
        list[str], Meta(description="The inputs' sizes in each further call.")
    ] = []


class NotCompared(Struct):
    signature: str
    name: str
    reason: str


class Divergence(Struct):
    message: str
    signature: str | None = None
    tensor: str | None = None
    op: str | None = None
    device: Count | None = None

    @property
    def is_mismatch(self) -> bool:
        """Otherwise nothing could be compared."""
        return bool(self.signature or self.tensor)


class Validation(Struct):
    passed: bool
    ran_on: str
    signatures: dict[str, Compared]
    warnings: list[str]
    not_compared: list[NotCompared]
    first_divergence: Divergence | None
    inputs: str | None


class Report(Struct, kw_only=True):
    """A plan, as in report.json. Sizes are in bytes. Keys may be added within one format."""

    format: Literal[1]
    dtx: Annotated[str, Meta(description="The version that wrote the report.")]
    source: Source
    mesh: MeshSizes
    mesh_order: MeshOrder | UnsetType = UNSET
    device_weight_bytes: PerDevice
    variables: dict[str, Variable]
    tables: Annotated[dict[str, Table], Meta(description="Those that a saved state can keep.")] = {}
    set_at_load: Annotated[
        list[str], Meta(description="The variables that the model's init op assigns.")
    ] = []
    signatures: Annotated[dict[str, Signature], Meta(min_length=1)]
    warnings: list[Advice]
    validation: Annotated[Validation | None, Meta(description="Null until a validation has run.")]
    trained: (
        Annotated[bool, Meta(description="dtx run --save-state changed the weights.")] | UnsetType
    ) = UNSET
    files: (
        Annotated[
            dict[str, str],
            Meta(description="Only of a folder: a checksum of each file that dtx wrote."),
        ]
        | UnsetType
    ) = UNSET
