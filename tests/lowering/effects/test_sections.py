"""A call runs the updates that its fetched outputs need, and no others."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import dtx
from tests.support import normal
from tests.support.v1_exports import SERVE, export_v1, served, v1

X = np.arange(8, dtype="f").reshape(4, 2)


def chain(use_resource, around=lambda update: update()):
    """`first` needs `y`, and `second` needs `first`. `other` is independent of all."""

    def build():
        x = v1.placeholder(tf.float32, [None, 2])
        w, u = (v1.Variable(normal(2, 2), use_resource=use_resource, name=name) for name in "wu")
        y = tf.reduce_sum(x @ w, 0)
        with tf.control_dependencies([y]):
            first = around(
                lambda: tf.reduce_sum(v1.assign_add(w, tf.matmul(x, x, transpose_a=True)))
            )
        second = tf.reduce_sum(v1.assign(w, tf.fill([2, 2], first / 1000)))
        other = tf.reduce_sum(v1.assign_add(u, tf.transpose(x) @ tf.tanh(x)), 0)
        return {"x": x}, {"y": y, "first": first, "second": second, "other": other, "plain": x + 1}

    return build


BUILDS = {
    "resource": chain(True),
    "reference": chain(False),
    "branch": chain(True, lambda update: tf.cond(tf.constant(1) > 0, update, lambda: 0.0)),
    "loop": chain(
        True,
        lambda update: tf.while_loop(
            lambda i, _: i < 2, lambda i, _: (i + 1, update()), (0, 0.0), parallel_iterations=1
        )[1],
    ),
    "call": chain(
        True, lambda update: tf.function(lambda: (update(), tf.constant(3.0))[1], autograph=False)()
    ),
}
PLANS = {
    "batch": {"mesh": "d=2"},
    "weights": {
        "mesh": "d=2,m=2",
        "spec": {"inputs": {"x": ["d", None]}, "variables": {"*": [None, "m"]}},
    },
    "compiled": {"mesh": "d=2", "compile": "on"},
    "stages": {"stages": 2, "micro_batches": 2, "processes": 2},
    "one": {"mesh": "d=1"},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "plan"),
    [*((each, "weights") for each in BUILDS), *(("resource", each) for each in PLANS)],
)
def test_any_choice_of_outputs_gives_the_originals_answers(build, plan, tmp_path):
    model = export_v1(tmp_path, BUILDS[build])
    dtx.expand(model, tmp_path / "out", validate=False, **PLANS[plan])
    keys = ["y", "first", "second", "other", "plain"]
    choices = [
        *itertools.combinations(keys, 1),
        *itertools.combinations(keys, 2),
        keys,
        ["y", "other"],
    ]
    with served(model) as original, served(tmp_path / "out") as expanded:
        for chosen in choices:
            got, want = (each.call(SERVE, {"x": X}, only=chosen) for each in (expanded, original))
            for key in chosen:
                np.testing.assert_allclose(got[key], want[key], rtol=1e-4, err_msg=str(chosen))


def beside_a_result(around):
    """`around` runs a function of `x` with two results. Only the second needs its update."""

    def build():
        x = v1.placeholder(tf.float32, [None, 2])
        w = v1.Variable(normal(2, 2), use_resource=True, name="w")
        halved = v1.assign(u := v1.Variable(8.0, use_resource=True, name="u"), u / 2)

        def both(y):
            product = tf.tanh(y @ w)
            with tf.control_dependencies([product]):
                return product, tf.reduce_sum(
                    v1.assign_add(w, tf.matmul(y, y, transpose_a=True) * halved / 100)
                )

        y, updated = around(both, x)
        return {"x": x}, {"y": y, "updated": updated, "plain": x + 1}

    return build


def in_a_branch(both, x):
    return tf.cond(x[0, 0] < 1, lambda: both(x), lambda: (x, 0.0))


def in_a_loop(both, x):
    """If the update is fetched, `y` sees it in the next iteration."""
    return tf.while_loop(
        lambda i, *_: i < 3, lambda i, y, _: (i + 1, *both(y)), (0, x, 0.0), parallel_iterations=1
    )[1:]


REGIONS = {
    "branch": in_a_branch,
    "switch": lambda both, x: tf.switch_case(tf.size(x) // 8, [lambda: (x, 0.0), lambda: both(x)]),
    "loop": in_a_loop,
    "branch in a loop": lambda both, x: in_a_loop(lambda y: in_a_branch(both, y), x),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("region", "is_functional", "plan"),
    [
        *itertools.product(REGIONS, [False, True], ["weights"]),
        *itertools.product(["loop"], [False], PLANS),
    ],
)
def test_an_update_does_not_run_for_another_result_of_its_loop_or_branch(
    region, is_functional, plan, tmp_path
):
    model = export_v1(tmp_path, beside_a_result(REGIONS[region]), is_functional)
    options = PLANS[plan] | (
        {"spec": {"inputs": {"x": ["d", None]}, "variables": {"w": [None, "m"]}}}
        if plan == "weights"
        else {}
    )
    assert "if_fetched" not in str(
        dtx.expand(model, tmp_path / "out", **options)["signatures"][SERVE]["guesses"]
    )
    with served(model) as original, served(tmp_path / "out") as expanded:
        for chosen in (
            ["y"],
            ["y"],
            ["updated"],
            ["plain"],
            ["y", "plain"],
            ["y", "updated"],
            ["y"],
        ):
            got, want = (each.call(SERVE, {"x": X}, only=chosen) for each in (expanded, original))
            for key in chosen:
                np.testing.assert_allclose(got[key], want[key], rtol=1e-4, err_msg=str(chosen))


def counting(x):
    calls = v1.Variable(0, use_resource=True, name="calls")
    y, counted = tf.cond(x[0, 0] < 1, lambda: (x * 2, calls.assign_add(1) + 0), lambda: (x, 0))
    return {"y": y, "counted": counted, "calls": calls + 0}


def test_an_update_that_no_output_needs_never_runs(tmp_path):
    def build():
        outputs = counting(x := v1.placeholder(tf.float32, [None, 2]))
        return {"x": x}, {key: outputs[key] for key in ("y", "calls")}

    dtx.expand(
        model := export_v1(tmp_path, build, is_functional=True), tmp_path / "out", mesh="d=2"
    )
    for path in (model, tmp_path / "out"):
        with served(path) as each:
            assert [each.call(SERVE, {"x": X})["calls"] for _ in range(3)] == [0, 0, 0]


def counted_to_three(_):
    count = v1.Variable(0, use_resource=True, name="count")
    return tf.while_loop(
        lambda n: n < 3, lambda _: count.assign_add(1) + 0, [0], parallel_iterations=1
    )


def next_row(x):
    return tf.gather(x, v1.Variable(0, use_resource=True, name="row").assign_add(1) - 1)


def through_a_queue(x):
    queue = tf.queue.FIFOQueue(5, [tf.float32], shared_name="queue")
    with tf.control_dependencies([queue.enqueue(x)]):
        return tf.ensure_shape(queue.dequeue(), [None, 2]) + x


def asserted_to_be_counted(x):
    count = v1.Variable(0, use_resource=True, name="count").assign_add(1)
    with tf.control_dependencies([tf.debugging.Assert(count > 0, [count])]):
        return x + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "is_shared"),
    [
        *itertools.product(
            [counted_to_three, through_a_queue, asserted_to_be_counted], [False, True]
        ),
        (next_row, False),
    ],
)
def test_what_follows_a_skipped_update_neither_fails_nor_hangs(function, is_shared, tmp_path):
    def build():
        outputs = counting(x := v1.placeholder(tf.float32, [None, 2]))
        outputs["z"] = z = tf.nest.flatten(function(x))[0]
        if is_shared:
            start = (0, outputs["y"], z)
            outputs["y"], outputs["z"] = tf.while_loop(
                lambda i, *_: i < 1, lambda i, y, z: (i + 1, -y, -z), start
            )[1:]
        return {"x": x}, outputs

    dtx.expand(model := export_v1(tmp_path, build), tmp_path / "out", mesh="d=2", validate=False)
    with served(model) as original, served(tmp_path / "out") as expanded:
        for key in ("y", "z", "y", "z"):
            got, want = (
                each.call(SERVE, {"x": X}, [key], timeout_ms=30_000)[key]
                for each in (expanded, original)
            )
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("around", [in_a_branch, in_a_loop])
def test_a_fetch_of_a_functional_op_itself_runs_all_of_it(around, tmp_path):
    def build():
        x, calls = (
            v1.placeholder(tf.float32, [None, 2]),
            v1.Variable(0.0, use_resource=True, name="calls"),
        )
        copy, _ = around(lambda y: (y * 2, calls.assign_add(1) + 0), x)
        return {"x": x}, {"y": copy.op.inputs[0], "calls": calls + 0}

    dtx.expand(
        model := export_v1(tmp_path, build, is_functional=True),
        tmp_path / "out",
        mesh="d=2",
        validate=False,
    )
    with served(model) as original, served(tmp_path / "out") as expanded:
        for key in ("y", "calls"):
            got, want = (each.call(SERVE, {"x": X}, [key])[key] for each in (expanded, original))
        assert got == want > 0


def test_concurrent_calls_do_not_take_on_each_others_fetches(tmp_path):
    model = export_v1(
        tmp_path, lambda: ({"x": (x := v1.placeholder(tf.float32, [None, 2]))}, counting(x))
    )
    dtx.expand(model, tmp_path / "out", mesh="d=4", validate=False)
    with served(tmp_path / "out") as expanded, ThreadPoolExecutor(6) as pool:
        list(
            pool.map(
                lambda at: expanded.call(SERVE, {"x": X}, only=["y" if at % 3 else "counted"]),
                range(600),
            )
        )
        assert expanded.call(SERVE, {"x": X}, only=["calls"])["calls"] == 200


def test_a_model_loaded_in_python_fetches_all_its_outputs(tmp_path):
    model = export_v1(
        tmp_path, lambda: ({"x": (x := v1.placeholder(tf.float32, [None, 2]))}, counting(x))
    )
    dtx.expand(model, tmp_path / "out", mesh="d=2", validate=False)
    signature = tf.saved_model.load(str(tmp_path / "out")).signatures[SERVE]
    assert [int(signature(x=tf.constant(X))["counted"]) for _ in range(3)] == [1, 2, 3]


def assert_same_draws(model, out):
    """Fetches `plain` and `drawn` alternately, so that an extra draw shifts the stream."""
    with served(model) as original, served(out) as expanded:
        for key in ("plain", "drawn", "plain", "drawn"):
            got, want = (
                each.call(SERVE, {"x": X}, only=[key])[key] for each in (expanded, original)
            )
            np.testing.assert_array_equal(got, want)


def test_a_seeded_op_in_a_branch_draws_only_when_it_is_fetched(tmp_path):
    def build():
        x = v1.placeholder(tf.float32, [None, 2])
        plain, drawn = in_a_branch(
            lambda x: (x + 1, tf.reduce_max(tf.random.uniform(tf.shape(x), seed=3))), x
        )
        return {"x": x}, {"plain": plain, "drawn": drawn}

    dtx.expand(model := export_v1(tmp_path, build), tmp_path / "out", mesh="d=2")
    assert_same_draws(model, tmp_path / "out")


def test_updates_in_no_fixed_order_keep_the_replicas_equal(tmp_path):
    def build():
        x, w = (
            v1.placeholder(tf.float32, [None, 2]),
            v1.Variable([1.0, 2.0], use_resource=True, name="w"),
        )
        grown, reset = w.assign_add(tf.reduce_sum(x, 0)), w.assign(tf.reduce_max(x, 0))
        return {"x": x}, {"grown": grown + 0, "reset": reset + 0, "w": w + 0}

    dtx.expand(export_v1(tmp_path, build), tmp_path / "out", mesh="d=4", validate=False)
    with served(tmp_path / "out") as model, ThreadPoolExecutor(4) as pool:

        def replicas(number):
            model.call(SERVE, {"x": X * number})
            return [
                *model.call(
                    f"{SERVE}_shards", {"x": X}, only=[f"w_{device}" for device in range(4)]
                ).values()
            ]

        assert all(len(np.unique(blocks, axis=0)) == 1 for blocks in pool.map(replicas, range(200)))


def test_a_seeded_op_draws_for_an_output_that_only_waits_for_it(tmp_path):
    def build():
        x = v1.placeholder(tf.float32, [None, 2])
        with tf.control_dependencies([drawn := tf.random.uniform(tf.shape(x), seed=3)]):
            return {"x": x}, {"plain": x + 1, "drawn": drawn}

    dtx.expand(model := export_v1(tmp_path, build), tmp_path / "out", mesh="d=2", validate=False)
    assert_same_draws(model, tmp_path / "out")


def test_a_seeded_op_draws_only_when_it_is_fetched(tmp_path):
    def build():
        x = v1.placeholder(tf.float32, [None, 2])
        return {"x": x}, {
            "plain": x + 1,
            "drawn": tf.random.uniform(tf.shape(x), 0, 100, tf.int32, seed=3),
        }

    dtx.expand(model := export_v1(tmp_path, build), tmp_path / "out", mesh="d=2", validate=False)
    assert_same_draws(model, tmp_path / "out")
