"""dtx init --inputs, and the gate that it opens."""

import numpy as np
import pytest
import tensorflow as tf
import yaml

import dtx as package
from tests.support import dtx, export, normal
from tests.support.reports import spec_file

X = np.float32([1, -1, 2, 3, -2, 4])[:, None] * np.ones(16, np.float32)


def restless(x, turns, w):
    """A loop, a branch and sizes that all go by the data, one inside another."""

    def turn(at, y, seen):
        kept = tf.boolean_mask(y, x[:, 0] > tf.cast(at, tf.float32))  # 4, 3, 2, 1 and 0 rows
        y = tf.cond(at < 2, lambda: tf.tanh(y @ w), lambda: y + tf.reduce_sum(kept))
        return at + 1, y, seen.write(at, y[0])

    start = (0, x, tf.TensorArray(tf.float32, turns, element_shape=[16]))
    return tf.while_loop(
        lambda at, *_: tf.size(tf.where(tf.range(5) + at < turns)) > 0, turn, start
    )[2].stack()


def inputs_file(folder, **arrays):
    np.savez(folder / "inputs.npz", **arrays)
    return folder / "inputs.npz"


def test_one_run_replaces_every_guess(tmp_path, capsys):
    model = export(
        tmp_path / "m", restless, {"x": [None, 16], "turns": ([], tf.int32)}, {"w": normal(16, 16)}
    )
    strict = "mesh: {model: 2}\nvariables: {w: [model, null]}\nlimits: {allow_guesses: false}\n"
    status, said, _ = dtx(capsys, "check", model, "--spec", spec_file(tmp_path, strict))
    assert (
        status == 1
        and "error: allow_guesses" in said
        and "    while: 1  # iterations of a loop" in said
    )
    assert [cell[0] for cell in said.splitlines()[2].split()[1::2]] == ["~"] * 4
    file = inputs_file(tmp_path, x=X, turns=np.int32(5))
    seen = yaml.safe_load(dtx(capsys, "init", model, "--mesh", "model=2", "--inputs", file)[1])
    assert seen["samples"] == {"x": [6, 16]}
    assert seen["assume"] == {
        "while": 5,
        "while/cond": {"then": 2, "else": 3},
        "while/boolean_mask/Where": [2, 1],
        "while/Where": [2, 1],
        "turns": 5,
    }
    assert seen["assume_at_most"] == {"while/boolean_mask/Where": [4, 1], "while/Where": [5, 1]}
    stated = strict + yaml.safe_dump({section: seen[section] for section in ("samples", "assume")})
    status, said, _ = dtx(capsys, "check", model, "--spec", spec_file(tmp_path, stated))
    assert status == 0 and "~" not in said


def test_a_compiled_loop_that_stops_early(tmp_path, capsys):
    @tf.function(jit_compile=True, autograph=False)
    def halve(x):
        return tf.while_loop(
            lambda x: tf.reduce_max(x) > 1, lambda x: [x / 2], [x], maximum_iterations=9
        )

    model, file = export(tmp_path / "m", halve, {"x": [6, 16]}), inputs_file(tmp_path, x=X)
    seen = yaml.safe_load(dtx(capsys, "init", model, "--mesh", "data=2", "--inputs", file)[1])
    assert seen["assume"] == {"while": 2} and "samples" not in seen


def test_namesakes_in_two_signatures_are_told_apart(tmp_path, capsys):
    def repeat(times):
        def serve(x, turns):
            return tf.while_loop(
                lambda at, _: at < turns * times, lambda at, x: (at + 1, tf.sin(x)), (0, x)
            )[1]

        return tf.function(
            serve, [tf.TensorSpec([6, 16]), tf.TensorSpec([], tf.int32)], autograph=False
        )

    tf.saved_model.save(
        tf.Module(), str(tmp_path / "m"), signatures={"short": repeat(1), "long": repeat(10)}
    )
    file = inputs_file(tmp_path, x=X, turns=np.int32(3))
    starter = dtx(capsys, "init", tmp_path / "m", "--mesh", "data=2", "--inputs", file)[1]
    assert (
        yaml.safe_load(starter)["assume"] == {"short/while": 3, "long/while": 30}
        and "~" not in starter
    )


def test_a_list_that_grows_is_measured_after_its_loop_too(tmp_path, capsys):
    def collect(x, turns):
        start = (0, tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[16]))
        return tf.while_loop(
            lambda at, _: at < turns, lambda at, rows: (at + 1, rows.write(at, x[0])), start
        )[1].stack()

    model = export(tmp_path / "m", collect, {"x": [6, 16], "turns": ([], tf.int32)})
    starter = dtx(
        capsys,
        "init",
        model,
        "--mesh",
        "data=2",
        "--inputs",
        inputs_file(tmp_path, x=X, turns=np.int32(20)),
    )[1]
    plan = package.analyze(model, spec=spec_file(tmp_path, starter))["signatures"][
        "serving_default"
    ]
    assert plan["outputs"]["out0"]["sample_shape"] == [20, 16] and plan["guesses"] == []


def test_tensors_of_unknown_rank_count_by_their_elements(tmp_path, capsys):
    model, file = export(tmp_path / "m", tf.sin, {"x": (None,)}), inputs_file(tmp_path, x=X)
    starter = dtx(capsys, "init", model, "--mesh", "data=2", "--inputs", file)[1]
    assert yaml.safe_load(starter)["assume"] == {"Sin": 96} and "~" not in starter


@pytest.mark.parametrize(
    ("at", "fault"), [(np.int32([9]), "fails on the inputs in"), (np.float32([1]), "must be int32")]
)
def test_inputs_that_do_not_serve_print_no_spec(at, fault, tmp_path, capsys):
    model = export(tmp_path / "m", tf.gather, {"x": [6, 16], "at": ([None], tf.int32)})
    status, said, error = dtx(
        capsys, "init", model, "--mesh", "data=2", "--inputs", inputs_file(tmp_path, x=X, at=at)
    )
    assert (status, said) == (2, "") and fault in error


def test_memory_goes_by_the_longest_entry_of_a_loop(tmp_path, capsys):
    def triangle(x, lengths):
        def grow(at, total):
            def is_short(rows):
                return tf.reduce_sum(rows[:, 0] * 0 + 1) < tf.cast(lengths[at], tf.float32)

            def longer(rows):
                return [tf.concat([rows, x], 0)]

            shapes = [tf.TensorShape([None, 1000])]
            (rows,) = tf.while_loop(is_short, longer, [x], shape_invariants=shapes, name="inner")
            return at + 1, total + tf.reduce_sum(rows)

        return tf.while_loop(lambda at, _: at < 4, grow, (0, 0.0))[1]

    model = export(tmp_path / "m", triangle, {"x": [1, 1000], "lengths": ([4], tf.int32)})
    file = inputs_file(tmp_path, x=normal(1, 1000), lengths=np.int32([1, 1, 41, 1]))
    seen = yaml.safe_load(dtx(capsys, "init", model, "--mesh", "d=1", "--inputs", file)[1])
    assert (seen["assume"], seen["assume_at_most"]) == ({"while/inner": 10}, {"while/inner": 40})

    def costs(*sections):
        spec = {"mesh": {"d": 1}} | {section: seen[section] for section in sections}
        return package.analyze(model, spec=spec)["signatures"]["serving_default"]

    by_mean, by_largest = costs("assume"), costs("assume", "assume_at_most")
    assert by_mean["peak_device_bytes"] < 41 * 4000 < by_largest["peak_device_bytes"]
    assert by_mean["device_flops"] == by_largest["device_flops"]
