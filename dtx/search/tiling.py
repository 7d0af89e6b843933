"""Searches for the tiles with which a plan meets its limit on memory.

The integer program cannot price tiles, since their margins depend on whole chains of ops. So they
are added to finished layouts. Each round multiplies the tiles along one dimension, and plans that.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from dtx import bounds
from dtx.planning.plan import Plan
from dtx.search.attempts import Attempt, Setting
from dtx.spec import Tiles

_MAX_FACTOR = 8  # by which one round multiplies the tiles
_LEAST_GAIN = 0.02  # the share of the activations that more tiles must save


class _Dimension(NamedTuple):
    """A dimension that some inputs have with the same size, and along which all are tiled alike."""

    position: int
    size: int


_Counts = Mapping[_Dimension, int]


class TileSearch:
    """Adds tiles to one attempt's layouts."""

    def __init__(self, untiled: Attempt, setting: Setting) -> None:
        # Its layouts may have been found under other limits than those of its spec.
        self._untiled = Attempt.of(untiled.pins, untiled.plan)
        self._setting = setting
        self._shapes = _sample_shapes(untiled.plan)

    def with_tiles(self, tiles: tuple[Tiles, ...]) -> Attempt:
        plan = self._untiled.plan
        # The plan's spec has the pins already.
        tiled = self._setting.attempt(plan.analysis, replace(plan.spec, tiles=tiles), {})
        return replace(tiled, pins=self._untiled.pins)

    def run(self) -> Attempt:
        """The fastest attempt of the first round in which one fits, or else the smallest."""
        best = self._untiled
        counts: _Counts = {}
        dimensions = self._dimensions()
        while not best.fits and not best.excess.weights:
            factor = self._factor(best)
            # A loop also holds its results, so that a few more tiles may gain nothing.
            gains = self._round(best, counts, dimensions, factor)
            gains = gains or self._round(best, counts, dimensions, 4 * factor)
            if not gains:
                break
            dimensions = list(gains)
            counts, best = min(gains.values(), key=lambda gain: _preference(gain[1]))
        return best

    def _round(
        self, best: Attempt, counts: _Counts, dimensions: list[_Dimension], factor: int
    ) -> dict[_Dimension, tuple[_Counts, Attempt]]:
        """Tries more tiles along each dimension, and returns the attempts that save memory."""
        gains: dict[_Dimension, tuple[_Counts, Attempt]] = {}
        for dimension in dimensions:
            more = {**counts, dimension: min(counts.get(dimension, 1) * factor, dimension.size)}
            if more == counts or math.prod(more.values()) > bounds.MAX_TILES:
                continue
            if self._setting.deadline.has_passed():
                break
            attempt = self.with_tiles(self._entries(more))
            saves = _activations(attempt.plan) < (1 - _LEAST_GAIN) * _activations(best.plan)
            if attempt.fits or saves:
                gains[dimension] = (more, attempt)
        return gains

    def _factor(self, attempt: Attempt) -> int:
        """A power of two. Memory falls at most by that, so it does not overshoot by much."""
        activations = _activations(attempt.plan)
        room = max(activations - attempt.excess.memory, 1)
        needed = 2 ** math.ceil(math.log2(max(activations / room, 2)))
        return int(min(needed, _MAX_FACTOR))

    def _dimensions(self) -> list[_Dimension]:
        """The dimensions of each signature's largest inputs."""
        found: dict[_Dimension, None] = {}
        for signature in self._untiled.plan.signatures:
            keys = [key for key in signature.function.inputs if key in self._shapes]
            largest = max((math.prod(self._shapes[key]) for key in keys), default=0)
            for key in keys:
                if math.prod(self._shapes[key]) == largest:
                    found |= dict.fromkeys(map(_Dimension._make, enumerate(self._shapes[key])))
        return [dimension for dimension in found if dimension.size > 1]

    def _entries(self, counts: _Counts) -> tuple[Tiles, ...]:
        entries = []
        for key, shape in self._shapes.items():
            of_input = tuple(counts.get(_Dimension(*pair), 1) for pair in enumerate(shape))
            if math.prod(of_input) > 1:
                entries.append(Tiles(key, of_input, line=0))
        return tuple(entries)


def _sample_shapes(plan: Plan) -> dict[str, tuple[int, ...]]:
    """The dense inputs' shapes by key, without a key whose rank differs between signatures."""
    shapes: dict[str, tuple[int, ...]] = {}
    ranks: dict[str, set[int | None]] = {}
    for signature in plan.signatures:
        function = signature.function
        for key, value in function.inputs.items():
            is_dense = value in function.dense_inputs
            ranks.setdefault(key, set()).add(value.rank if is_dense else None)
            shapes.setdefault(key, tuple(signature.cost_model.shape(value.dims)))
    return {key: shape for key, shape in shapes.items() if ranks[key] == {len(shape)}}


def _activations(plan: Plan) -> int:
    return int(plan.beside_weights().max())


def _preference(attempt: Attempt) -> tuple[bool, float]:
    """The fastest that fits comes first. Of the others, twice the time must halve the memory."""
    if attempt.fits:
        return False, attempt.seconds
    return True, attempt.seconds * _activations(attempt.plan)
