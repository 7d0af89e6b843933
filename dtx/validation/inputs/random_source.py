"""Random elements that a model is likely to accept."""

import enum
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.ir import FLOATS, DType
from dtx.runtime.recipe import Recipe
from dtx.tf.graphs import listed_strings

_WORDS_PER_SOURCE = 64


class Style(enum.Enum):
    """Kinds of input, from the most telling to the most widely accepted."""

    VARIED = (
        enum.auto()
    )  # normal floats, small integers, the model's own words, lists of several lengths
    EVEN = enum.auto()  # the same, but every list has one item, as in all the styles that follow
    POSITIVE = enum.auto()  # floats in (0, 1), integers 0 and 1, digits
    PLAIN = enum.auto()  # floats in (0, 1), ones, empty strings


def vocabulary(recipe: Recipe) -> list[bytes]:
    """Words that the model's lookup tables may know: from its string constants and its assets."""
    words = [
        word for strings in listed_strings(recipe.graph) for word in strings[:_WORDS_PER_SOURCE]
    ]
    for path in filter(os.path.isfile, recipe.initialise.feeds.values()):
        with open(path, "rb") as asset:
            words += [line.strip() for line in itertools.islice(asset, _WORDS_PER_SOURCE)]
    return sorted(set(words))


@dataclass(frozen=True)
class RandomSource:
    rng: np.random.Generator
    words: Sequence[bytes]
    style: Style
    length: int | None = (
        None  # for the sizes of an image, a sound or a sparse tensor that the graph leaves open
    )

    def list_length(self) -> int:
        return int(self.rng.integers(1, 4)) if self.style is Style.VARIED else 1

    def array(
        self, dtype: DType, shape: Sequence[int], index_limit: int | None = None
    ) -> NDArray[Any]:
        return np.asarray(self._elements(dtype, tuple(shape), index_limit)).astype(dtype.numpy)

    def mask(self, dtype: DType, shape: Sequence[int]) -> NDArray[Any]:
        """Ones, then padding. No row is all padding."""
        ends = self.rng.integers(shape[-1] // 2, max(shape[-1], 1), (*shape[:-1], 1)) + 1
        return (np.arange(shape[-1]) < ends).astype(dtype.numpy)

    def _elements(self, dtype: DType, shape: tuple[int, ...], index_limit: int | None) -> Any:
        rng, is_varied = self.rng, self.style in (Style.VARIED, Style.EVEN)
        if dtype is DType.string:
            plain = [b""] if self.style is Style.PLAIN else [b"0", b"1", b"2"]
            words = np.array([*self.words, b"some other words"] if is_varied else plain, object)
            return np.asarray(rng.choice(words, shape), object)
        if dtype.numpy.kind == "c":
            return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
        if dtype in FLOATS and is_varied and index_limit:  # Older Keras takes ids as floats.
            return rng.integers(0, index_limit, shape)
        if dtype in FLOATS:
            return rng.standard_normal(shape) if is_varied else rng.uniform(0.1, 0.9, shape)
        if self.style is Style.PLAIN:
            return np.full(shape, index_limit != 1)
        if dtype is DType.bool:
            return rng.integers(0, 2, shape)
        largest = index_limit or (256 if dtype is DType.uint8 else 8)
        return rng.integers(
            0, min(largest, np.iinfo(dtype.numpy).max + 1 if is_varied else 2), shape
        )
