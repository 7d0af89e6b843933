"""The inputs to try on one signature, from the likeliest to be accepted to the least."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.analysis.analysis import Analysis
from dtx.analysis.indices import index_limits
from dtx.analysis.shapes.ranks import possible_ranks
from dtx.errors import InputError
from dtx.ir import DType, dims
from dtx.output.folder import Folder, NamedSignature
from dtx.planning.request import Request
from dtx.planning.resolve.samples import BATCH, choose_samples
from dtx.runtime.arrays import Arrays
from dtx.runtime.inputs import as_batch, as_inputs
from dtx.validation.inputs.composites import Composite, find_composites
from dtx.validation.inputs.encodings import Encoder
from dtx.validation.inputs.random_source import RandomSource, Style
from dtx.validation.inputs.warmup import WARMUP, Warmup

Shapes = Mapping[str, tuple[int, ...]]
Calls = Iterator[Arrays]  # of one kind; if the first is accepted, the next is likely to be
Attempt = list[Calls]  # in several styles

_RANKS = (2, 1, 4, 3, 0, 5)  # the commonest first
_LENGTHS = (224, 256, 299, 1, 16_000)  # for ops that do not say what they take
_MOST_ELEMENTS = 1 << 24
_MOST_WIDTHS = 8


@dataclass(frozen=True)
class Original:
    """What all signatures take from the original model."""

    path: Path
    meta_graph: Any
    words: Sequence[bytes]
    warmups: Sequence[Warmup]


class Maker:
    def __init__(self, folder: Folder, signature: NamedSignature, original: Original) -> None:
        self._folder, self._signature, self._original = folder, signature, original
        self._rng = np.random.default_rng(
            0xD7C5A3
        )  # not a seed that the user's own inputs may come from
        self._composites = find_composites(original.meta_graph, signature.name, signature.inputs)

    @property
    def parts(self) -> set[str]:
        """The inputs that make up sparse and ragged ones, in the latest attempt."""
        return {key for composite in self._composites for key in composite.keys}

    def attempts(self) -> Iterator[Attempt]:
        tried: list[Shapes] = []
        for shapes in self._shapes():
            tried.append(shapes)
            yield self.in_shapes(shapes)
        for shapes in tried[:1]:
            yield [self._with_defaults(calls) for calls in self.in_shapes(shapes)]
            if any(
                each.is_sparse for each in self._composites
            ):  # It may be multiplied with a weight.
                sizes = (
                    size
                    for each in self._folder.variables.values()
                    for size in (each.shape or ())[:1]
                )
                yield from (
                    self.in_shapes(shapes, width)
                    for width in [*dict.fromkeys(sizes)][:_MOST_WIDTHS]
                )
            if self._composites and self._original.meta_graph.HasField(
                "object_graph_def"
            ):  # Their names misled.
                self._composites = []
                yield self.in_shapes(shapes)
            for batch, length in itertools.product((None, 1), (None, *_LENGTHS)):
                resized = self._resized(shapes, batch, length)
                is_new = resized not in tried or (length and self._decodes)
                if is_new and all(math.prod(shape) <= _MOST_ELEMENTS for shape in resized.values()):
                    tried.append(resized)
                    yield self.in_shapes(resized, length)

    def attempts_like(self, inputs: Arrays) -> Iterator[Attempt]:
        """In the shapes of a call that is known to be accepted; first with a batch that reaches every device."""
        shapes = {key: array.shape for key, array in inputs.items()}
        batched = (
            each for each in self._signature.inputs.values() if each.shape and each.shape[0] is None
        )
        batch = next((each.sample_shape[0] for each in batched if each.sample_shape), None)
        yield from map(self.in_shapes, (self._resized(shapes, batch, None), shapes))

    def in_shapes(self, shapes: Shapes, length: int | None = None) -> Attempt:
        return [
            self._calls(shapes, self._random_source(style, length), self._composites)
            for style in Style
        ]

    def _random_source(self, style: Style, length: int | None = None) -> RandomSource:
        return RandomSource(self._rng, self._original.words, style, length)

    def warmups(self) -> Calls:
        for name, given in self._original.warmups:
            with contextlib.suppress(InputError):
                if name == self._signature.name:
                    yield fitted_warmup(given, self._signature, self._folder)

    def _with_defaults(self, calls: Calls) -> Calls:
        defaults = self._folder.defaults(self._signature.name)
        return (call | defaults for call in calls) if defaults else iter(())

    def _calls(self, shapes: Shapes, rng: RandomSource, composites: Sequence[Composite]) -> Calls:
        inputs, values = self._signature.inputs, functools.partial(self._values, rng)
        rows = next(
            (shape[0] for key, shape in shapes.items() if shape and key not in self.parts), BATCH
        )
        while True:
            made = {
                key: part
                for each in composites
                for key, part in each.make(inputs, rows, rng, values).items()
            }
            yield {key: made[key] if key in made else values(key, shapes[key]) for key in inputs}

    def _values(self, rng: RandomSource, key: str, shape: tuple[int, ...]) -> NDArray[Any]:
        described = self._signature.inputs[key]
        if described.dtype is DType.string and self._decodes and self._analysis:
            value = self._analysis.model.functions[0].inputs[key]
            return self._encoder.elements(value, math.prod(shape), rng).reshape(shape)
        if "mask" in key.lower() and shape and described.dtype is not DType.string:
            return rng.mask(described.dtype, shape)
        return rng.array(described.dtype, shape, described.index_limit)

    @functools.cached_property
    def _decodes(self) -> bool:
        has_strings = any(each.dtype is DType.string for each in self._signature.inputs.values())
        if not has_strings or self._analysis is None:
            return False
        return any(map(self._encoder.decoders_of, self._analysis.model.functions[0].graph.args))

    @functools.cached_property
    def _encoder(self) -> Encoder:
        assert self._analysis is not None
        return Encoder(self._analysis.model.functions[0].graph, index_limits(self._analysis))

    @functools.cached_property
    def _analysis(self) -> Analysis | None:
        return self._analyzed({})

    def _analyzed(self, ranks: Mapping[str, int]) -> Analysis | None:
        """None if the model cannot run on inputs of these ranks."""
        shapes = {
            key: each.shape
            for key, each in self._signature.inputs.items()
            if each.shape is not None
        }
        shapes |= {key: [None] * rank for key, rank in ranks.items()}
        source = self._folder.source
        request = Request(
            self._original.path,
            None,
            None,
            [self._signature.name],
            shapes,
            (),
            source.fetch,
            source.tags,
        )
        try:
            return request.analyze(request.read_spec())
        except InputError:
            return None

    def _shapes(self) -> Iterator[Shapes]:
        """The report's samples. For inputs of unknown rank, those that planning would choose at each likely one."""
        stated = {key: each.sample_shape for key, each in self._signature.inputs.items()}
        if not (keys := [key for key, shape in stated.items() if shape is None]):
            yield {key: tuple(shape or ()) for key, shape in stated.items()}
        for ranks in self._ranks(keys) if keys else ():
            if analysis := self._analyzed(dict(zip(keys, ranks, strict=True))):
                (function,) = analysis.model.functions
                sample = choose_samples(function, {}, {}, self._folder.mesh)[0]
                yield {
                    key: tuple(dims.evaluate(s, sample) for s in v.dims)
                    for key, v in function.inputs.items()
                }

    def _ranks(self, keys: list[str]) -> list[tuple[int, ...]]:
        """All alike, or else one beside scalars, as an image is beside a dropout rate."""
        if self._analysis is None:
            return []
        (function,) = self._analysis.model.functions
        possible = [possible_ranks(function.graph, function.inputs[key]) for key in keys]
        options = [[rank for rank in _RANKS if rank in each] or [0] for each in possible]
        wishes = [[rank] * len(keys) for rank in _RANKS]
        wishes += [[rank * (other == key) for other in keys] for rank in _RANKS for key in keys]
        nearest = (
            [r if r in each else each[0] for r, each in zip(wish, options, strict=True)]
            for wish in wishes
        )
        return list(dict.fromkeys(map(tuple, nearest)))

    def _resized(self, shapes: Shapes, batch: int | None, length: int | None) -> Shapes:
        def size(key: str, dim: int) -> int:
            stated = self._signature.inputs[key].shape
            is_length = dim or (
                len(shapes) == len(shapes[key]) == 1 and not self._decodes
            )  # as of a lone waveform
            return (
                (stated and stated[dim])
                or (is_length and length)
                or (not dim and batch)
                or shapes[key][dim]
            )

        return {
            key: tuple(size(key, dim) for dim in range(len(shape))) for key, shape in shapes.items()
        }


def fitted_warmup(given: Arrays | list[bytes], signature: NamedSignature, folder: Folder) -> Arrays:
    arrays = as_batch(given, signature, WARMUP) if isinstance(given, list) else given
    inputs = signature.inputs_by_any_key
    for key, array in arrays.items():  # A server converts nothing, and ignores nothing.
        if key not in inputs or array.dtype != inputs[key].dtype.numpy:
            raise InputError(
                f"{WARMUP} gives {key} as {array.dtype}, which {signature.name} does not take"
            )
    return as_inputs(arrays, signature, WARMUP, lambda: folder.defaults(signature.name))
