"""Planning takes steps in proportion to a model's size, however its loops and branches nest."""

import sys

import pytest
import tensorflow as tf

import dtx
from tests.support import export


def chain(x, k, depth):
    return tf.cond(k == depth, lambda: x * 2, lambda: chain(x, k, depth - 1)) if depth else x


def loops(x, k, depth):
    def body(at, y):
        return at + 1, loops(tf.concat([y, y[:, :1]], 1), k, depth - 1)

    shapes = (tf.TensorShape([]), tf.TensorShape([None, None]))
    return tf.while_loop(lambda at, _: at < k, body, (0, x), shapes)[1] if depth else x


def calls_to_plan(model):
    count = 0

    def note(_frame, event, _argument):
        nonlocal count
        count += event == "call"

    dtx.analyze(model, mesh="data=2")  # so that no import is counted
    sys.setprofile(note)
    try:
        dtx.analyze(model, mesh="data=2")
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("nest", [chain, loops])
def test_three_times_the_depth_takes_about_three_times_the_calls(nest, tmp_path):
    inputs = {"x": [None, 4], "k": ([], tf.int32)}
    models = [export(tmp_path / str(n), lambda x, k, n=n: nest(x, k, n), inputs) for n in (5, 15)]
    shallow, deep = map(calls_to_plan, models)
    assert deep < 5 * shallow
