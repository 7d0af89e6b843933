"""Splitting, matching and joining strings. Each device keeps the tokens of its own strings."""

from dtx.emit import Operand, Ref
from dtx.ir import Count, DType, Node, Span, dims
from dtx.rules.declaration import CannotShard, Rule, rule
from dtx.rules.expansion import Local
from dtx.rules.helpers.operands import elements, labels
from dtx.rules.helpers.rowwise import ROW, RowWise, rows_of
from dtx.rules.ops.ragged import ragged_rows
from dtx.sharding import IndexRun


def _string_rows(node: Node) -> RowWise:
    """Starts the rule of an op whose first operand has one string for each row."""
    if node.inputs[0].rank != 1:
        raise CannotShard("its operand is not a vector")
    rows = RowWise(node, Span(node.inputs[0].dims[0]))
    rows.takes_rows(0)
    return rows


@rule("StringSplit StringSplitV2")
def split(node: Node) -> Rule:
    rows = _string_rows(node)
    widths = rows.gives_shape(2, rank=2)
    rows.gives_sparse(0, 1, rows.guessed_count(), widths)
    return rows.rule()


@rule("UnicodeDecode UnicodeDecodeWithOffsets")
def decode(node: Node) -> Rule:
    rows = _string_rows(node)
    characters = rows.gives_entries(1, rows.guessed_count(), alike=range(2, len(node.outputs)))
    rows.gives_splits(0, characters)
    return rows.rule()


@rule("UnicodeEncode")
def encode(node: Node) -> Rule:
    rows = ragged_rows(node, row_splits=1, values=0)
    rows.gives_rows(0)
    return rows.rule()


@rule("StringNGrams")
def ngrams(node: Node) -> Rule:
    rows = ragged_rows(node, row_splits=1, values=0)
    usual_count = node.inputs[0].dims[0] * len(node.attrs["ngram_widths"])
    count = rows.gives_entries(0, Count(usual_count))
    rows.gives_splits(1, count)
    if not node.attrs["pad_width"]:
        return rows.rule()

    def with_extra_row(device: Local, changes: dict[int, Operand]) -> list[Ref]:
        """The op pads an empty row only if some row has words. If any device has some, each adds a
        row with a word to its own, and drops what that gives.
        """
        splits = changes[1]
        assert isinstance(splits, Ref)
        row_count = device.range(ROW).count
        extra = dims.minimum(node.inputs[0].dims[0], 1)
        words = device.concat([device.inputs[0], device.fill([extra], 0, DType.string)], 0)
        end = device.op("Pack", device.cast(device.length(words), splits.dtype))
        grams, gram_splits = device.with_operands({0: words, 1: device.concat([splits, end], 0)})
        kept = device.op("GatherV2", gram_splits, [row_count], 0)
        start = device.ints([0], kept.dtype)
        own_splits = device.select(gram_splits, 1, {0: IndexRun(0, row_count + 1)})
        return [device.op("Slice", grams, start, kept), own_splits]

    return rows.rule(with_extra_row)


@rule("UnsortedSegmentJoin")
def join_segments(node: Node) -> Rule:
    strings, _, num_segments = node.inputs
    if strings.rank != 1 or num_segments.rank:
        raise CannotShard("its operand is not a vector")
    rows = RowWise(node, rows_of(node, 1, elements(num_segments)[0]))
    rows.takes_entries(1, 0)
    rows.takes_shape(2)
    rows.gives_rows(0)
    return rows.rule()


@rule("RegexFullMatch RegexReplace Substr")
def per_string(node: Node) -> Rule:
    """The other operands are scalars, or have one element for each string."""
    strings = node.inputs[0]
    if any(value.shape not in ((), strings.shape) for value in node.inputs):
        raise CannotShard("its operands are broadcast")
    operands = [labels(strings) if value.rank else None for value in node.inputs]
    return Rule(operands, [labels(strings)], may_fail=True)
