"""The one rule by which a key or a --match pattern names something."""

import pytest

from dtx.spec import match, parse_spec
from dtx.spec.globs import matches, shorten
from dtx.spec.writing import key_text


@pytest.mark.parametrize(
    ("name", "pattern", "expected"),
    [
        ("dense/kernel", "dense/kernel", True),
        ("dense/kernel", "dense/kernel:0", True),
        ("dense/kernel:0", "dense/kernel", True),
        ("dense/kernel:0", "*/kernel:0", True),
        ("block/dense/kernel", "*kernel", True),
        ("rows[0]", "rows[0]", True),
        ("dense_1", "dense_[0-3]", True),
        ("dense/kernel", "Dense/kernel", False),
        ("dense/kernel", "kernel", False),
        ("split:1", "split", False),
        ("split:0", "*0", False),
    ],
)
def test_a_spec_and_a_filter_match_alike(name, pattern, expected):
    assert matches(["other", name], pattern) == expected
    spec = parse_spec(f"tensors:\n  {key_text(pattern)}: replicated\n", "s.yaml")
    assert bool(match(spec.tensors, {"it": ["other", name]}, "tensor", spec, [])) == expected


def test_shortening_leaves_out_no_name_that_ends_in_a_port():
    wanted = dict.fromkeys(["a:0", "a:1", "a:2", "a:3"], "split")
    keys = shorten(wanted, {name: [name] for name in wanted})
    assert all(any(matches([name], key) for key in keys) for name in wanted)
