"""The search of report.html."""

import random
import warnings
from fnmatch import fnmatchcase

from playwright.sync_api import expect

from tests.report.page.support import names, words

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
