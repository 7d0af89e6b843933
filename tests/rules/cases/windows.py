"""Convolution, pooling and resizing. test_windows.py adds random geometry."""

import tensorflow as tf

from tests.support.harness import Case, F, N, op

raw = tf.raw_ops
IMAGE, FILTER, UPSTREAM = F(5, 13, 7, 3), F(2, 4, 3, 6), F(5, 7, 4, 6)
VOLUME, CUBE, DEEP_UPSTREAM = F(3, 7, 5, 4, 2), F(3, 2, 1, 2, 6), F(3, 4, 3, 2, 6)
PLANE = {"strides": [1, 2, 2, 1], "padding": "SAME"}
SPACE = {"strides": [1, 2, 2, 2, 1], "padding": "SAME"}
POOL, DEEP_POOL = PLANE | {"ksize": [1, 3, 3, 1]}, SPACE | {"ksize": [1, 3, 3, 2, 1]}
AREA = (5, 13, 7)  # the sizes of IMAGE to try as dynamic


def gradients(function):
    """The gradients of `function` in all its operands. The upstream one depends on its result."""

    def backward(*operands):
        result = function(*operands)
        return tf.gradients(result, operands, tf.stop_gradient(tf.sin(result * 3)))

    return backward


def by_sizes(name, at, **attrs):
    """The equivalent of a gradient op that takes a tensor only for its shape."""
    return lambda *operands: op(name, **attrs)(
        *(tf.shape(x) if i == at else x for i, x in enumerate(operands))
    )


def retired(name, **attrs):
    """Only a graph of version 9 or earlier may hold this op."""

    def function(*operands):
        tf.import_graph_def(tf.compat.v1.GraphDef(versions={"producer": 9}))
        return op(name, **attrs)(*operands)

    return function


def max_pool_gradient(name, pool, second=False, **attrs):
    def function(x):
        extra = [attrs["ksize"], attrs["strides"]] if name.endswith("V2") else []
        rest = {"padding": attrs["padding"]} if extra else attrs
        y = op(pool, **rest)(x, *extra)
        return op(name, **rest)(x, y, tf.sin(x if second else y), *extra)

    return function


def resize(name, size, **attrs):
    return lambda x: op(name, **attrs)(x, size)


CASES = [
    Case("Conv2D", "fppp", op("Conv2D", **PLANE), [IMAGE, FILTER], dynamic=AREA),
    Case("Conv2D by filter", "wwpf", op("Conv2D", **PLANE), [IMAGE, FILTER], dynamic=False, lead=1),
    Case(
        "Conv2D pointwise",
        "fffp",
        op("Conv2D", strides=[1] * 4, padding="SAME"),
        [IMAGE, F(1, 1, 3, 2)],
        dynamic=AREA,
    ),
    Case(
        "Conv2D grouped",
        "fppf",
        op("Conv2D", **PLANE),
        [F(5, 13, 7, 8), F(2, 3, 2, 12)],
        dynamic=AREA,
    ),
    Case(
        "Conv2D after Pad",
        "fppp",
        lambda x, f: tf.nn.conv2d(tf.pad(x, [[0, 0], [3, 1], [0, 2], [0, 0]]), f, 2, "VALID"),
        [IMAGE, FILTER],
        dynamic=AREA,
    ),
    Case(
        "Conv2D through SpaceToBatchND",
        "fppp",
        lambda x, f: tf.nn.atrous_conv2d(x, f, 2, "SAME"),
        [IMAGE, FILTER],
        dynamic=AREA,
    ),
    Case(
        "Conv2D gradients", "pppp", gradients(op("Conv2D", **PLANE)), [IMAGE, FILTER], dynamic=AREA
    ),
    Case(
        "transposed convolution",
        "fppp",
        lambda y, f: tf.nn.conv2d_transpose(y, f, tf.shape(y) * [1, 2, 2, 0] + [0, 0, 0, 3], 2),
        [F(5, 7, 11, 6), FILTER],
        dynamic=(5, 7, 11),
    ),
    Case(
        "Conv2DBackpropInputV2",
        "fppp",
        op("Conv2DBackpropInputV2", **PLANE),
        [IMAGE, FILTER, UPSTREAM],
        by_sizes("Conv2DBackpropInput", 0, **PLANE),
        (5,),
        lead=2,
    ),
    Case(
        "Conv2DBackpropFilterV2",
        "pppf",
        op("Conv2DBackpropFilterV2", **PLANE),
        [IMAGE, FILTER, UPSTREAM],
        by_sizes("Conv2DBackpropFilter", 1, **PLANE),
        (5,),
    ),
    Case(
        "DepthwiseConv2dNative",
        "fppf",
        op("DepthwiseConv2dNative", **PLANE),
        [F(5, 13, 7, 4), F(2, 4, 4, 3)],
        dynamic=AREA,
    ),
    Case(
        "depthwise gradients",
        "pppf",
        gradients(op("DepthwiseConv2dNative", **PLANE)),
        [IMAGE, FILTER],
        dynamic=AREA,
    ),
    Case("Conv3D", "fpppp", op("Conv3D", **SPACE), [VOLUME, CUBE], dynamic=(7, 5)),
    Case(
        "Conv3D gradients",
        "ppppp",
        gradients(op("Conv3D", **SPACE)),
        [VOLUME, CUBE],
        dynamic=(7, 5),
    ),
    Case(
        "Conv3DBackpropInput",
        "fpppp",
        retired("Conv3DBackpropInput", **SPACE),
        [VOLUME, CUBE, DEEP_UPSTREAM],
        by_sizes("Conv3DBackpropInputV2", 0, **SPACE),
        False,
        lead=2,
    ),
    Case(
        "Conv3DBackpropFilter",
        "ppppf",
        retired("Conv3DBackpropFilter", **SPACE),
        [VOLUME, CUBE, DEEP_UPSTREAM],
        by_sizes("Conv3DBackpropFilterV2", 1, **SPACE),
        False,
    ),
    *(Case(name, "fppf", op(name, **POOL), [IMAGE]) for name in ("MaxPool", "AvgPool")),
    *(Case(name, "fpppf", op(name, **DEEP_POOL), [VOLUME]) for name in ("MaxPool3D", "AvgPool3D")),
    Case("MaxPool of integers", "fppf", op("MaxPool", **POOL), [N(5, 13, 7, 3, low=-9, high=-1)]),
    Case("MaxPoolGrad", "fppf", max_pool_gradient("MaxPoolGrad", "MaxPool", **POOL), [IMAGE]),
    Case("MaxPoolGradV2", "fppf", max_pool_gradient("MaxPoolGradV2", "MaxPoolV2", **POOL), [IMAGE]),
    Case(
        "MaxPoolGradGrad",
        "fppf",
        max_pool_gradient("MaxPoolGradGrad", "MaxPool", True, **POOL),
        [IMAGE],
    ),
    Case(
        "MaxPoolGradGradV2",
        "fppf",
        max_pool_gradient("MaxPoolGradGradV2", "MaxPoolV2", True, **POOL),
        [IMAGE],
    ),
    Case(
        "MaxPool3DGrad",
        "fpppf",
        max_pool_gradient("MaxPool3DGrad", "MaxPool3D", **DEEP_POOL),
        [VOLUME],
    ),
    Case(
        "MaxPool3DGradGrad",
        "fpppf",
        max_pool_gradient("MaxPool3DGradGrad", "MaxPool3D", True, **DEEP_POOL),
        [VOLUME],
    ),
    Case("AvgPoolGrad", "fppf", gradients(op("AvgPool", **POOL)), [IMAGE]),
    Case("AvgPool3DGrad", "fpppf", gradients(op("AvgPool3D", **DEEP_POOL)), [VOLUME]),
    *(
        Case(
            f"{name} {size} {attrs} {wrap.__name__}",
            "fppf",
            wrap(resize(name, size, **attrs)),
            [IMAGE],
        )
        for name in ("ResizeBilinear", "ResizeNearestNeighbor")
        for size, attrs in [
            ([26, 3], {"half_pixel_centers": True}),
            ([5, 17], {"align_corners": True}),
            ([19, 7], {}),
        ]
        for wrap in (lambda function: function, gradients)
    ),
    *(
        Case(name, "fwwf", resize(name, [4, 9]), [IMAGE])
        for name in ("ResizeBicubic", "ResizeArea")
    ),
    Case(
        "SpaceToBatchND",
        "fppf",
        lambda x: op("SpaceToBatchND")(x, [2, 3], [[2, 1], [0, 2]]),
        [IMAGE],
        dynamic=(13, 7, 3),
    ),
    Case(
        "BatchToSpaceND",
        "pppf",
        lambda x: op("BatchToSpaceND")(x, [2, 3], [[3, 0], [1, 1]]),
        [F(18, 5, 7, 2)],
        dynamic=(5, 7, 2),
    ),
    Case("SpaceToDepth", "fppf", op("SpaceToDepth", block_size=2), [F(5, 6, 8, 3)], dynamic=(5,)),
    Case(
        "DepthToSpace",
        "fffp",
        op("DepthToSpace", block_size=2),
        [F(5, 3, 7, 12)],
        dynamic=(5, 3, 7),
    ),
]
