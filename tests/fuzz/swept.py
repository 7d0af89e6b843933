"""The sweep's cases as statements of varying sizes, which brings every rule into the programs."""

import contextlib
import functools
from dataclasses import replace

import numpy as np

from dtx.rules import Trait, has
from dtx.tf.graphs import all_nodes
from tests.rules.cases import elementwise, movement, state, xla
from tests.rules.ops.test_rules import CASES
from tests.support.harness import build

# A case with a reference has no kernel to compare with. The nested loop never ends on zeros.
SWEPT = {
    case.name: case for case in CASES if not case.reference and case.name != "nested control flow"
}
ELEMENTWISE = {case.name for case in elementwise.CASES}
WITH_STATE = {case.name for case in state.CASES}
_TOUCHY = ("Softmax", "Cholesky", "CumulativeLogsumexp", "MaxPool3D")
_SUMMING = ("Segment", "Scatter", "Bincount", "Grad", "Range")
EXACT = {case.name for case in movement.CASES if not any(word in case.name for word in _SUMMING)}
EXACT |= {case.name for case in xla.MOVING}


@functools.cache
def ops_of(name):
    graph = build(SWEPT[name].function, SWEPT[name].inputs)[0]
    return {node.op for node in all_nodes(graph)}


def is_touchy(case):
    """Whether TensorFlow's kernels disagree or leave garbage on NaN, infinity or tiny sizes."""
    return any(has(op, Trait.MISHANDLES_EMPTY) or op in _TOUCHY for op in ops_of(case.name))


def second_inputs(case, rng):
    """The case's inputs with some sizes changed, mostly in all of them and sometimes in one."""
    sizes = sorted({size for each in case.inputs for size in each.shape})
    share = 0 if not case.dynamic else rng.choice([0, 0.3, 0.6])

    def other(size):
        return int(
            rng.choice(
                [max(size - 1, 2), size + 1] if is_touchy(case) else [0, 1, 1, 2, 4, size + 1]
            )
        )

    changed = {size: other(size) if rng.random() < share else size for size in sizes}
    shapes = [[changed[size] for size in each.shape] for each in case.inputs]
    if share and rng.random() < 0.2 and (odd := shapes[rng.integers(len(shapes))]):
        dim = rng.integers(len(odd))
        odd[dim] = other(odd[dim])
    return [
        replace(each, shape=tuple(shape)) for each, shape in zip(case.inputs, shapes, strict=True)
    ]


def drawn(described, rng):
    with contextlib.suppress(ValueError, IndexError):  # Its maker may not take the new shape.
        if (array := described.draw(rng)).shape == described.shape:
            return array
    return np.asarray(replace(described, make=None).draw(rng))
