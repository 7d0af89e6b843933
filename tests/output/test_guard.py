"""Every command replaces only what dtx wrote and can write again."""

import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import dtx as package
from dtx.output.folder import OutputFolder, write_report
from dtx.runtime import saving
from dtx.runtime.session import Session
from dtx.tf.checkpoint import Checkpoint
from dtx.validation.validating import Validator
from tests.support import dtx
from tests.support.runtime import edit_weight, expand, export_mlp, export_trainer, normal, report_of

EXPAND = "expand model --mesh d=3 --force --no-validate -o"
TRAIN = "run out --inputs x.npz"


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guard")
    expand(export_trainer(folder / "model"), folder / "out", mesh="d=2")
    np.savez(folder / "x.npz", x=normal(4, 5))
    return folder


@pytest.fixture
def run(template, tmp_path, monkeypatch, capsys):
    """Runs a command in a copy of the template. Returns its status and what it said on stderr."""
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "work"))
    return lambda words: dtx(capsys, *words.split())[::2]


def put(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refuses(run, words, cause):
    before = everything()
    status, said = run(words)
    assert status == 2 and cause in said and everything() == before


@pytest.mark.parametrize("words", [f"{EXPAND} out", f"{TRAIN} --save-state out --force"])
def test_files_that_a_user_added_are_carried_over(words, run):
    added = [
        "out/notes.txt",
        "out/assets.extra/tf_serving_warmup_requests",
        "out/devices/mine/a.txt",
    ]
    for name in added:
        put(name, name)
    Path("out/link").symlink_to("../model")
    for _ in range(2):
        assert run(words)[0] == 0
        assert [Path(name).read_text() for name in added] == added and Path(
            "out/link"
        ).readlink() == Path("../model")


@pytest.mark.parametrize(
    "name", ["serving/session_config.pbtxt", "devices/1.pb", "variables/variables.index"]
)
def test_an_edited_file_is_named(name, run):
    put(f"out/{name}")
    refuses(run, f"{EXPAND} out", name)


def test_an_edit_survives_saving_in_place_and_stays_an_edit(run):
    put("out/serving/session_config.pbtxt")
    assert run(f"{TRAIN} --save-state out --force")[0] == 0
    assert Path("out/serving/session_config.pbtxt").read_text() == "mine"
    assert run("expand model --mesh d=2 --no-validate -o other")[0] == 0
    refuses(
        run, "run other --inputs x.npz --save-state out --force", "serving/session_config.pbtxt"
    )


def test_an_added_file_is_not_replaced_by_its_namesake(run):
    put("out/assets.extra/warm")
    put("model/assets.extra/warm", "the model's")
    refuses(run, f"{EXPAND} out", "assets.extra/warm")


@pytest.mark.parametrize(("state", "out"), [("state", "state"), ("base/2.unvalidated", "base/2")])
def test_only_a_state_replaces_trained_weights(state, out, run):
    assert run(f"{TRAIN} --save-state {state}")[0] == 0
    refuses(run, f"expand model --mesh d=2 --force -o {out}", f"{state} holds trained weights")
    with pytest.raises(package.InputError, match="trained weights"):
        package.expand("model", out, mesh="d=2", force=True)
    refuses(run, f"{TRAIN} --save-state {state}", "--force")
    assert run(f"{TRAIN} --save-state {state} --force")[0] == 0


def test_a_copy_of_untrained_weights_does_not_replace_trained_ones(run):
    expand(export_mlp("frozen"), Path("serving"), mesh="d=2")
    assert run(f"{TRAIN} --save-state state")[0] == 0
    refuses(run, "run serving --inputs x.npz --save-state state --force", "holds trained weights")


def test_weights_that_a_program_saved_into_a_folder_count_as_trained(run):
    expand(export_mlp("frozen"), Path("serving"), mesh="d=2")
    edit_weight(Path("serving"), "up/block_0", lambda block: block.fill(1))
    assert run("run serving --inputs x.npz --save-state serving --force")[0] == 0
    refuses(run, f"{EXPAND} serving", "holds trained weights")


@pytest.mark.parametrize(
    "change", [lambda _: Path("out").rename("moved"), lambda run: run(f"{EXPAND} out")]
)
def test_a_state_is_saved_though_its_folder_changes_during_the_run(change, run, monkeypatch):
    call = Session.call
    with monkeypatch.context() as patch:
        patch.setattr(Session, "call", lambda *given: (change(run), call(*given))[1])
        assert run(f"{TRAIN} --save-state state")[0] == 0
    assert report_of(Path("state"))["mesh"] == {"d": 2}
    assert Checkpoint(Path("state/variables/variables")).read("count/block_0") == 1


def test_empty_folders_and_permissions_are_carried_over(run):
    Path("out/logs/first").mkdir(parents=True)
    Path("out/logs").chmod(0o700)
    assert run(f"{EXPAND} out")[0] == 0
    assert Path("out/logs/first").is_dir() and Path("out/logs").stat().st_mode & 0o777 == 0o700


def test_gathered_weights_that_were_trained_are_never_replaced(run):
    assert run(f"{TRAIN} --save-state state")[0] == run("gather state -o weights")[0] == 0
    assert run("gather out -o weights --force")[0] == 0
    assert tf.train.load_variable("weights.backup-1", "count/.ATTRIBUTES/VARIABLE_VALUE") == 1


def test_a_state_that_cannot_take_its_place_is_kept_beside_it(run, monkeypatch):
    save = saving.save_state
    monkeypatch.setattr(
        saving, "save_state", lambda *given, **named: (put("state/mine"), save(*given, **named))
    )
    status, said = run(f"{TRAIN} --save-state state")
    assert status == 2 and "state.new-1" in said
    assert report_of(Path("state.new-1"))["trained"] and Path("state/mine").exists()


def test_a_spec_inside_the_destination_is_refused_in_python_too(run):
    put("out/mine.yaml", "mesh: {d: 2}")
    with pytest.raises(package.InputError, match="only reads"):
        package.expand("model", "out", spec="out/mine.yaml", force=True)


def test_a_result_replaces_another_only_once_it_is_valid(run):
    np.savez("bad.npz", x=normal(2, 4))
    status, said = run("expand model --mesh d=3 -o out --force --inputs bad.npz")
    assert (
        status == 2
        and "The result is in out.unvalidated" in said
        and report_of(Path("out"))["mesh"] == {"d": 2}
    )
    assert run("expand model --mesh d=4 -o out --force")[0] == 0
    assert report_of(Path("out"))["validation"]["passed"] and not Path("out.unvalidated").exists()


def test_of_two_runs_for_one_version_the_first_is_published(run, monkeypatch):
    errors, validate = [], Validator.run

    def second():
        with pytest.raises(package.InputError, match="--force") as error:
            package.expand("model", "base/1", mesh="d=4")
        errors.append(error)

    def racing(*given):
        other.start()
        other.join(3)
        return validate(*given)

    other = threading.Thread(target=second)
    monkeypatch.setattr(Validator, "run", racing)
    package.expand("model", "base/1", mesh="d=2")
    other.join()
    assert errors and report_of(Path("base/1"))["validation"]["passed"]
    assert [each.name for each in Path("base").iterdir()] == ["1"] and len(
        list(Path("base/1/devices").iterdir())
    ) == 2


def test_a_result_that_changes_during_its_validation_is_not_published(run, monkeypatch):
    validate = Validator.run
    monkeypatch.setattr(
        Validator, "run", lambda *given: (validate(*given), put("base/1.unvalidated/host.pb"))[0]
    )
    status, said = run("expand model --mesh d=2 -o base/1")
    assert (
        status == 3
        and "changed while it was being validated" in said
        and not Path("base/1").exists()
    )


def test_a_validation_is_not_recorded_in_another_result(run):
    folder = OutputFolder(Path("out"))
    run(f"{EXPAND} out")
    with pytest.raises(package.RunError, match="another result"):
        write_report(folder.path, folder.report)


WRITERS = {
    "y.npz": f"{TRAIN} --outputs",
    "found.yaml": "plan model --mesh d=2 -o",
    "shapes.pb": "inspect shapes model --annotate",
    "shapes.pbtxt": "inspect shapes model --annotate",
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_replaced_only_while_it_is_as_dtx_wrote_it(name, run):
    words = f"{WRITERS[name]} {name}"
    Path(name).touch()
    assert [run(words)[0] for _ in range(2)] == [0, 0]
    written = Path(name).read_bytes()
    for content in (written + b"# mine\n", b"\n" + written, b"mine"):
        Path(name).write_bytes(content)
        refuses(run, words, f"{name} exists")
    refuses(run, f"{WRITERS[name]} out/saved_model.pb", "saved_model.pb exists")


def test_force_renames_an_edited_plan(run):
    for number in (1, 2):
        put("found.yaml", f"# mine {number}")
        status, said = run("plan model --mesh d=2 -o found.yaml --force")
        assert status == 0 and f"found.backup-{number}.yaml" in said
    assert [Path(f"found.backup-{number}.yaml").read_text() for number in (1, 2)] == [
        "# mine 1",
        "# mine 2",
    ]


def test_notes_that_mention_a_baseline_are_no_baseline(run):
    put("notes.md", 'A baseline starts with {"dtx_baseline": 1')
    refuses(run, "check model --mesh d=2 --update --baseline notes.md", "notes.md exists")


def test_gather_replaces_only_its_own_checkpoints(run):
    put("lone.data-00000-of-00001")
    refuses(run, "gather out -o lone", "lone.data-00000-of-00001 exists")
    tf.train.Checkpoint(w=tf.Variable(7)).write("step")
    refuses(run, "gather out -o step", "step.index exists")
    assert [run("gather out -o step --force")[0] for _ in range(2)] == [0, 0]
    assert tf.train.load_variable("step.backup-1", "w/.ATTRIBUTES/VARIABLE_VALUE") == 7
    assert tf.train.load_variable("step", "count/.ATTRIBUTES/VARIABLE_VALUE") == 0
    assert not Path("step.backup-2.index").exists()
    refuses(run, "gather out -o step", "--force")
