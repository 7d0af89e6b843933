"""Sparse and ragged features.

Each case starts from a dense batch or from records, whose rows may be empty.
"""

import numpy as np
import tensorflow as tf

from tests.support.harness import B, Case, F, In, N, each, op

raw = tf.raw_ops
v1 = tf.compat.v1


def with_empty_rows(ids):
    """The first rows are empty too, so that device 0 has no entries while others have some."""
    return ids * (np.arange(len(ids)) % 5 > 1).reshape(-1, *[1] * (ids.ndim - 1))


def _features(number):
    ids = [(number * at) % 9 for at in range(number % 4)]
    made = {
        "ids": tf.train.Feature(int64_list={"value": ids}),
        "weights": tf.train.Feature(float_list={"value": [each / 2 for each in ids]}),
        "words": tf.train.Feature(
            bytes_list={"value": [b"w%d" % each for each in range(number % 3)]}
        ),
    }
    return made | (
        {"pair": tf.train.Feature(float_list={"value": [number, 1]})} if number % 2 else {}
    )


def _example(text):
    return tf.train.Example(features={"feature": _features(int(text))}).SerializeToString(
        deterministic=True
    )


def _sequence(text):
    steps = [_features(int(text) + 2 * at + int(text) % 2 + 1) for at in range(int(text) % 3)]
    lists = {key: {"feature": [step[key] for step in steps]} for key in ("ids", "pair")}
    return tf.train.SequenceExample(
        context={"feature": _features(int(text))}, feature_lists={"feature_list": lists}
    ).SerializeToString(deterministic=True)


def _texts(make, count=7):
    return In(
        (count,), "string", make=lambda numbers: np.array([make(each) for each in numbers], object)
    )


IDS, TABLE = N(7, 5, dtype="int64", high=9, make=with_empty_rows), F(9, 6)
EXAMPLES, SEQUENCES = _texts(_example), _texts(_sequence)
SENTENCES = _texts(lambda text: b" ".join("é%d".encode() % at for at in range(int(text) % 4)))
LISTS = {
    key: tf.io.VarLenFeature(dtype)
    for key, dtype in (("ids", tf.int64), ("weights", tf.float32), ("words", tf.string))
}
FEATURES = LISTS | {"pair": tf.io.FixedLenFeature([2], tf.float32, [0, 0])}
RAGGED = {
    "ids": tf.io.RaggedFeature(tf.int64, row_splits_dtype=tf.int64),
    "words": tf.io.RaggedFeature(tf.string),
}


def components(*tensors):
    return tf.nest.flatten(tensors, expand_composites=True)


def sparse(ids):
    return tf.sparse.from_dense(ids)


def floats(ids):
    return sparse(tf.cast(ids, tf.float32))


def parsed(examples, features=LISTS):
    return tf.io.parse_example(examples, features)


def ragged(examples):
    return parsed(examples, RAGGED)["ids"]


def parse_v1(examples):
    return op("ParseExample", sparse_types=[tf.int64], dense_shapes=[[2]])(
        examples, [], ["ids"], ["pair"], [[0.0, 0.0]]
    )


def parse_sequences(sequences):
    lists = {"ids": LISTS["ids"], "pair": tf.io.FixedLenSequenceFeature([2], tf.float32)}
    return components(
        tf.io.parse_sequence_example(
            sequences, {"words": LISTS["words"], "ids": RAGGED["ids"]}, lists
        )
    )


def parse_sequences_v1(sequences):
    lists = {
        "sparse_keys": ["ids"],
        "sparse_types": [tf.int64],
        "dense_keys": ["pair"],
        "dense_types": [tf.float32],
    }
    lists |= {"dense_shapes": [[2]], "dense_missing_assumed_empty": []}
    attrs = {f"feature_list_{key}": value for key, value in lists.items()}
    attrs |= {
        "Nfeature_list_sparse": 1,
        "Nfeature_list_dense": 1,
        "context_sparse_keys": [],
        "context_dense_keys": [],
    }
    return op("ParseSequenceExample", **attrs)(sequences, [], [])


def embed_sequences(sequences, table):
    ids = tf.io.parse_sequence_example(sequences, None, {"ids": LISTS["ids"]})[1]["ids"]
    return tf.nn.safe_embedding_lookup_sparse(table, ids)


def weighted(examples, table):
    features = parsed(examples)
    return tf.nn.safe_embedding_lookup_sparse(table, features["ids"], features["weights"])


def crossed(examples):
    features = parsed(examples, FEATURES)
    operands = [features["ids"], features["words"], tf.cast(features["pair"], tf.int64)]
    columns = [
        [getattr(each, part) for each in operands[:2]]
        for part in ("indices", "values", "dense_shape")
    ]
    hashed = op("SparseCrossHashed")(
        *columns, operands[2:], 10, False, tf.constant([1, 2], tf.int64)
    )
    return components(tf.sparse.cross_hashed(operands, 10), tf.sparse.cross(operands), hashed)


def pooled(name):
    def function(ids, table):
        entries = sparse(ids)
        count = [tf.shape(ids)[0]] * name.endswith("Segments")
        return op(name)(table, entries.values, entries.indices[:, 0], *count)

    return function


def gradient_of_bag(combiner):
    def function(ids, table):
        with tf.GradientTape() as tape:
            tape.watch(table)
            rows = tf.tanh(
                tf.nn.safe_embedding_lookup_sparse(table, sparse(ids), combiner=combiner)
            )
        found = tape.gradient(rows, table)
        return tf.math.unsorted_segment_sum(found.values, found.indices, tf.shape(table)[0])

    return function


def gradients_by_index(kind):
    def function(gradient, indices):
        operands = gradient, indices, tf.sort(indices) // 2, 5
        return op(f"SparseSegment{kind}Grad")(*operands), *op(f"SparseSegment{kind}GradV2")(
            *operands
        )

    return function


def routed(stitch):
    def function(x, choice):
        places = tf.dynamic_partition(tf.range(tf.shape(x)[0]), choice, 3)
        return stitch(
            places, [part * at for at, part in enumerate(tf.dynamic_partition(x, choice, 3))]
        )

    return function


def filled(ids):
    return op("SparseFillEmptyRows")(*components(sparse(ids)), tf.constant(3, tf.int64))


def ragged_filled(ids):
    entries = sparse(ids)
    return op("RaggedFillEmptyRows")(
        entries.indices[:, 0], entries.values, entries.dense_shape[0], tf.constant(3, tf.int64)
    )


def characters(sentences):
    codes, offsets = tf.strings.unicode_decode_with_offsets(sentences, "UTF-8")
    return (
        offsets.to_tensor(),
        tf.strings.unicode_encode(tf.strings.unicode_decode(sentences, "UTF-8"), "UTF-8"),
        codes.values,
    )


def first_columns(ids):
    entries = sparse(ids)
    return components(tf.sparse.slice(entries, [0, 1], [entries.dense_shape[0], 3]))


def with_dense(ids):
    entries, dense = floats(ids), tf.cast(ids + 1, tf.float32)
    return (
        (entries * dense).values,
        (entries / dense[:, :1]).values,
        op("SparseDenseCwiseAdd")(*components(entries), [2.0]),
    )


def scattered(ids):
    entries = floats(ids)
    return tf.scatter_nd(entries.indices, entries.values, entries.dense_shape)


def joined(ids):
    entries = sparse(ids)
    return op("UnsortedSegmentJoin", separator="-")(
        tf.as_string(entries.values), entries.indices[:, 0], tf.shape(ids)[0]
    )


def by_segment(name):
    return lambda ids: op(name)(floats(ids).values, floats(ids).indices[:, 0])


def nested(sentences):
    codes = tf.strings.unicode_decode(tf.strings.split(sentences), "UTF-8")
    parts = tf.strings.split(tf.strings.split(sentences), "1")
    return (
        codes.to_tensor(),
        codes.to_tensor(7, shape=[None, 2, 3]),
        parts.to_tensor(),
        components(codes.to_sparse()),
    )


def from_matrix(strings):
    parts = tf.strings.split(strings, "1")
    return parts.to_tensor(), parts.merge_dims(1, 2).to_tensor()


def masked(ids):
    return tf.ragged.boolean_mask(ids, ids > 1)


def joined_by_row(ids):
    parts = [ids[:, :1], masked(ids), masked(ids // 2)]
    return tf.concat(parts, 1).to_tensor(), tf.stack(parts[1:], 1).to_tensor()


def steps(records):
    _, lists, _ = tf.io.parse_sequence_example(records, {}, {"ids": tf.io.RaggedFeature(tf.int64)})
    return lists["ids"].to_tensor(), lists["ids"].values.row_splits


def sets(ids):
    others = ids[:, :3] // 2
    results = (
        tf.sets.intersection(ids, others),
        tf.sets.difference(ids, sparse(others)),
        tf.sets.union(sparse(ids), sparse(others)),
    )
    return components(*results), tf.sets.size(results[-1])


POOLING = [
    "SparseSegmentMean",
    *(f"SparseSegment{kind}WithNumSegments" for kind in ("Sum", "Mean", "SqrtN")),
]
CASES = [
    Case("ParseExample", "p", parse_v1, [EXAMPLES]),
    Case(
        "ParseExampleV2",
        "p",
        lambda x: components(parsed(x, FEATURES), parsed(x, RAGGED)),
        [EXAMPLES],
    ),
    Case(
        "a padded feature",
        "p",
        lambda x: parsed(x, {"ids": tf.io.FixedLenSequenceFeature([], tf.int64, True, 7)}),
        [EXAMPLES],
    ),
    Case("ParseSequenceExample", "p", parse_sequences_v1, [SEQUENCES]),
    Case("ParseSequenceExampleV2", "p", parse_sequences, [SEQUENCES]),
    Case(
        "DecodeCSV", "f", lambda x: tf.io.decode_csv(x + ",", [0.0, "none"]), [In((7,), "string")]
    ),
    Case(
        "StringSplit",
        "p",
        lambda x: components(v1.string_split(x), tf.strings.split(x).to_sparse()),
        [SENTENCES],
    ),
    Case("characters", "p", characters, [SENTENCES]),
    Case(
        "StringNGrams",
        "p",
        lambda x: tf.strings.ngrams(tf.strings.split(x), [1, 2]).to_tensor(),
        [SENTENCES],
    ),
    Case(
        "padded n-grams",
        "p",
        lambda x: tf.strings.ngrams(tf.strings.split(x), [2, 3], pad_values="_").to_tensor(),
        [SENTENCES],
    ),
    Case("two ragged dimensions", "p", nested, [SENTENCES]),
    Case("a ragged dimension in a dense one", "pw", from_matrix, [In((7, 3), "string")]),
    Case(
        "unicode_split",
        "p",
        lambda x: tf.strings.unicode_split(x, "UTF-8").to_tensor(),
        [SENTENCES],
    ),
    Case("ragged feature lists", "p", steps, [SEQUENCES]),
    Case("ragged rows joined", "pw", joined_by_row, [IDS]),
    Case(
        "ragged rows chosen",
        "pw",
        lambda x, i: tf.gather(masked(x), i).to_tensor(),
        [IDS, N(9, high=7)],
    ),
    Case("sets", "pw", sets, [IDS]),
    Case(
        "by string",
        "f",
        lambda x: [
            tf.strings.substr(x, 0, 2),
            op("RegexReplace")(x, "1", "-"),
            op("RegexFullMatch")(x, ".*1"),
        ],
        [SENTENCES],
    ),
    Case(
        "ReduceJoin",
        "fw",
        lambda x: tf.strings.reduce_join(x, 1, separator="-"),
        [In((7, 5), "string")],
    ),
    *each("Where", B(7, 5), splits="fw"),
    Case("sparse to dense", "fw", lambda x: tf.sparse.to_dense(sparse(x), -1), [IDS]),
    Case("fill empty rows", "fw", filled, [IDS]),
    Case("fill empty ragged rows", "fw", ragged_filled, [IDS]),
    Case(
        "SparseReshape",
        "fww",
        lambda x: tf.sparse.to_dense(tf.sparse.reshape(sparse(x), [-1, 2])),
        [N(7, 3, 2)],
    ),
    Case("SparseReorder", "fw", lambda x: components(tf.sparse.reorder(sparse(x))), [IDS]),
    Case(
        "SparseConcat",
        "pw",
        lambda x: components(tf.sparse.concat(1, [sparse(x), sparse(x // 3)])),
        [IDS],
    ),
    Case("SparseSlice", "pw", first_columns, [IDS]),
    Case(
        "SparseAdd", "pw", lambda x: components(tf.sparse.add(sparse(x), sparse(x // 3 - 1))), [IDS]
    ),
    Case("SparseSoftmax", "pw", lambda x: tf.sparse.softmax(floats(x)).values, [IDS]),
    Case("sparse with dense", "pw", with_dense, [IDS]),
    Case("ScatterNd by batch", "pw", scattered, [IDS]),
    Case("UnsortedSegmentJoin", "pw", joined, [IDS]),
    Case("sparse crosses", "p", crossed, [EXAMPLES]),
    Case("SparseBincount", "fw", lambda x: tf.math.bincount(sparse(x), None, 9, 9, axis=-1), [IDS]),
    Case(
        "sparse sums",
        "fw",
        lambda x: [f(floats(x), 1) for f in (tf.sparse.reduce_sum, tf.sparse.reduce_max)],
        [IDS],
    ),
    Case(
        "SparseTensorDenseMatMul",
        "fw",
        lambda x, w: tf.sparse.sparse_dense_matmul(floats(x), w),
        [IDS, F(5, 6)],
    ),
    Case(
        "ragged to dense",
        "p",
        lambda x: [ragged(x).to_tensor(4), ragged(x)[:, -2:].to_tensor(shape=[None, 3])],
        [EXAMPLES],
    ),
    Case(
        "RaggedRange", "p", lambda x: components(tf.ragged.range(x)), [N(7, make=with_empty_rows)]
    ),
    Case(
        "RaggedBincount",
        "p",
        lambda x: tf.math.bincount(ragged(x), None, 9, 9, axis=-1),
        [EXAMPLES],
    ),
    Case(
        "RaggedCross",
        "p",
        lambda x: components(tf.ragged.cross([ragged(x), parsed(x)["words"], x[:, None]])),
        [EXAMPLES],
    ),
    Case(
        "ragged sums",
        "p",
        lambda x, t: [f(tf.gather(t, ragged(x)), 1) for f in (tf.reduce_sum, tf.reduce_max)],
        [EXAMPLES, TABLE],
    ),
    *(Case(f"{name} by batch", "pw", pooled(name), [IDS, TABLE]) for name in POOLING),
    *(
        Case(f"Segment{kind} by batch", "pw", by_segment(f"Segment{kind}"), [IDS])
        for kind in ("Prod", "Min", "Mean")
    ),
    *(
        Case(f"gradient of a bag's {kind}", "pw", gradient_of_bag(kind), [IDS, TABLE])
        for kind in ("sum", "sqrtn")
    ),
    *(
        Case(f"{kind} by index", "ww", gradients_by_index(kind), [F(3, 6), N(7)])
        for kind in ("Sum", "Mean", "SqrtN")
    ),
    Case("weighted bags", "p", weighted, [EXAMPLES, TABLE]),
    Case("bags in sequences", "p", embed_sequences, [SEQUENCES, TABLE]),
    Case("partition and stitch", "ff", routed(tf.dynamic_stitch), [F(7, 5), N(7, high=3)]),
    Case(
        "partition and parallel stitch",
        "ff",
        routed(op("ParallelDynamicStitch")),
        [F(7, 5), N(7, high=3)],
    ),
    Case("map_fn", "ff", lambda x: tf.map_fn(tf.tanh, x), [F(7, 5)]),
    Case(
        "searchsorted",
        "fw",
        lambda x, v: [tf.searchsorted(x, v, side) for side in ("left", "right")],
        [F(7, 5, make=np.sort), F(7, 3)],
    ),
]
