"""Reports and baselines as files: their schemas, what formatters do to them, and damage."""

import json
import random
import re
import shutil

import jsonschema
import pytest

import dtx as package
from tests.support import dtx
from tests.support.reports import FIXTURE, transformer

CHECK = ["check", "--spec", FIXTURE / "spec.yaml"]
S = "serving_default"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    package.expand(transformer(), folder / "out", mesh="model=4,data=2", spec=FIXTURE / "spec.yaml")
    package.check(
        transformer(),
        mesh="model=4,data=2",
        spec=FIXTURE / "spec.yaml",
        baseline=folder / "plan.json",
        update=True,
    )
    return {"report": folder / "out/report.json", "baseline": folder / "plan.json"}


def changed(file, folder, change=lambda document: None, **formatting):
    document = json.loads(file.read_text())
    change(document)
    (folder / file.name).write_text(json.dumps(document, **formatting))
    return folder / file.name


def check(capsys, baseline, mesh="model=4,data=2"):
    return dtx(capsys, *CHECK, transformer(), "--mesh", mesh, "--baseline", baseline)


@pytest.mark.parametrize("kind", ["report", "baseline"])
def test_documents_follow_their_schemas(written, kind, capsys):
    schema, document = (
        json.loads(dtx(capsys, "schema", kind)[1]),
        json.loads(written[kind].read_text()),
    )
    jsonschema.Draft202012Validator.check_schema(schema)
    jsonschema.validate(document, schema)
    assert set(document) <= set(schema["properties"])
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document | {"mesh": {"data": "2"}}, schema)


@pytest.mark.parametrize("kind", ["report", "baseline"])
def test_a_formatter_changes_nothing(written, kind, tmp_path, capsys):
    file = changed(written[kind], tmp_path, sort_keys=True, indent="\t")
    file.write_text(
        re.sub(r"(?m)(\s\d+)(,?)$", r"\1.0\2", file.read_text()), "utf-8-sig", newline="\r\n"
    )
    assert '"model": 4.0' in file.read_text()
    status, out, _ = check(capsys, file)
    assert status == 0 and "The plan is the one in" in out
    status, out, _ = check(capsys, file, "data=2,model=4")
    assert status == 1 and "the mesh was model=4,data=2" in out


def test_a_formatted_folder_keeps_its_device_numbers(written, tmp_path):
    out = shutil.copytree(written["report"].parent, tmp_path / "out")
    changed(written["report"], out, sort_keys=True)
    assert package.validate(out)["passed"]


def test_a_baseline_without_the_order_of_its_axes(written, tmp_path, capsys):
    file = changed(written["baseline"], tmp_path, lambda document: document.pop("mesh_order"))
    assert [check(capsys, file, mesh)[0] for mesh in ("model=4,data=2", "data=2,model=4")] == [0, 1]
    status, out, _ = check(capsys, changed(file, tmp_path, sort_keys=True))
    assert status == 0 and "the order of the mesh's axes is not compared" in out
    assert check(capsys, file, "model=2,data=4")[0] == 1


@pytest.mark.parametrize(
    ("kind", "path", "value", "named"),
    [
        (
            "baseline",
            ["signatures", S, "communication_bytes"],
            float("nan"),
            "$.signatures['serving_default'].communication_bytes",
        ),
        ("baseline", ["signatures", S, "traffic"], {"ok": {}, "a": [1]}, ".traffic['a']"),
        ("baseline", ["signatures", S, "traffic"], {"[...]": {"a": 1, "b": ""}}, "['[...]']['b']"),
        ("baseline", ["variables", "embedding/table", "at"], {"data": [0, ""]}, ".at['data'][1]"),
        ("baseline", ["device_weight_bytes"], -1, "$.device_weight_bytes"),
        ("baseline", ["device_weight_bytes"], 10**400, "$.device_weight_bytes"),
        ("baseline", ["mesh", "data"], 0, "$.mesh"),
        ("baseline", ["mesh_order"], ["data"], "$.mesh_order"),
        (
            "baseline",
            ["variables", "embedding/table", "dtype"],
            "float33",
            "['embedding/table'].dtype",
        ),
        (
            "baseline",
            ["variables", "embedding/table", "layout"],
            ["other", None],
            "['embedding/table']",
        ),
        (
            "report",
            ["signatures", S, "outputs", "features", "layout"],
            [None],
            "outputs['features']",
        ),
        (
            "report",
            ["signatures", S, "tensors", "block_1/relu", "shape", 0],
            "",
            "['block_1/relu'].shape[0]",
        ),
        ("report", ["signatures"], {}, "$.signatures"),
        (
            "report",
            ["variables", "embedding/table", "names"],
            ["other"],
            "['embedding/table'].names",
        ),
        ("report", ["signatures", S, "device_flops"], [], ".device_flops"),
        ("report", ["signatures", S, "updates"], ["gone"], ".updates"),
        ("report", ["signatures", S, "collectives", 1, "bytes"], "1", "collectives[1].bytes"),
    ],
    ids=lambda each: str(each)[-24:],
)
def test_damage_is_refused_by_key(written, kind, path, value, named, tmp_path, capsys):
    def damage(document):
        for key in path[:-1]:
            document = document[key]
        document[path[-1]] = value

    status, _, err = check(capsys, changed(written[kind], tmp_path, damage))
    assert (
        status == 2
        and named in err
        and ("--update" if kind == "baseline" else "Expand the model again") in err
    )


def places(part):
    for key in (
        part if isinstance(part, dict) else range(len(part)) if isinstance(part, list) else ()
    ):
        yield part, key
        yield from places(part[key])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["report", "baseline"])
def test_no_damage_is_taken_for_a_bug(written, kind, tmp_path, capsys):
    rng = random.Random(0)

    def damage(document):
        if kind == "report":  # so that the tensors do not take all the damage
            tensors = document["signatures"][S]["tensors"]
            document["signatures"][S]["tensors"] = {"block_0/relu": tensors["block_0/relu"]}
        part, key = rng.choice(list(places(document)))
        part[key] = rng.choice(
            [None, 0, 1.5, 2**62, True, "", "\ud800", "data", [], [None], {}, {"a": 1}]
        )
        if rng.random() < 0.2:
            del part[key]

    for _ in range(60):
        file = changed(written[kind], tmp_path, damage)
        views = [["layouts", "--match", "*0/relu"], ["collectives"], ["costs"]] * (kind == "report")
        for words in (
            ["diff", file, written[kind]],
            ["diff", written[kind], file],
            *(["inspect", *v, file] for v in views),
        ):
            status, _, err = dtx(capsys, *words)
            assert status in (0, 2), err
