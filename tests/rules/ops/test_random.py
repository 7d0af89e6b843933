"""Seeded random ops give the original's numbers on every call, or the plan has a warning."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import dtx
from dtx.errors import ValidationError
from dtx.planning.plan import make_plan
from dtx.spec import read_spec
from tests.support.answers import Expanded, ramp
from tests.support.harness import assert_close, held_to, running, session_of
from tests.support.runtime import edit_linked, expand, export, export_trainer, report_of
from tests.support.v1_exports import SERVE, export_v1, served

v1 = tf.compat.v1
ROWS = {"x": ([None, 4], "float32")}
FEEDS = [(np.sin(ramp(rows, 4)),) for rows in (6, 6, 1, 0, 7)]


def layers(x):
    for at in range(3):
        x = tf.nn.dropout(x @ tf.constant(np.cos(ramp(4, 4) + at), name=f"w{at}"), 0.3, seed=at + 1)
    return x


def noise(x):
    shape = tf.shape(x)
    integers = tf.cast(tf.random.uniform(shape, 0, 9, tf.int32, seed=2), x.dtype)
    return x + tf.random.normal(shape, seed=1) + integers + tf.random.truncated_normal([4], seed=3)


def choices(x):
    return tf.random.shuffle(x, seed=1) + tf.cast(tf.random.categorical(x, 4, seed=2), x.dtype)


def loop(x, overlap=1):
    def step(y):
        return [y / 2 + tf.random.uniform([4], seed=1)]

    return tf.while_loop(
        lambda _: True, step, [x], maximum_iterations=3, parallel_iterations=overlap
    )[0]


def branch(x):
    return tf.cond(tf.shape(x)[0] > 1, lambda: tf.nn.dropout(x, 0.5, seed=1), lambda: x)


def of_a_count(x):
    return tf.reduce_sum(tf.nn.dropout(tf.boolean_mask(x, x[:, 0] > 0), 0.5, seed=1), 0)


def flattened(x):
    return tf.reshape(tf.nn.dropout(tf.reshape(x, [-1]), 0.5, seed=1), [-1, 4])


SPECS = {
    "rows": {"mesh": {"x": 3, "y": 2}, "inputs": {"a0": ["x", None]}},
    "both dimensions": {"mesh": {"x": 2, "y": 2}, "inputs": {"a0": ["x", "y"]}},
    "stages": {"mesh": {"stage": 2, "x": 2}, "stages": {"axis": "stage", "micro_batches": 2}},
}


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("function", [layers, noise, choices, loop, branch, of_a_count, flattened])
def test_the_numbers_are_the_originals(function, spec):
    expanded = Expanded(function, "x,-", FEEDS)
    plan = make_plan(expanded.analysis, read_spec(SPECS[spec]))
    with session_of(expanded.graph_def, 1) as original, running(plan) as call:
        for feed in expanded.feeds:
            want = original.run("y:0", {"a0:0": feed["a0"]})
            for got, expected in held_to(plan, "y", want, *call(feed)[:2]):
                assert_close(got, expected, want)


@pytest.mark.parametrize(
    ("spec", "numbers"),
    [
        ({"mesh": {"x": 4}}, 3 * 24),
        ({"mesh": {"x": 2, "y": 2}, "inputs": {"a0": ["x", None]}}, 3 * 3 * 16),
        ({"mesh": {"stage": 3}, "stages": {"axis": "stage", "micro_batches": 2}}, 2 * 32),
    ],
)
def test_a_device_is_sent_only_its_block_and_a_stage_draws_its_own(spec, numbers):
    expanded = Expanded(layers, "x,-", [(ramp(8, 4),)])
    plan = make_plan(expanded.analysis, read_spec(spec))
    with running(plan) as call:
        assert call(expanded.feeds[0])[2] == plan.signatures[0].costs.communication == 4 * numbers


def test_replicas_agree_in_concurrent_calls():
    expanded = Expanded(noise, "-,-", [(ramp(2, 4),)], "x=3")
    with running(expanded.plan) as call, ThreadPoolExecutor(6) as pool:
        for _, blocks, _ in pool.map(lambda _: call(expanded.feeds[0], trace=False), range(100)):
            assert len({block.tobytes() for block in blocks.values()}) == 1


def test_replicas_of_unseeded_fractional_pooling_agree():
    def pooled(x):
        return tf.nn.fractional_max_pool(x, [1, 1.4, 1.4, 1])[0]

    expanded = Expanded(pooled, "-,-,-,-", [(ramp(1, 30, 30, 1),)], "x=3")
    with running(expanded.plan) as call:
        assert len({block.tobytes() for block in call(expanded.feeds[0])[1].values()}) == 1


def called_twice(x, **options):
    drop = tf.function(lambda y: tf.nn.dropout(y, 0.5, seed=1), autograph=False, **options)
    return drop(drop(x) + 1)


def chained(x):
    """Each iteration's draw needs the last one's, for its shape."""
    return tf.while_loop(
        lambda _: True, lambda y: [tf.nn.dropout(y + 1, 0.5, seed=1)], [x], maximum_iterations=3
    )[0]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (called_twice, None),
        (chained, None),
        (loop, None),
        (lambda x: loop(x, overlap=10), "parallel_iterations=1"),
        (lambda x: called_twice(x, jit_compile=True), "XLA ignores the seeds"),
        (lambda x: called_twice(x, experimental_attributes={"_noinline": True}), "one stream"),
    ],
)
def test_the_plan_says_where_the_numbers_may_differ_and_validation_passes(
    function, reason, tmp_path
):
    model = export(tmp_path / "m", lambda _, x: {"y": function(x)}, ROWS)
    dtx.expand(model, tmp_path / "out", mesh="data=2")
    report = report_of(tmp_path / "out")
    messages = [each["message"] for each in report["warnings"] if each["code"] == "seeded-random"]
    assert [reason in message for message in messages] == ([True] if reason else [])
    assert report["validation"]["passed"] and not report["validation"]["not_compared"]


def test_signatures_of_a_tf1_graph_share_a_stream(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 4])
        signature = v1.saved_model.predict_signature_def(
            {"x": x}, {"y": tf.nn.dropout(x, 0.5, seed=1)}
        )
        builder = v1.saved_model.Builder(str(tmp_path / "m"))
        builder.add_meta_graph_and_variables(
            session, ["serve"], {"one": signature, "other": signature}
        )
        builder.save()
    warnings = report_of(expand(tmp_path / "m", tmp_path / "out", mesh="data=2"))["warnings"]
    assert [
        "one stream" in each["message"] for each in warnings if each["code"] == "seeded-random"
    ] == [True]


def in_nested_calls(x):
    return tf.function(lambda: called_twice(x), autograph=False)()


def in_a_kept_call(x):
    drop = tf.function(tf.nn.dropout, autograph=False, experimental_attributes={"_noinline": True})
    return drop(x, 0.5, seed=1)


@pytest.mark.parametrize(
    ("function", "is_tf1", "restarts"),
    [
        (in_nested_calls, True, True),
        (in_a_kept_call, False, True),
        (in_nested_calls, False, False),
        (chained, True, False),
    ],
)
def test_the_plan_says_where_other_fetches_restart_a_stream(function, is_tf1, restarts, tmp_path):
    def outputs(x):
        return {"y": (y := function(x)) + 1, "z": -y}

    def build():
        return {"x": (x := v1.placeholder(tf.float32, [None, 4]))}, outputs(x)

    def last_answers(*choices):
        with served(model) as original, served(tmp_path / "out") as expanded:
            feed = {"x": ramp(16, 4)}
            return [
                [each.call(SERVE, feed, only) for only in choices][-1]["y"]
                for each in (original, expanded)
            ]

    model = (
        export_v1(tmp_path, build, True)
        if is_tf1
        else export(tmp_path / "m", lambda _, x: outputs(x), ROWS)
    )
    warnings = dtx.expand(model, tmp_path / "out", mesh="data=2")["warnings"]
    messages = [each["message"] for each in warnings if each["code"] == "seeded-random"]
    assert ["same outputs" in message for message in messages] == [True] * restarts
    assert np.array_equal(*last_answers(["y"], ["y"]))
    assert np.array_equal(*last_answers(["y"], ["y", "z"])) != restarts


def reseed(node):
    if "seed2" in node.attr:
        node.attr["seed2"].i += 1


def sampled(_, x):
    classes = tf.zeros([1, 1], tf.int64)
    return {
        "y": x
        + tf.cast(tf.random.uniform_candidate_sampler(classes, 1, 4, False, 99, seed=1)[0], x.dtype)
    }


@pytest.mark.parametrize("kind", ["dropout", "sampler", "training"])
def test_validation_holds_seeded_ops_to_the_originals_numbers(kind, tmp_path):
    if kind == "training":
        model = export_trainer(tmp_path / "m", dropout=0.5, seed=1)
    else:
        model = export(
            tmp_path / "m", sampled if kind == "sampler" else lambda _, x: {"y": noise(x)}, ROWS
        )
    out = expand(model, tmp_path / "out", mesh="data=2")
    result = dtx.validate(out)
    assert result["passed"] and not result["not_compared"]
    edit_linked(out, reseed)
    with pytest.raises(ValidationError, match="does not match"):
        dtx.validate(out)
