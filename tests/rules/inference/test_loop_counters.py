"""Reading what each iteration adds to a loop's variable."""

import functools

import pytest
import tensorflow as tf

from dtx.rules.inference.loops import step_of
from tests.support.harness import N, analyze, build


def repeated(count, change):
    return lambda number: functools.reduce(lambda each, _: change(each), range(count), number)


@pytest.mark.parametrize(
    ("advance", "step"),
    [
        (lambda number: 1 + number, 1),
        (lambda number: number - 3 + 1, -2),
        (lambda number: 3 - number, 0),
        (repeated(1100, lambda number: number + 1), 1100),
        (repeated(60, lambda number: number + number), 0),
    ],
)
def test_the_step_is_the_sum_of_the_constants(advance, step):
    def function(start):
        return tf.while_loop(lambda number: number < 9, lambda number: [advance(number)], [start])

    (loop,) = (node for node in analyze(*build(function, [N()])).model.nodes if node.is_loop)
    assert step_of(loop.regions[1], len(loop.inputs) - 1) == step
