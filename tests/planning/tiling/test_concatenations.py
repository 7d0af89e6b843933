"""Products in a loop over tiles take a concatenation part by part, if that saves memory."""

import pytest
import tensorflow as tf

from dtx.planning.cost import execution_order
from dtx.planning.topology import Topology
from tests.support import normal
from tests.support.harness import Bench, F, assert_close, assert_traffic_is_reported, running
from tests.support.tiles import RECOMPUTE_ALL, forced, tile_loops, tiled_ops

ONE = {"x": 1}
IMAGE = F(2, 48, 20, 8)
ROWS = {"a0": [1, 4, 1, 1]}


def joined(x, axis=-1):
    return tf.concat([tf.sin(x), tf.cos(x)], axis)


def convolve(x, outputs=4, groups=1, **options):
    kernel = tf.cast(normal(3, 3, x.shape[-1] // groups, outputs), x.dtype)
    return tf.nn.convolution(x, kernel, **{"padding": "SAME", **options})


def in_tiles(function, image=IMAGE, mesh=ONE, tiles=ROWS, sections=None, **options):
    with forced(RECOMPUTE_ALL):
        outcome = Bench(function, [image], **options).run(mesh, tiles=tiles, **sections or {})
    assert tile_loops(outcome.plan)
    assert_traffic_is_reported(outcome)
    return outcome.plan


def three_parts(x):
    wave = tf.sin(x)
    return tf.concat([wave, tf.cos(x)[..., :3], wave], -1)


PRODUCTS = {
    "convolution": ("Conv2D", 2, lambda x: convolve(joined(x))),
    "three parts, two alike": ("Conv2D", 3, lambda x: convolve(three_parts(x))),
    "strides": ("Conv2D", 2, lambda x: convolve(joined(x), 16, strides=2, padding="VALID")),
    "transposed": (
        "Conv2DBackpropInput",
        2,
        lambda x: tf.nn.conv2d_transpose(joined(x), normal(3, 3, 1, 16), [2, 96, 40, 1], 2),
    ),
    "matmul": ("BatchMatMulV2", 2, lambda x: tf.matmul(joined(x), normal(3, 16), False, True)),
    "einsum": ("Einsum", 2, lambda x: tf.einsum("cd,bhwc->bhwd", normal(16, 3), joined(x))),
    "tiled partner": (
        "Einsum",
        2,
        lambda x: tf.einsum("bhwc,bhwc->bhw", joined(x), tf.tile(x, [1, 1, 1, 2])),
    ),
}


@pytest.mark.parametrize("compile", ["auto", "on"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_each_part_has_a_product_and_the_concatenation_is_gone(name, compile):
    op, parts, function = PRODUCTS[name]
    ops = tiled_ops(in_tiles(function, topology=Topology(compile=compile)))
    assert ops.count(op) == parts and "ConcatV2" not in ops


KEPT = {
    "wide results": lambda x: convolve(joined(x), 16),
    "groups": lambda x: convolve(joined(x), groups=2),
    "depthwise": lambda x: tf.nn.depthwise_conv2d(
        joined(x), normal(3, 3, 16, 1), [1, 2, 2, 1], "SAME"
    ),
    "joined along the columns": lambda x: convolve(joined(x, 2), 1),
    "joined along the batch": lambda x: convolve(joined(x, 0), 1),
    "a second reader": lambda x: convolve(y := joined(x)) + y[..., :4],
    "both operands": lambda x: tf.einsum("bhwc,bhwc->bhw", y := joined(x), y),
    "16-bit floats": lambda x: convolve(joined(tf.cast(x, tf.float16))),
    "tiles that are summed": lambda x: tf.einsum("bhwc,c->b", joined(x), normal(16)),
}


@pytest.mark.parametrize("name", KEPT)
def test_the_concatenation_stays(name):
    assert "ConcatV2" in tiled_ops(in_tiles(KEPT[name]))


@pytest.mark.parametrize(
    ("layout", "is_distributed"),
    [
        (["x", None, None, None], True),
        ([None, "x", None, None], True),
        ([None, None, None, "x"], False),
    ],
)
def test_on_a_mesh(layout, is_distributed):
    sections = {"inputs": {"a0": layout}, "outputs": {"out0": [*layout[:3], None]}}
    plan = in_tiles(lambda x: convolve(joined(x)), mesh={"x": 2}, sections=sections)
    assert ("ConcatV2" not in tiled_ops(plan)) == is_distributed


def test_the_peak_falls_and_the_work_does_not_change(monkeypatch):
    monkeypatch.setattr(execution_order, "CONCURRENT_OPS", 1)  # The parts run one at a time.

    def function(x, between):
        return convolve(between(joined(convolve(x, 32))), 32)[..., :1]

    distributed, concatenated = (
        in_tiles(lambda x, between=between: function(x, between), F(1, 256, 256, 1))
        .signatures[0]
        .costs
        for between in (lambda x: x, tf.abs)
    )
    assert distributed.peak.max() < 0.8 * concatenated.peak.max()
    assert distributed.flops.max() == pytest.approx(concatenated.flops.max(), rel=0.01)


def test_other_sizes_than_the_sample():
    def function(x):
        return convolve(joined(x))

    plan = in_tiles(function, tiles={"a0": [1, 4, 3, 1]}, dynamic=(2, 48, 20))
    assert "ConcatV2" not in tiled_ops(plan)
    images = [normal(1, 37, 22, 8), normal(3, 2, 1, 8)]
    expected = [function(image).numpy() for image in images]
    with running(plan, "optimised") as call:
        for image, want in zip(images, expected, strict=True):
            assert_close(call({"a0": image}, trace=False)[0]["out0"], want)


def test_parts_whose_sizes_differ_fail_the_call():
    def function(x):
        return convolve(tf.concat([tf.sin(x[:, :, :20]), tf.cos(x)], -1), strides=2)

    plan = in_tiles(function, dynamic=(48, 20))
    assert "ConcatV2" not in tiled_ops(plan)
    with running(plan, "optimised") as call, pytest.raises(tf.errors.InvalidArgumentError):
        call({"a0": normal(2, 48, 21, 8)}, trace=False)
