"""Makes up strings in the format that a model decodes, such as records, images and sounds.

Formats may nest, as with a JPEG inside a tf.Example.
"""

import base64
import functools
import io
import math
import wave
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import json_format
from numpy.typing import NDArray

from dtx.analysis.dataflow import edges_of
from dtx.analysis.shapes.solving import non_empty_slacks, satisfy_slacks
from dtx.ir import DType, Graph, Node, Value, dims, traversal
from dtx.runtime.quiet import tf
from dtx.runtime.session import session_config
from dtx.validation.inputs.examples import PARSERS, make_example
from dtx.validation.inputs.random_source import RandomSource

# Lists and TensorArrays may hold strings too.
_STRING_CARRIERS = (DType.string, DType.variant, DType.resource)

# The sizes to use where the graph leaves them open.
_IMAGE_SIDE = 64
_MAX_IMAGE_SIDE = 1024
_SOUND_SAMPLES = 16_000
_SAMPLE_RATE = 16_000
_TENSOR_LENGTH = 32

_PATCHES = 4  # along each side of an image


class Encoder:
    """Makes up the elements of any tensor in a graph, so that the ops after it can decode them.

    The graph's shapes must have been inferred. `limits` holds the bound for each tensor of indices.
    """

    def __init__(self, graph: Graph, limits: Mapping[Value, int]) -> None:
        self._graph = graph
        self._limits = limits
        # The decoding ops that take each tensor directly.
        self._direct_decoders: dict[Value, list[Node]] = defaultdict(list)
        # The tensors into which each tensor's strings flow without being decoded.
        self._successors: dict[Value, list[Value]] = defaultdict(list)
        for node in graph.walk():
            if node.op in _ENCODERS:
                self._direct_decoders[node.inputs[0]].append(node)
                continue
            for source, target in edges_of([node]):
                if target.dtype in _STRING_CARRIERS:
                    self._successors[source].append(target)
        self._cached_decoders: dict[Value, list[Node]] = {}
        self._cached_shapes: dict[tuple[Value, int], list[int]] = {}

    def elements(self, value: Value, count: int, source: RandomSource) -> NDArray[Any]:
        """A vector of `count` elements for this tensor."""
        decoders = self.decoders_of(value) if value.dtype is DType.string else []
        if not decoders:
            return source.array(value.dtype, [count], self._limits.get(value))
        encode = _ENCODERS[decoders[0].op]
        return np.array([encode(self, decoders, source) for _ in range(count)], object)

    def decoders_of(self, value: Value) -> list[Node]:
        """The decoding ops that a tensor's strings reach, in the order of `_ENCODERS`.

        There may be several kinds, as in `tf.io.decode_image`. The first decides the format.
        """
        if value not in self._cached_decoders:
            reached = traversal.reachable([value], lambda tensor: self._successors[tensor])
            decoders = []
            for operand, nodes in self._direct_decoders.items():
                if operand in reached:
                    decoders += nodes
            decoders.sort(key=lambda node: list(_ENCODERS).index(node.op))
            self._cached_decoders[value] = decoders
        return self._cached_decoders[value]

    def with_known_rank(self, value: Value) -> Value:
        """The tensor itself, or if its rank is unknown, the result of an op that gives it one."""
        if value.shape is not None:
            return value
        for node in self._graph.walk():
            if node.inputs[:1] == [value] and node.outputs and node.outputs[0].shape is not None:
                return node.outputs[0]
        return value

    def shape_for(self, value: Value, usual_size: int) -> list[int]:
        """A shape for a decoder's result that meets the known requirements of the ops after it."""
        if (value, usual_size) not in self._cached_shapes:
            self._cached_shapes[value, usual_size] = self._solve_shape(value, usual_size)
        return self._cached_shapes[value, usual_size]

    def _solve_shape(self, value: Value, usual_size: int) -> list[int]:
        free = [symbol for symbol in dims.symbols(value.dims) if symbol.kind == "size"]
        slacks = []
        for node in self._graph.walk():
            for requirement in node.requirements:
                if any(symbol in free for symbol in dims.symbols([requirement.slack])):
                    slacks.append(requirement.slack)
        slacks += non_empty_slacks(self._graph, lambda symbol: symbol in free)
        sample = satisfy_slacks(dict.fromkeys(free, usual_size), slacks)
        return [dims.evaluate(size, sample) for size in value.dims]


# Each function below makes up one string for a list of decoding ops, of which the first counts.


def _example(encoder: Encoder, decoders: Sequence[Node], source: RandomSource) -> bytes:
    parsers = [node for node in decoders if node.op in PARSERS]
    make_elements = functools.partial(encoder.elements, source=source)
    example = make_example(parsers, source.list_length(), make_elements)
    return bytes(example.SerializeToString(deterministic=True))


def _json_example(encoder: Encoder, decoders: Sequence[Node], source: RandomSource) -> bytes:
    result = decoders[0].outputs[0]
    (record,) = encoder.elements(result, 1, source)
    is_parsed = any(node.op in PARSERS for node in encoder.decoders_of(result))
    example = tf.train.Example.FromString(record if is_parsed else b"")
    return json_format.MessageToJson(example, sort_keys=True).encode()


def _image(encoder: Encoder, decoders: Sequence[Node], source: RandomSource) -> bytes:
    decoder = decoders[0]
    image = decoder.outputs[0]
    side = min(source.length or _IMAGE_SIDE, _MAX_IMAGE_SIDE)
    height = width = side
    channels = 3
    if image.rank >= 3:
        height, width, _ = encoder.shape_for(image, side)[-3:]
        if isinstance(image.dims[-1], int):
            channels = image.dims[-1]
    # Use patches of one colour, since shrinking would turn noise into the same grey in every image.
    colours = source.rng.integers(0, 256, (_PATCHES, _PATCHES, channels), np.uint8)
    patch_rows = np.arange(height) * _PATCHES // height
    patch_columns = np.arange(width) * _PATCHES // width
    pixels = colours[patch_rows][:, patch_columns]
    is_jpeg = "Jpeg" in decoder.op and channels in (1, 3)
    encode = tf.io.encode_jpeg if is_jpeg else tf.io.encode_png
    with tf.Graph().as_default(), tf.compat.v1.Session(config=session_config()) as session:
        return bytes(session.run(encode(pixels)))


def _sound(encoder: Encoder, decoders: Sequence[Node], source: RandomSource) -> bytes:
    """A WAV file of a noisy tone, in 16-bit samples."""
    decoder = decoders[0]
    samples = encoder.shape_for(decoder.outputs[0], source.length or _SOUND_SAMPLES)[0]
    channels = max(decoder.attrs["desired_channels"], 1)
    frequency = source.rng.uniform(0.02, 0.5)
    noise = source.rng.uniform(-0.3, 0.3, samples * channels)
    signal = np.sin(np.arange(samples * channels) * frequency) + noise
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((channels, 2, _SAMPLE_RATE, samples, "NONE", ""))
        file.writeframes((signal * 10_000).astype(np.int16).tobytes())
    return content.getvalue()


def _raw_bytes(encoder: Encoder, decoders: Sequence[Node], source: RandomSource) -> bytes:
    decoder = decoders[0]
    result = decoder.outputs[0]
    shape = encoder.shape_for(result, source.length or _TENSOR_LENGTH)
    elements = encoder.elements(result, shape[-1] if shape else 1, source)
    if decoder.attrs["little_endian"] != np.little_endian:
        elements = elements.byteswap()
    return elements.tobytes()


def _tensor_proto(encoder: Encoder, decoders: Sequence[Node], source: RandomSource) -> bytes:
    result = decoders[0].outputs[0]
    shape = encoder.shape_for(encoder.with_known_rank(result), source.length or _TENSOR_LENGTH)
    array = encoder.elements(result, math.prod(shape), source).reshape(shape)
    return bytes(tf.make_tensor_proto(array).SerializeToString())


def _csv_line(encoder: Encoder, decoders: Sequence[Node], source: RandomSource) -> bytes:
    decoder = decoders[0]
    delimiter = decoder.attrs["field_delim"].encode()
    columns = decoder.attrs["select_cols"] or range(len(decoder.outputs))
    fields = [b""] * (max(columns) + 1)
    for column, result in zip(columns, decoder.outputs, strict=True):
        text = _element_as_text(encoder, result, source)
        fields[column] = text.replace(delimiter, b"").replace(b'"', b"")
    return bytes(delimiter.join(fields))


def _base64(encoder: Encoder, decoders: Sequence[Node], source: RandomSource) -> bytes:
    return base64.urlsafe_b64encode(_element_as_text(encoder, decoders[0].outputs[0], source))


def _element_as_text(encoder: Encoder, result: Value, source: RandomSource) -> bytes:
    (element,) = encoder.elements(result, 1, source)
    return element if isinstance(element, bytes) else str(element).encode()


# By decoding op. Where a tensor reaches several, the earliest in this table decides its format.
_ENCODERS: dict[str, Callable[[Encoder, Sequence[Node], RandomSource], bytes]] = {
    **dict.fromkeys(PARSERS, _example),
    "DecodeJpeg": _image,
    "DecodeAndCropJpeg": _image,
    "DecodePng": _image,
    "DecodeImage": _image,
    "DecodeGif": _image,
    "DecodeRaw": _raw_bytes,
    "DecodePaddedRaw": _raw_bytes,
    "DecodeJSONExample": _json_example,
    "DecodeWav": _sound,
    "ParseTensor": _tensor_proto,
    "DecodeCSV": _csv_line,
    "DecodeBase64": _base64,
}
