"""Shapes with gaps: joining them where control flow meets, and filling the gaps with symbols."""

from collections.abc import Sequence

from dtx.ir import HANDLES, DType, Value
from dtx.ir.dims import Dim, Shape, Symbol

# None stands for a size that is not known, or in place of the sequence for an unknown rank.
InferredShape = Sequence[Dim | None] | None


def join_shapes(first: InferredShape, second: Shape | None) -> list[Dim | None] | None:
    """What two shapes have in common."""
    if first is None or second is None or len(first) != len(second):
        return None
    return [a if a == b else None for a, b in zip(first, second, strict=True)]


def complete_shape(value: Value, shape: InferredShape) -> Shape | None:
    """Fill the gaps in a tensor's shape from the shape that the model declares.

    A size that is still missing becomes a symbol, which is read from the tensor at run time.
    """
    if value.dtype in HANDLES:
        # The sizes of a list's items cannot be read from the list, so all must be known.
        if shape is None or value.dtype != DType.variant:
            return None
        known = tuple(size for size in shape if size is not None)
        return known if len(known) == len(shape) else None
    if shape is None:
        shape = value.declared
    if shape is None:
        return None
    if value.declared and len(value.declared) == len(shape):
        pairs = zip(shape, value.declared, strict=True)
        shape = [declared if size is None else size for size, declared in pairs]
    return tuple(
        Symbol(value, dim, "size").dim if size is None else size for dim, size in enumerate(shape)
    )


def copy_type(target: Value, source: Value, shape: InferredShape) -> None:
    """Give a region's argument or a control flow op's result this shape, and `source`'s type."""
    target.shape = complete_shape(target, shape)
    target.constant = None
    target.count = None
    target.content_dtype = source.content_dtype
    target.list_origin = source.list_origin
    target.list_length = source.list_length
    target.list_limit = source.list_limit
