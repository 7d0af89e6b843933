"""How many devices a model needs, which plans are shown beside the choice, and the time limit."""

import json
import math
import subprocess
import sys

import pytest
import tensorflow as tf

from dtx import api
from dtx.errors import NothingFits
from dtx.planning.topology import ONE_PROCESS, Topology
from dtx.search import deadline
from tests.search.test_search import SLOW_DEVICES, find
from tests.support import dtx, export, normal
from tests.support.machines import TWO_WORKERS

LAYER = 64 * 64 * 4
SAMPLES = {"samples": {"x": [16, 64]}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def layers(x, *weights):
        for w in weights:
            x = tf.tanh(x @ w)
        return x

    weights = {f"w{at}": normal(64, 64, seed=at) / 8 for at in range(8)}
    return export(tmp_path_factory.mktemp("m"), layers, {"x": [None, 64]}, weights)


@pytest.fixture
def machine(tmp_path):
    (tmp_path / "machine.yaml").write_text(TWO_WORKERS)
    return tmp_path / "machine.yaml"


@pytest.mark.parametrize(("layers", "devices"), [(8, 1), (7, 2), (3, 3), (2, 4)])
def test_a_limit_gives_the_fewest_devices(model, layers, devices):
    found = find(model, SAMPLES, weights=layers * LAYER)
    assert found.plan.mesh.devices == devices and found.summary.are_fewest_devices


def test_activations_raise_the_count_beyond_what_the_weights_need(model):
    spec, limit = {"samples": {"x": [64, 64]}, "inputs": {"x": ["d", None]}}, 7 * LAYER
    devices = find(model, spec, memory=limit).plan.mesh.devices
    assert devices == 3
    with pytest.raises(NothingFits):
        find(model, spec, devices=2, memory=limit)


def test_it_gives_up_where_more_devices_do_not_help(model, tmp_path):
    one_layer = export(tmp_path, tf.matmul, {"x": [None, 64]}, {"w0": normal(64, 64)})
    with pytest.raises(NothingFits, match="More devices save too little"):
        find(one_layer, {**SAMPLES, "variables": {"w0": None}}, weights=LAYER - 1)
    with pytest.raises(NothingFits, match="need 131,072 devices"):
        find(model, SAMPLES, weights=1)


def test_stages_take_what_their_devices_hold(model, tmp_path):
    found = find(model, SAMPLES, weights=(2 * LAYER, 6 * LAYER))
    assert found.plan.device_weight_bytes.tolist() == [2 * LAYER, 6 * LAYER]
    assert "max_device_weights: [32KiB, 96KiB]" in found.summary.spec

    spec = {"mesh": {"s": 2}, "stages": {"axis": "s"}, "place": {"w[012]": {"s": 0}}}
    limits = {"max_device_weights": [2 * LAYER, 7 * LAYER]}
    finding = api.check(model, spec={**spec, **SAMPLES, "limits": limits})["findings"][0]
    assert "16.0 KiB over the limit of 32.0 KiB" in finding["message"]
    assert "device 0" in finding["message"]


def test_the_machine_gives_the_devices_and_their_memory(model, machine):
    machine.write_text(TWO_WORKERS.replace("1 GiB", "[130KiB, 60KiB]").replace("cpu", "gpu"))
    found = find(model, SAMPLES, Topology.from_options(machine))
    assert found.plan.mesh.devices == 2
    assert (found.plan.memory() <= [130 << 10, 60 << 10]).all()
    assert not found.summary.candidates[0].fits


def test_one_device_and_replicas_are_shown_beside_the_choice(model):
    summary = find(model, SAMPLES, devices=2, weights=4 * LAYER).summary
    fits = {each.name: each.fits for each in summary.candidates}
    assert not fits["one device"] and not fits["replicas, with the batch split"] and fits["x=2"]
    (chosen,) = (each for each in summary.candidates if each.chosen)
    assert chosen.estimated_seconds == summary.estimated_seconds
    assert chosen.estimated_seconds == min(
        c.estimated_seconds for c in summary.candidates if c.fits
    )


def test_it_says_that_a_time_is_for_all_signatures(model, tmp_path):
    loaded = tf.saved_model.load(str(model))
    tf.saved_model.save(loaded, str(tmp_path), dict.fromkeys("ab", loaded.serve))
    one, both = (find(each, SAMPLES, devices=1).summary for each in (model, tmp_path))
    assert both.signatures == ["a", "b"]
    assert both.estimated_seconds == pytest.approx(2 * one.estimated_seconds, rel=0.2)
    assert "that of 2 calls" in both.spec and "calls, one for" not in one.spec


def test_it_says_when_splitting_only_makes_it_slower(model, machine):
    assert not find(model, SAMPLES, SLOW_DEVICES, devices=2).summary.splitting_is_slower
    summary = find(model, SAMPLES, Topology.from_options(machine), devices=2).summary
    assert summary.splitting_is_slower and "only makes it slower" in summary.spec


def test_no_layouts_are_sought_once_the_time_is_up(model, monkeypatch):
    monkeypatch.setattr(deadline, "_RESERVED_PLANS", math.inf)
    summary = find(model, SAMPLES, ONE_PROCESS, devices=4, weights=2 * LAYER).summary
    assert summary.timed_out and summary.mesh == {"stage": 4}
    assert set(summary.without_result) == {"x=4", "x=2,y=2", "stage=2,x=2"}


def test_planning_from_a_machine_needs_no_tensorflow(model, machine):
    words = ["plan", str(model), "--machine", str(machine), "--json"]
    command = [sys.executable, "-X", "importtime", "-m", "dtx", *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "scipy" in done.stderr and "tensorflow.python" not in done.stderr
    found = json.loads(done.stdout)
    assert found["has_given_rates"] and found["estimated_seconds"] > 700e-6
    assert {each["devices"] for each in found["candidates"]} == {1, 2}


def test_the_estimate_is_in_the_report_and_beside_the_measurement(model, machine, tmp_path, capsys):
    assert (
        "estimated_seconds" not in api.analyze(model, mesh="x=2")["signatures"]["serving_default"]
    )
    out = tmp_path / "out"
    words = ("--mesh", "x=2", "--sample", "x=4,64", "--machine", machine, "--no-validate")
    status, said, _ = dtx(capsys, "expand", model, *words, "-o", out)
    assert status == 0 and "A call takes an estimated" in said
    report = json.loads((out / "report.json").read_text())
    bench = json.loads(dtx(capsys, "bench", out, "--seconds", 0, "--json")[1])
    assert (
        bench["estimated_seconds"] == report["signatures"]["serving_default"]["estimated_seconds"]
    )
    assert "times the measured time" in bench["notes"][-1]


def test_counts_that_the_pinned_axes_cannot_share_are_stepped_over(tmp_path):
    one_layer = export(tmp_path, tf.matmul, {"x": [None, 60]}, {"w": normal(60, 60)})
    spec = {"variables": {"w": ["a", "b"]}, "samples": {"x": [4, 60]}}
    assert find(one_layer, spec, weights=60 * 60 * 4 // 5).plan.mesh.devices == 6


@pytest.mark.parametrize("words", ["--tile x=2,1", "--micro-batches 2"])
def test_tiles_and_micro_batches_leave_the_number_of_devices_open(model, capsys, words):
    limit = ("--max-device-weights", 4 * LAYER, "--json")
    found = json.loads(dtx(capsys, "plan", model, *words.split(), *limit)[1])
    assert math.prod(found["mesh"].values()) == 2


def test_one_device_is_held_against_the_plan_that_was_chosen(model, capsys):
    words = ("--stages", 2, "--sample", "x=4096,64", "--bandwidth", "100MB")
    assert "One device would do, and is no slower." in dtx(capsys, "plan", model, *words)[1]
