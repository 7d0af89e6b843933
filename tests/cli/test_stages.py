"""Stages and places through the commands: written, shown, guarded and searched."""

import json

import numpy as np
import pytest
import tensorflow as tf
import yaml

from tests.support import call, dtx, export, normal

WIDTH = 128
LAYER = WIDTH * WIDTH * 4


def chain(path, count):
    def layers(x, *weights):
        for at, each in enumerate(weights):
            x = tf.tanh(tf.matmul(x, each, name=f"layer_{at}/product"), f"layer_{at}/tanh")
        return x

    return export(
        path,
        layers,
        {"x": [None, WIDTH]},
        {f"w{at}": normal(WIDTH, WIDTH, seed=at) / 11 for at in range(count)},
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chain(tmp_path_factory.mktemp("stages") / "model", 4)


def spec(folder, text):
    (folder / "spec.yaml").write_text(text)
    return "--spec", folder / "spec.yaml"


def test_one_flag_shards_and_every_view_knows_the_places(model, tmp_path, capsys):
    flags, out = ("--stages", 2, "--micro-batches", 4), tmp_path / "out"
    status, printed, err = dtx(capsys, "expand", model, *flags, "-o", out)
    assert status == 0 and "warning" not in err
    assert "4.0 KiB" in printed and "With 4 micro-batches" in printed
    assert "4.0 KiB to 1" in dtx(capsys, "inspect", "costs", out)[1]
    x = normal(3, WIDTH)
    np.testing.assert_allclose(call(out, x=x)["out0"], call(model, x=x)["out0"], atol=1e-5)
    assert set(call(out, "serving_default_shards", x=x)) == {"out0_1"}
    report = json.loads((out / "report.json").read_text())
    assert [report["variables"][f"w{at}"]["at"] for at in range(4)] == [
        {"stage": at // 2} for at in range(4)
    ]
    assert "at stage=1, on device 1" in dtx(capsys, "inspect", "layouts", out, "--match", "w3")[1]
    assert (
        "at stage=0 -> [(micro), null] at stage=1" in dtx(capsys, "inspect", "collectives", out)[1]
    )
    assert "is [null, null] at stage=1" in dtx(capsys, "explain", model, "w3", *flags)[1]
    report["variables"]["w0"]["at"] = {"stage": 2}
    (out / "report.json").write_text(json.dumps(report))
    status, _, err = dtx(capsys, "inspect", "layouts", out)
    assert status == 2 and "variables['w0'].at" in err


def test_a_baseline_guards_places_and_names_their_line(model, tmp_path, capsys):
    check = ("check", model, "--stages", 2, "--baseline", tmp_path / "plan.json")
    limited = spec(tmp_path, "limits: {max_replicated_variable: 1KiB}")
    assert dtx(capsys, *check, *limited, "--update")[0] == 0
    moved = spec(tmp_path, "place:\n  w0: {stage: 1}\n")
    status, printed, _ = dtx(capsys, *check, *moved, "--micro-batches", 2)
    assert status == 1 and "micro-batches were 1, and are 2" in printed
    assert (
        "spec.yaml:2: error: layout: weight w0 was [null, null] at stage=0, "
        "and is [null, null] at stage=1" in printed
    )
    assert "spec.yaml:2 places it" in dtx(capsys, "explain", model, "w0", "--stages", 2, *moved)[1]


def test_a_weight_that_fits_no_stage_comes_with_a_layout_that_does(model, tmp_path, capsys):
    limits = f"limits: {{max_device_weights: {LAYER // 2}}}\n"
    status, _, err = dtx(
        capsys, "expand", model, "--stages", 4, *spec(tmp_path, limits), "-o", tmp_path / "out"
    )
    assert status == 1 and not (tmp_path / "out").exists()
    assert (
        "w0 alone takes 64.0 KiB" in err
        and "add the mesh axis model=2" in err
        and "w0: [model, null]" in err
    )
    status, _, err = dtx(capsys, "plan", model, "--stages", 4, *spec(tmp_path, limits))
    assert status == 1 and "w0: [model, null]" in err
    mended = spec(tmp_path, limits + 'variables: {"w*": [model, null]}')
    assert dtx(capsys, "check", model, "--stages", 4, "--mesh", "model=2", *mended)[0] == 0


def test_too_many_stages_are_warned_of(model, capsys):
    assert "none is on stage 4, 5" in dtx(capsys, "check", model, "--stages", 6)[1]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("stages: {axis: stag}", "unknown axis 'stag'"),
        ("stages: {axis: s, micro_batches: 0}", "1 or more"),
        ("place: {w0: {s: 2}}", "indices 0 to 1"),
        ("place: {w9: {s: 0}}", "matches no variable or tensor"),
    ],
)
def test_faults_name_their_line(model, tmp_path, capsys, text, fault):
    status, _, err = dtx(capsys, "check", model, *spec(tmp_path, f"mesh: {{s: 2}}\n{text}"))
    assert status == 2 and "spec.yaml:2" in err and fault in err


def planned(capsys, model, *flags):
    status, printed, _ = dtx(
        capsys, "plan", model, "--sample", f"x=64,{WIDTH}", "--flops", 1e9, *flags
    )
    assert status == 0
    return yaml.safe_load(printed)


def test_the_search_finds_stages_only_on_slow_links(model, capsys):
    limit = ("--max-device-weights", 2 * LAYER)
    found = planned(capsys, model, "--devices", 2, *limit, "--bandwidth", "10MB")
    assert (found["mesh"], found["stages"]) == ({"stage": 2}, {"axis": "stage", "micro_batches": 8})
    assert "stages" not in planned(capsys, model, "--devices", 2, *limit, "--bandwidth", "100GB")


def test_the_search_puts_stages_on_the_slow_axis_and_splits_over_the_fast(tmp_path, capsys):
    model, links = chain(tmp_path / "model", 8), ("--bandwidth", "hosts=5MB,cards=100GB")
    found = planned(
        capsys, model, "--mesh", "hosts=2,cards=2", "--max-device-weights", 2 * LAYER, *links
    )
    assert (
        found["stages"]["axis"] == "hosts"
        and "cards" in str(found["variables"])
        and "outputs" not in found
    )


def test_given_stages_and_places_are_kept(model, tmp_path, capsys):
    flags = ("--stages", 2, "--micro-batches", 3)
    found = planned(
        capsys, model, *flags, "--devices", 4, *spec(tmp_path, "place: {w3: {stage: 1}}")
    )
    assert found["mesh"] == {"stage": 2, "x": 2} and found["place"] == {"w3": {"stage": 1}}
    starter = yaml.safe_load(dtx(capsys, "init", model, *flags)[1])
    assert found["stages"] == starter["stages"] == {"axis": "stage", "micro_batches": 3}


def test_the_search_fills_in_what_stages_leave_open(model, tmp_path, capsys):
    found = planned(
        capsys, model, "--stages", 2, "--devices", 4, *spec(tmp_path, "inputs: {x: [data, null]}")
    )
    assert found["mesh"] == {"stage": 2, "data": 2} and found["stages"]["micro_batches"] == 8
    limit = ("--max-device-weights", 2 * LAYER, "--bandwidth", "10MB")
    found = planned(
        capsys,
        model,
        "--devices",
        2,
        *limit,
        *spec(tmp_path, "stages: {axis: s, micro_batches: 8}"),
    )
    assert found["mesh"] == {"s": 2}
    status, _, err = dtx(
        capsys, "plan", model, "--devices", 2, *spec(tmp_path, "place: {w0: {tower: 1}}")
    )
    assert status == 2 and "spec.yaml:1: state the size of the axis tower" in err
