"""Parsing `tf.Example` and CSV records. Each device parses its own records."""

from collections.abc import Mapping, Sequence

from dtx.emit import Operand, Ref
from dtx.ir import Node, ShapeAttr, Span
from dtx.rules.declaration import CannotShard, Rule, Unsplit, rule
from dtx.rules.expansion import Local
from dtx.rules.helpers.operands import labels
from dtx.rules.helpers.rowwise import RowWise

# With this attribute, which `passes/optimize/decompose_ragged.py` sets, a parser returns the length
# of each step of a ragged feature list in the place of its inner row splits.
GIVES_STEP_LENGTHS = "_dtx_gives_step_lengths"
_UNKNOWN_SHAPE = "the shape of a dense feature is not known"


class _Parser:
    """Builds the rule of a parsing op. Its methods declare the op's results, in their order."""

    def __init__(self, node: Node) -> None:
        records, names = node.inputs[:2]
        if records.rank != 1:
            raise CannotShard("it parses a single record")
        has_no_names = names.dims == (0,)
        if not has_no_names and names.shape != records.shape:
            raise CannotShard("its names are not known to be none, or one for each record")
        self._node = node
        self._slots = iter(range(len(node.outputs)))
        self.rows = RowWise(node, Span(records.dims[0]))
        if has_no_names:
            self.rows.takes_rows(0)
        else:
            self.rows.takes_rows(0, 1)

    def _next_slots(self, count: int) -> list[int]:
        return [next(self._slots) for _ in range(count)]

    def sparse_features(self, count: int, rank: int) -> None:
        indices = self._next_slots(count)
        values = self._next_slots(count)
        shapes = self._next_slots(count)
        for index_slot, value_slot, shape_slot in zip(indices, values, shapes, strict=True):
            widths = self.rows.gives_shape(shape_slot, rank)
            self.rows.gives_sparse(
                index_slot, value_slot, self.rows.guessed_count(rank - 1), widths
            )

    def dense_features(self, shapes: Sequence[ShapeAttr]) -> None:
        """A feature of variable length is padded with its default. Those are the last operands."""
        first_default = len(self._node.inputs) - len(shapes)
        for default, shape in enumerate(shapes, first_default):
            if shape.dims is None or None in shape.dims[1:]:
                raise CannotShard(_UNKNOWN_SHAPE)
            if None in shape.dims:
                self.rows.gives_padded(next(self._slots), default, *map(Unsplit, shape.dims[1:]))
            else:
                self.rows.gives_rows(next(self._slots), *map(Unsplit, shape.dims))

    def ragged_features(self, count: int) -> None:
        values = self._next_slots(count)
        row_splits = self._next_slots(count)
        for value_slot, splits_slot in zip(values, row_splits, strict=True):
            value_count = self.rows.gives_entries(value_slot, self.rows.guessed_count())
            self.rows.gives_splits(splits_slot, value_count)

    def ragged_feature_lists(self, count: int) -> None:
        """Declares the values, the row splits of the steps, and the steps' lengths."""
        slots = [self._next_slots(count) for _ in range(3)]
        for value_slot, splits_slot, lengths_slot in zip(*slots, strict=True):
            self.rows.gives_entries(value_slot, self.rows.guessed_count(2))
            steps = self.rows.gives_entries(lengths_slot, self.rows.guessed_count())
            self.rows.gives_splits(splits_slot, steps)

    def dense_feature_lists(self, shapes: Sequence[ShapeAttr], count: int) -> None:
        """Declares the padded lists, and then their lengths."""
        for shape in shapes:
            if shape.dims is None or None in shape.dims:
                raise CannotShard(_UNKNOWN_SHAPE)
            self.rows.gives_padded(next(self._slots), None, *map(Unsplit, shape.dims))
        for slot in self._next_slots(count):
            self.rows.gives_rows(slot)


@rule("ParseExample ParseExampleV2")
def parse_example(node: Node) -> Rule:
    parser = _Parser(node)
    parser.sparse_features(len(node.attrs["sparse_types"]), rank=2)
    parser.dense_features(node.attrs["dense_shapes"])
    parser.ragged_features(len(node.attrs.get("ragged_value_types", ())))
    return parser.rows.rule()


@rule("ParseSequenceExample ParseSequenceExampleV2")
def parse_sequence_example(node: Node) -> Rule:
    attrs = node.attrs
    parser = _Parser(node)
    parser.sparse_features(attrs["Ncontext_sparse"], rank=2)
    parser.dense_features(attrs["context_dense_shapes"])
    parser.ragged_features(len(attrs.get("context_ragged_value_types", ())))
    parser.sparse_features(attrs["Nfeature_list_sparse"], rank=3)
    parser.dense_feature_lists(attrs["feature_list_dense_shapes"], attrs["Nfeature_list_dense"])
    ragged_lists = len(attrs.get("feature_list_ragged_value_types", ()))
    if not ragged_lists:
        return parser.rows.rule()
    if GIVES_STEP_LENGTHS not in attrs:
        raise CannotShard("it has a ragged feature list")
    parser.ragged_feature_lists(ragged_lists)

    def parse(device: Local, changes: Mapping[int, Operand] | None = None) -> list[Ref]:
        results = device.with_operands(changes or {})
        for slot in range(-ragged_lists, 0):
            starts = device.op("StridedSlice", results[slot], [0], [-1], [1])
            ends = device.op("StridedSlice", results[slot], [1], [0], [1], end_mask=1)
            results[slot] = device.op("Sub", ends, starts)
        return results

    declared = parser.rows.rule(parse)
    declared.emit = parse
    return declared


@rule("DecodeCSV")
def decode_csv(node: Node) -> Rule:
    records = labels(node.inputs[0])
    return Rule([records], [records] * len(node.outputs), may_fail=True)
