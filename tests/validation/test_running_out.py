"""What happens when memory or time runs out: before a validation, in it, and in a made-up call."""

import contextlib
import os
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import psutil
import pytest
import tensorflow as tf

from dtx import api, memory, validate
from dtx.errors import RunError
from dtx.runtime.session import Session
from dtx.validation import optional_calls
from dtx.validation.comparison import Expectation
from dtx.validation.spill import Spill
from tests.support import dtx, spreadable
from tests.support.runtime import expand, export, export_mlp, normal, report_of
from tests.support.v1_exports import dense, export_v1, v1

S = "serving_default"
MIB = 1 << 20


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """It has 8 MiB of weights."""
    path = tmp_path_factory.mktemp("heavy") / "model"
    inputs = {"x": ([None, 1024], "float32")}
    return export(path, lambda m, x: {"y": x @ m.w}, inputs, w=normal(1024, 2048))


@pytest.fixture
def two_rows(tmp_path):
    np.savez(tmp_path / "x.npz", x=normal(2, 8))
    return tmp_path / "x.npz"


# Before running


def test_a_validation_that_cannot_fit_is_refused_and_the_plan_is_kept(
    heavy, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(memory, "available", lambda: 270 * MIB)
    monkeypatch.setattr(Session, "load", None)
    status, _, err = dtx(capsys, "expand", heavy, "--mesh", "d=4", "-o", tmp_path / "out")
    assert status == 3 and "Checking the weights" not in err
    assert "(32.0 MiB of weights, " in err and "and 270.0 MiB are available" in err
    assert "--cluster" in err and f"Go on with:\n  dtx validate {tmp_path / 'out'}" in err
    assert report_of(tmp_path / "out")["validation"] is None


def test_split_weights_fit_where_replicas_do_not(heavy, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 270 * MIB)
    spec = {"mesh": {"d": 4}, "inputs": {"x": "replicated"}, "variables": {"w": [None, "d"]}}
    assert api.expand(heavy, tmp_path / "out", spec=spec)["validation"]["passed"]


def test_a_limit_on_each_process_is_held_against_the_fullest_worker(heavy, tmp_path, monkeypatch):
    out = expand(heavy, tmp_path / "out", mesh="d=4")
    monkeypatch.setattr(memory, "process_limit", lambda: 260 * MIB)
    monkeypatch.setattr(subprocess, "Popen", None)
    with pytest.raises(
        RunError, match=r"one process needs .*\(16.0 MiB of weights.* allows it 260"
    ):
        validate(out, workers=2, trust_network=True)


def test_activations_count_unless_the_spec_assumes_their_size(tmp_path, monkeypatch):
    def serve(m, x, n):
        return {"y": tf.reduce_sum(tf.sin(tf.tile(x, [n, 1])))}

    monkeypatch.setattr(memory, "available", lambda: 1024 * MIB)
    model = export(tmp_path / "model", serve, {**spreadable.ROWS, "n": ([], "int32")})
    spec = {"mesh": {"d": 1}, "assume": {"n": 20_000_000}}
    assert api.expand(model, tmp_path / "a", spec=spec)["validation"]["passed"]
    with pytest.raises(RunError, match="GiB of activations"):
        layers = spreadable.layers(tmp_path / "layers")
        api.expand(layers, tmp_path / "b", mesh="d=1", samples={"x": [10**9, 8]})


# In calls that dtx makes up


def test_the_users_scalars_are_not_replaced(tmp_path):
    def pyramid(m, x, least):
        size = tf.cast(1e14 / least**2, tf.int64)
        return {"y": x + tf.reduce_sum(tf.sin(tf.fill([size], tf.reduce_sum(x))))}

    model = export(tmp_path / "model", pyramid, {**spreadable.ROWS, "least": ([], "float32")})
    np.savez(tmp_path / "x.npz", x=normal(4, 8), least=np.float32(1e7))
    result = validate(expand(model, tmp_path / "out", mesh="d=2"), inputs=tmp_path / "x.npz")
    assert (result["passed"], result["warnings"]) == (True, [])


def test_a_size_that_runs_out_of_memory_is_named(tmp_path, two_rows):
    out = expand(spreadable.greedy(tmp_path), tmp_path / "out", mesh="d=2")
    result = validate(out, inputs=two_rows)
    assert result["warnings"] == [f"a call of {S} on x=3,8 was skipped, since it ran out of memory"]
    assert result["passed"] and result["signatures"][S]["other_sizes"] == ["x=1,8", "x=0,8"]


def test_the_main_calls_are_never_skipped(tmp_path):
    out = expand(spreadable.greedy(tmp_path), tmp_path / "out", mesh="d=2")
    with pytest.raises(RunError, match=r"(?s)while running the original: .*memory.*--inputs"):
        validate(out)


def test_a_signature_that_the_inputs_do_not_fit_may_be_skipped(tmp_path):
    def greedy():
        n = v1.placeholder(tf.float32, [], "n")
        return {"n": n}, {"sum": tf.reduce_sum(tf.sin(tf.fill([tf.cast(1e14 + n, tf.int64)], n)))}

    out = expand(export_v1(tmp_path, dense, a_greedy_one=greedy), tmp_path / "out", mesh="d=2")
    np.savez(tmp_path / "x.npz", x=normal(3, 6))
    result = validate(out, inputs=tmp_path / "x.npz")
    assert result["passed"] and list(result["signatures"]) == [S]
    assert [entry["name"] for entry in result["not_compared"]] == ["sum"]
    assert "calling a_greedy_one on made-up inputs was skipped" in result["warnings"][-1]


def test_a_size_that_never_ends_is_named(tmp_path, two_rows, monkeypatch):
    def serve(m, x):
        def goes_on(at, x):
            return at < tf.where(tf.shape(x)[0] > 2, tf.constant(2**62, tf.int64), 2)

        start = (tf.constant(0, tf.int64), x)
        return {"y": tf.while_loop(goes_on, lambda at, x: (at + 1, tf.sin(x)), start)[1]}

    monkeypatch.setattr(optional_calls, "_LEAST_SECONDS", 3)
    out = expand(export(tmp_path / "model", serve, spreadable.ROWS), tmp_path / "out", mesh="d=2")
    result = validate(out, inputs=two_rows)
    (warning,) = result["warnings"]
    assert result["passed"] and "x=3,8 was skipped, since it took more than" in warning


def test_only_a_larger_call_of_the_expanded_model_may_run_out(tmp_path, two_rows, monkeypatch):
    def running_out_on(rows):
        def call(session, signatures, inputs):
            if len(signatures) == 2 and len(inputs["x"]) == rows:
                raise MemoryError
            return real_call(session, signatures, inputs)

        return call

    real_call = Session.call
    out = expand(spreadable.layers(tmp_path), tmp_path / "out", mesh="d=2")
    monkeypatch.setattr(Session, "call", running_out_on(3))
    assert "x=3,8 was skipped" in validate(out, inputs=two_rows)["warnings"][0]
    monkeypatch.setattr(Session, "call", running_out_on(1))
    with pytest.raises(RunError, match=r"while running saved_model\.pb"):
        validate(out, inputs=two_rows)


@pytest.mark.parametrize(("in_range", "rows"), [(True, 0), (False, 3)])
def test_a_made_up_signature_takes_no_blame_for_other_calls(in_range, rows, tmp_path, monkeypatch):
    """Neither for its own smaller calls, nor, once its inputs were all rejected, for the user's."""

    def other():
        z = v1.placeholder(tf.float32, [None, 2], "z")
        with tf.control_dependencies([tf.Assert(tf.constant(in_range) | (tf.size(z) < 0), [z])]):
            return {"z": z}, {"y": tf.sin(z)}

    def call(session, signatures, inputs):
        (array,) = inputs.values()
        if len(signatures) == 2 and (signatures[0] == "other", len(array)) == (in_range, rows):
            monkeypatch.undo()
            raise MemoryError
        return real_call(session, signatures, inputs)

    out = expand(export_v1(tmp_path, dense, other=other), tmp_path / "out", mesh="d=2")
    np.savez(tmp_path / "x.npz", x=normal(3, 6))
    real_call = Session.call
    monkeypatch.setattr(Session, "call", call)
    with pytest.raises(RunError, match="ran out of memory"):
        validate(out, inputs=tmp_path / "x.npz")


def test_updates_are_undone_after_a_skipped_call(tmp_path, two_rows, monkeypatch):
    def call(session, signatures, inputs):
        outputs = real_call(session, signatures, inputs)
        if len(inputs["x"]) == 3:
            raise MemoryError
        return outputs

    real_call = Session.call
    monkeypatch.setattr(Session, "call", call)
    out = expand(spreadable.training_step(tmp_path), tmp_path / "out", mesh="d=2")
    assert validate(out, inputs=two_rows)["signatures"][S]["other_sizes"] == ["x=1,8", "x=0,8"]


# When the process dies

DYING = """
import os, signal
from dtx.runtime.session import Session

real_call = Session.call

def call(session, signatures, inputs):
    if (len(signatures), len(inputs["x"])) == ({signatures}, {rows}):
        os.write(2, b"{last_words}")
        os.kill(os.getpid(), signal.{signal})
    return real_call(session, signatures, inputs)

Session.call = call
"""


def expand_and_die(folder, in_original, rows, signal, last_words=""):
    """Run `dtx expand` on two rows. Its child dies in one model's call of so many rows."""
    settings = {"signatures": 1 if in_original else 2, "signal": signal, "last_words": last_words}
    (folder / "dying.py").write_text(DYING.format(rows=rows, **settings))
    words = [spreadable.layers(folder), "--mesh", "d=2", "-o", folder / "out", "--import", "dying"]
    path = os.pathsep.join([str(folder), *sys.path])
    return subprocess.run(
        [sys.executable, "-m", "dtx", "expand", *words, "--inputs", folder / "x.npz"],
        capture_output=True,
        text=True,
        timeout=300,
        env={**os.environ, "PYTHONPATH": path},
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("in_original", "rows", "signal", "last_words", "message"),
    [
        (True, 2, "SIGKILL", "", "running the original: the system killed its process"),
        (False, 2, "SIGABRT", "std::bad_alloc", "saved_model.pb: its process ran out of memory"),
        (True, 3, "NO_SUCH_SIGNAL", "", "a bug in dtx: AttributeError"),
        (False, 3, "SIGSEGV", "", "saved_model.pb: its process crashed (Segmentation fault"),
    ],
)
def test_a_death_is_put_in_words(in_original, rows, signal, last_words, message, two_rows):
    done = expand_and_die(two_rows.parent, in_original, rows, signal, last_words)
    assert done.returncode == 3 and message in done.stderr
    assert ("--cluster" in done.stderr) == ("a bug" not in message)
    assert f"--import dying --inputs {two_rows}" in done.stderr
    assert "is written but not validated" in done.stderr and "Traceback" not in done.stderr
    assert (two_rows.parent / "out/saved_model.pb").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("in_original", "signal", "reason"),
    [(True, "SIGSEGV", "TensorFlow crashed on it"), (False, "SIGKILL", "it ran out of memory")],
)
def test_validation_goes_on_without_the_call_that_killed_it(in_original, signal, reason, two_rows):
    done = expand_and_die(two_rows.parent, in_original, 3, signal)
    assert done.returncode == 0 and f"x=3,8 was skipped, since {reason}" in done.stderr


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_no_file(tmp_path, request):
    # A script's background jobs ignore SIGINT. The command would inherit that, but not a handler.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    out = expand(export_mlp(tmp_path / "model"), tmp_path / "out", mesh="d=2")
    (scratch := tmp_path / "tmp").mkdir()
    command = [sys.executable, "-m", "dtx", "validate", out]
    environment = {**os.environ, "TMPDIR": str(scratch)}
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        next(line for line in process.stderr if "Starting TensorFlow" in line)
        (child,) = process.children()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert not child.is_running() and not list(scratch.iterdir())


@pytest.mark.slow
def test_the_child_ends_with_a_killed_parent(tmp_path):
    (tmp_path / "stuck.py").write_text("import time; time.sleep(600)")
    out = expand(export_mlp(tmp_path / "model"), tmp_path / "out", mesh="d=2")
    command = [sys.executable, "-m", "dtx", "validate", out, "--import", "stuck"]
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = {**os.environ, "PYTHONPATH": path, "TMPDIR": str(tmp_path)}
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        next(line for line in process.stderr if "Starting TensorFlow" in line)
        (child,) = process.children()
        process.kill()
    with contextlib.suppress(psutil.TimeoutExpired):  # In a container, nothing may reap it.
        child.wait(15)
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


# Staying within memory


@pytest.mark.parametrize("shape", [(4 * MIB,), (2, 2 * MIB), (4096, 1024)])
def test_a_comparison_makes_no_copy_and_misses_no_element(shape):
    actual = np.ones(shape, np.float32)
    with Spill() as spill:
        kept = spill.keep([("y", actual)])
        actual.flat[-1] = 1.5
        tracemalloc.start()
        difference = Expectation(kept["y"], 1e-4).compare(actual)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert difference.error == 0.5 and peak < actual.nbytes / 8


@pytest.mark.parametrize("dtype", [bool, tf.bfloat16.as_numpy_dtype, np.complex64, object])
def test_spilled_arrays_come_back_the_same(dtype):
    arrays = {"a": (normal(300, 301) > 0).astype(dtype).T, "scalar": np.ones((), dtype)}
    with Spill() as spill:
        kept = spill.keep(arrays.items())
        for name, array in arrays.items():
            assert kept[name].dtype == array.dtype and np.array_equal(kept[name], array)
