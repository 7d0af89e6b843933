"""Resizes a call's inputs, to test the expanded model on blocks that are uneven or empty."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.output.folder import NamedSignature
from dtx.rules import Trait, has
from dtx.runtime.arrays import Arrays


def other_sizes(
    signature: NamedSignature, inputs: Arrays, devices: int, unchanged: Container[str] = ()
) -> Iterator[Arrays]:
    """The inputs at other sizes, by slicing or repeating them.

    First the batch dimension varies, and then all other dynamic dimensions do together. The inputs
    whose keys are in `unchanged` stay as they are.
    """
    for varied, size in _variations(signature, devices, unchanged):
        yield {key: _resize(array, varied.get(key, ()), size) for key, array in inputs.items()}


def count_other_sizes(signature: NamedSignature, devices: int) -> int:
    return len(list(_variations(signature, devices, unchanged=())))


def _variations(
    signature: NamedSignature, devices: int, unchanged: Container[str]
) -> Iterator[tuple[dict[str, list[int]], int | None]]:
    """Yield the dimensions to vary in each input, and their new size as `_resize` takes it."""
    smallest = _smallest_safe_size(signature)
    small_sizes = [size for size in dict.fromkeys((devices - 1, 1, 0)) if size >= smallest]
    batch_dims = {}
    other_dims = {}
    for key, described in signature.inputs.items():
        if key not in unchanged:
            dynamic = [dim for dim, size in enumerate(described.shape or ()) if size is None]
            batch_dims[key] = [dim for dim in dynamic if dim == 0]
            other_dims[key] = [dim for dim in dynamic if dim > 0]

    for varied in (batch_dims, other_dims):
        if not any(varied.values()):
            continue
        for size in (None, *small_sizes):
            yield varied, size


def _smallest_safe_size(signature: NamedSignature) -> int:
    # A loop that only its data can end may never end on one element or none.
    if signature.may_loop_forever:
        return 2
    # On an empty tensor, some kernels give nonsense or crash. Ops without a rule are untested.
    has_untested_op = not all(fallback.has_rule for fallback in signature.fallbacks)
    tensors = signature.tensors.values()
    if has_untested_op or any(has(tensor.op, Trait.MISHANDLES_EMPTY) for tensor in tensors):
        return 1
    return 0


def _resize(array: NDArray[Any], dims: Sequence[int], size: int | None) -> NDArray[Any]:
    """Give these dimensions a new size. None asks for one more than each has."""
    for dim in dims:
        if array.shape[dim] > 0:
            new_size = array.shape[dim] + 1 if size is None else size
            array = array.take(np.arange(new_size), dim, mode="wrap")
    return array
