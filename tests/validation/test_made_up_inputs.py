"""Inputs that are worked out from the graph, or taken from warm-up requests."""

import numpy as np
import pytest
import tensorflow as tf

import dtx
from tests.support import dtx as command
from tests.support import normal
from tests.support.v1_exports import (
    SERVE,
    dense,
    edited,
    example,
    expands,
    export_v1,
    v1,
    weight,
    write_records,
)

FIXED, LISTED = tf.io.FixedLenFeature, tf.io.VarLenFeature


def single(tmp_path, function, dtype, shape):
    return export_v1(
        tmp_path, lambda: ({"x": (x := v1.placeholder(dtype, shape))}, {"y": function(x)})
    )


def is_telling(report):
    """The inputs are accepted, and the outputs depend on them."""
    return report["validation"]["warnings"] == []


def pooled(x, times):
    return pooled(tf.nn.max_pool2d(x, 3, 3, "VALID"), times - 1) if times else x


def asserted(x):
    with tf.control_dependencies([v1.assert_greater(tf.shape(x)[1], 100)]):
        return x * 2


@pytest.mark.parametrize(
    ("function", "shape", "sample"),
    [
        (lambda x: tf.reshape(x, [tf.shape(x)[0], -1, 441]), [None, None], [8, 441]),
        (
            lambda x: tf.reshape(x, [8, -1, 441])[:, :1] + tf.reshape(x, [8, -1, 160])[:, :1, :1],
            [8, None],
            [8, 70560],
        ),
        (
            lambda x: tf.reshape(pooled(x, 2), [tf.shape(x)[0], -1]) @ weight(17 * 17, 2),
            [None] * 3 + [1],
            [8, 153, 153, 1],
        ),
        (
            lambda x: x + tf.nn.depth_to_space(tf.tile(pooled(x, 2), [1, 1, 1, 81]), 9),
            [1, None, None, 1],
            [1, 9, 9, 1],
        ),
        (lambda x: tf.squeeze(x, 0), [None, 3], [1, 3]),
        (lambda x: tf.signal.frame(x, 400, 160), [None, None], [8, 400]),
        (
            lambda x: tf.raw_ops.AudioSpectrogram(input=x[:, None], window_size=400, stride=160),
            [None],
            [400],
        ),
        (asserted, [None, None], [8, 32]),
        (lambda x: tf.reshape(x, [1, 227, 227, 3]), None, None),
    ],
)
def test_sizes_that_the_ops_demand(function, shape, sample, tmp_path):
    report = expands(single(tmp_path, function, tf.float32, shape))
    assert report["signatures"][SERVE]["inputs"]["x"]["sample_shape"] == sample and is_telling(
        report
    )


@pytest.mark.slow
def test_an_image_of_unknown_rank_beside_scalars(tmp_path):
    def build():
        x, scale, flag = (
            v1.placeholder(tf.float32),
            v1.placeholder(tf.float32),
            v1.placeholder(tf.bool),
        )
        y = tf.reshape(x, [-1, 784]) @ weight(784, 3) * tf.fill([3], scale)
        return {"x": x, "scale": scale, "flag": flag}, {"y": v1.cond(flag, lambda: y, lambda: -y)}

    assert is_telling(expands(export_v1(tmp_path, build)))


def bags(x):
    kinds = {
        "ids": LISTED(tf.int64),
        "weights": LISTED(tf.float32),
        "size": FIXED([2, 2], tf.float32),
    }
    kinds |= {
        "steps": tf.io.FixedLenSequenceFeature([2], tf.float32, True),
        "rows": tf.io.RaggedFeature(tf.int64),
    }
    found = tf.io.parse_example(x, kinds)
    rest = (
        tf.reduce_sum(found["steps"], 1)[:, :1]
        + tf.cast(tf.reduce_sum(found["rows"], 1), tf.float32)[:, None]
    )
    pooled = tf.nn.embedding_lookup_sparse(weight(3, 4), found["ids"], found["weights"], "sum")
    return pooled + tf.reshape(found["size"], [-1, 4]) + rest


def single_values(x):
    ids = tf.io.parse_example(x, {"id": LISTED(tf.int64)})["id"]
    return tf.sparse.to_dense(tf.SparseTensor(ids.indices, ids.values, [ids.dense_shape[0], 1]))


def sequence(x):
    steps = {"frames": tf.io.FixedLenSequenceFeature([5], tf.float32)}
    context, lists = tf.io.parse_single_sequence_example(x, {"id": FIXED([], tf.int64)}, steps)
    return lists["frames"] @ weight(5, 2) + tf.gather(weight(2, 2), context["id"])


def images(decode, encoded):
    return v1.map_fn(lambda each: tf.image.resize(decode(each), [4, 4]), encoded, tf.float32)


def inner(x):
    return tf.io.parse_example(x, {"inner": FIXED([], tf.string)})["inner"]


FORMATS = {
    "example": (bags, [None]),
    "one value each": (single_values, None),
    "sequence": (sequence, []),
    "json": (lambda x: bags(tf.io.decode_json_example(x)), [None]),
    "jpeg in an example": (
        lambda x: images(lambda each: tf.io.decode_jpeg(each, 3), inner(x)),
        [None],
    ),
    "any image in base64": (lambda x: tf.io.decode_image(tf.io.decode_base64(x), 3), []),
    "png of one size": (lambda x: tf.reshape(tf.io.decode_png(x, 1), [28, 28]), []),
    "wav": (lambda x: tf.reshape(tf.audio.decode_wav(x, 2).audio, [-1, 441, 2]), []),
    "raw bytes in an example": (
        lambda x: tf.reshape(tf.io.decode_raw(inner(x), tf.float32, False), [-1, 21]),
        [1],
    ),
    "tensor": (lambda x: tf.ensure_shape(tf.io.parse_tensor(x, tf.float32), [2, 5]), []),
    "csv": (
        lambda x: tf.gather(weight(3, 2), tf.io.decode_csv(x, [[0.0], [0], [""]], ";")[1]),
        [None],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_strings_are_in_the_format_that_is_decoded(name, tmp_path):
    function, shape = FORMATS[name]
    assert is_telling(expands(single(tmp_path, function, tf.string, shape)))


def test_the_plain_inputs_that_tf2_makes_of_sparse_and_ragged_ones(tmp_path):
    module = tf.Module()
    module.table = tf.Variable(normal(5, 3))

    @tf.function(
        input_signature=[
            tf.SparseTensorSpec([None, 5]),
            tf.RaggedTensorSpec([None, None], tf.int32),
        ]
    )
    def serve(bag, ids):
        rows = tf.gather(module.table, ids).to_tensor()
        return {"y": tf.sparse.sparse_dense_matmul(bag, module.table) + tf.reduce_sum(rows, 1)}

    tf.saved_model.save(module, str(tmp_path / "model"), signatures=serve)
    assert is_telling(expands(tmp_path / "model"))


def password(x):
    with tf.control_dependencies([v1.assert_equal(x % 1000, tf.constant(777, x.dtype))]):
        return x + 1


def field(number, *parts):
    (length,) = bytes([len(content := b"".join(parts))])
    assert length < 128
    return bytes([number << 3 | 2, length]) + content


def predict_log(signature, **inputs):
    entries = [
        field(2, field(1, k.encode()), field(2, tf.make_tensor_proto(v).SerializeToString()))
        for k, v in inputs.items()
    ]
    return field(6, field(1, field(1, field(3, signature.encode())), *entries))


def with_warmup(model, *logs):
    (model / "assets.extra").mkdir()
    write_records(model / "assets.extra/tf_serving_warmup_requests", logs)
    return model


def test_warm_up_requests_are_inputs(tmp_path):
    model = with_warmup(
        single(tmp_path, password, tf.int32, [None]), *(predict_log("", x=[n]) for n in (777, 1777))
    )
    validation = expands(model)["validation"]
    assert (validation["warnings"], validation["signatures"][SERVE]["calls"]) == ([], 2)


def test_a_warm_up_request_of_zeros_does_not_hide_a_wrong_result(tmp_path):
    model = single(tmp_path, lambda x: x @ tf.constant(normal(4, 4)), tf.float32, [None, 4])
    expands(with_warmup(model, predict_log("", x=np.zeros((1, 4), np.float32))))
    with edited(tmp_path / "out") as meta_graph:
        for node in (node for node in meta_graph.graph_def.node if node.op == "MatMul"):
            node.attr["transpose_b"].b = True
    with pytest.raises(dtx.ValidationError):
        dtx.validate(tmp_path / "out")


@pytest.mark.parametrize("has_context", [False, True])
def test_warm_up_requests_of_examples(has_context, tmp_path):
    def function(x):
        return password(tf.io.parse_example(x, {"code": FIXED([], tf.int64)})["code"])

    code = example(code=[777])
    listed = (
        field(2, field(1, example(other=[1])), field(2, code))
        if has_context
        else field(1, field(1, code))
    )
    assert is_telling(
        expands(
            with_warmup(
                single(tmp_path, function, tf.string, [None]), field(3, field(1, field(2, listed)))
            )
        )
    )


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (predict_log("gone", x=normal(1, 6)), "no signature 'gone'"),
        (predict_log("", x=[1.0]), "must be float32"),
        (predict_log("", x=np.zeros((1, 6))), "x as float64"),
        (predict_log("", x=normal(1, 6), z=1.0), "z as float32"),
        (b"\xff", "damaged"),
        (
            field(6, field(1, field(2, field(1, b"x"), field(2, b"\x08\x06\x38\xac\x02")))),
            "damaged",
        ),  # 300 as int8
    ],
)
def test_a_warm_up_request_that_the_result_would_fail_is_a_warning(log, cause, tmp_path):
    (warning,) = expands(with_warmup(export_v1(tmp_path, dense), log))["validation"]["warnings"]
    assert cause in warning and "TF Serving will not load" in warning


def test_where_no_input_is_found_the_result_is_still_written(tmp_path, capsys):
    model = single(tmp_path, password, tf.int32, [None])
    status, _, said = command(capsys, "expand", model, "--mesh", "data=2", "-o", tmp_path / "out")
    assert status == 2 and "is written but not validated" in said and "--inputs FILE.npz" in said
    np.savez(tmp_path / "real.npz", x=[777, 2777])
    assert dtx.validate(tmp_path / "out", inputs=tmp_path / "real.npz")["passed"]


def test_a_signature_without_inputs_to_try_is_named_and_the_others_are_compared(tmp_path):
    model = export_v1(
        tmp_path,
        dense,
        secret=lambda: ({"n": (n := v1.placeholder(tf.int32, [2]))}, {"z": password(n)}),
    )
    validation = dtx.expand(model, tmp_path / "out", mesh="data=2")["validation"]
    (skipped,) = validation["not_compared"]
    assert list(validation["signatures"]) == [SERVE] and (
        skipped["signature"],
        skipped["name"],
    ) == ("secret", "z")
    assert "--inputs" in skipped["reason"]
