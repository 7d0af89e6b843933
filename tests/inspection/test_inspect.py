"""dtx inspect and dtx explain."""

import json
import re

import numpy as np
import pytest
import tensorflow as tf

import dtx as package
from dtx.inspection.explanation import explain
from dtx.inspection.explanation_text import explanation_lines
from dtx.planning.request import Request
from dtx.report.building import build_report
from dtx.rules.declaration import RULES
from tests.support import dtx, export, normal
from tests.support.allocations import traced_peaks
from tests.support.reports import COLUMNS, FIXTURE, SPEC, line_of, spec_file, transformer

PLANNED = ("--spec", FIXTURE / "spec.yaml")


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspect") / "out"
    package.expand(transformer(), folder, spec=FIXTURE / "spec.yaml")
    return folder


def cells(text, start):
    return re.split(
        r"  +", next(line.strip() for line in text.splitlines() if line.strip().startswith(start))
    )


def test_layouts_fold_layers_unless_all_are_asked_for(out, capsys):
    text = dtx(capsys, "inspect", "layouts", out)[1]
    assert text == dtx(capsys, "inspect", "layouts", transformer(), *PLANNED)[1]
    row = [
        "block_{0,1}/up/kernel x2",
        "float32[64, 256]",
        "[null, model]",
        "[64, 64]",
        f"line {line_of(SPEC, '/up/')}",
    ]
    assert cells(text, "block_{0,1}/up/kernel") == row
    assert "relu" not in text and "Costs assume tokens=8,32" in text
    text = dtx(capsys, "inspect", "layouts", out, "--all")[1]
    assert cells(text, "block_1/relu")[2:] == ["[data, null, model]", "[?, ?, 64]", "inferred"]
    report = json.loads(dtx(capsys, "inspect", "layouts", out, "--json")[1])
    assert report == json.loads((out / "report.json").read_text())


def test_one_tensor_is_drawn(out, capsys):
    def grid(*words):
        lines = dtx(capsys, "inspect", "layouts", *words)[1].splitlines()
        return [[cell.strip() for cell in line.split("|")[:-1]] for line in lines if "|" in line]

    assert grid(out, "--match", "block_0/relu") == [
        ["0:4", "0", "1", "2", "3"],
        ["4:8", "4", "5", "6", "7"],
    ]
    assert grid(out, "--match", "table")[1] == ["4000:8000", "1, 5"]
    assert grid(out, "--match", "*/relu") == []
    uneven = grid(transformer(), "--mesh", "data=4", "--shape", "tokens=5,2", "--match", "tokens")
    assert uneven == [["0:2", "0"], ["2:4", "1"], ["4:5", "2"], ["empty", "3"]]
    text = dtx(capsys, "inspect", "layouts", out, "--match", "block_0/qkv/bias")[1]
    assert cells(text, "1, 5") == ["1, 5", "[16:32, 80:96, 144:160]"]


def test_collectives_come_largest_first_with_their_causes(tmp_path, capsys):
    words = ["inspect", "collectives", transformer(), "--spec", spec_file(tmp_path, COLUMNS)]
    plan = json.loads(dtx(capsys, *words, "--json")[1])["serving_default"]
    sizes = [each["bytes"] for each in plan["collectives"]]
    assert (
        sizes == sorted(sizes, reverse=True)
        and len(set(sizes)) > 1
        and sum(sizes) == plan["communication_bytes"]
    )
    assert plan["sample_shapes"] == {"tokens": [8, 32]}
    (added,) = (each for each in plan["collectives"] if each["kind"] != "AllReduce")
    assert (added["layer"], added["causes"][0]["name"]) == ("block_1/down", "block_1/down/kernel")
    row = next(
        re.split(r"  +", line.strip())
        for line in dtx(capsys, *words)[1].splitlines()
        if "}/out" in line
    )
    assert row[:4] == ["384.0 KiB", "2", "AllReduce", "model"] and "MatMul" in row[5]
    assert row[4].startswith(str(line_of(COLUMNS, "/out/")))


def test_costs_group_the_devices_that_are_alike(out, capsys):
    text = dtx(capsys, "inspect", "costs", out)[1]
    assert cells(text, "0, 4")[-1] == "480.0 KiB" and cells(text, "1-3, 5-7")[-1] == "160.0 KiB"


def test_the_memory_estimate_is_above_a_traced_run(out):
    """The trace is of shared memory and of one op at a time, so it has nothing in transit."""
    estimate = json.loads((out / "report.json").read_text())["signatures"]["serving_default"][
        "device_activation_bytes"
    ]
    assert 1 <= max(estimate) / max(traced_peaks(out, "serving_default")) < 2.5


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--mesh", "data=2"], "planned already"),
        (["--match", "relu"], "try '*relu*'"),
        (["--match", "block_0/rellu"], "Nearest: block_0/relu"),
        (["--signature", "serving"], "Nearest: serving_default"),
    ],
)
def test_bad_requests(out, capsys, words, said):
    status, _, err = dtx(capsys, "inspect", "layouts", out, *words)
    assert status == 2 and said in err


def test_every_listed_name_can_stand_in_a_spec(capsys):
    found = json.loads(dtx(capsys, "inspect", "names", transformer(), "--json")[1])
    aliases = [name for entry in found["variables"].values() for name in entry["names"]]
    spec = {
        key: dict.fromkeys(each, "replicated")
        for key, each in found["signatures"]["serving_default"].items()
    }
    report = package.analyze(
        transformer(), mesh="x=2", spec=spec | {"variables": dict.fromkeys(aliases, "replicated")}
    )
    assert "blocks/0/up/kernel" in aliases and len(report["variables"]) == 17
    assert set(report["signatures"]["serving_default"]["tensors"]) <= set(spec["tensors"])
    assert (
        "also blocks/0/up/kernel"
        in dtx(capsys, "inspect", "names", transformer(), "--match", "*up/kernel")[1]
    )


def test_ops(tmp_path, capsys, monkeypatch):
    monkeypatch.delitem(RULES, "Erf")
    model = export(tmp_path / "m", lambda x: tf.math.erf(tf.tanh(x)), {"x": [8]})
    assert {"MatMul", "Tanh"} <= set(json.loads(dtx(capsys, "inspect", "ops", "--json")[1]))
    assert json.loads(dtx(capsys, "inspect", "ops", model, "--json")[1]) == ["Erf"]
    assert cells(dtx(capsys, "inspect", "ops", model)[1], "Erf") == [
        "Erf",
        "1",
        "it has no sharding rule",
    ]


def test_ops_that_only_have_a_shape_are_told_apart(tmp_path, capsys):
    assert {"MatMul", "ListDiff  (shape only)"} <= set(
        dtx(capsys, "inspect", "ops")[1].splitlines()
    )
    marked = json.loads(dtx(capsys, "inspect", "ops", "--shape-only", "--json")[1])
    assert "StringFormat" in marked and "MatMul" not in marked
    model = export(
        tmp_path / "m",
        lambda x: tf.raw_ops.ListDiff(x=x, y=[tf.cast(tf.size(x), "float32")])[0],
        {"x": [None]},
    )
    assert cells(dtx(capsys, "inspect", "ops", model)[1], "ListDiff") == [
        "ListDiff",
        "1",
        "its rule is shape only",
    ]
    assert json.loads(dtx(capsys, "inspect", "ops", model, "--shape-only", "--json")[1]) == [
        "ListDiff"
    ]
    assert json.loads(dtx(capsys, "inspect", "ops", model, "--json")[1]) == []


def test_shapes_name_dynamic_sizes(capsys):
    text = dtx(capsys, "inspect", "shapes", transformer(), "--shape", "tokens=?,7")[1]
    assert cells(text, "block_{0,1}/Softmax")[2] == "float32[tokens[0], 4, 7, 7]"


def test_the_annotated_graph_runs_in_stock_tensorflow(tmp_path, capsys):
    table = normal(4096, 3)

    def net(x, w):
        def turn(at, state):
            state = tf.cond(at > 0, lambda: tf.tanh(state @ w), lambda: state + x)
            return at + 1, tf.switch_case(
                at, [lambda: state * 2, lambda: state + tf.constant(table)[at]]
            )

        return tf.while_loop(lambda at, _: at < 3, turn, (tf.constant(0), x))[1]

    w, x = normal(3, 3), normal(5, 3)
    model = export(tmp_path / "m", net, {"x": [None, 3]}, {"w": w})
    assert dtx(capsys, "inspect", "shapes", model, "--annotate", tmp_path / "g.pb")[0] == 0
    assert dtx(capsys, "inspect", "shapes", model, "--annotate", model / "saved_model.pb")[0] == 2
    definition = tf.compat.v1.GraphDef.FromString((tmp_path / "g.pb").read_bytes())

    def shapes(attrs):
        return [tf.TensorShape(shape).as_list() for shape in attrs["_global_shape"].list.shape]

    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        tf.import_graph_def(definition, name="")
        assert all(
            len(shapes(op.node_def.attr)) == len(op.outputs)
            for op in session.graph.get_operations()
        )
        handle = session.graph.get_operation_by_name("w")
        assert shapes(handle.node_def.attr) == [[3, 3]]
        session.run(tf.raw_ops.AssignVariableOp(resource=handle.outputs[0], value=w))
        result = session.run("out0:0", {"x:0": x})
    np.testing.assert_allclose(result, net(tf.constant(x), tf.constant(w)), rtol=1e-5, atol=1e-6)
    assert len(definition.library.function) == 6
    for function in definition.library.function:
        arguments = [
            shapes(function.arg_attr[at].attr)[0] for at in range(len(function.signature.input_arg))
        ]
        assert [None, 3] in arguments and len(shapes(function.attr)) == len(
            function.signature.output_arg
        )
        assert all("_global_shape" in node.attr for node in function.node_def)
        resources = [
            at for at, arg in enumerate(function.signature.input_arg) if arg.type == tf.resource
        ]
        assert all(arguments[at] == [3, 3] for at in resources)


def explained(capsys, tensor, *words):
    return json.loads(
        dtx(capsys, "explain", transformer(), tensor, "--json", *(words or PLANNED))[1]
    )


def test_explain_follows_each_axis_to_its_spec_line(capsys):
    chains = {chain["axis"]: chain for chain in explained(capsys, "block_0/relu")["chains"]}
    assert chains["model"]["pin"]["spec_line"] == line_of(SPEC, "/up/")
    assert chains["data"]["pin"]["name"] in ("tokens", "features")
    assert all(chain["steps"][-1]["name"] == "block_0/relu" for chain in chains.values())
    (chain,) = explained(capsys, "blocks/0/up/bias")["chains"]
    assert chain["start"] == "block_0/up/kernel" and not chain["steps"][-1]["forward"]
    assert explained(capsys, "tokens")["pin"]["spec_line"] == line_of(SPEC, "tokens: [data")
    assert (
        explained(capsys, "features", "--mesh", "data=2")["chains"][0]["pin"]["origin"] == "default"
    )
    assert (
        explained(capsys, "block_0/out/bias")["whole_because"]
        == "no split from the spec reaches it"
    )


def test_explain_shows_how_a_conflict_was_settled(tmp_path, capsys):
    spec = spec_file(tmp_path, COLUMNS)
    (conflict,) = explained(capsys, "block_1/down/kernel", "--spec", spec)["conflicts"]
    lines = {cause["spec_line"] for each in conflict["tensors"] for cause in each["causes"]}
    assert {line_of(COLUMNS, "block_1/down"), line_of(COLUMNS, "/up/")} <= lines
    chosen, *others = conflict["options"]
    assert (
        chosen["chosen"] and others and all(chosen["bytes"] <= other["bytes"] for other in others)
    )
    text = dtx(capsys, "explain", transformer(), "block_1/down/kernel", "--spec", spec)[1]
    assert "Conflict at block_1/down/MatMul" in text and "at tokens=8,32" in text


def test_explain_has_an_answer_for_every_name(tmp_path, capsys):
    plan = Request(transformer(), spec=spec_file(tmp_path, COLUMNS)).plan()
    report = build_report(plan)
    found = json.loads(dtx(capsys, "inspect", "names", transformer(), "--json")[1])
    for name in (*found["variables"], *found["signatures"]["serving_default"]["tensors"]):
        answer = explain(plan, report, name)
        assert answer["pin"] or answer["whole_because"] or answer["chains"], name
        assert all(chain["pin"] for chain in answer["chains"]), name
        assert name in explanation_lines(answer, None)[0].text
    status, _, err = dtx(capsys, "explain", transformer(), "up/kernel", *PLANNED)
    assert status == 2 and "block_{0,1}/up/kernel" in err
