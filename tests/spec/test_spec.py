"""Specs as people write them, their faults and their limits."""

import json
import re
from dataclasses import replace
from importlib.resources import files

import jsonschema
import pytest
import yaml

from dtx import bounds
from dtx.errors import InputError, SpecError
from dtx.sharding.layout import DimLayout, Layout
from dtx.sharding.mesh import Mesh
from dtx.spec import Limit, Pin, Sizes, Spec, match, parse_size, parse_spec, read_spec

FULL = """\
mesh: {data: 2, model: 4}
shapes:
  tokens: [null, 128]
samples:
  tokens: [8, null]
inputs:
  tokens: [data, null]
variables:
  "*/embeddings": [[data, model], null]
  "*/c_attn/weight": [null, {axes: model, groups: 3}]
  "*/gamma": replicated
tensors:
  "*/block_3/ädd": [data, ...]
outputs:
  logits: [data, null, model]
limits:
  max_communication: 64MiB
  max_device_weights: 2GB
  max_collectives: 48
  allow_fallbacks: false
"""
SCHEMA = jsonschema.Draft202012Validator(
    json.loads((files("dtx") / "schemas/spec.schema.json").read_text())
)


def meaning(spec):
    """A spec without its lines."""
    assert spec.faults == ()
    sections = (spec.shapes, spec.samples, spec.inputs, spec.variables, spec.tensors, spec.outputs)
    limits = {key: limit and limit.value for key, limit in vars(spec.limits).items()}
    return (
        spec.mesh,
        [[replace(entry, line=0) for entry in section] for section in sections],
        limits,
    )


def faults_of(text, **flags):
    try:
        return tuple(fault.message for fault in parse_spec(text, "s.yaml", **flags).faults)
    except SpecError as error:
        return error.faults


def test_every_section_is_read_with_its_lines():
    spec = parse_spec(FULL, "s.yaml")
    assert spec.mesh == Mesh({"data": 2, "model": 4})
    assert spec.shapes == (Sizes("tokens", (None, 128), 3),)
    assert spec.samples == (Sizes("tokens", (8, None), 5),)
    assert spec.variables[1] == Pin(
        "*/c_attn/weight", Layout((DimLayout(), DimLayout(("model",), 3))), 10
    )
    assert spec.tensors[0].layout == Layout((DimLayout(("data",)),), ellipsis=1)
    assert spec.limits.max_communication == Limit(64 << 20, 17)
    assert spec.limits.allow_fallbacks == Limit(False, 20)
    assert spec.limits.max_device_memory is None
    assert (spec.location(7), spec.location(None)) == ("s.yaml:7", "the command line")


@pytest.mark.parametrize(
    "data",
    [
        FULL.encode("utf-8-sig"),
        FULL.encode("utf-16"),
        FULL.encode("utf-16-be"),
        FULL.replace("\n", "\r\n").encode(),
        FULL.replace("  ", "\t").replace(": ", ":\t").encode(),
        ("---\n" + FULL.replace("\n", " # a comment\n\n") + "...\n").encode(),
        *(FULL.replace("null", word).encode() for word in ("Null", "~", "None")),
        FULL.replace(" ", "\xa0").replace("48", '"48"').replace("128", "128.0").encode(),
        FULL.replace("[null, 128]", "[?, 128]").replace("false", "no").encode(),
        FULL.replace("{data: 2, model: 4}", "data=2, model=4").encode(),
        FULL.replace("{data: 2, model: 4}", '"|data=2,model=4|0,1|0,1|/device:CPU:0"').encode(),
        FULL.replace(
            "[data, null]", '"sharding_specs:data,unsharded, mesh:|data=2,model=4|0|0|CPU"'
        ).encode(),
        json.dumps(yaml.safe_load(FULL), indent="\t").encode(),
        json.dumps(yaml.safe_load(FULL), separators=",:").encode(),
        yaml.safe_dump(yaml.safe_load(FULL), sort_keys=False).encode(),
    ],
    ids=lambda data: str(len(data)),
)
def test_other_spellings_mean_the_same(data, tmp_path):
    (path := tmp_path / "läyouts.yaml").write_bytes(data)
    assert meaning(read_spec(path)) == meaning(parse_spec(FULL, "clean"))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("byte_order_mark", ["", "\ufeff", "\ufeff\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_encoding_gives_the_same_entries_lines_and_faults(
    encoding, byte_order_mark, line_end, tmp_path
):
    text = FULL + "ouputs:  # 模型 🙂\n"
    path = tmp_path / "s.yaml"
    path.write_bytes((byte_order_mark + text.replace("\n", line_end)).encode(encoding))
    spec = read_spec(path)
    expected = parse_spec(text, str(path))
    assert spec == expected and spec.quotes == expected.quotes
    assert spec.faults[0].message.startswith(f"{path}:21: unknown section")


def test_a_mapping_means_the_same_and_may_hold_objects():
    written = yaml.safe_load(FULL) | {
        "mesh": Mesh.parse("data=2,model=4"),
        "inputs": {"tokens": ("data", None)},
    }
    written["tensors"] = {"*/block_3/ädd": Layout.parse(["data", ...])}
    assert meaning(read_spec(written)) == meaning(parse_spec(FULL, "clean"))
    assert tuple(fault.message for fault in read_spec({"input": {}}).faults) == (
        "the spec: unknown section 'input'. Nearest: inputs.",
    )


def test_anchors_and_merge_keys():
    text = "inputs: &in\n  a: &rows [x, null]\n  b: *rows\noutputs:\n  b: [null, x]\n  <<: *in\n"
    spec = parse_spec(text, "s.yaml", mesh="x=2")
    assert [(pin.key, str(pin.layout), pin.line) for pin in spec.inputs + spec.outputs] == [
        ("a", "[x, null]", 2),
        ("b", "[x, null]", 3),
        ("a", "[x, null]", 2),
        ("b", "[null, x]", 5),
    ]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_entries_are_quoted_as_written(newline):
    text = (
        "\ufeffmesh: {x: 2, stage: 2}\nstages:\n\taxis: stage\n\n# private\n"
        "inputs:\n  a: &rows [x, null]  # why  \n"
        "  b:\n  - x\n  - null\n  # private\n  c: [\n    x\n  ]\n  d: *rows\n"
        "outputs: {e: [x], f: [\n  x]}\n"
    )
    assert parse_spec(text.replace("\n", newline), "s.yaml").quotes == {
        2: "stages:\n    axis: stage",
        7: "a: &rows [x, null]  # why",
        8: "b:\n- x\n- null",
        12: "c: [\n  x\n]",
        15: "d: *rows",
        16: "outputs: {e: [x], f: [\n  x]}",
    }


def test_a_long_line_is_quoted_once_and_truncated():
    written = {"inputs": {f"input_{at}": ["x"] for at in range(1000)}}
    assert parse_spec(json.dumps(written), "s.json").quotes == {
        1: f"{json.dumps(written)[:400]}..."
    }
    assert not read_spec(written).quotes


def test_words_that_yaml_takes_for_booleans_or_numbers_stay_names():
    spec = parse_spec("mesh: {y: 2, no: 2, on: 2}\ninputs:\n  007: [y, no, on]", "s.yaml")
    assert (spec.inputs[0].key, spec.inputs[0].layout.axes, spec.faults) == (
        "007",
        ("y", "no", "on"),
        (),
    )


@pytest.mark.parametrize(
    "text", ["", "# nothing", "mesh:\ninputs:\nvariables: {}\noutputs: []\nlimits:\n"]
)
def test_empty_specs_and_sections(text):
    assert meaning(parse_spec(text, "s.yaml")) == meaning(Spec())


def test_flags_override_the_file():
    spec = parse_spec(
        FULL, "s.yaml", "data=1, model=2", ["tokens=?,16", "scalar="], {"tokens": [3, 16]}
    )
    assert spec.mesh == Mesh({"data": 1, "model": 2})
    assert spec.shapes == (Sizes("tokens", (None, 16), None), Sizes("scalar", (), None))
    assert spec.samples == (Sizes("tokens", (3, 16), None),)


def test_all_faults_are_listed_in_line_order():
    text = (
        "mesh: {data: 2}\nvariables:\n  a: [dta]\n  b: 3\n  a: [data]\n"
        "ouputs:\nlimits:\n  max_colectives: 1\n"
    )
    assert faults_of(text, shapes=["8,128"]) == (
        "the command line: '8,128' names no input: write INPUT=SIZES, as in tokens=8,128",
        "s.yaml:3: a: unknown axis 'dta': the mesh is data=2. Nearest: data.",
        "s.yaml:4: b: 3 is not a layout: write one entry per dimension, as in [data, null]",
        "s.yaml:5: 'a' is given twice, first on line 3. Remove one, or merge them.",
        "s.yaml:6: unknown section 'ouputs'. Nearest: outputs.",
        "s.yaml:8: unknown limit 'max_colectives'. Nearest: max_collectives.",
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("variables:\n  */kernel: [x]", "s.yaml:2: not valid YAML.*in quotes"),
        ("variables:\n  *kernel: [x]", "s.yaml:2: .*in quotes"),
        ("inputs:\n  a: [x]\n\tb: [x]", "s.yaml:3: .*not tabs"),
        ("inputs:\n\ta: [x]\n  b: [x]", "s.yaml:3: .*not tabs"),
        ("```yaml\ninputs:", "The line reads: ```yaml"),
        ("inputs:\n  a:[x]", "space after the colon"),
        ("inputs: {}\n---\noutputs: {}", "s.yaml:3: a second YAML document"),
        ("inputs: !include other.yaml", "tag !include"),
        ("inputs: &a {b: *a}", "no earlier anchor"),
        ("- mesh", "a spec is a mapping"),
        ("mesh: {data: 0}", "s.yaml:1: bad mesh"),
        ("mesh: 4", "s.yaml:1: bad mesh"),
        ("mesh: 0", "s.yaml:1: bad mesh"),
        ("mesh: {a: 100, b: 100}", "the limit is 4,096"),
        ("shapes: {a: [1.5]}", "'1.5' is not a size"),
        ("limits: {allow_fallbacks: maybe}", "neither true nor false"),
        ("inputs: {a: [x]}\0", "not a text file"),
    ],
)
def test_a_fault_names_its_cause(text, cause):
    assert re.search(cause, "\n".join(faults_of(text)))


def test_unreadable_files(tmp_path):
    with pytest.raises(SpecError, match=r"cannot read the spec .*No such file"):
        read_spec(tmp_path / "missing.yaml")
    (path := tmp_path / "latin.yaml").write_bytes(FULL.encode("latin-1"))
    with pytest.raises(SpecError, match="Save the spec as UTF-8"):
        read_spec(path)


def test_limits_on_size_nesting_and_aliases(tmp_path):
    (path := tmp_path / "large.yaml").write_text("#" * (bounds.MAX_SPEC_BYTES + 1))
    with pytest.raises(SpecError, match="at most 1,048,576 bytes"):
        read_spec(path)
    assert "levels deep" in faults_of("inputs: " + "[" * 20 + "]" * 20)[0]
    assert "nest" in faults_of("inputs: " + "[" * 100_000)[0]
    assert (
        "levels deep"
        in faults_of("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)))[
            0
        ]
    )
    laughs = "a0: &a0 x\n" + "".join(
        f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(12)
    )
    assert "once aliases are expanded" in faults_of(laughs)[0]


def test_sizes():
    sizes = {
        "4096": 4096,
        7: 7,
        "64MiB": 64 << 20,
        "1.5 GB": 1_500_000_000,
        "2kib": 2048,
        "1e6": 10**6,
        "1_000B": 1000,
    }
    assert {text: parse_size(text) for text in sizes} == sizes
    for text in ("", "-1", "64M", "MiB", "nan", "1e999", True):
        with pytest.raises(InputError, match="not a size"):
            parse_size(text)


NAMES = {1: ["dense/kernel", "layer/0/w"], 2: ["dense_1/kernel"], 3: ["dense/bias"], 4: ["odd[1]"]}


def matched(*lines, names=NAMES):
    spec, faults = parse_spec("\n  ".join(["variables:", *lines]), "s.yaml"), []
    chosen = match(spec.variables, names, "variable", spec, faults)
    return {thing: pin.line for thing, pin in chosen.items()}, [each.message for each in faults]


def test_exact_names_beat_globs():
    assert matched('"*kernel": [x]', "layer/0/w:0: [y]", '"odd[1]": []') == ({1: 3, 2: 2, 4: 4}, [])
    assert matched('"*": [x]', '"dense_?/[jk]*": [x]') == ({1: 2, 2: 2, 3: 2, 4: 2}, [])


def test_a_key_that_matches_nothing_gets_the_nearest_names():
    assert matched("dense/kernal: [x]")[1] == [
        "s.yaml:2: 'dense/kernal' matches no variable. "
        "Nearest: dense/kernel, dense_1/kernel, dense/bias."
    ]
    assert matched("a: [x]", names={})[1] == [
        "s.yaml:2: 'a' matches no variable. The model has none."
    ]


def test_keys_of_equal_standing_must_agree():
    assert matched('"*/kernel": [x, ...]', '"dense*l": [x, null]')[1] == []
    (fault,) = matched('"*/kernel": [x, ...]', '"dense*l": [null, x]')[1]
    assert fault.startswith(
        "s.yaml:3: 'dense*l' disagrees with '*/kernel' (s.yaml:2) on the variable dense/kernel."
    )
    assert "Remove one" in matched("dense/kernel: [x]", "layer/0/w: [y]")[1][0]


def test_a_flag_beats_an_exact_name_in_the_file():
    spec = parse_spec("shapes: {ids: [1]}", "s.yaml", shapes=["*=2"])
    assert match(spec.shapes, {0: ["ids"]}, "input", spec, [])[0].sizes == (2,)


def test_matching_many_names():
    names = {n: [f"model/block_{n // 50}/op_{n % 50}"] for n in range(50_000)}
    chosen, faults = matched(
        *(f'"*/block_{n}/op_7": [x]' for n in range(200)), "model/blok_9/op_1: []", names=names
    )
    assert list(chosen) == list(range(7, 10_000, 50))
    assert "Nearest: model/block_9/op_1," in faults[0]


@pytest.mark.parametrize(
    "written",
    [
        yaml.safe_load(FULL),
        {},
        {
            "$schema": "spec.schema.json",
            "mesh": "x=2",
            "inputs": None,
            "outputs": [],
            "shapes": {"a": "?,3"},
        },
        {
            "inputs": {"a": None, "b": "sharding_specs:x, mesh:", "c": []},
            "limits": {"max_device_memory": 1000},
        },
        {"input": {}},
        {"mesh": {"x": 0}},
        {"mesh": ["x"]},
        {"inputs": ["a"]},
        {"inputs": {"a": "x"}},
        {"inputs": {"a": [1]}},
        {"inputs": {"a": [["x", "x"]]}},
        {"inputs": {"a": [{"axes": "x", "group": 3}]}},
        {"inputs": {"a": [{"groups": 3}]}},
        {"shapes": {"a": [-2]}},
        {"samples": {"a": 3}},
        {"limits": {"max_memory": 1}},
        {"limits": {"max_device_memory": "1 XB"}},
        {"limits": {"max_collectives": "1MiB"}},
        {"limits": {"allow_fallbacks": 3}},
    ],
)
def test_the_schema_agrees_with_the_parser(written):
    assert SCHEMA.is_valid(written) == (not faults_of(json.dumps(written)))


def test_the_schema_lists_every_section_and_limit():
    SCHEMA.check_schema(SCHEMA.schema)
    sections = SCHEMA.schema["properties"]
    not_in_the_file = {"path", "faults", "quotes", "real_inputs"}
    assert set(sections) - {"$schema"} == set(vars(Spec())) - not_in_the_file
    assert set(sections["limits"]["properties"]) == set(vars(Spec().limits))
