"""Making, reshaping, slicing, rearranging, gathering and scattering."""

import numpy as np
import tensorflow as tf

from tests.support.harness import B, Case, F, In, N, each, op

raw = tf.raw_ops
X, CUBE = F(5, 13), F(5, 7, 3)


def slice_gradient(subscript):
    return lambda x: tf.gradients(y := x[subscript], x, tf.sin(y))


def set_slice(x, y):
    attrs = {
        "begin": [1, -2, 0],
        "end": [2, 0, 0],
        "strides": [1, -2, 1],
        "shrink_axis_mask": 1,
        "ellipsis_mask": 4,
    }
    return raw.TensorStridedSliceUpdate(input=x, value=y, **attrs)


def size_arithmetic(x):
    shape = tf.shape(x)
    folded = [
        f(shape - 7) for f in (tf.reduce_min, tf.reduce_max, tf.reduce_sum, tf.reduce_prod, tf.abs)
    ]
    others = [
        tf.reduce_prod(shape[:0]),
        (3 - shape) // 4,
        (3 - shape) % 4,
        tf.where(shape > 0, shape, -1)[::-1],
    ]
    return [x[:, : tf.reduce_min(shape)], *folded, *others]


def distinct_pairs(values):
    return np.stack(np.divmod(np.random.default_rng(0).permutation(35)[: len(values)], 7), 1)


PAIRS = N(11, 2, make=distinct_pairs)
CASES = [
    Case("Fill", "ff", lambda x: x + tf.fill(tf.shape(x), 2.0), [X]),
    Case(
        "Range",
        "ff",
        lambda x: x + tf.cast(tf.range(3, 3 - 2 * tf.shape(x)[1], -2), tf.float32),
        [X],
    ),
    Case("arithmetic on sizes", "fp", size_arithmetic, [X]),
    Case("Range of floats", "ff", lambda x: x + tf.range(0, 1.3, 0.1), [X], dynamic=(5,)),
    Case(
        "Range of whole floats",
        "ff",
        lambda x: x + tf.range(tf.cast(tf.shape(x)[1], tf.float32), 0.0, -1.0),
        [X],
    ),
    Case(
        "Pad by scattered amounts",
        "fp",
        lambda x: tf.pad(x, tf.scatter_nd([[1, 1]], tf.shape(x)[:1], [2, 2])),
        [X],
    ),
    Case(
        "Reshape to another input's batch",
        "pwf",
        lambda x, y: tf.reshape(x, [tf.shape(y)[0], -1, 4, 2]),
        [F(6, 5, 8), F(10)],
        dynamic=(6, 10),
    ),
    Case("Range to a run-time limit", "f", lambda x, n: x[:, None] * tf.range(n), [N(5), N(low=3)]),
    Case(
        "BroadcastTo",
        "ffw",
        lambda x: tf.broadcast_to(x, [2, tf.shape(x)[0], tf.shape(x)[1], 3]),
        [F(5, 7, 1)],
    ),
    Case("OneHot", "ff", lambda i: tf.one_hot(i, 5, axis=1), [N(3, 7, low=-1, high=7)]),
    Case(
        "shapes as data",
        "ff",
        lambda x: [
            raw.Shape(input=x),
            raw.Size(input=x),
            raw.Rank(input=x),
            *raw.ShapeN(input=[x, x + 1]),
        ],
        [X],
    ),
    Case(
        "BroadcastArgs",
        "w",
        lambda a, b: [raw.BroadcastArgs(s0=a, s1=b), raw.BroadcastGradientArgs(s0=a, s1=b)],
        [N(5, low=1, high=3), N(3, low=1, high=3)],
    ),
    Case("ConcatOffset", "w", lambda a: raw.ConcatOffset(concat_dim=0, shape=[a, a]), [N(5)]),
    *each("InvertPermutation", N(5, make=np.argsort), splits="w"),
    *each("ListDiff", N(7), N(3), splits="w"),
    *each("Unique UniqueWithCounts", N(13), splits="w"),
    Case(
        "SparseToDense",
        "w",
        lambda v: op("SparseToDense")([[0, 1], [2, 2], [4, 0]], [5, 3], v, 0.5),
        [F(3)],
    ),
    Case(
        "DynamicStitch",
        "wf",
        lambda a, b: tf.dynamic_stitch([[2, 0, 3], 1], [a, b]),
        [F(3, 5), F(5)],
    ),
    Case(
        "boolean_mask",
        "pp",
        lambda x: tf.boolean_mask(x, tf.reduce_max(x[:, :2], 1) > 0) * 2,
        [X],
        dynamic=(5,),
    ),
    Case(
        "Reshape there and back",
        "fff",
        lambda x: tf.reshape(tf.reshape(x, [-1, tf.shape(x)[2]]) + 1, tf.shape(x)),
        [CUBE],
    ),
    Case("Reshape into heads", "fp", lambda x: tf.reshape(x, [-1, 6, 2]), [F(5, 12)], dynamic=(5,)),
    Case(
        "Reshape across factors",
        "pw",
        lambda x: tf.reshape(x, [4, 1, 21]),
        [F(6, 14)],
        dynamic=False,
    ),
    Case(
        "Reshape at run time",
        "fwf",
        lambda x, n: tf.reshape(x, [tf.shape(x)[0], n - 2, 2, 3]),
        [F(5, 14, 3), N(low=1, high=2)],
        dynamic=(5,),
    ),
    Case("Transpose", "fff", lambda x: tf.transpose(x, [1, 2, 0]), [CUBE]),
    Case(
        "ConjugateTranspose",
        "ff",
        lambda z: tf.transpose(z, conjugate=True),
        [In((5, 7), "complex64")],
    ),
    Case(
        "ExpandDims and Squeeze",
        "fwf",
        lambda x: [tf.expand_dims(x, -2), tf.squeeze(x, 1)],
        [F(5, 1, 3)],
    ),
    Case("Squeeze all", "fwf", tf.squeeze, [F(5, 1, 3)], dynamic=False),
    Case("Pack", "ff", lambda a, b: tf.stack([a, b, a], 1), [X, X]),
    Case("Unpack", "ffw", lambda x: tf.unstack(x, axis=2), [CUBE]),
    Case(
        "ReverseSequence", "fwf", lambda x, n: tf.reverse_sequence(x, n, 1, 0), [CUBE, N(5, high=8)]
    ),
    Case("Slice", "fp", lambda x: tf.slice(x, [0, 3], [-1, 9]), [X]),
    Case("Slice at run time", "pp", lambda x, i: tf.slice(x, [1, i], [-1, 6]), [X, N(low=2)]),
    *(
        case
        for at, (splits, subscript) in enumerate(
            [
                ("fp", np.s_[:, 2:100]),
                ("pp", np.s_[::-2, 11:1:-3]),
                ("pp", np.s_[-2, -9:-1:2]),
                ("fp", np.s_[..., None, 5]),
                ("pf", np.s_[4:2]),
            ]
        )
        for case in [
            Case(f"StridedSlice {at}", splits, lambda x, s=subscript: x[s], [X]),
            Case(f"StridedSliceGrad {at}", splits, slice_gradient(subscript), [X]),
        ]
    ),
    Case(
        "StridedSlice at run time",
        "pp",
        lambda x, i: [x[i], x[:, i:], x[:, :i:-1]],
        [X, N(low=-4, high=-1)],
    ),
    Case("TensorStridedSliceUpdate", "ppf", set_slice, [CUBE, F(3, 3)], dynamic=False),
    Case("ReverseV2", "pfp", lambda x: tf.reverse(x, [0, -1]), [CUBE]),
    Case("Roll", "ppf", lambda x: tf.roll(x, [2, -10, 1], [0, 1, 0]), [CUBE]),
    *(
        Case(f"MirrorPad {m}", "ppf", lambda x, m=m: tf.pad(x, [[4, 1], [0, 5], [0, 0]], m), [CUBE])
        for m in ("REFLECT", "SYMMETRIC")
    ),
    Case(
        "MirrorPadGrad",
        "fwf",
        lambda x: op("MirrorPadGrad", mode="REFLECT")(x, [[0, 0], [2, 1], [0, 0]]),
        [CUBE],
    ),
    Case("Pad", "ppf", lambda x: tf.pad(x, [[9, 1], [0, 2], [0, 0]]), [CUBE]),
    Case("PadV2", "pf", lambda x, v: op("PadV2")(x, [[1, 2], [0, 0]], v), [X, F()]),
    Case("Tile", "ppwf", lambda x: tf.tile(x, [2, 7, 3, 1]), [F(5, 7, 1, 3)]),
    Case("ConcatV2", "pf", lambda a, b: tf.concat([a, b, a[:0]], 0), [X, F(3, 13)]),
    Case(
        "Concat of equal parts",
        "ff",
        lambda a, b: raw.Concat(concat_dim=1, values=[a, b]),
        [X, X],
        dynamic=(5,),
    ),
    Case("Split", "fp", lambda x: tf.split(x, 3, 1), [F(5, 15)]),
    Case("SplitV", "fp", lambda x: tf.split(x, [2, -1, 0, 5], -1), [X]),
    Case("SplitV of equal parts", "fp", lambda x: tf.split(x, [5, 5], 1), [F(3, 10)], dynamic=(3,)),
    *each("Gather", X, N(3, 7), splits="pf"),
    Case(
        "GatherV2",
        "fpf",
        lambda x, i: tf.gather(x, i, axis=1),
        [CUBE, N(2, 11, dtype="int64", high=7)],
    ),
    Case(
        "GatherV2 with a batch",
        "ffp",
        lambda x, i: tf.gather(x, i, axis=2, batch_dims=1),
        [CUBE, N(5, 2, high=3)],
    ),
    Case("GatherV2 by indices", "ff", lambda i, x: tf.gather(x, i), [N(3, 7), X]),
    Case("GatherV2 of bool", "pf", tf.gather, [B(5, 3), N(7)]),
    Case("GatherV2 of strings", "wf", tf.gather, [In((5, 3), "string"), N(7)]),
    *each("GatherNd", CUBE, PAIRS, splits="ppf"),
    *(
        Case(name, "wf", lambda x, i, n=name: op(n)(x, i, [0, 0, 2]), [X, N(3)])
        for name in ("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN")
    ),
    Case(
        "ScatterNd",
        "pf",
        lambda u, i: tf.scatter_nd(i, u, [5, 7, 3]),
        [F(11, 3), N(11, 2)],
        dynamic=(11,),
    ),
    *each(
        "TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax TensorScatterUpdate",
        CUBE,
        PAIRS,
        F(11, 3),
        splits="fff",
    ),
    *(
        case
        for kind in ("Sum", "Prod", "Min", "Max")
        for case in [
            Case(
                f"UnsortedSegment{kind}",
                "pf",
                lambda x, i, k=kind: op(f"UnsortedSegment{k}")(x, i, 7),
                [X, N(5, low=-1, high=7)],
            ),
            *each(f"Segment{kind}", X, N(5, high=7, make=np.sort), splits="pf"),
        ]
    ),
    Case("DenseBincount", "fp", lambda i, w: op("DenseBincount")(i, 4, w), [N(5, 13), X]),
    Case(
        "DenseBincount of presence",
        "p",
        lambda i: op("DenseBincount", binary_output=True)(i, 7, tf.zeros(0)),
        [N(5)],
    ),
    *each("SegmentMean", X, N(5, high=7, make=np.sort), splits="pf"),
]
