"""Validation compares what is random, tries awkward sizes, and never passes on nothing."""

import re

import pytest
import tensorflow as tf

from dtx import validate
from dtx.errors import ValidationError
from dtx.tf.ops.random_ops import REPEATABLE_OPS, STAND_IN
from dtx.validation.random_ops import STATELESS_EQUIVALENTS
from tests.support import dtx as command
from tests.support.runtime import edit_linked, expand, export, report_of
from tests.validation.test_validate import ROWS, S, break_device_3, checked, failure

raw = tf.raw_ops


def in_a_loop(x):
    return tf.while_loop(
        lambda y: True, lambda y: [y + tf.random.normal(tf.shape(y))], [x], maximum_iterations=3
    )[0]


DRAWS = {
    "RandomUniform": lambda x: tf.nn.dropout(x, 0.5),
    "RandomUniformInt": lambda x: (
        x + tf.cast(tf.random.uniform(tf.shape(x), 0, 9, tf.int32), x.dtype)
    ),
    "RandomStandardNormal": in_a_loop,
    "TruncatedNormal": lambda x: x + tf.random.truncated_normal(tf.shape(x)),
    "ParameterizedTruncatedNormal": lambda x: (
        x
        + raw.ParameterizedTruncatedNormal(
            shape=[1, 5], means=0.0, stdevs=1.0, minvals=-1.0, maxvals=2.0
        )
    ),
    "Multinomial": lambda x: tf.cast(tf.random.categorical(x * 9, 40), x.dtype),
    "RandomShuffle": tf.random.shuffle,
    "RandomGamma": lambda x: x * tf.random.gamma([1], tf.ones(5)),
    "RandomPoissonV2": lambda x: x * tf.random.poisson([1], tf.fill([5], 9.0)),
}


def test_every_repeatable_op_has_a_stateless_equivalent_and_a_test():
    assert set(REPEATABLE_OPS) == set(STATELESS_EQUIVALENTS) == set(DRAWS)


@pytest.mark.slow
@pytest.mark.parametrize("op", DRAWS)
def test_a_fault_shows_behind_a_random_op(op, tmp_path):
    model = export(tmp_path / "m", lambda _, x: {"y": DRAWS[op](tf.tanh(x, "squash"))}, ROWS)
    result = checked(model, mesh="data=4")
    assert result["passed"] and not result["not_compared"]
    edit_linked(tmp_path / "out", break_device_3)
    assert failure(tmp_path / "out")["first_divergence"]["tensor"] == "squash"


def test_random_ops_are_split_as_their_tensor_is(tmp_path):
    def flat(_, x):
        return {"y": tf.nn.dropout(tf.reshape(x, [-1, 6]), 0.5)}

    spec = {
        "mesh": {"a": 2, "b": 2, "c": 2},
        "inputs": {"x": ["a", "b", {"axes": "c", "groups": 3}]},
    }
    assert not checked(export(tmp_path / "m", flat, {"x": ([None, None, 6], "float32")}), spec)[
        "not_compared"
    ]


def test_replicas_that_draw_different_numbers_are_caught(tmp_path):
    model = export(tmp_path / "m", lambda _, x: {"y": tf.nn.dropout(x, 0.5)}, ROWS)
    out = expand(model, tmp_path / "out", {"mesh": {"data": 2}, "inputs": {"x": "replicated"}})

    def edit(node):
        if STAND_IN in node.attr and node.name.startswith("device_1/"):
            node.op = "StatelessRandomNormal"

    edit_linked(out, edit)
    assert failure(out)["first_divergence"]["device"] == 1


def rejection_sampled(x):
    return x + tf.while_loop(lambda u: u > 0.01, lambda _: [tf.random.uniform([])], [1.0])[0]


def test_a_run_that_compared_nothing_is_no_pass(tmp_path):
    with pytest.raises(ValidationError, match=r"is not validated.*nothing could be compared: y\."):
        checked(export(tmp_path / "m", lambda _, x: {"y": rejection_sampled(x)}, ROWS))
    assert not report_of(tmp_path / "out")["validation"]["passed"]


def test_an_output_that_cannot_be_compared_is_named(tmp_path, capsys):
    result = checked(
        export(
            tmp_path / "m",
            lambda _, x: {"y": rejection_sampled(x), "z": tf.nn.dropout(x, 0.5)},
            ROWS,
        )
    )
    assert result["passed"] and [each["name"] for each in result["not_compared"]] == ["y"]
    status, said, _ = command(capsys, "validate", tmp_path / "out")
    assert status == 0 and re.search(
        r"(?s) y +- +\S+ +partly\n.*passed on .*, with 1 result not compared\.", said
    )


def test_a_fault_that_only_an_empty_batch_shows(tmp_path):
    model = export(
        tmp_path / "m",
        lambda _, x: {"y": tf.math.divide_no_nan(1.0, tf.reduce_sum(x * x, 0))},
        ROWS,
    )
    out = expand(model, tmp_path / "out", mesh="data=4")

    def edit(node):
        node.op = "RealDiv" if node.op == "DivNoNan" else node.op

    edit_linked(out, edit)
    assert "on x=0,5" in failure(out)["first_divergence"]["message"]


def test_sizes_that_the_original_refuses_are_left_out(tmp_path):
    model = export(tmp_path / "m", lambda _, x: {"y": x[2]}, {"x": ([None, None], "float32")})
    tried = validate(expand(model, tmp_path / "out", mesh="data=4"))["signatures"][S]["other_sizes"]
    assert tried == ["x=9,32", "x=3,32", "x=8,33", "x=8,3", "x=8,1", "x=8,0"]


def test_a_failed_assertion_shows_its_message(tmp_path):
    def picky(_, x):
        tf.debugging.assert_greater(x, 100.0, "prices must be high")
        return {"y": x}

    with pytest.raises(Exception, match="prices must be high") as error:
        checked(export(tmp_path / "m", picky, ROWS))
    assert "most recent call" not in str(error.value)


def test_a_loop_that_would_never_end_on_nothing_is_not_given_it(tmp_path):
    def doubled(_, x):
        return {"y": tf.while_loop(lambda y: tf.reduce_sum(y * y) < 100, lambda y: [y * 2], [x])[0]}

    assert checked(export(tmp_path / "m", doubled, ROWS))["signatures"][S]["other_sizes"] == [
        "x=10,5",
        "x=2,5",
    ]


def test_a_scalar_may_be_shuffled(tmp_path):
    assert checked(
        export(tmp_path / "m", lambda _, x: {"y": tf.random.shuffle(tf.reduce_sum(x))}, ROWS)
    )["passed"]
