"""dtx check and dtx diff: limits, baselines, warnings and formats."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import tensorflow as tf
import yaml

import dtx as package
from dtx.rules.declaration import RULES
from tests.support import dtx, export, normal
from tests.support.reports import COLUMNS, FIXTURE, NO_LIMITS, SPEC, line_of, spec_file, transformer

ODD_NAME = "<b>&`x`|[red]%,::error::\n@all\x1b"


def errors(result):
    return {
        finding["code"]: finding for finding in result["findings"] if finding["severity"] == "error"
    }


def warnings(model, **spec):
    return {each["code"]: each["message"] for each in package.analyze(model, spec=spec)["warnings"]}


@pytest.fixture
def baseline(tmp_path):
    package.check(
        transformer(), spec=spec_file(tmp_path), baseline=tmp_path / "plan.json", update=True
    )
    return tmp_path / "plan.json"


@pytest.mark.parametrize(
    ("name", "actual", "contributor", "key"),
    [
        # Five all-reduces of float32[4, 32, 64] in each of two groups: three blocks go to the
        # leader, and three come back.
        ("max_communication", 5 * 2 * 6 * 4 * 32 * 64 * 4, "block_{0,1}/out", "*/out/kernel"),
        ("max_collectives", 5, "block_{0,1}/out", "*/out/kernel"),
        (
            "max_device_weights",
            (16_000 * 64 + 2 * (12 * 64 * 64 + 7 * 64)) + 4 * 64 * 4,
            "embedding/table",
            "table",
        ),
        ("max_device_memory", None, "embedding/table", "table"),
        ("max_replicated_variable", 64 * 4, "block_{0,1}/down/bias", None),
    ],
)
def test_a_limit_holds_to_the_byte_and_names_its_contributors(
    tmp_path, name, actual, contributor, key
):
    def check(limit):
        return package.check(
            transformer(), spec=spec_file(tmp_path, f"{NO_LIMITS}limits:\n  {name}: {limit}\n")
        )

    actual = actual or check(0)["signatures"]["serving_default"]["peak_device_bytes"]
    assert check(actual)["passed"]
    result = check(actual - 1)
    finding = errors(result)[name]
    assert not result["passed"] and result["limits"][0]["actual"] == actual
    assert re.search(r", 1( B)? over the limit", finding["message"])
    assert finding["spec_line"] == len(NO_LIMITS.splitlines()) + 2
    assert contributor in finding["details"][0]["text"]
    assert finding["details"][0]["spec_lines"][:1] == ([line_of(SPEC, key)] if key else [])


def test_a_fallback_breaks_the_limit_and_the_baseline(tmp_path, monkeypatch):
    monkeypatch.delitem(RULES, "Erf")
    before = export(tmp_path / "a", lambda x: tf.tanh(x), {"x": [8]})
    after = export(tmp_path / "b", lambda x: tf.math.erf(x, name="bend"), {"x": [8]})
    assert package.check(after, mesh="data=2", spec={"limits": {"allow_fallbacks": True}})["passed"]
    result = package.check(after, mesh="data=2", spec={"limits": {"allow_fallbacks": False}})
    assert "bend, Erf" in errors(result)["allow_fallbacks"]["details"][0]["text"]
    assert "fallback" in warnings(after, mesh="data=2")
    package.check(before, mesh="data=2", baseline=tmp_path / "plan.json", update=True)
    result = package.check(after, mesh="data=2", baseline=tmp_path / "plan.json")
    assert errors(result)["fallback"]["message"] == "bend (Erf) now runs replicated"


def test_the_committed_baseline_is_what_this_export_gives(baseline):
    assert baseline.read_bytes() == (FIXTURE / "plan.json").read_bytes()


def test_a_baseline_does_not_grow_with_the_mesh(tmp_path, baseline):
    spec = spec_file(tmp_path, NO_LIMITS)
    package.check(
        transformer(),
        mesh="data=256,model=4",
        spec=spec,
        baseline=tmp_path / "wide.json",
        update=True,
    )
    assert (
        len((tmp_path / "wide.json").read_text().splitlines())
        == len(baseline.read_text().splitlines())
        < 50
    )


def test_renumbered_layers_pass_but_their_layouts_are_still_guarded(tmp_path, baseline):
    again = transformer(first_block=1)
    assert package.check(again, spec=spec_file(tmp_path), baseline=baseline)["findings"] == []
    result = package.check(again, spec=spec_file(tmp_path, COLUMNS), baseline=baseline)
    assert "block_1/down/kernel was [model, null]" in result["findings"][0]["message"]


def test_from_init_to_a_guarded_plan(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    starter = dtx(capsys, "init", transformer(), "--mesh", "data=2,model=4")[1]
    spec_file(tmp_path, starter)
    command = shlex.split(re.search(r"dtx (check .*--update)", starter)[1])
    assert dtx(capsys, *command)[0] == 0
    assert json.loads((tmp_path / "plan.json").read_text()) == json.loads(
        (FIXTURE / "plan.json").read_text()
    )
    assert dtx(capsys, *command[:-1])[0] == 0

    changed = starter.replace("variables:\n", "variables:\n  block_1/down/kernel: [null, model]\n")
    spec_file(tmp_path, changed)
    status, out, _ = dtx(capsys, *command[:-1])
    place = f"spec.yaml:{line_of(changed, 'block_1/down')}"
    assert status == 1
    assert (
        f"{place}: error: layout: weight block_1/down/kernel was [model, null], "
        "and is [null, model]" in out
    )
    assert re.search(r"traffic in one call rose.*\n +\+[\d.]+ KiB: block_1/down,", out)
    assert "Costs assume tokens=8,32" in out


@pytest.mark.parametrize(
    ("old", "new", "codes"),
    [
        ("features: [data, null, null]", "features: [data, model, null]", {"layout"}),
        ('"*/down/kernel": [model, null]', '"*/down/kernel": [null, model]', {"layout", "traffic"}),
        (
            "embedding/table: [model, null]",
            "embedding/table: replicated",
            {"layout", "weights", "memory"},
        ),
        ("tokens: [8, 32]", "tokens: [4, 32]", {"sizes"}),
        ("{data: 2, model: 4}", "{model: 4, data: 2}", {"mesh"}),
    ],
)
def test_what_fails_against_a_baseline(tmp_path, baseline, old, new, codes):
    recorded = baseline.read_bytes()
    spec = spec_file(tmp_path, NO_LIMITS.replace(old, new))
    assert (
        codes
        <= set(errors(package.check(transformer(), spec=spec, baseline=baseline)))
        <= {*codes, "memory"}
    )
    assert baseline.read_bytes() == recorded
    assert package.check(transformer(), spec=spec, baseline=baseline, update=True)["passed"]
    assert package.check(transformer(), spec=spec, baseline=baseline)["passed"]


@pytest.mark.parametrize("cost", ["communication_bytes", "peak_device_bytes"])
@pytest.mark.parametrize(
    ("offset", "severity", "way"), [(-1, "error", "rose"), (1, "note", "fell")]
)
def test_a_byte_more_fails_and_a_byte_less_is_noted(
    tmp_path, baseline, cost, offset, severity, way
):
    recorded = json.loads(baseline.read_text())
    recorded["signatures"]["serving_default"][cost] += offset
    baseline.write_text(json.dumps(recorded))
    result = package.check(transformer(), spec=spec_file(tmp_path), baseline=baseline)
    (finding,) = result["findings"]
    assert result["passed"] == (severity == "note") and finding["severity"] == severity
    assert way in finding["message"] and "by 1 B" in finding["message"]


def test_bad_baselines(tmp_path, baseline, capsys):
    check = ["check", transformer(), "--spec", spec_file(tmp_path)]
    assert dtx(capsys, *check, "--update")[0] == 2
    status, _, err = dtx(capsys, *check, "--baseline", tmp_path / "none.json")
    assert status == 2 and "--update" in err
    assert dtx(capsys, *check, "--baseline", tmp_path / "spec.yaml", "--update")[0] == 2
    assert (tmp_path / "spec.yaml").read_text() == SPEC
    good = baseline.read_text()
    for damaged in (
        f"<<<<<<< ours\n{good}",
        '{"dtx_baseline": 1}',
        good.replace('"collectives": 5', '"collectives": ""'),
    ):
        baseline.write_text(damaged)
        status, _, err = dtx(capsys, *check, "--baseline", baseline)
        assert status == 2 and str(baseline) in err
        assert (
            dtx(capsys, *check, "--baseline", baseline, "--update")[0] == 0
            and baseline.read_text() == good
        )


def test_diff_takes_baselines_and_reports(tmp_path, baseline, capsys):
    package.expand(
        transformer(), tmp_path / "out", spec=spec_file(tmp_path, COLUMNS), validate=False
    )
    assert dtx(capsys, "diff", tmp_path / "out", tmp_path / "out/report.json")[:2] == (
        0,
        "The plans are the same.\n",
    )
    status, out, _ = dtx(capsys, "diff", baseline, tmp_path / "out")
    assert (
        status == 0
        and "block_1/down/kernel was [model, null], and is [null, model]" in out
        and "rose" in out
    )
    changes = json.loads(dtx(capsys, "diff", tmp_path / "out", baseline, "--json")[1])["changes"]
    assert {each["code"]: each["severity"] for each in changes}["traffic"] == "note"


def test_a_good_plan_has_no_warning():
    assert warnings(transformer(), **yaml.safe_load(SPEC)) == {}


def test_warnings_of_poor_plans(tmp_path):
    model = export(tmp_path / "net", tf.matmul, {"x": [None, 5]}, {"w": normal(5, 2**20)})
    rows = {"x": ["data", None]}
    found = warnings(model, mesh="data=4,spare=2")
    assert set(found) == {"unused-axis", "replicated-weight"} and "spare" in found["unused-axis"]
    assert warnings(model, mesh="data=4", inputs=rows, variables={"w": "replicated"}) == {}

    found = warnings(
        model,
        mesh="data=4",
        inputs=rows,
        variables={"w": ["data", None]},
        outputs={"out0": rows["x"]},
    )
    assert found["gathered-weight"].startswith("w is split")
    assert "5 split 4 ways: the largest block is 1.6 times the mean" in found["unbalanced"]

    model = export(
        tmp_path / "inverse", lambda x: tf.math.invert_permutation(x) + x, {"x": ([8], tf.int32)}
    )
    assert "x moves from [data] to [null] and back" in warnings(model, mesh="data=4")["round-trip"]


def test_expand_and_check_say_where_a_split_ends(tmp_path, capsys):
    def function(ids, w):
        return tf.cast(tf.unique(ids)[0], tf.float32)[:, None] * w[:1] @ w

    model = export(tmp_path / "m", function, {"ids": ([None], tf.int32)}, {"w": normal(32, 32)})
    for words in (["check"], ["expand", "--no-validate", "-o", tmp_path / "out"]):
        status, *streams = dtx(capsys, *words, model, "--mesh", "data=4")
        said = " ".join("".join(streams).split())
        assert status == 0 and re.search(
            r"the split saves no time: .* It ends at \S*Unique \(Unique\)", said
        )


@pytest.fixture
def odd(tmp_path):
    """A failing check whose findings hold a name that is markup in every format."""
    package.check(
        transformer(), spec=spec_file(tmp_path), baseline=tmp_path / "plan.json", update=True
    )
    recorded = json.loads((tmp_path / "plan.json").read_text())
    recorded["variables"][ODD_NAME] = recorded["variables"]["embedding/table"]
    (tmp_path / "plan.json").write_text(json.dumps(recorded))
    spec = spec_file(tmp_path, COLUMNS).rename(tmp_path / "a,b.yaml")
    return [
        "check",
        transformer(),
        "--spec",
        spec,
        "--baseline",
        tmp_path / "plan.json",
        "--format",
    ]


def test_formats_keep_names_as_text(odd, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    printed = {
        form: dtx(capsys, *odd, form) for form in ("text", "json", "github", "junit", "markdown")
    }
    assert {status for status, _, _ in printed.values()} == {1}
    text, as_json, github, junit, markdown = (out for _, out, _ in printed.values())
    shown = r"<b>&`x`|[red]%,::error::\n@all\x1b"
    assert shown in text
    assert any(ODD_NAME in finding["message"] for finding in json.loads(as_json)["findings"])

    assert all(re.match(r"::(error|warning|notice) ", line) for line in github.splitlines())
    assert (
        f"\n::error file=a%2Cb.yaml,line={line_of(COLUMNS, 'block_1/down')},title=dtx layout::"
        in github
    )
    assert shown.replace("%", "%25") in github

    suite = ElementTree.fromstring(junit).find("testsuite")
    failed = {
        case.get("name") for case in suite.iter("testcase") if case.find("failure") is not None
    }
    assert {"baseline", "max_collectives"} <= failed and "max_device_weights" not in failed
    assert (suite.get("tests"), suite.get("failures")) == ("7", str(len(failed)))
    assert shown in suite.findtext("system-out")

    assert f"`` weights that are gone: {shown} ``" in markdown

    monkeypatch.setenv("FORCE_COLOR", "1")
    coloured = dtx(capsys, *odd, "text")[1]
    assert "\x1b[1;31m" in coloured and shown in coloured


def test_the_hook_needs_neither_tensorflow_nor_the_weights(tmp_path):
    (hook,) = yaml.safe_load((FIXTURE.parent.parent / ".pre-commit-hooks.yaml").read_text())
    shutil.copy(transformer() / "saved_model.pb", tmp_path)
    arguments = [tmp_path, "--spec", FIXTURE / "spec.yaml", "--baseline", FIXTURE / "plan.json"]
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    command = [sys.executable, "-m", *hook["entry"].split(), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0 and "dtx check passed" in done.stdout
    assert (
        "numpy" in done.stderr
        and "tensorflow.python" not in done.stderr
        and "scipy" not in done.stderr
    )


def test_github_gets_ten_errors_at_most_and_the_worst_first(tmp_path, capsys):
    names = [f"{letter}/w" for letter in "abcdefghijklmn"]
    model = export(
        tmp_path / "m",
        lambda x, *weights: sum(x @ w for w in weights),
        {"x": [4, 4]},
        dict.fromkeys(names, normal(4, 4)),
    )
    package.check(
        model,
        mesh="x=2",
        spec={"inputs": {"x": "replicated"}},
        baseline=tmp_path / "plan.json",
        update=True,
    )
    spec = spec_file(
        tmp_path, "mesh: {x: 2}\nvariables: {'*': [x, null]}\nlimits: {max_communication: 0}"
    )
    words = ["check", model, "--spec", spec, "--baseline", tmp_path / "plan.json", "--format"]
    count = sum(
        each["severity"] == "error"
        for each in json.loads(dtx(capsys, *words, "json")[1])["findings"]
    )
    lines = [
        line for line in dtx(capsys, *words, "github")[1].splitlines() if line.startswith("::error")
    ]
    assert len(lines) == 10 and "title=dtx max_communication::" in lines[0]
    assert f"{count - 9} more errors::" in lines[-1] and "n/w" in lines[-1]
