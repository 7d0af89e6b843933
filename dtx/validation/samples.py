"""Made-up inputs that a model is likely to accept."""

import enum
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.ir import FLOATS, DType
from dtx.output.folder import NamedSignature
from dtx.report.document import Input
from dtx.rules import Trait, has
from dtx.runtime.arrays import Arrays
from dtx.runtime.recipe import Recipe
from dtx.tf.graphs import listed_strings

Shapes = Mapping[str, tuple[int, ...]]

_WORDS_PER_SOURCE = 64
_UNKNOWN_RANK = (4, 4)


class Style(enum.Enum):
    """Kinds of input, from the most telling to the most widely accepted."""

    VARIED = enum.auto()  # normal floats, small integers, the model's own words
    POSITIVE = enum.auto()  # floats in (0, 1), integers 0 and 1, digits
    PLAIN = enum.auto()  # floats in (0, 1), ones, empty strings


def sample_shapes(signature: NamedSignature) -> Shapes:
    shapes = {key: described.sample_shape for key, described in signature.inputs.items()}
    return {key: _UNKNOWN_RANK if shape is None else tuple(shape) for key, shape in shapes.items()}


def other_sizes(signature: NamedSignature, inputs: Arrays, devices: int) -> Iterator[Arrays]:
    """The inputs cut or repeated, so that blocks are uneven or empty: first along the batch, then along the others."""
    sizes = [
        size for size in dict.fromkeys((None, devices - 1, 1, 0)) if size is None or size >= _least_size(signature)
    ]
    for is_batch in (True, False):
        varied = {
            key: [dim for dim, size in enumerate(described.shape or ()) if size is None and (dim == 0) == is_batch]
            for key, described in signature.inputs.items()
        }
        for wanted in sizes if any(varied.values()) else ():
            yield {key: _resized(array, varied[key], wanted) for key, array in inputs.items()}


def _least_size(signature: NamedSignature) -> int:
    """A loop that goes by its data may never end on one element or none. And on an empty tensor, some kernels give
    nonsense or end the process; those without a rule are untried.
    """
    if signature.loops_counted_once:
        return 2
    is_untried = not all(each.has_rule for each in signature.fallbacks)
    return int(is_untried or any(has(tensor.op, Trait.MISHANDLES_EMPTY) for tensor in signature.tensors.values()))


def _resized(array: NDArray[Any], dims: Sequence[int], wanted: int | None) -> NDArray[Any]:
    """None asks for one more than there is."""
    for dim in (dim for dim in dims if array.shape[dim]):
        array = array.take(np.arange(array.shape[dim] + 1 if wanted is None else wanted), dim, mode="wrap")
    return array


def vocabulary(recipe: Recipe) -> list[bytes]:
    """Words that the model's lookup tables may know: from its string constants and its assets."""
    words = [word for strings in listed_strings(recipe.graph) for word in strings[:_WORDS_PER_SOURCE]]
    for path in filter(os.path.isfile, recipe.initialise.feeds.values()):
        with open(path, "rb") as asset:
            words += [line.strip() for line in itertools.islice(asset, _WORDS_PER_SOURCE)]
    return sorted(set(words))


def make_inputs(
    signature: NamedSignature, shapes: Shapes, style: Style, words: Sequence[bytes], rng: np.random.Generator
) -> Arrays:
    return {
        key: np.asarray(_values(key, described, shapes[key], style, words, rng)).astype(described.dtype.numpy)
        for key, described in signature.inputs.items()
    }


def _values(
    key: str, described: Input, shape: tuple[int, ...], style: Style, words: Sequence[bytes], rng: np.random.Generator
) -> NDArray[Any]:
    dtype = described.dtype
    if dtype is DType.string:
        choices = {Style.VARIED: [*words, b"some other words"], Style.POSITIVE: [b"0", b"1", b"2"], Style.PLAIN: [b""]}
        return np.asarray(rng.choice(np.array(choices[style], object), shape), object)
    if "mask" in key.lower() and shape:
        # Ones, then padding. No row is all padding.
        return np.arange(shape[-1]) < rng.integers(shape[-1] // 2, max(shape[-1], 1), (*shape[:-1], 1)) + 1
    if dtype.numpy.kind == "c":
        return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
    if dtype in FLOATS:
        return rng.standard_normal(shape) if style is Style.VARIED else rng.uniform(0.1, 0.9, shape)
    if style is Style.PLAIN:
        return np.full(shape, described.index_limit != 1)
    if dtype is DType.bool:
        return rng.integers(0, 2, shape)
    largest = described.index_limit or (256 if dtype is DType.uint8 else 8)
    return rng.integers(0, min(largest, 2 if style is Style.POSITIVE else np.iinfo(dtype.numpy).max + 1), shape)
