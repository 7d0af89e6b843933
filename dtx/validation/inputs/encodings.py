"""Strings in the format that a model decodes: records, images, sounds and the like, within one another too."""

import base64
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
from dtx.analysis.shapes.solving import mended, positive_sizes
from dtx.ir import DType, Graph, Node, Value, dims, traversal
from dtx.runtime.quiet import tf
from dtx.runtime.session import session_config
from dtx.validation.inputs.examples import PARSERS, make_example
from dtx.validation.inputs.random_source import RandomSource

_CARRIERS = (DType.string, DType.variant, DType.resource)  # lists and TensorArrays hand strings on
_LONGEST_SIDE = 1024
_SIDE, _SAMPLES, _SAMPLE_RATE, _ELEMENTS = 64, 16_000, 16_000, 32


class Encoder:
    """For one annotated graph. `limits` holds the size that each tensor of indices must stay below."""

    def __init__(self, graph: Graph, limits: Mapping[Value, int]) -> None:
        self._graph, self._limits = graph, limits
        self._decoders: dict[Value, list[Node]] = defaultdict(list)
        self._following: dict[Value, list[Value]] = defaultdict(list)
        self._sizes: dict[tuple[Value, int], list[int]] = {}
        self._found: dict[Value, list[Node]] = {}
        for node in graph.walk():
            if node.op in _FORMATS:
                self._decoders[node.inputs[0]].append(node)
                continue
            for source, target in edges_of([node]):
                self._following[source] += [target] if target.dtype in _CARRIERS else []

    def elements(self, value: Value, count: int, rng: RandomSource) -> NDArray[Any]:
        """So many, of the kind that the ops after this tensor take."""
        if value.dtype is not DType.string or not (nodes := self.decoders_of(value)):
            return rng.array(value.dtype, [count], self._limits.get(value))
        return np.array([_FORMATS[nodes[0].op](self, nodes, rng) for _ in range(count)], object)

    def decoders_of(self, value: Value) -> list[Node]:
        """Where there are several, as tf.io.decode_image has, the first in the table comes first."""
        if value not in self._found:
            reached = traversal.reachable([value], self._following.__getitem__)
            nodes = [
                node for each, users in self._decoders.items() if each in reached for node in users
            ]
            self._found[value] = sorted(nodes, key=lambda node: list(_FORMATS).index(node.op))
        return self._found[value]

    def with_rank(self, value: Value) -> Value:
        """A tensor of unknown rank is mostly given its shape by the next op."""
        following = (
            node.outputs[0]
            for node in self._graph.walk()
            if node.inputs[:1] == [value] and node.outputs
        )
        return next((each for each in (value, *following) if each.shape is not None), value)

    def sizes(self, value: Value, usual: int) -> list[int]:
        """A shape for a decoder's result that the ops after it accept, as far as they say."""
        if (value, usual) not in self._sizes:
            sample = dict.fromkeys(
                (each for each in dims.symbols(value.dims) if each.kind == "size"), usual
            )
            slacks = [each.slack for node in self._graph.walk() for each in node.requirements]
            slacks = [
                slack for slack in slacks if any(each in sample for each in dims.symbols([slack]))
            ]
            sample = mended(sample, [*slacks, *positive_sizes(self._graph, sample.__contains__)])
            self._sizes[value, usual] = [dims.evaluate(size, sample) for size in value.dims]
        return self._sizes[value, usual]


def _record(encoder: Encoder, nodes: Sequence[Node], rng: RandomSource) -> bytes:
    parsers = [node for node in nodes if node.op in PARSERS]
    example = make_example(
        parsers, rng.list_length(), lambda value, count: encoder.elements(value, count, rng)
    )
    return bytes(example.SerializeToString(deterministic=True))


def _json_record(encoder: Encoder, nodes: Sequence[Node], rng: RandomSource) -> bytes:
    (record,) = encoder.elements(nodes[0].outputs[0], 1, rng)
    is_parsed = any(node.op in PARSERS for node in encoder.decoders_of(nodes[0].outputs[0]))
    return json_format.MessageToJson(
        tf.train.Example.FromString(record if is_parsed else b"")
    ).encode()


def _image(encoder: Encoder, nodes: Sequence[Node], rng: RandomSource) -> bytes:
    image, side = nodes[0].outputs[0], min(rng.length or _SIDE, _LONGEST_SIDE)
    height, width = encoder.sizes(image, side)[-3:-1] if image.rank >= 3 else (side, side)
    channels = image.dims[-1] if image.rank >= 3 and isinstance(image.dims[-1], int) else 3
    # Patches of one colour, since shrinking would turn noise into the same grey for every image.
    patches = rng.rng.integers(0, 256, (4, 4, channels), np.uint8)
    pixels = patches[np.arange(height) * 4 // height][:, np.arange(width) * 4 // width]
    encode = tf.io.encode_jpeg if "Jpeg" in nodes[0].op and channels in (1, 3) else tf.io.encode_png
    with tf.Graph().as_default(), tf.compat.v1.Session(config=session_config()) as session:
        return bytes(session.run(encode(pixels)))


def _sound(encoder: Encoder, nodes: Sequence[Node], rng: RandomSource) -> bytes:
    node, content = nodes[0], io.BytesIO()
    samples, channels = (
        encoder.sizes(node.outputs[0], rng.length or _SAMPLES)[0],
        max(node.attrs["desired_channels"], 1),
    )
    tone = np.sin(np.arange(samples * channels) * rng.rng.uniform(0.02, 0.5)) + rng.rng.uniform(
        -0.3, 0.3, samples * channels
    )
    with wave.open(content, "wb") as file:
        file.setparams((channels, 2, _SAMPLE_RATE, samples, "NONE", ""))
        file.writeframes((tone * 10_000).astype(np.int16).tobytes())
    return content.getvalue()


def _raw(encoder: Encoder, nodes: Sequence[Node], rng: RandomSource) -> bytes:
    result = nodes[0].outputs[0]
    count = math.prod(encoder.sizes(result, rng.length or _ELEMENTS)[-1:])
    is_swapped = nodes[0].attrs["little_endian"] != np.little_endian
    elements = encoder.elements(result, count, rng)
    return (elements.byteswap() if is_swapped else elements).tobytes()


def _tensor(encoder: Encoder, nodes: Sequence[Node], rng: RandomSource) -> bytes:
    result = nodes[0].outputs[0]
    shape = encoder.sizes(encoder.with_rank(result), rng.length or _ELEMENTS)
    return bytes(
        tf.make_tensor_proto(
            encoder.elements(result, math.prod(shape), rng).reshape(shape)
        ).SerializeToString()
    )


def _text(encoder: Encoder, result: Value, rng: RandomSource) -> bytes:
    (element,) = encoder.elements(result, 1, rng)
    return element if isinstance(element, bytes) else str(element).encode()


def _csv(encoder: Encoder, nodes: Sequence[Node], rng: RandomSource) -> bytes:
    node, delimiter = nodes[0], nodes[0].attrs["field_delim"].encode()
    columns = node.attrs["select_cols"] or range(len(node.outputs))
    fields = {
        at: _text(encoder, result, rng) for at, result in zip(columns, node.outputs, strict=True)
    }
    plain = (
        fields.get(at, b"").replace(delimiter, b"").replace(b'"', b"")
        for at in range(max(columns) + 1)
    )
    return bytes(delimiter.join(plain))


def _base64(encoder: Encoder, nodes: Sequence[Node], rng: RandomSource) -> bytes:
    return base64.urlsafe_b64encode(_text(encoder, nodes[0].outputs[0], rng))


_FORMATS: dict[str, Callable[[Encoder, Sequence[Node], RandomSource], bytes]] = {
    **dict.fromkeys(PARSERS, _record),
    **dict.fromkeys(
        ("DecodeJpeg", "DecodeAndCropJpeg", "DecodePng", "DecodeImage", "DecodeGif"), _image
    ),
    **dict.fromkeys(("DecodeRaw", "DecodePaddedRaw"), _raw),
    "DecodeJSONExample": _json_record,
    "DecodeWav": _sound,
    "ParseTensor": _tensor,
    "DecodeCSV": _csv,
    "DecodeBase64": _base64,
}
