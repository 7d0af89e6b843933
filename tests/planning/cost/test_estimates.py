"""Sizes and counts are derived from the graph, given in the spec, or listed as guesses."""

import pytest
import tensorflow as tf
import yaml

from dtx.errors import SpecError
from dtx.report.building import build_report
from tests.support.harness import Bench, F, N

SPLIT = {"a0": "replicated", "a1": [None, "x"]}
WEIGHTS = [F(6, 64), F(64, 64)]
GROWING = (tf.TensorShape([]), tf.TensorShape([None, 64]))


def layer(x, w):
    """One all-reduce of as many rows as `x` has."""
    return tf.tanh(tf.matmul(x @ w, w, transpose_b=True) / 64)


def loop(test, x, w, first=0, step=1):
    return tf.while_loop(test, lambda at, x: (at + step, layer(x, w)), (first, x))[1]


def growing(x, w):
    return tf.while_loop(
        lambda at, _: at < 4,
        lambda at, y: (at + 1, tf.concat([layer(y, w), x], 0)),
        (0, x),
        GROWING,
    )[1]


def until_long(x, w):
    def body(at, y):
        return at, tf.concat([layer(y, w), x[:1]], 0)

    return tf.while_loop(lambda _, y: tf.shape(y)[0] < 11, body, (0, x), GROWING)[1]


def prefixes(x, w):
    def body(at, total):
        return at + 1, total + tf.reduce_max(layer(x[: at + 1], w), 0)

    return tf.while_loop(lambda at, _: at < 6, body, (0, x[0]))[1]


def triangle(x, w):
    return tf.while_loop(
        lambda i, _: i < 5, lambda i, y: (i + 1, loop(lambda j, _: j < i, y, w)), (0, x)
    )[1]


def alternating(x, w):
    def body(at, total):
        return at + 1, total + tf.reduce_max(layer(x[: 1 + 5 * (at % 2)], w), 0)

    return tf.while_loop(lambda at, _: at < 9, body, (0, x[0]))[1]


def by_inner_counter(x, w, _):
    def body(at, total, x):
        return (
            at + 1,
            tf.while_loop(lambda j, _: j <= at, lambda j, n: (j + 1, n + 1), (0, total))[1],
            layer(x, w),
        )

    return tf.while_loop(lambda _, total, x: total < 20, body, (0, 0, x))[2]


def positive_rows(x, w):
    return layer(tf.boolean_mask(x, x[:, 0] > 0), w)


def branching(x, w):
    return tf.cond(tf.reduce_sum(x * x) < 0, lambda: layer(x, w), lambda: -x)


def figures(bench, **sections):
    return build_report(bench.plan({"x": 2}, inputs=SPLIT, **sections)).signatures[
        "serving_default"
    ]


def assert_bytes_are_those_moved(bench, **sections):
    outcome = bench.run({"x": 2}, inputs=SPLIT, **sections)
    plan = build_report(outcome.plan).signatures["serving_default"]
    assert plan.guesses == []
    assert 0 <= outcome.moved - plan.communication_bytes < 32  # Loops' predicates are not counted.


@pytest.mark.parametrize(
    "function",
    [
        growing,
        until_long,
        prefixes,
        triangle,
        alternating,
        lambda x, w: loop(lambda at, _: at >= 2, x, w, first=tf.shape(x)[0], step=-2),
        lambda x, w: layer(x * tf.range(tf.cast(tf.shape(x)[0], tf.float32))[:, None], w),
    ],
)
def test_what_follows_from_the_graph_is_no_guess(function):
    assert_bytes_are_those_moved(Bench(function, WEIGHTS, dynamic=(6,)))


def test_memory_counts_what_grows_at_its_largest():
    sizes = [each.bytes for each in figures(Bench(growing, WEIGHTS)).largest_at_peak]
    assert 5 * 6 * 64 * 4 in sizes


def test_a_list_counts_the_items_that_a_loop_pushes():
    def gradient(x, w):
        return tf.gradients(loop(lambda at, _: at < 50, x, w), x)

    plan = figures(Bench(gradient, WEIGHTS))
    assert plan.guesses == [] and plan.largest_at_peak[0].bytes == 50 * 6 * 64 * 4


@pytest.mark.parametrize(
    ("function", "line", "real"),
    [
        (lambda x, w, n: loop(lambda at, _: at < n, x, w), "while: 1", 5),
        (lambda x, w, n: loop(lambda at, _: (at < 40) & (at < n), x, w), "while: 40", 5),
        (by_inner_counter, "while: 1", 6),
        (lambda x, w, n: layer(x[:n], w) + layer(x[:2][:n], w)[0], "a2: 8", 5),
        (lambda x, w, n: layer(tf.cond(n > 0, lambda: x[:2], lambda: x), w), None, {"then": 1}),
        (lambda x, w, n: branching(x, w), "cond: {then: 1, else: 0}", {"else": 1}),
    ],
)
def test_a_guess_names_the_line_that_replaces_it(function, line, real):
    bench = Bench(function, [*WEIGHTS, N(low=5, high=6)])
    (guess,) = (plan := figures(bench)).guesses
    assert (guess.section, guess.line) == (
        "assume",
        line or guess.line,
    ) and "traffic" in guess.affects
    assert all(each.guessed for each in plan.collectives)
    given = figures(bench, assume=yaml.safe_load(guess.line))
    assert given.guesses == [] and (
        not line or given.communication_bytes == plan.communication_bytes
    )
    assert_bytes_are_those_moved(bench, assume={guess.name: real})


def test_the_elements_of_one_vector_are_one_guess():
    def filled(x, w, sizes):
        return layer(x, w) + tf.reduce_sum(tf.exp(tf.fill(sizes, x[0, 0])))

    bench = Bench(filled, [*WEIGHTS, N(2, low=2, high=4)])
    assert [guess.line for guess in figures(bench).guesses] == ["a2: [8, 8]"]


def test_a_size_may_be_given_at_any_tensor_that_has_it():
    bench = Bench(positive_rows, WEIGHTS)
    rows = int((bench.feed["a0"][:, 0] > 0).sum())
    assert [guess.line for guess in figures(bench).guesses] == ["boolean_mask/Where: [6, 1]"]
    assert_bytes_are_those_moved(bench, assume={"*/Where": [rows, 1]})
    assert_bytes_are_those_moved(bench, assume={"Tanh": [rows, 64]})


def test_a_given_shape_decides_the_integer_behind_it():
    def window(x, w, n):
        return layer(tf.reshape(x[:, :5, None] * w[0], [-1, 64])[n : 2 * n], w)

    assert_bytes_are_those_moved(
        Bench(window, [*WEIGHTS, N(low=5, high=6)]), assume={"Tanh": [5, None]}
    )


def test_long_arithmetic_on_integers_is_not_followed():
    def clipped(x, w, n, step):
        for _ in range(90):
            n = tf.clip_by_value(n + step, 0, 5)
        return layer(x[:n], w)

    assert {guess.what for guess in figures(Bench(clipped, [*WEIGHTS, N(), N()])).guesses} == {
        "value that decides a size"
    }


def test_a_bound_that_is_not_meant_to_be_reached_is_no_count():
    bench = Bench(
        lambda x, w, n: loop(lambda at, _: (at < tf.int32.max) & (at < n), x, w), [*WEIGHTS, N()]
    )
    assert [guess.line for guess in figures(bench).guesses] == ["while: 1"]


def test_a_cost_that_no_guess_touches_is_not_marked():
    plan = figures(Bench(lambda x, w: (layer(x, w), tf.where(x > 0)), WEIGHTS))
    assert plan.guessed == {"memory", "work"}


def test_the_graph_beats_the_spec_and_a_warning_says_so():
    plan = Bench(lambda x, w: loop(lambda at, _: at < 3, x, w), WEIGHTS).plan(
        {"x": 2}, assume={"while": 1}
    )
    report = build_report(plan)
    assert report.signatures["serving_default"].loops["while"].turns == 3
    assert "unused-assumption" in [each.code for each in report.warnings]


@pytest.mark.parametrize(
    ("assume", "fault"),
    [
        ({"whlie": 3}, "'whlie' matches no loop, list or integer"),
        ({"*/Where": [4]}, r"do not fit its shape \[\?, 1\]"),
        ({"*/Where": [4, 2]}, "do not fit its shape"),
        ({"cond": {"otherwise": 1}}, "its sides then, else"),
        ({"cond": "often"}, "is not a number"),
        ({"*/Where": [-2, 1]}, "must not be negative"),
        ({"*/Where": [10**17, 1]}, "at most 10,000,000,000"),
    ],
)
def test_faults(assume, fault):
    bench = Bench(lambda x, w: positive_rows(branching(x, w), w), WEIGHTS)
    with pytest.raises(SpecError, match=fault):
        bench.plan({"x": 2}, assume=assume)
