"""Checking a small function's answers and failures, over several calls of one expanded graph."""

import re

import numpy as np
import pytest
import tensorflow as tf

from dtx.planning.plan import make_plan
from dtx.spec import read_spec
from tests.support.harness import analyze, held_to, running, session_of

v1 = tf.compat.v1


def ramp(*shape, dtype="float32"):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


def as_array(value):
    made = np.asarray(value)
    is_plain = not isinstance(value, (np.ndarray, np.generic))
    return (
        made.astype({"f": "float32", "i": "int32"}.get(made.dtype.kind, made.dtype))
        if is_plain
        else made
    )


class Expanded:
    """`layouts` has a word for each input, such as "x,-".

    It may also have "y=" and the output's layout, or "v=" and the variable's.

    A size that differs between the feeds is dynamic.
    """

    def __init__(self, function, layouts, feeds, mesh="x=2"):
        self.feeds = [{f"a{at}": as_array(each) for at, each in enumerate(feed)} for feed in feeds]
        with tf.Graph().as_default() as graph:
            fed = []
            for key, first in self.feeds[0].items():
                sizes = zip(*(feed[key].shape for feed in self.feeds), strict=True)
                fed.append(
                    v1.placeholder(
                        first.dtype, [each[0] if len({*each}) == 1 else None for each in sizes], key
                    )
                )
            tf.identity(function(*fed), "y")
        self.graph_def, spec = graph.as_graph_def(add_shapes=True), {}
        for at, word in enumerate(layouts.split()):
            name, _, layout = word.rpartition("=")
            entries = [None if each == "-" else each for each in layout.split(",") if each != "."]
            spec.setdefault({"": "inputs", "y": "outputs"}.get(name, "variables"), {})[
                name or f"a{at}"
            ] = entries
        self.analysis = analyze(self.graph_def, ["y"])
        self.plan = make_plan(self.analysis, read_spec(spec, mesh))

    def original(self, feed):
        with session_of(self.graph_def, 1) as session:
            return np.asarray(
                session.run("y:0", {f"{key}:0": value for key, value in feed.items()})
            )

    def assert_gives(self, call, feed, want):
        joined, blocks, _ = call(feed, trace=False)
        for got, expected in held_to(self.plan, "y", want, joined, blocks):
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
            assert repr(np.asarray(got).tolist()) == repr(
                np.asarray(expected).tolist()
            )  # So NaN and -0.0 count.


def gives(function, layouts, *calls, mesh="x=2"):
    """Each call is its inputs and then the answer or the error's pattern. The original agrees."""
    expanded = Expanded(function, layouts, [call[:-1] for call in calls], mesh)
    for form in ("linked", "optimised"):
        with running(expanded.plan, form) as call:
            for feed, (*_, answer) in zip(expanded.feeds, calls, strict=True):
                if isinstance(answer, re.Pattern):
                    with pytest.raises(tf.errors.OpError):
                        expanded.original(feed)
                    with pytest.raises(tf.errors.OpError, match=answer):
                        call(feed)
                else:
                    want = expanded.original(feed)
                    np.testing.assert_array_equal(
                        want, np.asarray(answer).astype(want.dtype), strict=True
                    )
                    expanded.assert_gives(call, feed, want)
    return expanded.plan.signatures[0]
