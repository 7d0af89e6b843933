"""A call's inputs at other sizes."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.output.folder import NamedSignature
from dtx.rules import Trait, has
from dtx.runtime.arrays import Arrays


def other_sizes(
    signature: NamedSignature, inputs: Arrays, devices: int, kept: Container[str] = ()
) -> Iterator[Arrays]:
    """The inputs cut or repeated, so that blocks are uneven or empty: first along the batch, then along the others.

    Those in `kept` stay as they are.
    """
    sizes = [
        size
        for size in dict.fromkeys((None, devices - 1, 1, 0))
        if size is None or size >= _least_size(signature)
    ]
    for is_batch in (True, False):
        varied = {
            key: [
                dim
                for dim, size in enumerate(described.shape or ())
                if size is None and (dim == 0) == is_batch
            ]
            for key, described in signature.inputs.items()
            if key not in kept
        }
        for wanted in sizes if any(varied.values()) else ():
            yield {
                key: _resized(array, varied.get(key, ()), wanted) for key, array in inputs.items()
            }


def _least_size(signature: NamedSignature) -> int:
    """A loop that goes by its data may never end on one element or none. And on an empty tensor, some kernels give
    nonsense or end the process; those without a rule are untried.
    """
    if signature.has_endless_loop:
        return 2
    is_untried = not all(each.has_rule for each in signature.fallbacks)
    return int(
        is_untried
        or any(has(tensor.op, Trait.MISHANDLES_EMPTY) for tensor in signature.tensors.values())
    )


def _resized(array: NDArray[Any], dims: Sequence[int], wanted: int | None) -> NDArray[Any]:
    """None asks for one more than there is."""
    for dim in (dim for dim in dims if array.shape[dim]):
        array = array.take(
            np.arange(array.shape[dim] + 1 if wanted is None else wanted), dim, mode="wrap"
        )
    return array
