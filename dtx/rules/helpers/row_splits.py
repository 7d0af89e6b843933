"""What is known of how a ragged tensor's row splits divide its values."""

from dtx.ir import Locality, Node, Span, Value
from dtx.rules.helpers.affine import affine_form
from dtx.rules.helpers.operands import is_number, made_by


def uniform_length(splits: Value) -> int | None:
    """The length of every row, if the splits are those of a dense dimension."""
    form = affine_form(splits) if splits.rank == 1 else None
    if form is None or form.offset != 0 or form.steps[0] <= 0:
        return None
    return form.steps[0]


def summed_lengths(concat: Node | None) -> Value | None:
    """The lengths of the rows, if the op is `concat([0], cumsum(lengths))`."""
    if concat is None or len(concat.inputs) != 3 or not is_number(concat.inputs[0], 0):
        return None
    cumsum = made_by(concat.inputs[1], "Cumsum")
    if cumsum is None or cumsum.attrs["exclusive"] or cumsum.attrs["reverse"]:
        return None
    return cumsum.inputs[0]


def splits_locality(splits: Value, values: Value) -> Locality | None:
    """Where the values of each block of rows lie, if the rows are known to be those of a batch."""
    if splits.locality and splits.locality.is_splits:
        return splits.locality
    if splits.rank != 1 or not values.rank:
        return None
    rows = splits.dims[0] - 1
    if length := uniform_length(splits):
        return Locality(rows, Span(rows, length), is_splits=True)
    if summed_lengths(made_by(splits, "ConcatV2")):
        # The lengths were most likely counted where the values were chosen, as by a mask.
        return Locality(rows, Span(values.dims[0]), is_sure=False, is_splits=True)
    return None
