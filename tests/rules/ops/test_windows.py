"""Random geometry and random layouts, forward and backward, against unsharded TensorFlow."""

import os

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.test_util import IsMklEnabled

from dtx.planning.plan import make_plan
from dtx.spec import read_spec
from tests.rules.cases.windows import gradients
from tests.support.answers import Expanded, gives, ramp
from tests.support.harness import Bench, F, assert_close, assert_traffic_is_reported, op, running

SEEDS = range(int(os.environ.get("DTX_WINDOW_SEEDS", "48")))
KINDS = (
    "Conv2D",
    "Conv3D",
    "DepthwiseConv2dNative",
    "MaxPool",
    "AvgPool",
    "MaxPool3D",
    "AvgPool3D",
    "grouped",
)
MESHES = ({"x": 4}, {"x": 2, "y": 3}, {"x": 5}, {"x": 2, "y": 2})


def draw(kind, rng):
    """A random op of this kind, its inputs, and whether the CPU has kernels for its gradients."""
    rank = 3 if "3D" in kind else 2
    widths, strides = (
        rng.integers(1, 6 if rank == 2 else 4, rank).tolist(),
        rng.integers(1, 4, rank).tolist(),
    )
    strides = strides[:1] * 2 if "Depthwise" in kind else strides
    dilations = (
        rng.integers(1, 4, rank).tolist() if kind == "Conv2D" and rng.random() < 0.3 else [1] * rank
    )
    sizes = [
        (width - 1) * dilation + 1 + int(rng.integers(0, 9))
        for width, dilation in zip(widths, dilations, strict=True)
    ]
    paddings = ["SAME", "VALID", "EXPLICIT"][
        : 3 if kind in ("Conv2D", "DepthwiseConv2dNative", "MaxPool") else 2
    ]
    attrs = {"strides": [1, *strides, 1], "padding": str(rng.choice(paddings))}
    if attrs["padding"] == "EXPLICIT":
        attrs["explicit_paddings"] = [
            0,
            0,
            *(int(rng.integers(0, width)) for width in widths for _ in range(2)),
            0,
            0,
        ]
    if "Pool" in kind:
        return (
            op(kind, ksize=[1, *widths, 1], **attrs),
            [F(3, *sizes, 2)],
            attrs["padding"] != "EXPLICIT",
        )
    if kind == "grouped":
        return op("Conv2D", **attrs), [F(2, *sizes, 6), F(*widths, 2, 9)], False
    return (
        op(kind, dilations=[1, *dilations, 1], **attrs),
        [F(2, *sizes, 3), F(*widths, 3, 2)],
        max(dilations) == 1,
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_random_geometry(seed):
    rng = np.random.default_rng(seed)
    function, inputs, has_gradients = draw(KINDS[seed % len(KINDS)], rng)
    backward = gradients(function) if has_gradients else lambda *_: []
    bench = Bench(lambda *operands: [function(*operands), *backward(*operands)], inputs, seed=seed)
    mesh = MESHES[rng.integers(len(MESHES))]
    spatial = [None, *(list(mesh) + [None] * 3)[: len(inputs[0].shape) - 2], None]
    for layouts in ({"inputs": {"a0": spatial}}, bench.random_layouts(mesh, rng)):
        outcome = bench.run(mesh, **layouts)
        assert_traffic_is_reported(outcome)
        assert all(each.has_rule for each in outcome.plan.signatures[0].partitioned.fallbacks)
        assert (
            not outcome.fallbacks or "outputs" in layouts
        )  # A random one may split the window itself.


def test_a_halo_is_only_the_rows_under_the_window():
    bench = Bench(op("Conv2D", strides=[1] * 4, padding="SAME"), [F(2, 16, 5, 3), F(3, 3, 3, 4)])
    outcome = bench.run({"x": 4}, inputs={"a0": [None, "x", None, None]})
    assert outcome.kinds == ["Halo"]
    assert outcome.moved == 6 * (2 * 5 * 3 * 4)  # one row each way over three borders


def test_an_input_that_every_device_has_needs_no_halo():
    bench = Bench(op("Conv2D", strides=[1] * 4, padding="SAME"), [F(2, 16, 5, 3), F(3, 3, 3, 4)])
    outcome = bench.run(
        {"x": 4}, inputs={"a0": "replicated"}, outputs={"out0": [None, "x", None, None]}
    )
    assert outcome.moved == 0


@pytest.mark.parametrize("rank", [2, 3])
def test_channels_first_is_planned_like_channels_last(rank):
    def traffic(channels_first):
        def arrange(batch, space, channels):
            return [batch, channels, *space] if channels_first else [batch, *space, channels]

        form = "".join(arrange("N", "DHW"[-rank:], "C"))
        attrs = {"strides": arrange(1, [2] * rank, 1), "padding": "SAME", "data_format": form}
        pool = op(f"AvgPool{'3D' * (rank == 3)}", ksize=arrange(1, [3] * rank, 1), **attrs)
        function = gradients(lambda x, f: pool(op(f"Conv{rank}D", **attrs)(x, f)))
        bench = Bench(
            function,
            [F(*arrange(2, [17, 9, 7][:rank], 3)), F(*[3] * rank, 3, 4)],
            lambda x, f: (x, f),
        )
        plan = bench.plan({"x": 3}, inputs={"a0": arrange(None, ["x"] + [None] * (rank - 1), None)})
        assert not plan.signatures[0].partitioned.fallbacks
        return plan.signatures[0].costs.communication

    assert traffic(channels_first=True) == traffic(channels_first=False) > 0


def test_a_scan_along_a_split_axis_sends_only_totals():
    outcome = Bench(lambda x: tf.cumsum(x, 1), [F(8, 400)]).run(
        {"x": 4}, inputs={"a0": [None, "x"]}
    )
    assert (outcome.kinds, outcome.moved) == (["Carry"], 3 * 8 * 4)


KERNEL = np.sin(ramp(2, 1, 3, 6))


def convolved(image, kernel):
    return tf.nn.conv2d(image, kernel, 1, "SAME")


def with_gradients(image, kernel):
    result = convolved(image, kernel)
    parts = [result, *tf.gradients(tf.square(result), [image, kernel])]
    return tf.concat([tf.reshape(part, [-1]) for part in parts], 0)


@pytest.mark.parametrize(
    "layouts", ["x,-,-,- -,-,-,-", "-,-,-,x -,-,x,-", "-,y,-,- -,-,-,x", "-,-,-,x -,-,x,y"]
)
@pytest.mark.parametrize("function", [convolved, with_gradients])
def test_dynamic_channels_may_be_any_number_of_groups(function, layouts):
    if function is with_gradients and not IsMklEnabled():
        pytest.skip("on a CPU, only oneDNN has the gradients of a convolution in groups")
    feeds = [(np.cos(ramp(2, 5, 2, channels)), KERNEL) for channels in (3, 6, 9, 18, 2, 7, 12)]
    expanded = Expanded(function, layouts, feeds, "x=4,y=2")
    with running(expanded.plan) as call:
        for feed in expanded.feeds[:4]:
            assert_close(call(feed)[0]["y"], expanded.original(feed))
        for feed in expanded.feeds[4:]:
            with pytest.raises(tf.errors.InvalidArgumentError):
                expanded.original(feed)
            with pytest.raises(tf.errors.InvalidArgumentError, match=r"\(Conv2D\): .*group"):
                call(feed)


@pytest.mark.parametrize("layouts", ["x,-,-,- -,-,-,-", "-,-,-,- -,-,-,x", "-,-,-,x -,-,x,-"])
def test_allowing_for_groups_moves_nothing_more_without_them(layouts):
    def moved(*channels):
        feeds = [(ramp(2, 5, 2, count), KERNEL) for count in channels]
        return Expanded(with_gradients, layouts, feeds).plan.signatures[0].costs.communication

    assert moved(3, 6) == moved(3)


def test_groups_that_are_a_multiple_of_a_dynamic_size():
    def doubled(image):
        return tf.nn.conv2d(
            tf.concat([image, -image], 3),
            np.array([[[[1.0, 3.0], [2.0, 5.0]]]], "float32"),
            1,
            "SAME",
        )

    gives(
        doubled, "x,-,-,-", (ramp(1, 1, 1, 1), [[[[-1, -2]]]]), (ramp(1, 1, 1, 2), [[[[5, -13]]]])
    )


def test_groups_whose_outputs_are_dynamic():
    feeds = [(ramp(1, 2, 2, 8), np.sin(ramp(1, 1, 2, outputs))) for outputs in (12, 8)]
    expanded = Expanded(convolved, "-,-,-,- -,-,-,-", feeds)
    spec = {"inputs": {"a0": [None, None, None, ["x", "y"]]}}
    with running(make_plan(expanded.analysis, read_spec(spec, "x=2,y=2"))) as call:
        for feed in expanded.feeds:
            assert_close(call(feed)[0]["y"], expanded.original(feed))


def test_the_files_of_devices_load_if_a_block_shape_is_split():
    def folded(x):
        return tf.space_to_batch(x, tf.identity([2, 2], "blocks"), [[0, 0], [0, 0]])

    expanded = Expanded(folded, "x,-,-,-", [(ramp(2, 2, 2, 1),)])
    plan = make_plan(expanded.analysis, read_spec({"tensors": {"blocks*": ["x"]}}, "x=2"))
    with running(plan, "separate") as call:
        assert_close(call(expanded.feeds[0])[0]["y"], expanded.original(expanded.feeds[0]))
