"""What a release wrote still opens whole, and what was written against it still works."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import dtx as package
from fixtures.released import record
from tests.support import call, dtx

RELEASES = sorted(file.parent for file in Path(record.__file__).parent.glob("*/commands.json"))
MEMORY_KEYS = (
    "peak_device_bytes",
    "device_activation_bytes",
    "largest_at_peak",
    "largest_at_peak_on",
    "overhead_at_peak",
)
CHECK = "check model --spec spec.yaml --baseline plan.json"
# Without --machine, these options still have these defaults.
DEFAULTS_FROM_THE_MACHINE = {
    "--device-type cpu|gpu": "--device-type cpu|gpu default cpu",
    "--processes N": "--processes N default 1",
}


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))


def read(file):
    return json.loads(Path(file).read_text())


def without_memory(document):
    """The estimate of memory has been raised, with an upgrade step."""
    if isinstance(document, list):
        return list(map(without_memory, document))
    if isinstance(document, dict) and document.get("name") == "max_device_memory":
        return {key: document[key] for key in ("name", "limit", "passed")}
    if not isinstance(document, dict):
        return document
    return {key: without_memory(value) for key, value in document.items() if key not in MEMORY_KEYS}


def upgrade_baseline(capsys, words):
    """The upgrade step: a released baseline fails on its memory alone, and is recorded again."""
    verdict = json.loads(dtx(capsys, *words.split(), "--format", "json")[1])
    assert {each["code"] for each in verdict["findings"] if each["severity"] == "error"} <= {
        "memory"
    }
    assert dtx(capsys, *words.split(), "--update")[0] == 0


def read_reworded(file):
    """Released JSON, with the two messages that a new plan words differently."""
    text = Path(file).read_text()
    text = text.replace("runs whole on", "runs replicated on")
    return json.loads(text.replace("ops that run whole", "ops that run replicated"))


def within(later, released):
    """`later` without the keys that were added since."""
    if isinstance(later, dict) and isinstance(released, dict):
        return {
            key: within(value, released[key]) for key, value in later.items() if key in released
        }
    if isinstance(later, list) and isinstance(released, list) and len(later) == len(released):
        return [within(*pair) for pair in zip(later, released, strict=True)]
    return later


def assert_same_arrays(got, file):
    want = np.load(file)
    assert set(got) == set(want)
    for key in want:
        np.testing.assert_allclose(got[key], want[key], rtol=1e-4, atol=1e-4)


def test_every_command_and_flag_is_still_there():
    now = record.surface()
    for command, lines in read("commands.json").items():
        choices = {"", *re.findall(r"\|\w+", " ".join(lines))}  # More may be added.
        with_defaults = (DEFAULTS_FROM_THE_MACHINE.get(line, line) for line in now[command])
        pieces = (re.split(r"(\|\w+)", line) for line in with_defaults)
        offered = [
            "".join(part for part in each if part in choices or part[0] != "|") for each in pieces
        ]
        kept = [line for line in offered if line in lines or "required" in line]
        assert sorted(kept) == sorted(lines), command
        assert [line for line in kept if line[0] != "-"] == [
            line for line in lines if line[0] != "-"
        ], command


@pytest.mark.parametrize(
    "words", [words for words, file in record.COMMANDS.items() if str(file).endswith(".json")]
)
def test_printed_json_keeps_its_keys_and_values(words, capsys):
    released = read_reworded(record.COMMANDS[words])
    if words.startswith(CHECK):
        upgrade_baseline(capsys, CHECK)
        released = without_memory(released)
    status, out, _ = dtx(capsys, *words.split())
    assert status == 0 and within(json.loads(out), released) == released


@pytest.mark.parametrize("words", ["spec.yaml", "starter.yaml", "found.yaml --signature train"])
def test_specs_still_plan(words, capsys):
    assert dtx(capsys, "check", "model", "--spec", *words.split())[0] == 0


@pytest.mark.parametrize("folder", ["out", "trained"])
def test_reports_open_whole(folder, capsys):
    released = read(f"{folder}/report.json")
    assert (
        within(json.loads(dtx(capsys, "inspect", "layouts", folder, "--json")[1]), released)
        == released
    )
    assert [
        dtx(capsys, "inspect", view, folder)[0] for view in ("layouts", "collectives", "costs")
    ] == [0, 0, 0]


def test_the_folder_validates_and_runs(capsys):
    released = read("out/report.json") | {"validation": None}
    assert dtx(capsys, "validate", "out", "--model", "model", "--inputs", "inputs.npz")[0] == 0
    assert within(read("out/report.json"), released) | {"validation": None} == released
    assert dtx(capsys, "run", "out", "--inputs", "inputs.npz", "--outputs", "now.npz")[0] == 0
    assert_same_arrays(np.load("now.npz"), "outputs.npz")
    assert (
        dtx(
            capsys,
            "expand",
            "model",
            "--spec",
            "spec.yaml",
            "-o",
            "out",
            "--force",
            "--no-validate",
        )[0]
        == 0
    )


def test_force_tells_a_released_folder_from_what_a_user_put_there(capsys):
    expand = ["expand", "model", "--spec", "spec.yaml", "--force", "--no-validate", "-o"]
    Path("out/assets/mine.txt").write_text("mine")
    assert dtx(capsys, *expand, "out")[0] == 0 and Path("out/assets/mine.txt").read_text() == "mine"
    status, _, said = dtx(capsys, *expand, "trained")
    assert status == 2 and "trained weights" in said
    train = ["--signature", "train", "--inputs", "inputs.npz", "--force", "--save-state"]
    assert dtx(capsys, "run", "trained", *train, "trained")[0] == 0
    if Path("staged").exists():
        shutil.copytree("staged-trained/variables", "staged/variables", dirs_exist_ok=True)
        status, _, said = dtx(capsys, *expand, "staged")
        assert status == 2 and "variables/variables.index" in said


def test_the_saved_state_runs_trains_on_and_gathers(capsys):
    assert dtx(capsys, "run", "trained", "--inputs", "inputs.npz", "--outputs", "now.npz")[0] == 0
    assert_same_arrays(np.load("now.npz"), "trained-outputs.npz")
    train = ["--signature", "train", "--inputs", "inputs.npz", "--save-state", "more"]
    assert dtx(capsys, "run", "trained", *train)[0] == 0 and read("more/report.json")["trained"]
    assert dtx(capsys, "gather", "more", "--model", "model", "-o", "weights")[0] == 0
    original = tf.saved_model.load("model")
    for _ in range(4):
        original.signatures["train"](x=np.load("inputs.npz")["x"])
    gathered = tf.train.load_variable("weights", "down/.ATTRIBUTES/VARIABLE_VALUE")
    np.testing.assert_allclose(gathered, original.down, atol=1e-5)


def test_stages_places_assumptions_and_compiled_pieces(capsys):
    if not Path("staged").exists():
        pytest.skip("this release had none of them")
    for folder in ("staged", "staged-trained"):
        released = read(f"{folder}/report.json")
        served = released["signatures"]["serving_default"]
        assert (
            served["staging"]
            and served["compiled"]["pieces"]
            and released["variables"]["head"]["place_line"]
        )
        assert (
            within(json.loads(dtx(capsys, "inspect", "layouts", folder, "--json")[1]), released)
            == released
        )
        assert (
            dtx(
                capsys,
                "run",
                folder,
                "--inputs",
                "deep-inputs.npz",
                "--outputs",
                f"now-{folder}.npz",
            )[0]
            == 0
        )
        assert_same_arrays(np.load(f"now-{folder}.npz"), f"{folder}-outputs.npz")
    assert (
        dtx(capsys, "validate", "staged", "--model", "deep", "--inputs", "deep-inputs.npz")[0] == 0
    )
    upgrade_baseline(capsys, "check deep --spec staged.yaml --baseline staged-plan.json")
    assert dtx(capsys, "gather", "staged-trained", "--model", "deep", "-o", "weights")[0] == 0
    original = tf.saved_model.load("deep")
    for _ in range(2):
        original.signatures["train"](x=np.load("deep-inputs.npz")["x"])
    gathered = tf.train.load_variable("weights", "head/.ATTRIBUTES/VARIABLE_VALUE")
    np.testing.assert_allclose(gathered, original.head, atol=1e-5)


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("check model --spec spec.yaml --baseline plan.json", 0),
        ("check model --spec spec.yaml --baseline out/report.json --slack 100", 0),
        ("check model --spec spec.yaml --baseline plan.json --mesh data=2,model=2", 1),
        ("plan model --mesh model=2 --signature train --max-device-weights 8", 1),
        ("validate trained --model model", 1),
        ("check model --spec inputs.npz", 2),
        ("expand model --spec spec.yaml -o out", 2),
        ("check model --spec spec.yaml --baseline spec.yaml/plan.json --update", 3),
    ],
)
def test_exit_statuses(words, status, capsys):
    if words.startswith(CHECK):
        upgrade_baseline(capsys, CHECK)
    assert dtx(capsys, *words.split())[0] == status


def test_python_calls(capsys):
    options = {
        "mesh": package.Mesh.parse("model=2,data=2"),
        "spec": "spec.yaml",
        "fetch": (),
        "tags": ["serve"],
    }
    options |= {
        "signatures": ["serving_default", "train"],
        "shapes": {"x": [None, 4]},
        "samples": ["x=6,4"],
    }
    released = read_reworded("out/report.json") | {"validation": None, "dtx": package.__version__}
    released = without_memory(released)
    report = package.analyze("model", **options)
    assert json.loads(json.dumps(report)) == report
    assert within(report, released) | {"source": released["source"]} == released
    upgrade_baseline(capsys, CHECK)
    assert package.check("model", baseline="plan.json", update=False, **options)["passed"]

    said = []
    flags = {
        "validate": True,
        "force": False,
        "device_type": "cpu",
        "processes": 2,
        "progress": said.append,
    }
    assert package.expand("model", "new", **flags, **options)["validation"]["passed"] and said
    assert_same_arrays(call("new", **np.load("inputs.npz")), "outputs.npz")
    result = package.validate(
        "out", "model", "inputs.npz", steps=2, tolerance=1e-3, allow_unsafe_ops=False
    )
    assert (
        result == read("out/report.json")["validation"]
        and result["signatures"]["train"]["calls"] == 2
    )

    assert package.Layout.parse(["data", None]).block(
        np.eye(4), package.Mesh({"data": 2}), 1
    ).shape == (2, 4)
    with pytest.raises(package.ValidationError):
        package.validate("trained", model="model")
    with pytest.raises(package.SpecError) as error:
        package.analyze("model", mesh={"data": 2}, spec={"inputs": {"z": None}})
    assert len(error.value.faults) == 1 and isinstance(error.value, package.InputError)
