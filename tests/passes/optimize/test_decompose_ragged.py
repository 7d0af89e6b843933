"""`decompose_ragged`. The cases of the sparse rules check its values and its traffic."""

from collections import Counter

import pytest
import tensorflow as tf

from tests.rules.cases import sparse
from tests.support.harness import F, N, analyze, build


def ops_after(function, *inputs):
    analysis = analyze(*build(function, inputs))
    return Counter(node.op for node in analysis.model.nodes), analysis


@pytest.mark.parametrize(
    ("function", "operand", "expected"),
    [
        (sparse.nested, sparse.SENTENCES, {"RaggedTensorToTensor": 6, "RaggedTensorToSparse": 2}),
        (sparse.joined_by_row, sparse.IDS, {"RaggedGather": 0, "SparseConcat": 2}),
        (sparse.steps, sparse.SEQUENCES, {"ParseSequenceExampleV2": 1}),
    ],
)
def test_every_op_that_is_left_has_a_rule(function, operand, expected):
    ops, analysis = ops_after(function, operand)
    assert {op: ops[op] for op in expected} == expected
    assert not analysis.fallbacks.keys() & set(analysis.model.nodes)


def test_fed_splits_keep_the_op_that_checks_them():
    def function(values, splits, rows):
        return tf.gather(tf.RaggedTensor.from_row_splits(values, splits, False), rows).values

    ops, _ = ops_after(function, F(9), N(4, dtype="int64"), N(5))
    assert ops["RaggedGather"] == 1


def test_another_order_of_joined_rows_is_not_taken_for_a_concatenation():
    def function(ids):
        both = tf.concat([sparse.masked(ids), sparse.masked(ids + 1)], 0)
        return tf.gather(both, tf.range(14)[::-1]).to_tensor()

    ops, _ = ops_after(function, sparse.IDS)
    assert not ops["SparseConcat"]
