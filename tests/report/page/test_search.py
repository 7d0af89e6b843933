"""The search of report.html."""

import random
import warnings
from fnmatch import fnmatchcase

import tensorflow as tf
from playwright.sync_api import expect

import dtx
from dtx.report.names import fold_group
from tests.report.page.support import names, words
from tests.support import export, normal

QUERY = ["attention/query/kernel"], ["while/net/attention/query"]
FOUND = {  # the tensors, and the layers of the transfers
    "AllReduce": ([], ["while/net/attention/query", "net/dense_1", "net/dense_3", "net/dense_5"]),
    "allreduce dense_3": ([], ["net/dense_3"]),
    "*/query/kernel": QUERY,
    '"*/query/kernel":': QUERY,
    "query/kernel:0": QUERY,
    "kernels/dense_5": (["dense_5/kernel"], ["net/dense_5"]),
    "query/*": ([], []),
    "line 11": QUERY,
    "spec.yaml:11": QUERY,
    "line 1": ([], []),
    "line 8 dense_5": (["dense_5/kernel"], ["net/dense_5"]),
    "dense_[!1-4]/kerne?": (["dense_5/kernel"], ["net/dense_5"]),
    "net/dense": (["dense/kernel", "net/dense/matmul/ReadVariableOp", "net/dense/matmul"], []),
    "while AllReduce": ([], ["while/net/attention/query"]),
    "dense_2/kernel: [null, model]": (["dense_2/kernel"], []),
    "dense_{1,3}/kernel": (["dense_1/kernel", "dense_3/kernel"], ["net/dense_1", "net/dense_3"]),
    "dense{,_2..3}/kernel x3": (
        ["dense/kernel", "dense_2/kernel", "dense_3/kernel"],
        ["net/dense_1", "net/dense_3"],
    ),
    "net/dense_{3,5} AllReduce": ([], ["net/dense_3", "net/dense_5"]),
    "{dense/kernel,nse_2/kern} weight x2": (["dense/kernel", "dense_2/kernel"], []),
    "squash_{27..28}/Ta": (["net/squash_27/Tanh", "net/squash_28/Tanh"], []),
    "{0..999999999}{0..999999999}nothing": ([], []),
    "weight [48, 32]": (["dense_2/kernel"], []),
}


def test_what_is_found(visit, report):
    page = visit(report, "signature=generate")
    for query, expected in FOUND.items():
        page.fill("#search", query)
        layers = [
            text.rpartition(" in ")[2]
            for text in words(page.locator("#transfers dd:nth-last-of-type(2)"))
        ]
        assert (names(page.locator("#tensors")), layers) == expected, query


def test_globs_match_as_in_a_spec(visit, report):
    rng = random.Random(0)

    def texts(parts, count):
        return ["".join(rng.choices(parts, k=rng.randrange(6))) for _ in range(count)]

    globs = [
        *texts([*"ab1/*?[]!-^\\.", "*", "[a-c]", "[!a]", "[c-a]", "[]a]", "[a-]"], 2000),
        "*a" * 30 + "b",
    ]
    tried = [*texts("aab1/]-^\\![", 100), "a" * 200]
    matching = """([globs, names]) => globs
      .map(globToRegExp)
      .map(glob => names.map(name => +glob.test(name)).join(''))"""
    # The module re warns of sets such as [[].
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        expected = ["".join(str(+fnmatchcase(name, glob)) for name in tried) for glob in globs]
    got = visit(report).evaluate(matching, [globs, tried])
    assert [
        glob for glob, *pair in zip(globs, got, expected, strict=True) if len({*pair}) > 1
    ] == []


def test_the_box_stays_put_and_the_first_matches_show(visit, report):
    page = visit(report)
    box = page.locator("#search")
    for offset in (-400, 900):
        box.fill("")
        page.evaluate("offset => scrollTo(0, byId('finder').offsetTop + offset)", offset)
        before = box.bounding_box()
        for key in "squash_1/":
            page.keyboard.press(key)
            assert abs(box.bounding_box()["y"] - before["y"]) < 2
            first = page.locator("#tensors tbody tr").first
            expect(first).to_be_in_viewport()
            assert first.bounding_box()["y"] > before["y"] + before["height"]


def test_a_layer_has_the_weights_that_only_a_loop_uses(visit, tmp_path):
    def function(x, prefill, decode):
        def block(x, kernel, name):
            with tf.name_scope(f"block/{name}"):
                return x @ kernel

        with tf.name_scope("block"):
            x = tf.tanh(x @ prefill)
        return tf.while_loop(lambda x: x[0, 0] < 1, lambda x: [block(x, decode, "ffn")], [x])

    weights = {"prefill": normal(4, 4), "decode": normal(4, 4)}
    report = dtx.analyze(export(tmp_path / "model", function, {"x": [4, 4]}, weights), mesh="d=2")
    found = names(visit(report, "search=block").locator("#tensors"))
    assert found[:2] == ["decode", "prefill"] and "while/block/ffn/matmul" in found
    assert "x" not in found


def test_every_folded_name_finds_its_members(visit, report):
    groups = [
        ["dense", "dense_1", "dense_2", "dense_3", "dense_7"],
        [f"block_{a}/ffn_{b}/w" for a in range(4) for b in (1, 3)],
        [f"layer_{at:02}" for at in (7, 8, 9, 10)],
        ["conv", "conv_01"],
    ]
    page = visit(report)
    for group in groups:
        assert page.evaluate("unfold", fold_group(group)) == group
