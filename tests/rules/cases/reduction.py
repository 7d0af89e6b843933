"""Reductions, scans, selections and normalisation."""

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tests.support.harness import B, Case, F, N, each, op

raw = tf.raw_ops
IMAGE, CHANNELS, VARIANCE = F(5, 7, 2, 3), F(3), F(3, low=0.5, high=2)


def with_constant(name, *constants, **attrs):
    return lambda *operands: op(name, **attrs)(*operands, *constants)


def best_with_index(values, indices):
    @tf.function(autograph=False)
    def larger(a, i, b, j):
        """XLA reduces in any order, so NaN is the largest, and the lower index wins a tie."""
        are_nan = tf.math.is_nan(a), tf.math.is_nan(b)
        is_tie = (a == b) | (are_nan[0] & are_nan[1])
        takes_a = tf.where(is_tie, i < j, (a > b) | are_nan[0])
        return tf.where(takes_a, a, b), tf.where(takes_a, i, j)

    reducer = larger.get_concrete_function(
        *[tf.TensorSpec([], tf.float32), tf.TensorSpec([], tf.int32)] * 2
    )
    return xla.variadic_reduce(
        (values, indices), (tf.constant(-1e30), tf.constant(0)), [1], reducer
    )


def batch_norm(name, **attrs):
    # Only in training does the kernel fill in the two saved statistics.
    return lambda *operands: op(name, **attrs)(*operands)[
        : 5 if attrs.get("is_training", True) else 3
    ]


def batch_norm_gradient(name, **attrs):
    return lambda *operands: op(name, **attrs)(*operands, *[0.0] * name.endswith("V3"))[:3]


CASES = [
    *(
        Case(name, "pfp", with_constant(name, [0, -1]), [F(5, 7, 3)])
        for name in ("Sum", "Prod", "Min", "Max", "Mean", "EuclideanNorm")
    ),
    *(
        Case(name, "fp", with_constant(name, 1, keep_dims=True), [B(7, 3)])
        for name in ("Any", "All")
    ),
    *(
        Case(f"{name} of integers", "pf", with_constant(name, 0), [N(5, 7, low=-9, high=9)])
        for name in ("Sum", "Prod", "Min", "Mean")
    ),
    *(
        Case(f"Mean of {t}", "pf", with_constant("Mean", 0), [F(5, 7, dtype=t)])
        for t in ("float16", "bfloat16", "float64", "complex64")
    ),
    Case(
        "Mean of bytes", "pf", with_constant("Mean", 0), [N(5, 7, dtype="uint8", low=200, high=256)]
    ),
    Case(
        "Max after Transpose",
        "ffp",
        lambda x: tf.reduce_max(tf.transpose(x, [2, 1, 0]), 0),
        [F(5, 7, 3)],
    ),
    Case(
        "Sum keeping dimensions after Transpose",
        "pff",
        lambda x: tf.reduce_sum(tf.transpose(x, [2, 0, 1]), 1, True),
        [F(5, 7, 3)],
    ),
    *each("L2Loss", F(5, 7), splits="pp"),
    Case("XlaVariadicReduceV2", "fp", best_with_index, [F(7, 5), N(7, 5, high=99)]),
    *(
        Case(
            f"{name} exclusive={exclusive} reverse={reverse}",
            "fp",
            with_constant(name, -1, exclusive=exclusive, reverse=reverse),
            [F(3, 5)],
        )
        for name in ("Cumsum", "Cumprod", "CumulativeLogsumexp")
        for exclusive in (False, True)
        for reverse in (False, True)
    ),
    Case("Cumsum of integers", "pf", with_constant("Cumsum", 0), [N(11, 3, dtype="int64")]),
    *(
        Case(f"{name} with ties", "pff", with_constant(name, 0), [N(5, 7, 3, high=3)])
        for name in ("ArgMax", "ArgMin")
    ),
    Case(
        "ArgMax with NaN",
        "fp",
        with_constant("ArgMax", -1, output_type=tf.int32),
        [F(7, 5, make=lambda x: np.where(x > 0.5, np.nan, x))],
    ),
    Case(
        "ArgMax of -inf",
        "fp",
        with_constant("ArgMax", 1),
        [F(7, 5, make=lambda x: np.where(x < 1, -np.inf, x))],
    ),
    *(
        Case(f"TopKV2 of {k}", "fp", with_constant("TopKV2", k), [N(3, 13, high=4)])
        for k in (1, 5, 13)
    ),
    Case(
        "TopKV2 of beams",
        "fpp",
        lambda x: tf.math.top_k(tf.reshape(x, [tf.shape(x)[0], -1]), 4),
        [N(5, 3, 13, high=4)],
    ),
    Case("ArgMax of beams", "pp", lambda x: tf.argmax(tf.reshape(x, [-1])), [N(3, 13, high=4)]),
    Case(
        "TopKV2 with empty blocks", "fp", with_constant("TopKV2", 2, index_type=tf.int64), [F(7, 5)]
    ),
    Case("InTopKV2", "fp", with_constant("InTopKV2", 2), [F(7, 5, make=np.round), N(7, high=6)]),
    *each("Softmax LogSoftmax", F(3, 7, 5), splits="ffp"),
    *each("SoftmaxCrossEntropyWithLogits", F(3, 5), F(3, 5, low=0, high=1), splits="fp"),
    *each("SparseSoftmaxCrossEntropyWithLogits", F(3, 5), N(3), splits="fp"),
    *(
        Case(
            f"{name} {attrs}",
            splits,
            batch_norm(name, **attrs),
            [IMAGE, CHANNELS, CHANNELS, CHANNELS, VARIANCE],
        )
        for name, attrs, splits in [
            ("FusedBatchNorm", {}, "pppf"),
            ("FusedBatchNormV2", {"exponential_avg_factor": 0.25}, "pppf"),
            ("FusedBatchNormV3", {"is_training": False}, "ffff"),
        ]
    ),
    Case(
        "FusedBatchNormV3 channels first",
        "pfpp",
        batch_norm("FusedBatchNormV3", data_format="NCHW"),
        [F(5, 3, 7, 2), CHANNELS, CHANNELS, CHANNELS, VARIANCE],
    ),
    *(
        Case(
            f"{name} {attrs}",
            "pppf",
            batch_norm_gradient(name, **attrs),
            [IMAGE, IMAGE, CHANNELS, CHANNELS, VARIANCE],
        )
        for name, attrs in [
            ("FusedBatchNormGrad", {}),
            ("FusedBatchNormGradV2", {"is_training": False}),
            ("FusedBatchNormGradV3", {}),
        ]
    ),
]
