"""Random arrays with values that a model is likely to accept."""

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
    """Kinds of values, from the best at exposing faults to the most widely accepted."""

    # Normal floats, small integers, the model's own words, and lists of several lengths.
    VARIED = enum.auto()
    # The same, but every list has one item, as in all the styles that follow.
    EVEN = enum.auto()
    # Floats in (0, 1), the integers 0 and 1, and strings of one digit.
    POSITIVE = enum.auto()
    # Floats in (0, 1), ones, and empty strings.
    PLAIN = enum.auto()


def vocabulary(recipe: Recipe) -> list[bytes]:
    """Words that the model's lookup tables may know, from its string constants and its assets."""
    words: set[bytes] = set()
    for strings in listed_strings(recipe.graph):
        words.update(strings[:_WORDS_PER_SOURCE])
    for path in filter(os.path.isfile, recipe.initialise.feeds.values()):
        with open(path, "rb") as asset:
            words.update(line.strip() for line in itertools.islice(asset, _WORDS_PER_SOURCE))
    return sorted(words)


@dataclass(frozen=True)
class RandomSource:
    """Makes up values in one style."""

    rng: np.random.Generator
    words: Sequence[bytes]
    style: Style
    # The size to use for an image, a sound or a sparse tensor, where the graph leaves that open.
    length: int | None = None

    def list_length(self) -> int:
        """The length of a feature list, or of a sparse or ragged row."""
        return int(self.rng.integers(1, 4)) if self.style is Style.VARIED else 1

    def array(
        self, dtype: DType, shape: Sequence[int], index_limit: int | None = None
    ) -> NDArray[Any]:
        """A random array. If it is used as indices, they stay below `index_limit`."""
        return np.asarray(self._elements(dtype, tuple(shape), index_limit)).astype(dtype.numpy)

    def mask(self, dtype: DType, shape: Sequence[int]) -> NDArray[Any]:
        """A padding mask: each row has ones, and then zeros. No row is all zeros."""
        *batch_shape, width = shape
        lengths = self.rng.integers(width // 2, max(width, 1), (*batch_shape, 1)) + 1
        return (np.arange(width) < lengths).astype(dtype.numpy)

    @property
    def _is_varied(self) -> bool:
        return self.style in (Style.VARIED, Style.EVEN)

    def _elements(self, dtype: DType, shape: tuple[int, ...], index_limit: int | None) -> Any:
        if dtype is DType.string:
            return self._strings(shape)
        if dtype.numpy.kind == "c":
            return self.rng.standard_normal(shape) + 1j * self.rng.standard_normal(shape)
        if dtype in FLOATS:
            return self._floats(shape, index_limit)
        return self._integers(dtype, shape, index_limit)

    def _strings(self, shape: tuple[int, ...]) -> Any:
        if self._is_varied:
            words = [*self.words, b"some other words"]
        elif self.style is Style.POSITIVE:
            words = [b"0", b"1", b"2"]
        else:
            words = [b""]
        return np.asarray(self.rng.choice(np.array(words, object), shape), object)

    def _floats(self, shape: tuple[int, ...], index_limit: int | None) -> Any:
        if not self._is_varied:
            return self.rng.uniform(0.1, 0.9, shape)
        if index_limit:  # Models from older versions of Keras take ids as floats.
            return self.rng.integers(0, index_limit, shape)
        return self.rng.standard_normal(shape)

    def _integers(self, dtype: DType, shape: tuple[int, ...], index_limit: int | None) -> Any:
        """Integers or booleans."""
        if self.style is Style.PLAIN:
            return np.full(shape, 0 if index_limit == 1 else 1)
        if dtype is DType.bool:
            return self.rng.integers(0, 2, shape)
        usual_limit = 256 if dtype is DType.uint8 else 8
        style_limit = np.iinfo(dtype.numpy).max + 1 if self._is_varied else 2
        return self.rng.integers(0, min(index_limit or usual_limit, style_limit), shape)
