"""tf.Example and tf.SequenceExample records with the features that a model's parsers ask for."""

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
    *("ParseExample", "ParseExampleV2", "ParseSingleExample"),
    *("ParseSequenceExample", "ParseSequenceExampleV2", "ParseSingleSequenceExample"),
)
_LISTS = {DType.string: "bytes_list", DType.int64: "int64_list", DType.float32: "float_list"}
_IN_STEPS = "feature_list_"


class _Feature(NamedTuple):
    values: Value  # the parser's result that holds them
    size: int  # in elements, and in each item if it is a list
    is_list: bool


def make_example(
    parsers: Sequence[Node], length: int, elements: Callable[[Value, int], NDArray[Any]]
) -> Any:
    """All its lists have this length, since weights must match their ids. `elements` makes up those of a result."""
    features = {
        (group, key): feature for node in parsers for group, key, feature in _features(node)
    }
    # The context of a SequenceExample is written as the features of an Example are.
    example = tf.train.SequenceExample()
    for (group, key), (values, count, is_list) in features.items():
        if group == _IN_STEPS:
            holders = [example.feature_lists.feature_list[key].feature.add() for _ in range(length)]
        else:
            holders = [example.context.feature[key]]
        for holder in holders:
            getattr(holder, _LISTS[values.dtype]).value.extend(
                elements(values, count * length**is_list).tolist()
            )
    return example


def _features(node: Node) -> Iterator[tuple[str, str, _Feature]]:
    """All the parsers name their keys, shapes and results alike. Keys are operands in some, attributes in others."""
    info = OpInfo(core_ops()[node.op])
    keys: dict[str, list[str]] = defaultdict(list)
    for name, value in zip(info.operands(node.attrs), node.inputs, strict=True):
        if name.endswith("_keys") and value.constant is not None:
            keys[name] += [key.decode(errors="replace") for key in value.constant.flat]
    results: dict[str, list[Value]] = defaultdict(list)
    for (name, _), value in zip(info.results(node.attrs), node.outputs, strict=True):
        results[name.partition(":")[0]].append(value)
    for group in ("", "context_", _IN_STEPS):
        for kind in ("sparse", "ragged", "dense"):
            named = node.attrs.get(f"{group}{kind}_keys") or keys[f"{group}{kind}_keys"]
            for at, (key, values) in enumerate(
                zip(named, results[f"{group}{kind}_values"], strict=False)
            ):
                shapes = node.attrs.get(f"{group}dense_shapes", ())
                shape = (
                    (None,)
                    if kind != "dense"
                    else shapes[at].dims or ()
                    if at < len(shapes)
                    else ()
                )
                count = math.prod(size for size in shape if size is not None)
                yield (
                    "" if group != _IN_STEPS else group,
                    key,
                    _Feature(values, count, None in shape),
                )
