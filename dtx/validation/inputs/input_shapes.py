"""Chooses shapes for made-up inputs, including those whose rank the model does not declare."""

import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from dtx import memory
from dtx.analysis.analysis import Analysis
from dtx.analysis.shapes.ranks import possible_ranks
from dtx.errors import InputError
from dtx.ir import dims
from dtx.output.folder import NamedSignature, OutputFolder
from dtx.planning.request import Request
from dtx.planning.resolve.samples import choose_samples
from dtx.rules import Trait, has
from dtx.validation.inputs.shrinking import Shapes, sample_of, shrunk

# With tiles, made-up inputs are shrunk until no tensor of the original has more bytes.
_LARGEST_MADE_UP = 64 << 20
# The share of the free memory that the original's largest tensor may take, where inputs have tiles.
_LARGEST_SHARE = 1 / 16
_COMMON_RANKS = (2, 1, 4, 3, 0, 5)  # the commonest first


class ShapeFinder:
    """Finds the likely shapes of one signature's inputs."""

    def __init__(self, folder: OutputFolder, signature: NamedSignature, original: Path) -> None:
        self._folder = folder
        self._signature = signature
        self._original = original

    @functools.cached_property
    def analysis(self) -> Analysis | None:
        """The analysis of the original's signature, or None if that fails. It is slow, so lazy."""
        return self._analyze({})

    def candidates(self) -> Iterator[Shapes]:
        """The sample shapes in the report. With tiles, small ones and then the largest that fit.

        If some inputs have an unknown rank, there is a candidate for each likely choice of ranks,
        with the samples that planning would choose for it.
        """
        samples = {key: described.sample_shape for key, described in self._signature.inputs.items()}
        unranked = [key for key, shape in samples.items() if shape is None]
        if not unranked:
            shapes = {key: tuple(shape or ()) for key, shape in samples.items()}
            yield (small := self._within(shapes, _LARGEST_MADE_UP))
            if (large := self.that_fit(shapes)) != small:
                yield large
            return
        for ranks in self._likely_ranks(unranked):
            analysis = self._analyze(dict(zip(unranked, ranks, strict=True)))
            if analysis is None:
                continue
            (function,) = analysis.model.functions
            sample = choose_samples(function, {}, {}, self._folder.mesh)[0]
            yield {
                key: tuple(dims.evaluate(size, sample) for size in value.dims)
                for key, value in function.inputs.items()
            }

    def that_fit(self, shapes: Shapes) -> Shapes:
        """The shapes, shrunk if only the tiled model has room for them on this machine."""
        room = min(memory.available(), memory.process_limit() or math.inf)
        return self._within(shapes, int(room * _LARGEST_SHARE))

    def mislead_a_kernel(self, shapes: Shapes) -> bool:
        """Whether an op that mishandles empty tensors would have one, as a wide window may."""
        ops = {tensor.op for tensor in self._signature.tensors.values()}
        if not any(has(op, Trait.MISHANDLES_EMPTY) for op in ops) or self.analysis is None:
            return False
        (function,) = self.analysis.model.functions
        sample = sample_of(function, shapes)
        nodes = (node for node in function.graph.walk() if has(node, Trait.MISHANDLES_EMPTY))
        tensors = (value for node in nodes for value in (*node.inputs, *node.outputs))
        return any(
            dims.evaluate(size, sample) < 1
            for size in {size for value in tensors for size in value.dims}
            if all(symbol in sample for symbol in dims.symbols([size]))
        )

    def _within(self, shapes: Shapes, largest: int) -> Shapes:
        """The shapes, shrunk if the signature has tiles and a tensor would exceed these bytes."""
        if not self._signature.tiling or self.analysis is None:
            return shapes
        (function,) = self.analysis.model.functions
        return shrunk(function, self._signature, shapes, self._folder.mesh, largest)

    def _likely_ranks(self, keys: list[str]) -> list[tuple[int, ...]]:
        """Choices of a rank for each of these inputs.

        First all have the same rank. Then all but one are scalars, as a dropout rate is beside an
        image. A rank that an input cannot have gives way to the commonest that it can.
        """
        if self.analysis is None:
            return []
        (function,) = self.analysis.model.functions
        allowed = {}
        for key in keys:
            possible = possible_ranks(function.graph, function.inputs[key])
            allowed[key] = [rank for rank in _COMMON_RANKS if rank in possible] or [0]

        patterns = [dict.fromkeys(keys, rank) for rank in _COMMON_RANKS]
        scalars = dict.fromkeys(keys, 0)
        patterns += [scalars | {key: rank} for rank in _COMMON_RANKS for key in keys]
        choices = [
            tuple(rank if rank in allowed[key] else allowed[key][0] for key, rank in ranks.items())
            for ranks in patterns
        ]
        return list(dict.fromkeys(choices))

    def _analyze(self, ranks: Mapping[str, int]) -> Analysis | None:
        """Analyse the signature with inputs of these ranks. None if it cannot run on them."""
        shapes = {
            key: described.shape
            for key, described in self._signature.inputs.items()
            if described.shape is not None
        }
        shapes |= {key: [None] * rank for key, rank in ranks.items()}
        request = Request(
            self._original,
            signatures=[self._signature.name],
            shapes=shapes,
            fetch=self._folder.source.fetch,
            tags=self._folder.source.tags,
        )
        try:
            return request.analyze(request.read_spec())
        except InputError:
            return None
