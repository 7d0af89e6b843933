"""Sparse and ragged inputs, whose parts must fit one another."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtx.ir import INDICES, PartialShape
from dtx.report.document import Input
from dtx.runtime.arrays import Arrays
from dtx.tf.signatures import components_of, stated_shape
from dtx.validation.inputs.random_source import RandomSource, Style

_WIDTH = 8  # of a sparse tensor that states none

Values = Callable[[str, tuple[int, ...]], NDArray[Any]]  # makes up an input in this shape


class Composite(NamedTuple):
    keys: list[
        str
    ]  # indices, values and dense shape; or values, and row splits from the outermost in
    is_sparse: bool
    shape: PartialShape  # of a sparse one as a whole

    def make(
        self, inputs: Mapping[str, Input], rows: int, rng: RandomSource, values: Values
    ) -> Arrays:
        parts = (
            self._sparse(inputs, rows, rng, values)
            if self.is_sparse
            else self._ragged(inputs, rows, rng, values)
        )
        return {
            key: np.asarray(part, inputs[key].dtype.numpy)
            for key, part in zip(self.keys, parts, strict=True)
        }

    def _sparse(
        self, inputs: Mapping[str, Input], rows: int, rng: RandomSource, values: Values
    ) -> list[Any]:
        stated = self.shape or [None] * ((inputs[self.keys[2]].shape or [None])[0] or 2)
        width = rng.length or (_WIDTH if rng.style is Style.VARIED else 1)
        shape = [
            size if size is not None else width if dim else rows for dim, size in enumerate(stated)
        ]
        places = [
            [row, *rng.rng.integers(0, shape[1:])]
            for row in range(shape[0])
            for _ in range(rng.list_length())
        ]
        indices = np.unique(
            np.reshape(places, (-1, len(shape))), axis=0
        )  # in the order that kernels expect
        return [indices, values(self.keys[1], (len(indices),)), shape]

    def _ragged(
        self, inputs: Mapping[str, Input], rows: int, rng: RandomSource, values: Values
    ) -> list[Any]:
        rows, splits = ((inputs[self.keys[1]].shape or [None])[0] or rows + 1) - 1, []
        for _ in self.keys[1:]:
            splits.append(np.cumsum([0, *(rng.list_length() for _ in range(rows))]))
            rows = int(splits[-1][-1])
        return [
            values(self.keys[0], (rows, *(inputs[self.keys[0]].sample_shape or [])[1:])),
            *splits,
        ]


def find_composites(
    meta_graph: Any, signature: str, inputs: Mapping[str, Input]
) -> list[Composite]:
    """TF1 marks them in the signature. `tf.saved_model.save` leaves plain inputs, named as in x, x_1 and x_2."""
    infos = (
        meta_graph.signature_def[signature].inputs if signature in meta_graph.signature_def else {}
    )
    groups = [
        (list(components_of(key, infos[key])), stated_shape(infos[key])) for key in sorted(infos)
    ]
    for key in inputs if meta_graph.HasField("object_graph_def") else ():
        groups.append(
            (
                [
                    key,
                    *itertools.takewhile(
                        inputs.__contains__, (f"{key}_{n}" for n in itertools.count(1))
                    ),
                ],
                None,
            )
        )

    def holds_indices(key: str, rank: int) -> bool:
        return inputs[key].dtype in INDICES and (
            inputs[key].shape is None or len(inputs[key].shape or ()) == rank
        )

    found = []
    for keys, shape in (
        group for group in groups if len(group[0]) > 1 and all(key in inputs for key in group[0])
    ):
        if len(keys) == 3 and holds_indices(keys[0], 2) and holds_indices(keys[2], 1):
            found.append(Composite(keys, True, shape))
        elif all(holds_indices(key, 1) for key in keys[1:]):
            found.append(Composite(keys, False, None))
    return found
