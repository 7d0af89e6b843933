"""Names from a model, a spec or a path stay text in all that dtx prints and writes."""

import re
import zipfile

import numpy as np
import pytest

import dtx as package
from dtx.spec import parse_spec
from dtx.spec.writing import key_text
from dtx.text import printable
from dtx.tf import protos
from tests.support import dtx, export, normal

ODD = "a\x1bcRESET\n::error::b\r\u2028\U0001f600\u202e"
OUTPUTS = ["../../o", "/o", "..%2F..%2Fo", "::warning::o", "scope/o"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    model = export(
        folder / "model",
        lambda x, w: [x @ w + at for at in range(5)],
        {"x": [None, 4]},
        {"w": normal(4, 4)},
    )
    saved = protos.SavedModel.FromString((model / "saved_model.pb").read_bytes())
    signatures = saved.meta_graphs[0].signature_def
    renamed, former = signatures[ODD], signatures["serving_default"]
    renamed.inputs[ODD].CopyFrom(former.inputs["x"])
    for at, key in enumerate(OUTPUTS):
        renamed.outputs[key].CopyFrom(former.outputs[f"out{at}"])
    del signatures["serving_default"]
    (model / "saved_model.pb").write_bytes(saved.SerializeToString())
    model.rename(folder / ODD)
    (folder / f"{ODD}.yaml").write_text(
        f"mesh: {{d: 2, spare: 2}}\ninputs: {{{key_text(ODD)}: [d, null]}}"
    )
    (folder / "bad.yaml").write_text(
        f"mesh: {{d: 2}}\nvariables: {{{key_text(ODD)}: 3, other: [e]}}"
    )
    np.savez(folder / "in.npz", **{ODD: normal(3, 4)})
    package.expand(folder / ODD, folder / f"{ODD}-out", mesh="d=2", validate=False)
    return folder


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("expand @ --spec @.yaml -o @-new", 0),
        ("expand @ --auto --devices 2 --no-validate -o @-auto", 0),
        ("expand @ --spec @.yaml -o @-out", 2),
        ("expand @ --spec @.yaml -o @-out --debug", 2),
        ("check @ --spec bad.yaml", 2),
        ("check @ --spec @.yaml --baseline @.json --update", 0),
        ("check @ --spec @.yaml --format markdown", 0),
        ("check @ --spec @.yaml --format junit", 0),
        ("check @ --spec @.yaml --format github", 0),
        ("plan @ --mesh d=2 -o @.found", 0),
        ("plan @ --mesh d=2 --max-device-memory 1", 1),
        ("explain @ @ --spec @.yaml", 0),
        ("inspect layouts @ --spec @.yaml --all", 0),
        ("inspect program @ --spec @.yaml", 0),
        ("inspect names @", 0),
        ("inspect shapes @ --annotate @.pb", 0),
        ("run @-out --inputs in.npz --outputs @.npz", 0),
        ("run @-out", 2),
        ("gather @-out -o @.weights", 0),
        ("validate @-gone", 2),
        ("validate out @", 2),
    ],
)
def test_no_command_prints_a_name_raw(folder, words, status, capsys, monkeypatch):
    monkeypatch.chdir(folder)
    ended, out, err = dtx(capsys, *(word.replace("@", ODD) for word in words.split()))
    assert ended == status and "RESET" in out + err, err
    assert all(line.isprintable() for line in (out + err).split("\n"))
    assert not re.search(r"(?m)^ *::(?!warning file=|notice title=)", out + err)


@pytest.mark.parametrize("command", ["init", "plan"])
def test_written_specs_read_back(folder, command, capsys, tmp_path):
    (tmp_path / "spec.yaml").write_text(
        dtx(capsys, command, folder / ODD, "--mesh", "d=2", "--sample", f"{ODD}=2,4")[1]
    )
    report = package.analyze(folder / ODD, spec=tmp_path / "spec.yaml")
    assert [
        report["signatures"][ODD]["inputs"][ODD][key] for key in ("origin", "sample_shape")
    ] == ["spec", [2, 4]]


@pytest.mark.parametrize(
    "name",
    [ODD, "é\U0001f600", "a\xa0b", "a\tb", "[?, ?]", "null", "no", "1", "a: #b", '"\\', "\ufeff"],
)
def test_any_name_is_a_key(name):
    assert [pin.key for pin in parse_spec(f"inputs:\n  {key_text(name)}: null", "spec").inputs] == [
        name
    ]


def test_no_output_leads_out_of_its_archive(folder, tmp_path, capsys):
    words = [
        "run",
        folder / f"{ODD}-out",
        "--inputs",
        folder / "in.npz",
        "--outputs",
        tmp_path / "o.npz",
    ]
    assert (
        "../../o is no safe name in a zip file, so it is stored as ..%2F..%2Fo_1"
        in dtx(capsys, *words)[2]
    )
    stored = ["..%2F..%2Fo_1", "%2Fo", *OUTPUTS[2:]]
    assert sorted(zipfile.ZipFile(tmp_path / "o.npz").namelist()) == sorted(
        f"{key}.npy" for key in stored
    )
    for at, key in enumerate(stored):
        np.testing.assert_allclose(
            np.load(tmp_path / "o.npz")[key], normal(3, 4) @ normal(4, 4) + at, atol=1e-5
        )


def test_ordinary_names_are_left_alone():
    assert printable("dense/kernel:0 C:\\é [a] ns::op") == "dense/kernel:0 C:\\é [a] ns::op"


def test_no_line_is_a_command_to_a_ci_runner():
    assert printable("  ::error::a ##[group]") == r"  :\x3aerror::a ##\x5bgroup]"
