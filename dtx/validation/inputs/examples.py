"""Makes up tf.Example and tf.SequenceExample records with the features that a model parses."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from dtx.ir import DType, Node, Value
from dtx.runtime.quiet import tf
from dtx.tf.ops.catalog import OpInfo
from dtx.tf.ops.registry import core_ops

PARSERS = (
    "ParseExample",
    "ParseExampleV2",
    "ParseSingleExample",
    "ParseSequenceExample",
    "ParseSequenceExampleV2",
    "ParseSingleSequenceExample",
)
_FIELDS = {DType.string: "bytes_list", DType.int64: "int64_list", DType.float32: "float_list"}
# All parsers name their keys, shapes and results as in `context_dense_keys`: a prefix, then a kind.
_FEATURE_LIST = "feature_list_"
_PREFIXES = ("", "context_", _FEATURE_LIST)
_KINDS = ("sparse", "ragged", "dense")


class _Feature(NamedTuple):
    key: str
    in_feature_list: bool  # it occurs once for each step of a sequence
    result: Value  # the parser's result that holds its values
    size: int  # its number of elements, or that of each item if its length varies
    has_variable_length: bool


def make_example(
    parsers: Sequence[Node], length: int, make_elements: Callable[[Value, int], NDArray[Any]]
) -> Any:
    """A record with every feature that these parsers ask for.

    All its lists have the same `length`, since a list of weights must match its list of ids.
    `make_elements(result, count)` makes up the elements for one of a parser's results.
    """
    features = {}
    for parser in parsers:
        for feature in _features(parser):
            features[feature.in_feature_list, feature.key] = feature
    # This serves as an Example too, whose features are serialized as this message's context is.
    example = tf.train.SequenceExample()
    for feature in features.values():
        if feature.in_feature_list:
            steps = example.feature_lists.feature_list[feature.key]
            messages = [steps.feature.add() for _ in range(length)]
        else:
            messages = [example.context.feature[feature.key]]
        count = feature.size * length if feature.has_variable_length else feature.size
        for message in messages:
            values = getattr(message, _FIELDS[feature.result.dtype]).value
            values.extend(make_elements(feature.result, count).tolist())
    return example


def _features(parser: Node) -> Iterator[_Feature]:
    """The features that one parser asks for. Some take keys as operands, others as attributes."""
    op = OpInfo(core_ops()[parser.op])
    operand_keys: dict[str, list[str]] = defaultdict(list)
    for name, value in zip(op.operand_names(parser.attrs), parser.inputs, strict=True):
        if name.endswith("_keys") and value.constant is not None:
            operand_keys[name] += [key.decode(errors="replace") for key in value.constant.flat]
    results: dict[str, list[Value]] = defaultdict(list)
    for (name, _), value in zip(op.results(parser.attrs), parser.outputs, strict=True):
        results[name.partition(":")[0]].append(value)

    for prefix, kind in itertools.product(_PREFIXES, _KINDS):
        keys_name = f"{prefix}{kind}_keys"
        keys = parser.attrs.get(keys_name) or operand_keys[keys_name]
        values = results[f"{prefix}{kind}_values"]
        for position, (key, result) in enumerate(zip(keys, values, strict=False)):
            shape = _dense_shape(parser, prefix, position) if kind == "dense" else (None,)
            yield _Feature(
                key,
                in_feature_list=prefix == _FEATURE_LIST,
                result=result,
                size=math.prod(size for size in shape if size is not None),
                has_variable_length=None in shape,
            )


def _dense_shape(parser: Node, prefix: str, position: int) -> Sequence[int | None]:
    """The shape of a dense feature. One that the parser does not give is taken as a scalar."""
    shapes = parser.attrs.get(f"{prefix}dense_shapes", ())
    if position >= len(shapes):
        return ()
    return shapes[position].dims or ()
