"""Dividing GPUs into logical ones, on imitated machines."""

import numpy as np
import pytest
import tensorflow as tf

from dtx import api
from dtx.errors import RunError
from dtx.output.folder import OutputFolder
from dtx.runtime.expanded import ExpandedSession
from dtx.runtime.gpus import create_logical_gpus, local_gpus
from dtx.runtime.session import session_config
from tests.support.gpus import FakeMachine, gpu_plan
from tests.support.runtime import normal, run

FOUR = {f"GPU:{at}" for at in range(4)}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpus")
    np.savez(folder / "in.npz", x=normal(3, 5))
    return gpu_plan(folder)


def gpus_for(out):
    create_logical_gpus(folder := OutputFolder(out))
    return local_gpus(folder)


@pytest.mark.parametrize(
    ("cards", "megabytes", "where"),
    [
        (1, [[3000] * 4], "4 logical GPUs of 1 card"),
        (2, [[6000] * 2] * 2, "4 logical GPUs of 2 cards"),
        (3, [[6000] * 2] * 3, "4 logical GPUs of 2 cards"),
        (4, [[]] * 4, "4 GPUs"),
    ],
)
def test_cards_are_divided_only_if_they_are_too_few(out, monkeypatch, cards, megabytes, where):
    machine = FakeMachine(monkeypatch, cards)
    gpus = gpus_for(out)
    assert (machine.megabytes(), str(gpus)) == (megabytes, where)
    # TensorFlow refuses a session that maps GPU:K to another card than eager ops do.
    ours, eager = session_config(4, gpus), machine.context.config
    assert ours.device_count == {"CPU": 4, "GPU": cards}
    assert ours.gpu_options.visible_device_list == eager.gpu_options.visible_device_list
    assert (
        ours.gpu_options.experimental.virtual_devices
        == eager.gpu_options.experimental.virtual_devices
    )


def test_hidden_cards_are_left_alone(out, monkeypatch):
    machine = FakeMachine(monkeypatch, 2)
    machine.context.set_visible_devices(machine.cards[1:], "GPU")
    assert gpus_for(out).config.gpu_options.visible_device_list == "1"
    assert machine.megabytes() == [[], [3000] * 4]


@pytest.mark.parametrize(("parts", "where"), [(5, "4 logical GPUs of 1 card"), (2, "None")])
def test_a_programs_own_division_is_kept(out, monkeypatch, parts, where):
    machine = FakeMachine(monkeypatch, 1)
    tf.config.set_logical_device_configuration(
        machine.cards[0], [tf.config.LogicalDeviceConfiguration(100)] * parts
    )
    assert (str(gpus_for(out)), machine.megabytes()) == (where, [[100] * parts])


def test_a_plan_for_cpus_touches_no_gpu(out, monkeypatch):
    machine, folder = FakeMachine(monkeypatch, 1), OutputFolder(out)
    folder.on_gpus = False
    create_logical_gpus(folder)
    assert (local_gpus(folder), machine.megabytes(), machine.configs) == (None, [[]], [])


def test_a_failed_division_names_the_way_out(out, monkeypatch):
    def refuse(**_):
        raise tf.errors.InternalError(None, None, "the card is busy")

    FakeMachine(monkeypatch, 1)
    monkeypatch.setattr(tf.compat.v1, "Session", refuse)
    with pytest.raises(
        RunError, match=r"(?s)cannot divide 1 GPU into 4: the card is busy.*CUDA_VISIBLE_DEVICES"
    ):
        gpus_for(out)


def test_run_uses_the_logical_gpus(out, monkeypatch):
    machine = FakeMachine(monkeypatch, 1)
    ran = run(out, [out.parent / "in.npz"])
    assert (ran.where, ran.warnings, machine.placed) == ("4 logical GPUs of 1 card", [], FOUR)


def test_validate_uses_the_logical_gpus(out, monkeypatch):
    machine = FakeMachine(monkeypatch, 1)
    result = api.validate(out)
    assert (result["passed"], result["ran_on"], machine.placed) == (
        True,
        "4 logical GPUs of 1 card",
        FOUR,
    )


def test_only_validation_turns_tf32_off(out, monkeypatch):
    FakeMachine(monkeypatch, 1)
    seen, call, is_enabled = (
        [],
        ExpandedSession.call,
        tf.config.experimental.tensor_float_32_execution_enabled,
    )
    monkeypatch.setattr(
        ExpandedSession, "call", lambda *arguments: seen.append(is_enabled()) or call(*arguments)
    )
    api.validate(out)
    assert seen and not any(seen)
    run(out, [out.parent / "in.npz"])
    assert seen[-1]


@pytest.mark.parametrize("cards", [0, 1])
def test_cpus_stand_in_without_a_gpu_that_can_still_be_divided(out, monkeypatch, cards):
    machine = FakeMachine(monkeypatch, cards)
    with monkeypatch.context() as started:
        started.setattr(machine.context, "_context_handle", object())  # as after the first eager op
        ran = run(out, [out.parent / "in.npz"])
    assert (ran.where, machine.placed) == ("4 logical CPU devices", set())
    assert ran.warnings == ["the model is placed on 4 GPUs, but ran on CPUs for lack of them"]
