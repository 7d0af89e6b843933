"""Finds and makes up sparse and ragged inputs, whose component tensors must fit one another."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtx.ir import INDICES, PartialShape
from dtx.report.document import Input
from dtx.runtime.arrays import Arrays
from dtx.tf.signatures import components_of, declared_shape
from dtx.validation.inputs.random_source import RandomSource, Style

# For a sparse tensor that does not declare them.
_SPARSE_RANK = 2
_SPARSE_WIDTH = 8

MakeArray = Callable[[str, tuple[int, ...]], NDArray[Any]]  # makes up an input, by key and shape


class Composite(NamedTuple):
    """A sparse or ragged tensor that a signature takes as several inputs."""

    # Sparse: indices, values and dense shape. Ragged: values, then row splits, outermost first.
    keys: list[str]
    is_sparse: bool
    dense_shape: PartialShape = None  # of a sparse tensor, if the model declares it

    def make(
        self, inputs: Mapping[str, Input], rows: int, source: RandomSource, make_array: MakeArray
    ) -> Arrays:
        """Make up all components. The tensor has `rows` rows, unless the model fixes that size."""
        make_components = self._make_sparse if self.is_sparse else self._make_ragged
        components = make_components(inputs, rows, source, make_array)
        return {
            key: np.asarray(component, inputs[key].dtype.numpy)
            for key, component in zip(self.keys, components, strict=True)
        }

    def _make_sparse(
        self, inputs: Mapping[str, Input], rows: int, source: RandomSource, make_array: MakeArray
    ) -> list[Any]:
        _, values_key, shape_key = self.keys
        declared = self.dense_shape
        if not declared:
            rank = _declared_length(inputs[shape_key]) or _SPARSE_RANK
            declared = (None,) * rank
        usual_width = _SPARSE_WIDTH if source.style is Style.VARIED else 1
        width = source.length or usual_width
        shape = [width if size is None else size for size in declared]
        if declared[0] is None:
            shape[0] = rows

        coordinates = []
        for row in range(shape[0]):
            for _ in range(source.list_length()):
                coordinates.append([row, *source.rng.integers(0, shape[1:])])
        # Kernels expect the indices to be sorted and distinct.
        indices = np.unique(np.reshape(coordinates, (-1, len(shape))), axis=0)
        return [indices, make_array(values_key, (len(indices),)), shape]

    def _make_ragged(
        self, inputs: Mapping[str, Input], rows: int, source: RandomSource, make_array: MakeArray
    ) -> list[Any]:
        values_key, *splits_keys = self.keys
        if outer_splits_length := _declared_length(inputs[splits_keys[0]]):
            rows = outer_splits_length - 1
        all_splits = []
        for _ in splits_keys:
            lengths = [source.list_length() for _ in range(rows)]
            all_splits.append(np.cumsum([0, *lengths]))
            rows = sum(lengths)
        item_shape = (inputs[values_key].sample_shape or [])[1:]
        return [make_array(values_key, (rows, *item_shape)), *all_splits]


def find_composites(
    meta_graph: Any, signature: str, inputs: Mapping[str, Input]
) -> list[Composite]:
    """The groups of a signature's inputs that look like sparse or ragged tensors."""

    def holds_indices(key: str, rank: int) -> bool:
        shape = inputs[key].shape
        return inputs[key].dtype in INDICES and (shape is None or len(shape) == rank)

    composites = []
    for keys, dense_shape in _input_groups(meta_graph, signature, inputs):
        if len(keys) < 2 or any(key not in inputs for key in keys):
            continue
        if len(keys) == 3 and holds_indices(keys[0], 2) and holds_indices(keys[2], 1):
            composites.append(Composite(keys, is_sparse=True, dense_shape=dense_shape))
        elif all(holds_indices(key, 1) for key in keys[1:]):
            composites.append(Composite(keys, is_sparse=False))
    return composites


def _input_groups(
    meta_graph: Any, signature: str, inputs: Mapping[str, Input]
) -> Iterator[tuple[list[str], PartialShape]]:
    """The keys of inputs that may belong together, and the shape that is declared for the group.

    TF1 marks a composite in the signature. `tf.saved_model.save` leaves only plain inputs, with
    names such as x, x_1 and x_2.
    """
    if signature in meta_graph.signature_def:
        tensor_infos = meta_graph.signature_def[signature].inputs
        for key in sorted(tensor_infos):
            yield list(components_of(key, tensor_infos[key])), declared_shape(tensor_infos[key])
    if meta_graph.HasField("object_graph_def"):
        for key in inputs:
            keys = [key]
            while f"{key}_{len(keys)}" in inputs:
                keys.append(f"{key}_{len(keys)}")
            yield keys, None


def _declared_length(described: Input) -> int | None:
    return described.shape[0] if described.shape else None
