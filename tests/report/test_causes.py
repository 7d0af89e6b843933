"""The pins behind a transfer."""

import tensorflow as tf

import dtx
from tests.support import export, normal

WEIGHTS = {name: normal(16, 16) for name in ("query", "key", "value", "out")}


def causes(model, spec):
    (plan,) = dtx.analyze(model, spec=spec)["signatures"].values()
    return {
        each["node"]: [cause["name"] for cause in each["causes"]] for each in plan["collectives"]
    }


def test_all_pins_that_agree_are_named_but_not_a_weight_that_is_gathered_first(tmp_path):
    def attend(x, query, key, value, out):
        y = tf.matmul(tf.tanh((x @ query) * (x @ key)) * (x @ value), out, name="joined")
        return y, tf.reduce_sum(tf.tanh(y), name="total")

    model = export(tmp_path / "m", attend, {"x": [256, 16]}, WEIGHTS)
    split = {name: [None, "m"] for name in WEIGHTS} | {"out": ["m", None]}
    first, *others = causes(model, {"mesh": {"m": 2}, "variables": split, "outputs": {"*": None}})[
        "joined"
    ]
    assert (first, sorted(others)) == ("out", ["key", "query", "value"])
    by_batch = {"mesh": {"m": 2}, "inputs": {"x": ["m", None]}, "variables": {"*": ["m", None]}}
    assert causes(model, by_batch)["total"] == ["x"]
