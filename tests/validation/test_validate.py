"""Validation passes what is right, catches what is wrong, and says where."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

from dtx import validate
from dtx.errors import InputError, ModelError, ValidationError
from dtx.tf import protos
from dtx.validation.recording import Recorder
from tests.support.runtime import (
    MLP_SPEC,
    edit_linked,
    edit_weight,
    expand,
    export,
    export_mlp,
    export_trainer,
    normal,
    report_of,
)

S = "serving_default"
ROWS = {"x": ([None, 5], "float32")}
v1 = tf.compat.v1


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlp")
    # Across processes each replica does its own work, which some tests then spoil.
    return expand(export_mlp(folder / "model"), folder / "out", MLP_SPEC, processes=4)


@pytest.fixture
def out(pristine, tmp_path):
    (tmp_path / "model").symlink_to(pristine.parent / "model")  # where the copy's report expects it
    return shutil.copytree(pristine, tmp_path / "out")


def checked(model, spec=None, **arguments):
    return validate(
        expand(
            model, model.parent / "out", spec, **({} if spec else {"mesh": "data=3"}) | arguments
        )
    )


def failure(out, **arguments):
    with pytest.raises(ValidationError) as error:
        validate(out, **arguments)
    result = report_of(out)["validation"]
    assert not result["passed"] and result["first_divergence"]["tensor"] in str(error.value)
    return result


def test_a_right_model_passes_and_the_report_says_so(out):
    page = (out / "report.html").read_text()
    result = validate(out)
    assert report_of(out)["validation"] == result
    assert result["ran_on"] not in page and result["ran_on"] in (out / "report.html").read_text()
    assert (result["passed"], result["ran_on"], result["warnings"]) == (
        True,
        "4 logical CPU devices",
        [],
    )
    assert result["signatures"][S]["calls"] == 1  # The second is part of the one on 9 rows.
    assert result["signatures"][S]["other_sizes"] == ["x=9,5", "x=3,5", "x=1,5", "x=0,5"]
    assert (
        result["signatures"][S]["outputs"]["y"]["error"]
        < result["signatures"][S]["outputs"]["y"]["tolerance"]
    )


def test_a_corrupted_weight_is_named_however_small_the_change(out):
    edit_weight(
        out,
        "down/block_1",
        lambda block: np.put(block, 0, np.nextafter(block.flat[0], np.float32(9))),
    )
    found = failure(out)["first_divergence"]
    assert (found["tensor"], found["device"]) == ("down", 1)


def drop_sum(node):
    if node.op == "AddN":
        node.op = "Identity"
        del node.attr["N"]
        del node.input[1:]


def test_a_dropped_all_reduce_is_traced_to_the_first_tensor_after_it(out):
    edit_linked(out, drop_sum)
    result = failure(out)
    assert result["first_divergence"]["tensor"] == "squash"
    assert result["signatures"][S]["outputs"]["y"]["error"] > 0.01


def break_device_3(node):
    if node.op == "Tanh" and node.name.startswith("device_3/"):
        node.op = "Sin"


def test_a_wrong_replica_is_caught_though_the_joined_output_is_right(out):
    edit_linked(out, break_device_3)
    found = failure(out)["first_divergence"]
    assert (found["tensor"], found["op"], found["device"]) == ("squash", "Tanh", 3)


def test_the_device_files_are_run_too(out):
    graph = protos.GraphDef.FromString((out / "devices/2.pb").read_bytes())
    next(node for node in graph.node if node.op == "Relu").op = "Abs"
    (out / "devices/2.pb").write_bytes(graph.SerializeToString())
    found = failure(out)["first_divergence"]
    assert (found["op"], found["device"]) == ("Relu", 2) and "in devices/" in found["message"]


@pytest.mark.parametrize(
    "name",
    [
        "saved_model.pb",
        "devices/1.pb",
        "report.json",
        "variables/variables.index",
        "variables/variables.data*",
    ],
)
def test_a_truncated_file_is_bad_input(out, name):
    file = next(out.glob(name))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=file.name):
        validate(out)


def test_a_report_that_lacks_a_key_is_bad_input(out):
    report = report_of(out)
    del report["signatures"][S]["inputs"]["x"]["dtype"]
    (out / "report.json").write_text(json.dumps(report))
    with pytest.raises(InputError, match="missing required field `dtype`"):
        validate(out)


def test_the_users_inputs_are_used_and_checked(out, tmp_path):
    np.savez(file := tmp_path / "in.npz", x=normal(1, 5))
    result = validate(out, inputs=file)
    assert (result["inputs"], result["signatures"][S]["calls"]) == ("in.npz", 1)
    np.savez(file, x=normal(1, 4))
    with pytest.raises(InputError, match=r"x has the shape \[1, 4\]; it must be float32 \[\?, 5\]"):
        validate(out, inputs=file)
    np.savez(file, xx=normal(1, 5))
    with pytest.raises(InputError, match=r"not an input of the model\. Nearest: x"):
        validate(out, inputs=file)


def test_a_model_that_has_moved(tmp_path):
    out = expand(export_mlp(tmp_path / "model"), tmp_path / "out", MLP_SPEC)
    moved = (tmp_path / "model").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="--model"):
        validate(out)
    assert validate(out, moved / "saved_model.pb")["passed"]


def test_outputs_that_ignore_the_inputs_earn_a_warning(tmp_path):
    model = export(
        tmp_path / "m", lambda m, x: {"y": tf.nn.softmax(x @ m.w)}, ROWS, w=normal(5, 4) * 1e-7
    )
    assert "hardly depend on its inputs" in checked(model)["warnings"][0]


def test_inputs_are_made_to_suit_the_model(tmp_path):
    def lookup(m, ids, x):
        return {"y": tf.gather(m.table, ids) * tf.math.log(x)}

    model = export(tmp_path / "m", lookup, {"ids": ([None], "int64")} | ROWS, table=normal(3, 5))
    assert checked(model)["warnings"] == []


def test_a_model_that_rejects_every_guess_asks_for_inputs(tmp_path):
    def picky(_, x):
        with tf.control_dependencies([tf.Assert(tf.reduce_min(x) > 100, ["too small"])]):
            return {"y": x + 1}

    with pytest.raises(InputError, match=r"(?s)too small.*--inputs"):
        checked(export(tmp_path / "m", picky, ROWS))


def test_rounding_noise_in_the_original_is_not_taken_for_a_fault(tmp_path):
    def centred(_, x):  # zero, but for rounding
        return {"y": tf.reduce_sum(x - tf.reduce_mean(x, 0), 0), "z": x + 1}

    result = checked(export(tmp_path / "m", centred, {"x": ([300, 50], "float32")}))
    assert result["passed"] and "rounding alone" in result["not_compared"][0]["reason"]
    assert not failure(tmp_path / "out", tolerance=1e-4)["signatures"][S]["passed"]


def test_a_result_that_is_all_noise_fails_no_later_trial(tmp_path, monkeypatch):
    def centred(_, x):
        return {"y": tf.reduce_sum(x - tf.reduce_mean(x, 0), 0), "z": x + 1}

    # Only the main trial shows its noise, as happens by chance, since each measures it just once.
    jittered = Recorder.jittered
    monkeypatch.setattr(
        Recorder,
        "jittered",
        lambda self, trial: trial if trial.is_resized else jittered(self, trial),
    )
    model = export(tmp_path / "m", centred, {"x": ([None, 50], "float32")})
    np.savez(tmp_path / "x.npz", x=normal(300, 50))
    result = validate(expand(model, tmp_path / "out", mesh="data=4"), inputs=tmp_path / "x.npz")
    assert result["passed"] and [each["name"] for each in result["not_compared"]] == ["y"]


def test_rounding_noise_is_not_taken_for_the_first_divergence(tmp_path):
    def centred(_, x):
        return {"y": tf.tanh(x + tf.reduce_sum(x - tf.reduce_mean(x, 0), 0), name="squash")}

    out = expand(
        export(tmp_path / "m", centred, {"x": ([30, 50], "float32")}),
        tmp_path / "out",
        mesh="data=4",
    )
    edit_linked(out, break_device_3)
    assert failure(out)["first_divergence"]["tensor"] == "squash"


def test_variables_are_compared_after_several_steps(tmp_path):
    spec = {
        "mesh": {"data": 4},
        "inputs": {"x": ["data", None]},
        "variables": {"w": [None, "data"]},
    }
    result = checked(export_trainer(tmp_path / "m", rate=1e-5), spec)["signatures"][S]
    assert (result["calls"], set(result["variables"])) == (3, {"w", "count"})

    def edit(node):  # too small a change for the loss to show
        if node.op == "AssignSubVariableOp" and node.name.startswith("device_1/"):
            node.op = "AssignAddVariableOp"

    edit_linked(tmp_path / "out", edit)
    result = failure(tmp_path / "out")["signatures"][S]
    assert result["outputs"]["loss"]["passed"] and result["variables"]["w"]["device"] == 1


def test_a_training_step_is_compared_behind_its_dropout(tmp_path):
    result = checked(export_trainer(tmp_path / "m", dropout=0.5))
    assert result["passed"] and not result["not_compared"]

    def edit(node):
        node.op = "AssignAddVariableOp" if node.op == "AssignSubVariableOp" else node.op

    edit_linked(tmp_path / "out", edit)
    assert not failure(tmp_path / "out")["signatures"][S]["variables"]["w"]["passed"]


def test_keras_optimizer_state(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(normal(5, 6))
    module.optimizer = tf.keras.optimizers.Adam()
    module.optimizer.build([module.w])

    @tf.function(input_signature=[tf.TensorSpec([None, 5], name="x")], autograph=False)
    def train(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(x @ module.w))
        module.optimizer.apply_gradients([(tape.gradient(loss, module.w), module.w)])
        return {"loss": loss}

    tf.saved_model.save(module, str(tmp_path / "m"), signatures=train)
    result = checked(tmp_path / "m")
    assert (len(result["signatures"][S]["variables"]), result["not_compared"]) == (4, [])


def test_unsafe_ops_run_only_if_allowed(tmp_path):
    def writer(_, x):
        tf.io.write_file(str(tmp_path / "written"), "text")
        return {"y": x + 1}

    out = expand(export(tmp_path / "m", writer, ROWS), tmp_path / "out", mesh="data=2")
    with pytest.raises(InputError, match=r"(?s)--allow-unsafe-ops.*WriteFile"):
        validate(out)
    assert not (tmp_path / "written").exists()
    assert validate(out, allow_unsafe_ops=True)["passed"] and (tmp_path / "written").exists()


def test_a_gpu_plan_is_validated_on_cpus(pristine, tmp_path):
    result = validate(
        expand(pristine.parent / "model", tmp_path / "out", MLP_SPEC, device_type="gpu")
    )
    assert result["passed"] and (
        "GPU" in result["ran_on"] or "ran on CPUs" in result["warnings"][0]
    )


def test_channels_first(tmp_path):
    def network(m, x):
        return {
            "y": tf.nn.max_pool2d(tf.nn.conv2d(x, m.w, 1, "SAME", "NCHW"), 2, 2, "SAME", "NCHW")
        }

    model = export(
        tmp_path / "m", network, {"x": ([None, 3, 6, 5], "float32")}, w=normal(3, 3, 3, 4)
    )
    assert "through transposes" in checked(model)["warnings"][0]


def test_lookup_tables_get_words_from_their_assets(tmp_path):
    (tmp_path / "words.txt").write_text("de\nfr\njp\n")
    module = tf.Module()
    initializer = tf.lookup.TextFileInitializer(
        str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1
    )
    module.table = tf.lookup.StaticHashTable(initializer, -1)
    serve = tf.function(
        lambda word: {"id": module.table[word]}, [tf.TensorSpec([None], tf.string, "word")], False
    )
    tf.saved_model.save(module, str(tmp_path / "m"), signatures=serve)
    (tmp_path / "words.txt").unlink()
    assert checked(tmp_path / "m")["warnings"] == []


@pytest.mark.parametrize("name", ["frozen.pb", "frozen.pbtxt"])
def test_frozen_graphs(name, tmp_path):
    with tf.Graph().as_default() as graph:
        tf.matmul(v1.placeholder(tf.float32, [None, 5], "x"), normal(5, 1000), name="y")
    tf.io.write_graph(graph, str(tmp_path), name, as_text=name.endswith("txt"))
    assert list(checked(tmp_path / name)["signatures"][S]["outputs"]) == ["y"]


def test_tf1_models_with_tags_and_devices(tmp_path):
    with (
        tf.Graph().as_default(),
        v1.Session(config=v1.ConfigProto(allow_soft_placement=True)) as session,
    ):
        x = v1.placeholder(tf.float32, [None, 5])
        w = v1.get_variable("w", initializer=normal(5, 4), use_resource=False)
        with tf.device("/gpu:3"):
            signatures = [
                {S: v1.saved_model.predict_signature_def({"x": x}, {key: x @ w})} for key in "yz"
            ]
        session.run(w.initializer)
        builder = v1.saved_model.Builder(str(tmp_path / "m"))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures[0])
        builder.add_meta_graph(["eval"], signatures[1])
        builder.save()
    assert list(checked(tmp_path / "m", tags=["eval"])["signatures"][S]["outputs"]) == ["z"]


def test_a_missing_checkpoint_is_bad_input(out):
    shutil.rmtree(out / "variables")
    with pytest.raises(ModelError, match=r"variables\.index"):
        validate(out)


def test_an_output_of_unknown_rank(tmp_path):
    assert checked(export(tmp_path / "m", lambda _, x: {"y": tf.squeeze(x)}, ROWS))["passed"]
