"""Ops that treat each row of a batch by itself, though a row may have any number of entries.

Each device runs the op on its own rows, numbered from 0. Only widths and lengths cross between devices.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from dtx.emit import Operand, Ref
from dtx.ir import Count, Dim, DType, Locality, Node, Span, dims
from dtx.ir.dims import Symbol
from dtx.rules.declaration import UNSPLIT, CannotShard, Dims, Entry, Resized, Rule, Unsplit
from dtx.rules.expansion import EmitHook, Expansion, Local
from dtx.rules.helpers.operands import elements
from dtx.rules.helpers.routing import Delivery, Router, locality_of, moved, splits_over
from dtx.sharding import Reducer, Run, Sharding
from dtx.spmd import Sharded

ROW = "row"
USUAL_LENGTH = 8  # entries in a row, where costs must guess
_UNEQUAL = "its operands are not known to have equally many rows"
_FORWARD = {"exclusive": False, "reverse": False}
Call = Callable[[Local, dict[int, Operand]], Sequence[Ref]]


def rows_of(node: Node, at: int, size: Dim | None = None) -> Span:
    """The rows that an operand's ascending indices are of. Raises RunsWhole if that is not known."""
    known = locality_of(node.inputs[at], is_vector=True)
    if known is None or not known.is_ordered:
        raise CannotShard(f"{node.inputs[at].name} is not known to follow the order of a batch")
    if size is not None and size != known.target.size:
        raise CannotShard(f"{node.inputs[at].name} is not known to be of {size} rows")
    return known.target


def rows_of_splits(node: Node, at: int) -> Span:
    known = node.inputs[at].locality
    if known is None or not known.is_splits:
        raise CannotShard(
            f"{node.inputs[at].name} is not known to divide values into the rows of a batch"
        )
    return Span(known.source)


def weights_of(node: Node, at: int, values_at: int) -> list[int]:
    """A bincount without weights is given an empty tensor."""
    weights = node.inputs[at]
    if 0 not in weights.dims and weights.shape != node.inputs[values_at].shape:
        raise CannotShard("it is not known whether it has weights")
    return [] if 0 in weights.dims else [at]


class RowWise:
    """Builds a rule. `takes_*` say what each operand is, and `gives_*` each result. Other operands are needed whole."""

    def __init__(self, node: Node, rows: Span, drops_negative: bool = False) -> None:
        if node.compiled:
            raise CannotShard("XLA compiles it")
        self.node, self.rows, self.router = node, rows, Router(ROW, rows, drops_negative)
        self._operands: list[Dims | None] = [None] * len(node.inputs)
        self._results: list[Dims | None] = [None] * len(node.outputs)
        self._rule = Rule(self._operands, self._results, together=[ROW], special=[ROW], fails=True)
        self._row = self._rule.spanning(ROW, rows)
        self._entries: dict[
            int, tuple[Sequence[int], Dim]
        ] = {}  # by the indices: what goes with them, their columns
        self._splits: dict[int, Sequence[int]] = {}
        self._shapes: list[int] = []
        self._coordinates: list[int] = []  # these and the following are results
        self._bounds: list[int] = []
        self._lengths: list[int] = []
        self._fillers: dict[int, int | None] = {}
        self._places: int | None = None
        self._trimmed_by: int | None = None

    def _label(self, name: str, span: Span) -> Entry:
        self._rule.together = [*self._rule.together, name]
        return self._rule.spanning(name, span)

    def _take(self, first: Entry, positions: Sequence[int], rest: Dims | None = None) -> None:
        for at in positions:
            self._operands[at] = [
                first,
                *([UNSPLIT] * (self.node.inputs[at].rank - 1) if rest is None else rest),
            ]

    def takes_rows(self, *positions: int) -> None:
        if any(self.node.inputs[at].dims[:1] != (self.rows.size,) for at in positions):
            raise CannotShard(_UNEQUAL)
        self._take(self._row, positions)

    def takes_sparse(self, indices: int, values: int, shape: int) -> None:
        """Its values may be one scalar."""
        rows_of(self.node, indices, self.rows.size)
        self.takes_entries(indices, *[values] * bool(self.node.inputs[values].rank))
        self.takes_shape(shape)

    def takes_entries(self, at: int, *payloads: int, rest: Dims | None = None) -> Entry:
        """Rows or coordinates, and tensors with an element for each. `rest` labels their other dimensions."""
        keys = self.node.inputs[at]
        columns = keys.dims[1] if keys.rank == 2 else 1
        if keys.rank not in (1, 2) or not isinstance(columns, int) or not columns:
            raise CannotShard(f"the rank that {keys.name} indexes is not known")
        known = locality_of(keys, is_vector=True)
        if known and columns != 1 + len(known.columns or ()):
            raise CannotShard(f"{keys.name} holds no coordinates")
        blocks = known.source if known else keys.dims[0]
        is_alike = all(self.node.inputs[each].dims[:1] == keys.dims[:1] for each in payloads)
        entry = self._label(
            f"entry {at}",
            Span(blocks, keys.dims[0] // blocks) if is_alike and blocks else Span(keys.dims[0]),
        )
        self._take(entry, [at])
        self._take(entry, payloads, rest)
        self._entries[at] = payloads, columns
        return entry

    def takes_splits(self, at: int, *values: int) -> None:
        known = self.node.inputs[at].locality
        if rows_of_splits(self.node, at) != self.rows or known is None:
            raise CannotShard(_UNEQUAL)
        if any(self.node.inputs[each].dims[:1] != (known.target.size,) for each in values):
            raise CannotShard("its splits are not known to be those of its values")
        self._operands[at], self._splits[at] = [Resized(ROW)], values
        self._take(self._label(f"entry {at}", known.target), values)

    def takes_shape(self, at: int, may_be_open: bool = False) -> None:
        """Its first element is the number of rows, or -1 if it `may_be_open`."""
        first = elements(self.node.inputs[at])[:1]
        if first != [self.rows.size] and not (may_be_open and first == [-1]):
            raise CannotShard(_UNEQUAL)
        self._shapes.append(at)

    def gives_rows(self, slot: int, *rest: Entry) -> None:
        self._results[slot] = [self._row, *rest]

    def gives_segments(self, at: int, *rest: Entry) -> None:
        """Its one result has the rows up to the last that this operand names. `call` is to give all of a block's."""
        known = self.node.inputs[at].locality
        if known and known.covers:
            self.gives_rows(0, *rest)
        else:
            self.gives_entries(0, Count(self.rows.size), *rest)
            self._trimmed_by = at

    def gives_padded(self, slot: int, filler: int | None, *rest: Entry) -> None:
        """Rows as wide as the widest, filled up with an operand, or else with zeros."""
        self.gives_rows(slot, Unsplit(Symbol(self.node.outputs[slot], 1, "size").dim), *rest)
        self._fillers[slot] = filler

    def gives_entries(
        self, slot: int, count: Count, *rest: Entry, alike: Sequence[int] = ()
    ) -> Dim:
        """Returns how many there are. The results `alike` have as many."""
        size = self.node.outputs[slot].counted(count)
        self._results[slot] = [label := self._label(f"result {slot}", Span(size)), *rest]
        for other in alike:
            self._results[other] = [label]
        return size

    def usual(self, depth: int = 1) -> Count:
        return Count(self.rows.size * USUAL_LENGTH**depth)

    def gives_sparse(
        self,
        slot: int,
        values: int,
        count: Count,
        columns: Sequence[Dim] | None,
        covers: bool = False,
    ) -> None:
        """Coordinates in the order of their rows, with these bounds after the first; or, with None, only rows."""
        size = self.gives_entries(
            slot, count, *([] if columns is None else [Unsplit(1 + len(columns))]), alike=[values]
        )
        self._coordinates.append(slot)
        self.locates(
            slot, Locality(size, self.rows, covers=covers, columns=tuple(columns or ()) or None)
        )

    def gives_shape(self, slot: int, rank: int) -> list[Dim]:
        """The rows, and the most that any has of each other dimension. Returns the latter."""
        widths: list[Dim] = [
            Symbol(self.node.outputs[slot], at, "element").never_negative() for at in range(1, rank)
        ]
        self._results[slot], self._rule.known = (
            [Unsplit(rank)],
            {**self._rule.known, slot: [self.rows.size, *widths]},
        )
        self._bounds.append(slot)
        return widths

    def gives_splits(self, slot: int, count: Dim) -> None:
        if self.rows.inner != 1:
            raise CannotShard("its rows are parts of a batch's")
        self._results[slot] = [Resized(ROW, self.rows.size + 1)]
        self._lengths.append(slot)
        self.locates(slot, Locality(self.rows.size, Span(count), is_splits=True))

    def gives_places(self, slot: int, entry: Entry) -> None:
        """For each entry that it takes, its place among those of the first result."""
        self._results[slot], self._places = [entry], slot

    def locates(self, slot: int, locality: Locality) -> None:
        self._rule.localities = {**self._rule.localities, slot: locality}

    def rule(self, call: Call = Local.changed, *parts: EmitHook) -> Rule:
        """`call` runs the op with some operands replaced."""
        self._call = call
        own: list[EmitHook] = [
            self.router.owners,
            self.own_rows,
            self.positions,
            self.widest,
            self.padded,
            self.placed,
            self.trimmed,
        ]
        return replace(self._rule, expand=self.expand, emit_hooks=[*own, *parts])

    def expand(self, op: Expansion) -> Sequence[Sharded]:
        inputs, delivery = dict(op.given), Delivery([])
        for at, (payloads, _) in self._entries.items():
            tensors = (inputs[each] for each in (at, *payloads))
            delivery = self.router.deliver(op, *tensors, is_vector=inputs[at].rank == 2)
            inputs |= zip((at, *payloads), delivery.tensors, strict=True)
        for at, values in self._splits.items():
            windows = [[Run(block.start, block.count + 1)] for block in op.blocks(ROW)]
            inputs[at] = op.fetch(inputs[at], {0: (ROW, windows)})
            inputs |= self._own_values(op, op.given[at], inputs[at], values)
        results = [op.result(slot) for slot in range(len(self._results))]
        made = [self._partial(op, slot, result, delivery) for slot, result in enumerate(results)]
        op.local(self.own_rows, inputs, made, is_main=True)
        return [
            self._finished(op, slot, *pair, delivery)
            for slot, pair in enumerate(zip(made, results, strict=True))
        ]

    def _own_values(
        self, op: Expansion, splits: Sharded, window: Sharded, values: Sequence[int]
    ) -> dict[int, Sharded]:
        """Unless a device is known to hold the values of its own rows, it asks for them."""
        known, axes = splits.locality, op.axes(ROW)
        assert known is not None
        if known.is_sure and op.builder.are_made_in(
            [known.source, known.target.size], op.mesh.ways(axes)
        ):
            return {}
        places = op.varying(splits.dtype, axes, known.target.size)
        places.locality = Locality(places.dims[0], known.target, is_sure=False)
        op.local(self.positions, [window], [places])
        return {at: op.relaid(op.apply("GatherV2", op.given[at], places, 0), axes) for at in values}

    def _partial(self, op: Expansion, slot: int, result: Sharded, delivery: Delivery) -> Sharded:
        """What the devices make of a result by themselves."""
        if slot in self._bounds:
            result.sharding = Sharding(((),), op.mesh.ordered(op.axes(ROW)), Reducer.MAX)
        if slot in self._lengths:
            return op.tensor(
                result.dtype,
                (self.rows.size,),
                Sharding((splits_over(self.rows, op.axes(ROW), op.mesh),)),
            )
        if self._trimmed_by is not None:
            sharding = result.sharding.with_dim(0, splits_over(self.rows, op.axes(ROW), op.mesh))
            return op.tensor(result.dtype, (self.rows.size, *result.dims[1:]), sharding)
        if slot in self._fillers or slot == self._places:
            model = delivery.answers(op, result) if slot == self._places else result
            return op.tensor(model.dtype, model.dims, model.sharding)
        return result

    def _finished(
        self, op: Expansion, slot: int, made: Sharded, result: Sharded, delivery: Delivery
    ) -> Sharded:
        if slot in self._lengths:
            return op.apply(
                "ConcatV2", op.constant([0], made.dtype), op.apply("Cumsum", made, 0, **_FORWARD), 0
            )
        if slot in self._fillers:
            width = op.tensor(
                DType.int64, (), Sharding((), op.mesh.ordered(op.axes(ROW)), Reducer.MAX)
            )
            filler = [] if (at := self._fillers[slot]) is None else [op.given[at]]
            return op.local(
                self.padded,
                [made, op.settled(*op.local(self.widest, [made], [width])), *filler],
                [result],
            )[0]
        if self._trimmed_by is not None:
            last = op.settled(op.apply("Max", op.given[self._trimmed_by], 0))
            return op.local(self.trimmed, [made, last], [result])[0]
        if slot == self._places:
            (places,) = op.local(
                self.placed, [made], [delivery.answers(op, result)], can_fail=False
            )
            return delivery.back(places, result)
        return made

    def own_rows(self, device: Local) -> Sequence[Ref]:
        rows = self.router.own(device)
        changes: dict[int, Operand] = {
            at: moved(device, device.inputs[at], -rows.start, columns)
            for at, (_, columns) in self._entries.items()
        }
        for at in self._splits:
            changes[at] = device.op(
                "Sub", device.inputs[at], device.op("GatherV2", device.inputs[at], 0, 0)
            )
        for at in self._shapes:
            shape = self.node.inputs[at]
            changes[at] = [rows.count, *elements(shape)[1:]] if shape.rank else rows.count
        results = list(self._call(device, changes))
        for slot in self._coordinates:
            columns = self.node.outputs[slot].dims[1:]
            own = results[slot] if columns else self._as_row_ids(device, results[slot])
            results[slot] = moved(device, own, rows.start, dims.product(columns))
        for slot in self._bounds:
            widths = device.select(
                results[slot], 1, {0: Run(1, self.node.outputs[slot].dims[0] - 1)}
            )
            results[slot] = device.concat([device.ints([self.rows.size], widths.dtype), widths], 0)
        for slot in self._lengths:
            ends = (
                device.select(results[slot], 1, {0: Run(start, rows.count)}) for start in (1, 0)
            )
            results[slot] = device.op("Sub", *ends)
        return results

    def _as_row_ids(self, device: Local, ids: Ref) -> Ref:
        """For no rows, RaggedFillEmptyRows gives the shape [0, 1]. A block keeps that only if all devices have none."""
        rank = 2 - dims.minimum(self.rows.size, 1)
        shape = device.select(device.ints([-1, 1], DType.int32), 1, {0: Run(0, rank)})
        # Grappler takes the ids for a vector, and would drop a lone Reshape.
        return device.op("Reshape", device.op("ExpandDims", ids, 0), shape)

    def positions(self, device: Local) -> Ref:
        ends = (device.op(op, device.inputs[0], 0) for op in ("Min", "Max"))
        return device.op("Range", *ends, device.ints(1, device.results[0].dtype))

    def widest(self, device: Local) -> Ref:
        return device.op(
            "GatherV2", device.op("Shape", device.inputs[0], out_type=DType.int64), 1, 0
        )

    def padded(self, device: Local) -> Ref:
        block, width, *filler = device.inputs.values()
        rows, _, *rest = (
            None if at == 1 else device.ints(size, DType.int64)
            for at, size in enumerate(device.shape())
        )
        shape = device.op(
            "Pack", *filter(None, [rows, device.op("Sub", width, self.widest(device)), *rest])
        )
        value = filler[0] if filler else device.fill([], 0, block.dtype)
        return device.concat([block, device.op("BroadcastTo", value, shape)], 1)

    def trimmed(self, device: Local) -> Ref:
        rows, (block, last) = self.router.own(device), device.inputs.values()
        start, count = (device.ints(each, DType.int64) for each in (rows.start, rows.count))
        total = device.op("AddV2", device.cast(last, DType.int64), device.ints(1, DType.int64))
        kept = device.op(
            "Minimum", device.op("Sub", device.op("Maximum", total, start), start), count
        )
        return device.ops(
            "SplitV", block, device.op("Pack", kept, device.op("Sub", count, kept)), 0, num_split=2
        )[0]

    def placed(self, device: Local) -> Ref:
        return device.shifted(
            device.inputs[0], device.range(ROW, self.node.outputs[0].dims[0]).start
        )
