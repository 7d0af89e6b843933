"""What must not slip through dtx check, and what it says when it cannot check at all."""

import json
from xml.etree import ElementTree

import pytest
import tensorflow as tf

import dtx as package
from tests.support import dtx, export, normal
from tests.support.reports import FIXTURE, NO_LIMITS, SPEC, line_of, spec_file, transformer


def severities(result):
    return {finding["code"]: finding["severity"] for finding in result["findings"]}


def two_layers(folder, width=100):
    weights = {"up": normal(8, width), "down": normal(width, 8)}
    return export(folder, lambda x, up, down: x @ up @ down, {"x": [16, 8]}, weights)


def with_signatures(folder, *names):
    doubled = tf.function(lambda x: {"y": x * 2}, [tf.TensorSpec([8])], autograph=False)
    tf.saved_model.save(tf.Module(), str(folder), dict.fromkeys(names, doubled))
    return folder


@pytest.mark.parametrize(
    ("kept", "selected", "passed"),
    [(["a"], [], False), (["a"], ["a"], False), (["a", "b"], ["a"], True)],
)
def test_a_lost_signature_fails_and_one_left_out_does_not(kept, selected, passed, tmp_path):
    options = {"mesh": "d=2", "baseline": tmp_path / "plan.json"}
    package.check(with_signatures(tmp_path / "old", "a", "b"), update=True, **options)
    result = package.check(with_signatures(tmp_path / "new", *kept), signatures=selected, **options)
    assert result["passed"] == passed
    assert severities(result) == {"signature": "note" if passed else "error"}


def test_work_has_a_limit(tmp_path):
    model, all_work = two_layers(tmp_path / "model"), 2 * 2 * 16 * 8 * 100

    def check(layout, limit):
        spec = {"inputs": {"x": layout}, "limits": {"max_device_flops": limit}}
        return package.check(model, mesh="d=2", spec=spec)

    for limit in (all_work // 2, "2.56e+4", 2.56e4, "25.6 kFLOP"):
        assert check(["d", None], limit)["limits"][0]["limit"] == all_work // 2
    assert check(["d", None], all_work // 2)["passed"]
    assert not check(["d", None], all_work // 2 - 1)["passed"]
    finding = check("replicated", all_work // 2)["findings"][0]
    assert finding["code"] == "max_device_flops" and "on device 0" in finding["message"]
    assert finding["details"][0]["text"] == "51.2 kFLOP: matmul{,_1} x2, not split"
    with pytest.raises(package.SpecError, match="not a number of operations"):
        check("replicated", "6GiB")


def test_a_found_spec_keeps_the_limit_on_work(tmp_path, capsys):
    spec = spec_file(tmp_path, "limits: {max_device_flops: 6.0e+9}")
    found = dtx(capsys, "plan", two_layers(tmp_path / "model"), "--mesh", "d=2", "--spec", spec)[1]
    assert "max_device_flops: 6000000000\n" in found


@pytest.mark.parametrize(
    ("width", "slack", "passed"),
    [
        (101, None, False),
        (105, "5%", True),
        (105, 5, True),
        (106, "5%", False),
        (101, "0.5", False),
    ],
)
def test_a_cost_may_rise_by_the_slack(width, slack, passed, tmp_path):
    options = {"mesh": "d=2", "baseline": tmp_path / "plan.json"}
    package.check(two_layers(tmp_path / "old"), update=True, **options)
    result = package.check(two_layers(tmp_path / "new", width), slack=slack, **options)
    assert result["passed"] == passed
    assert severities(result)["weights"] == ("note" if passed else "error")


def test_slack_excuses_no_layout_and_no_limit(tmp_path):
    options = {"mesh": "d=2", "baseline": tmp_path / "plan.json", "slack": "1000%"}
    package.check(model := two_layers(tmp_path / "model"), update=True, **options)
    spec = {"inputs": {"x": "replicated"}, "limits": {"max_device_weights": 1}}
    found = severities(package.check(model, spec=spec, **options))
    assert (found["layout"], found["max_device_weights"], found["memory"]) == (
        "error",
        "error",
        "note",
    )


@pytest.mark.parametrize(
    "flags", ["--slack 5%", "--slack=-5% --baseline p", "--slack x --baseline p"]
)
def test_bad_slack_is_refused(flags, capsys):
    status, _, err = dtx(capsys, "check", transformer(), "--mesh", "d=2", *flags.split())
    assert status == 2 and "--slack" in err


def test_a_change_of_traffic_says_what_changed(tmp_path):
    recorded = json.loads((FIXTURE / "plan.json").read_text())
    signature = recorded["signatures"]["serving_default"]
    signature["communication_bytes"] -= 1
    signature["traffic"]["embedding"] = {"AllReduce over model": 1024, "Halo over data": 2048}
    (tmp_path / "plan.json").write_text(json.dumps(recorded))
    result = package.check(transformer(), spec=spec_file(tmp_path), baseline=tmp_path / "plan.json")
    assert result["findings"][0]["details"][0]["text"] == (
        "+381.0 KiB: embedding, where AllReduce over model rose from 1.0 KiB to 384.0 KiB "
        "and Halo over data is gone (2.0 KiB)"
    )


def test_markdown_fits_a_comment_and_keeps_the_errors(tmp_path, capsys):
    recorded = json.loads((FIXTURE / "plan.json").read_text())
    for number in range(2000):
        recorded["signatures"][f"{'名' * 900}{number}"] = recorded["signatures"]["serving_default"]
    (tmp_path / "plan.json").write_text(json.dumps(recorded))
    words = ["check", transformer(), "--spec", spec_file(tmp_path), "--format", "markdown"]
    status, out, _ = dtx(capsys, *words, "--baseline", tmp_path / "plan.json")
    assert status == 1 and 20_000 < len(out.encode()) < 65_536
    assert "failed with 2,000 errors" in out and " more findings." in out and "--update" in out


BASELINE = (FIXTURE / "plan.json").read_text()
FAULTS = {  # the file at fault, its text, and the lines of its faults
    "two names": (
        "spec.yaml",
        "mesh: {d: 2}\nvariables:\n  ww: [d]\n  '<b>%': [d]\n",
        [3, 4],
    ),
    "not YAML": ("spec.yaml", "mesh: {d: 2}\ninputs:\n  *: [d]\n", [3]),
    "conflict": ("plan.json", BASELINE.replace("\n", "\n\n<<<<<<< ours\n", 1), [3]),
    "bad key": (
        "plan.json",
        BASELINE.replace('"collectives": 5', '"collectives": ""'),
        [line_of(BASELINE, '"collectives"')],
    ),
    "bad weight": (
        "plan.json",
        BASELINE.replace(
            '"embedding/table": {"dtype": "float32"', '"embedding/table": {"dtype": "x"'
        ),
        [line_of(BASELINE, '"embedding/table"')],
    ),
    "bad text graph": ("model.pbtxt", "node {\n  name: 'x'\n  op: 7\n}\n", [3]),
    "cut graph": ("model.pb", "\n\x7f", [None]),
}


@pytest.mark.parametrize(("file", "text", "lines"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_in_every_format(file, text, lines, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    for name, content in {"spec.yaml": SPEC, "plan.json": BASELINE, file: text}.items():
        (tmp_path / name).write_text(content)
    model = file if file.startswith("model") else transformer()

    def printed(form):
        words = ["check", model, "--spec", "spec.yaml", "--baseline", "plan.json", "--format", form]
        status, out, err = dtx(capsys, *words)
        assert status == 2 and err.startswith("error: ") and file in err
        return out

    result = json.loads(printed("json"))
    assert not result["passed"]
    assert [(each["file"], each["line"]) for each in result["findings"]] == [
        (file, line) for line in lines
    ]
    assert [
        line.partition("::")[2].partition("::")[0] for line in printed("github").splitlines()
    ] == [f"error file={file},line={line or 1},title=dtx fault" for line in lines]
    suite = ElementTree.fromstring(printed("junit")).find("testsuite")
    assert (suite.get("errors"), suite.get("failures")) == (str(len(lines)), "0")
    assert [case.find("error").get("message") for case in suite] == [
        each["message"] for each in result["findings"]
    ]
    assert all(each["message"] in printed("markdown") for each in result["findings"])
    assert printed("text") == ""


def test_a_fault_without_a_file_is_reported_too(tmp_path, capsys):
    spec = spec_file(tmp_path, NO_LIMITS)
    status, out, _ = dtx(capsys, "check", tmp_path / "none", "--spec", spec, "--format", "github")
    assert status == 2 and out.startswith("::error title=dtx fault::no model at")
    words = ["check", transformer(), "--spec", spec, "--op-library", "none.so", "--format", "junit"]
    assert "none.so is not a file" in ElementTree.fromstring(dtx(capsys, *words)[1]).findtext(
        ".//error"
    )
