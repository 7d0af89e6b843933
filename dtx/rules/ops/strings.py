"""Splitting, matching and joining strings. Each device keeps the parts of its own."""

from dtx.ir import Count, Node, Span
from dtx.rules.declaration import CannotShard, Rule, rule
from dtx.rules.helpers.operands import elements, labels
from dtx.rules.helpers.rowwise import RowWise, rows_of, rows_of_splits


def _strings(node: Node) -> RowWise:
    if node.inputs[0].rank != 1:
        raise CannotShard("its operand is no vector")
    rows = RowWise(node, Span(node.inputs[0].dims[0]))
    rows.takes_rows(0)
    return rows


@rule("StringSplit StringSplitV2")
def split(node: Node) -> Rule:
    rows = _strings(node)
    rows.gives_sparse(0, 1, rows.usual(), rows.gives_shape(2, 2))
    return rows.rule()


@rule("UnicodeDecode UnicodeDecodeWithOffsets")
def decode(node: Node) -> Rule:
    rows = _strings(node)
    rows.gives_splits(0, rows.gives_entries(1, rows.usual(), alike=range(2, len(node.outputs))))
    return rows.rule()


@rule("UnicodeEncode")
def encode(node: Node) -> Rule:
    rows = RowWise(node, rows_of_splits(node, 1))
    rows.takes_splits(1, 0)
    rows.gives_rows(0)
    return rows.rule()


@rule("StringNGrams")
def ngrams(node: Node) -> Rule:
    if node.attrs["pad_width"]:
        raise CannotShard("it pads an empty row only if some other row has words")
    rows = RowWise(node, rows_of_splits(node, 1))
    rows.takes_splits(1, 0)
    rows.gives_splits(
        1, rows.gives_entries(0, Count(node.inputs[0].dims[0] * len(node.attrs["ngram_widths"])))
    )
    return rows.rule()


@rule("UnsortedSegmentJoin")
def join_segments(node: Node) -> Rule:
    if node.inputs[0].rank != 1 or node.inputs[2].rank:
        raise CannotShard("its operand is no vector")
    rows = RowWise(node, rows_of(node, 1, elements(node.inputs[2])[0]))
    rows.takes_entries(1, 0)
    rows.takes_shape(2)
    rows.gives_rows(0)
    return rows.rule()


@rule("RegexFullMatch RegexReplace Substr")
def by_element(node: Node) -> Rule:
    """The other operands are scalars, or have one element for each string."""
    entries = labels(node.inputs[0])
    if any(value.shape not in ((), node.inputs[0].shape) for value in node.inputs):
        raise CannotShard("its operands are broadcast")
    return Rule([entries if value.rank else None for value in node.inputs], [entries], fails=True)
