"""Quantisation, audio, and the ops of detectors and of segmentation."""

import numpy as np
import tensorflow as tf

from tests.support.harness import Case, F, N, op

LOW, HIGH = F(5, low=-3, high=-1), F(5, low=1, high=3)  # a range for each of 5 channels


def codes(quantized):
    return tf.bitcast(quantized, quantized.dtype.as_numpy_dtype[0])


def quantized(dtype, **attrs):
    def function(x, low=-2.0, high=3.0):
        made = op("QuantizeV2", T=dtype, **attrs)(x, low, high)
        return codes(made.output), *made[1:], op("Dequantize", **attrs)(*made)

    return function


def uniform(axis):
    def function(x, scales=0.1, zeros=3):
        bounds = {"quantization_min_val": -128, "quantization_max_val": 127}
        attrs = {"quantization_axis": axis, **bounds}
        made = op("UniformQuantize", Tout=tf.qint8, **attrs)(x, scales, zeros)
        sides = {f"{side}_{key}": attrs[key] for side in ("input", "output") for key in attrs}
        again = op("UniformRequantize", Tout=tf.qint8, **sides)(
            made, scales, zeros, scales * 2, zeros
        )
        return op("UniformDequantize", Tout=tf.float32, **attrs)(again, scales, zeros)

    return function


def fake(name):
    def function(x, low=-1.0, high=1.0):
        return op(name)(x, low, high), op(f"{name}Gradient")(x * 2, x, low, high)

    return function


def round_trips(**attrs):
    def function(x):
        return (
            op("QuantizeAndDequantizeV2", signed_input=False, num_bits=4, **attrs)(x, 0.0, 1.0),
            op("QuantizeAndDequantizeV3", **attrs)(x, -1.0, 1.0, 5),
            op("QuantizeAndDequantizeV4", **attrs)(x, -1.0, 1.0),
            op("QuantizeAndDequantizeV4Grad")(x * 2, x, -1.0, 1.0),
        )

    return function


def channel_round_trips(**attrs):
    """The other versions' kernels refuse a given range for each channel."""
    return lambda x, low, high: (
        op("QuantizeAndDequantizeV3", axis=1, **attrs)(x, low, high, 5),
        op("QuantizeAndDequantizeV4Grad", axis=1)(x * 2, x, low, high),
    )


def spectra(audio):
    spectrogram = op("AudioSpectrogram", window_size=12, stride=5)(audio)
    return spectrogram, op("Mfcc", filterbank_channel_count=4, dct_coefficient_count=3)(
        spectrogram, 16_000
    )


def dilated_depthwise(padding):
    return lambda x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, padding, dilations=[2, 3])


def cropped(images, boxes, which):
    crops = tf.image.crop_and_resize(images, boxes, which, [2, 3])
    back = op("CropAndResizeGradImage", T=tf.float32)(crops, boxes, which, tf.shape(images))
    return crops, back, op("CropAndResizeGradBoxes")(crops, images, boxes, which)


def cropped_from_own_image(images, boxes):
    which = tf.repeat(tf.range(tf.shape(images)[0]), 2)
    return cropped(images, tf.reshape(boxes, [-1, 4]), which)


def suppressed(**attrs):
    def function(boxes, scores):
        return op("CombinedNonMaxSuppression", **attrs)(boxes, scores, 2, 7, 0.5, 0.3)

    return function


def warped(images, transforms):
    transforms = transforms / 9 + np.float32([1, 0, 0, 0, 1, 0, 0, 0])
    return (
        op("ImageProjectiveTransformV2", interpolation="BILINEAR")(images, transforms, [4, 3]),
        op("ImageProjectiveTransformV3", interpolation="NEAREST")(images, transforms, [4, 3], 2.0),
    )


def glimpses(images, offsets):
    attrs = {"noise": "zero", "uniform_noise": False}
    return [op(f"ExtractGlimpse{v}", **attrs)(images, [2, 3], offsets) for v in ("", "V2")]


IMAGES = F(7, 6, 6, 5)
BOXES = F(9, 4, low=0, high=1)
CANDIDATES = [F(7, 9, 1, 4, low=0, high=1), F(7, 9, 3, low=0, high=1)]
DEPTHWISE = [F(5, 11, 13, 6), F(3, 2, 6, 2)]
PER_CHANNEL = [F(7, 5), LOW, HIGH]
CASES = [
    Case("quantised", "ff", quantized(tf.qint8), [F(7, 5)]),
    Case("quantised, minimum first", "ff", quantized(tf.quint8, mode="MIN_FIRST"), [F(7, 5)]),
    Case("quantised to 16 bits", "ff", quantized(tf.qint16, mode="SCALED"), [F(7, 5)]),
    Case(
        "quantised by channel",
        "ff",
        quantized(tf.qint8, mode="SCALED", axis=1),
        PER_CHANNEL,
        dynamic=(7,),
    ),
    Case("uniformly quantised", "ff", uniform(-1), [F(7, 5)]),
    Case("uniformly quantised by channel", "ff", uniform(1), [F(7, 5), HIGH, N(5)]),
    Case(
        "FakeQuantWithMinMaxArgsGradient",
        "ff",
        op("FakeQuantWithMinMaxArgsGradient", min=-1, max=1),
        [F(7, 5), F(7, 5)],
    ),
    Case("fake quantisation", "pp", fake("FakeQuantWithMinMaxVars"), [F(7, 5)]),
    Case(
        "fake quantisation by channel", "pf", fake("FakeQuantWithMinMaxVarsPerChannel"), PER_CHANNEL
    ),
    Case("round trips in a range", "ff", round_trips(range_given=True), [F(7, 5)]),
    Case("round trips by channel", "ff", channel_round_trips(range_given=True), PER_CHANNEL),
    Case("round trips without a range", "pp", round_trips(range_given=False), [F(7, 5)]),
    Case(
        "round trips in each channel's range",
        "pf",
        channel_round_trips(range_given=False),
        PER_CHANNEL,
    ),
    *(
        Case(
            f"dilated depthwise, {padding}",
            "fppp",
            dilated_depthwise(padding),
            DEPTHWISE,
            dynamic=(5, 11, 13),
        )
        for padding in ("SAME", "VALID")
    ),
    Case("spectra", "pf", spectra, [F(53, 5)]),
    Case("spectra of one frame", "pf", spectra, [F(13, 2)]),
    Case("crops", "pwwp", cropped, [IMAGES, BOXES, N(9, high=7)], dynamic=(7,)),
    Case("crops by box", "pw", cropped, [F(2, 6, 6, 3), BOXES, N(9, high=2)], lead=1),
    Case(
        "crops of each image", "pwwp", cropped_from_own_image, [IMAGES, F(7, 2, 4, low=0, high=1)]
    ),
    Case("suppression", "fwww", suppressed(), CANDIDATES),
    Case("suppression, padded by class", "fwww", suppressed(pad_per_class=True), CANDIDATES),
    Case("warps", "fwwf", warped, [IMAGES, F(7, 8)]),
    Case("one warp for all", "fwwf", warped, [IMAGES, F(1, 8)]),
    Case("glimpses", "fwwf", glimpses, [IMAGES, F(7, 2, low=-1, high=1)]),
]
