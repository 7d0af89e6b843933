"""Mangled specs, meshes and layouts either parse or raise InputError."""

import random

from dtx.errors import InputError
from dtx.sharding.layout import Layout
from dtx.sharding.mesh import Mesh
from dtx.spec import match, parse_spec
from tests.spec.test_spec import FULL

PIECES = [
    *"[]{}:,*&!|>'\"#?-=\t\n \\%\0é٣",
    "...",
    "<<: ",
    "&a ",
    "*a",
    "null",
    "9" * 5000,
    "---\n",
    "!!",
    "\ud800",
]
ATOMS = [
    None,
    "x",
    "y",
    "...",
    "",
    "None",
    0,
    -1,
    3,
    1.5,
    True,
    "replicated",
    "sharding_specs:x,,y mesh:",
]


def mangle(text, rng):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(["", *PIECES]) + text[at + rng.choice([0, 0, 1, 5]) :]
    return text


def accepted(parse, candidates):
    results = []
    for candidate in candidates:
        try:
            results.append(parse(candidate))
        except InputError as error:
            assert str(error)
    assert 0 < len(results) < len(candidates)
    return results


def test_specs():
    rng = random.Random(0)
    for spec in accepted(
        lambda text: parse_spec(text, "s.yaml"), [mangle(FULL, rng) for _ in range(2000)]
    ):
        pins = spec.inputs + spec.variables + spec.tensors
        assert set(
            match(pins, {0: ["tokens"], 1: ["a/gamma"]}, "tensor", spec, []).values()
        ) <= set(pins)


def test_meshes_survive_a_round_trip():
    rng = random.Random(0)
    texts = [
        mangle(rng.choice(["data=2,model=4", "m|x=2,y=2|0,1|0,1|CPU"]), rng) for _ in range(3000)
    ]
    for mesh in accepted(Mesh.parse, texts):
        assert Mesh.parse(str(mesh)) == mesh


def test_layouts_survive_a_round_trip():
    rng = random.Random(0)

    def value(depth):
        kind = rng.random() * 3 + depth
        if kind < 2:
            return [value(depth + 1) for _ in range(rng.randrange(4))]
        if kind < 2.5:
            return {
                key: value(depth + 1)
                for key in rng.sample(["axes", "groups", "x"], rng.randrange(3))
            }
        return rng.choice(ATOMS)

    for layout in accepted(Layout.parse, [value(0) for _ in range(10_000)]):
        assert Layout.parse(layout.to_json()) == layout
