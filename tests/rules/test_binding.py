"""A rule that is written wrongly gets an error that says how."""

import pytest

from dtx.ir import DType, Node, Value
from dtx.ir.verifier import Malformed
from dtx.rules.binding import bind
from dtx.rules.declaration import CannotShard, Rule


@pytest.mark.parametrize(
    ("rule", "error", "cause"),
    [
        (Rule([[0, 1]], [[0, "b"]]), Malformed, "the rule of Neg gives a result the label 'b'"),
        (Rule([[0, 1]], [0]), Malformed, "a list of entries for each result"),
        (Rule([[0]], [[0]]), CannotShard, "x has rank 2, but its rule is for rank 1"),
    ],
)
def test_a_malformed_rule_is_named(rule, error, cause):
    node = Node("y", "Neg", [Value("x", DType.float32, (4, 3))])
    node.add_output(DType.float32)
    with pytest.raises(error, match=cause):
        bind(rule, node)
