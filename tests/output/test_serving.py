"""What a model server needs. The tests load as TF Serving does, through TensorFlow's C API."""

import ctypes
import os
import shlex
import subprocess

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

import dtx
from dtx.output.serving import serving_commands
from dtx.tf.ops.registry import c_library
from dtx.validation.validating import Validator
from tests.support import dtx as command
from tests.support import normal
from tests.support.runtime import expand, export_trainer, run
from tests.support.v1_exports import (
    SERVE,
    dense,
    edited,
    expands,
    export_v1,
    meta_graph_of,
    serve,
    v1,
    weight,
)


class Port(ctypes.Structure):
    _fields_ = (("operation", ctypes.c_void_p), ("index", ctypes.c_int))


def through_the_c_api(out, config, x):
    """Load OUT with TF_LoadSessionFromSavedModel and call it. A failure is a RuntimeError."""
    library = ctypes.CDLL(str(c_library()))

    def c(name, *operands, result=ctypes.c_void_p):
        (function := library[f"TF_{name}"]).restype = result
        returned = function(*operands)
        return ctypes.c_void_p(returned) if result is ctypes.c_void_p else returned

    def checked(name, *operands):
        returned = c(name, *operands, status := c("NewStatus"))
        if c("GetCode", status, result=ctypes.c_int):
            raise RuntimeError(c("Message", status, result=ctypes.c_char_p).decode())
        return returned

    def port(info):
        name, _, slot = info.name.partition(":")
        return ctypes.byref(Port(c("GraphOperationByName", graph, name.encode()), int(slot)))

    options, graph, signature = (
        c("NewSessionOptions"),
        c("NewGraph"),
        meta_graph_of(out).signature_def[SERVE],
    )
    checked("SetConfig", options, config.SerializeToString(), ctypes.c_size_t(config.ByteSize()))
    tags = (ctypes.c_char_p * 1)(b"serve")
    session = checked("LoadSessionFromSavedModel", options, None, bytes(out), tags, 1, graph, None)
    fed = c(
        "AllocateTensor",
        tf.float32.as_datatype_enum,
        (ctypes.c_int64 * 2)(*x.shape),
        2,
        ctypes.c_size_t(x.nbytes),
    )
    ctypes.memmove(c("TensorData", fed), x.tobytes(), x.nbytes)
    ends = (port(signature.inputs["x"]), ctypes.byref(fed), 1, port(signature.outputs["y"]))
    checked(
        "SessionRun", session, None, *ends, ctypes.byref(got := ctypes.c_void_p()), 1, None, 0, None
    )
    content = ctypes.string_at(
        c("TensorData", got), c("TensorByteSize", got, result=ctypes.c_size_t)
    )
    checked("DeleteSession", session)
    return np.frombuffer(content, np.float32)


@pytest.fixture
def model(tmp_path):
    return export_v1(tmp_path, dense)


def test_the_printed_command_gives_the_server_a_config_that_loads_and_runs_it(
    model, tmp_path, capsys
):
    printed = command(
        capsys, "expand", model, "--mesh", "data=4", "-o", out := tmp_path / "my models/7"
    )[1]
    server, *words = shlex.split(printed.partition("which does this:")[2])
    flags = dict(word.split("=") for word in words)
    assert (server, flags["--model_base_path"]) == ("tensorflow_model_server", str(out.parent))
    assert flags["--xla_cpu_compilation_enabled"] == "true" and "--enable_batching" not in flags
    with open(flags["--tensorflow_session_config_file"]) as file:
        config = text_format.Parse(file.read(), v1.ConfigProto())
    x = normal(5, 6)
    np.testing.assert_allclose(
        through_the_c_api(out, config, x), serve(model, {"x": x})["y"].ravel(), 1e-5
    )
    with pytest.raises(RuntimeError, match="device"):
        through_the_c_api(out, v1.ConfigProto(), x)


@pytest.mark.parametrize("name", ["my models/7", "it's $HOME/out"])
def test_the_script_and_the_broken_lines_start_the_server_alike(
    name, model, tmp_path, capsys, monkeypatch
):
    def server_arguments(*words):
        path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        return subprocess.check_output(["sh", *words], env={"PATH": path}, text=True).splitlines()

    (tmp_path / "tensorflow_model_server").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "tensorflow_model_server").chmod(0o755)
    (model / "batching_params.pbtxt").write_text("max_batch_size { value: 8 }")
    out = tmp_path / name
    monkeypatch.setenv("COLUMNS", "50")
    printed = command(capsys, "expand", model, "--mesh", "d=2", "-o", out, "--no-validate")[1]
    lines = printed.rpartition("this:\n")[2]
    assert max(map(len, lines.splitlines())) <= 50

    _, *flags = serving_commands(out, "cpu")[-1]
    assert server_arguments(out / "serving/serve.sh", "--port=1") == [*flags, "--port=1"]
    base = next(flag for flag in flags if flag.startswith("--model_base_path=")).partition("=")[2]
    assert [os.path.realpath(version) for version in os.scandir(base)] == [str(out)]
    assert server_arguments("-ec", lines) == flags

    moved = out.parent.rename(tmp_path / "moved") / out.name
    assert server_arguments(moved / "serving/serve.sh") == serving_commands(moved, "cpu")[-1][1:]


def test_what_comes_with_the_model_is_kept_in_a_saved_state_too(tmp_path):
    model, out, state = export_trainer(tmp_path / "model"), tmp_path / "out", tmp_path / "state"
    files = {
        "batching_params.pbtxt": "max_batch_size { value: 8 }",
        "assets/unlisted/en.txt": "ash",
    }
    files["assets.extra/notes"] = "for the server"
    for name, text in files.items():
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(text)
    (tmp_path / "secret").write_text("not the model's")
    (model / "assets.extra/link").symlink_to(tmp_path / "secret")
    (model / "assets.extra/loop").symlink_to(model / "assets.extra")
    (model / "assets.extra/self").symlink_to("self")
    (warning,) = dtx.expand(model, out, mesh="data=2", validate=False)["warnings"]
    assert (
        "assets.extra/link, assets.extra/self" in warning["message"]
        and not (out / "assets.extra/link").exists()
    )
    np.savez(tmp_path / "x.npz", x=normal(4, 5))
    run(out, [tmp_path / "x.npz"], save_state=state)
    for folder in (out, state):
        assert {name: (folder / name).read_text() for name in files} == files
        assert "--enable_per_model_batching_parameters=true" in serving_commands(folder, "cpu")[-1]
        assert "value: 2" in (folder / "serving/session_config.pbtxt").read_text()
    original, written, trained = (
        tf.saved_model.experimental.read_fingerprint(str(each)) for each in (model, out, state)
    )
    assert (
        original.saved_model_checksum
        != written.saved_model_checksum
        == trained.saved_model_checksum
    )
    assert written.singleprint() != trained.singleprint()


def test_defaults_and_methods_are_kept_and_default_attributes_are_not(tmp_path):
    def build():
        x, scale = v1.placeholder(tf.float32, [None, 6]), v1.placeholder(tf.float32, [])
        return {"x": x, "scale": scale}, {"y": x @ weight(6, 4) * scale}

    with edited(model := export_v1(tmp_path, build)) as meta_graph:
        meta_graph.signature_def[SERVE].defaults["scale"].MergeFromString(
            tf.make_tensor_proto(0.5).SerializeToString()
        )
    expands(model)
    written = meta_graph_of(tmp_path / "out")
    for signature in (written.signature_def[SERVE], written.signature_def[f"{SERVE}_shards"]):
        assert (signature.method_name, signature.defaults["scale"].float_val) == (
            "tensorflow/serving/regress",
            [0.5],
        )
    products = [node for node in written.graph_def.node if node.op == "MatMul"]
    assert [[name for name in node.attr if name[0] != "_"] for node in products] == [["T"]] * 2
    np.savez(tmp_path / "x.npz", x=(x := normal(3, 6)))
    want = serve(model, {"x": x, "scale": 0.5})["y"]
    np.testing.assert_allclose(run(tmp_path / "out", [tmp_path / "x.npz"]).outputs["y"], want, 1e-5)


def test_a_version_appears_only_once_it_has_passed(model, tmp_path, monkeypatch):
    base, seen, validate = tmp_path / "base", [], Validator.run
    monkeypatch.setattr(
        Validator, "run", lambda *given: seen.extend(base.glob("[!.]*")) or validate(*given)
    )
    assert dtx.expand(model, base / "2", mesh="data=2")["validation"]["passed"]
    assert (seen, list(base.iterdir())) == ([base / "2.unvalidated"], [base / "2"])
    with pytest.raises(dtx.InputError, match="--force"):
        dtx.expand(model, base / "2", mesh="data=3")
    dtx.expand(model, base / "2", mesh="data=3", force=True)
    assert list(base.iterdir()) == [base / "2"] and (base / "2/devices/2.pb").exists()


def test_a_version_that_fails_is_kept_beside_the_one_it_was_to_replace(model, tmp_path, capsys):
    out = expand(model, tmp_path / "base/2", mesh="data=3")
    np.savez(tmp_path / "bad.npz", x=normal(2, 5))
    status, _, said = command(
        capsys,
        "expand",
        model,
        "--mesh",
        "data=2",
        "-o",
        out,
        "--force",
        "--inputs",
        tmp_path / "bad.npz",
    )
    assert status == 2 and f"The result is in {out}.unvalidated" in said
    assert [len(list(each.glob("devices/*"))) for each in sorted(out.parent.iterdir())] == [3, 2]


@pytest.mark.parametrize(
    "words",
    [
        "expand MODEL --mesh data=2 -o gs://bucket/x",
        "expand s3://bucket/x --mesh data=2",
        "check https://host.invalid/x --mesh data=2",
        "plan MODEL --mesh data=2 -o gs://bucket/x",
        "validate gs://bucket/x",
    ],
)
def test_a_url_is_refused(words, model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, said = command(capsys, *words.replace("MODEL", "model").split())
    assert status == 2 and "/x is a URL" in said and list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_saving_a_loaded_result_again_fails(is_wrapped, trains, tmp_path):
    model = export_trainer(tmp_path / "model") if trains else export_v1(tmp_path, dense)
    (wrapper := tf.Module()).inner = loaded = tf.saved_model.load(
        str(expand(model, tmp_path / "out", mesh="data=2"))
    )
    with pytest.raises(tf.errors.OpError, match="cannot-be-saved-again"):
        tf.saved_model.save(wrapper if is_wrapped else loaded, str(tmp_path / "again"))
    assert not (tmp_path / "again/saved_model.pb").exists()
