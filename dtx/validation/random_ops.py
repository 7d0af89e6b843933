"""Giving both models the same random numbers.

Each stateful random op becomes a call of its stateless twin, seeded by the key of the original's node. So it draws the
same in every call and every turn of a loop, whatever has run before. Seeded ops are also compared as they are.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dtx.analysis.random_ops import match_seeded_ops, seeded_values
from dtx.load.model import load_model
from dtx.output.folder import Folder
from dtx.runtime.quiet import tf
from dtx.tf.conventions import NO_INLINE
from dtx.tf.graphs import all_nodes
from dtx.tf.ops.random_ops import DRAW, DRAWN_BY_XLA, MATCHED, STAND_IN, draw_key
from dtx.tf.ops.registry import core_ops
from dtx.tf.ops.xla import MUST_COMPILE

_CALL = (
    "PartitionedCall"  # In a function its result is called "output", as that of every random op is.
)


@dataclass
class Seeded:
    """The results that have the original's numbers with both models' own random ops."""

    outputs: set[tuple[str, str]] = field(default_factory=set)  # each with its signature
    variables: set[str] = field(default_factory=set)  # by source node


def find_seeded(folder: Folder, original: Path, graph: Any) -> Seeded:
    """Empty for a graph of an earlier release, which marks no op, and for GPUs, which draw other numbers than a CPU."""
    if folder.on_gpus or not any(MATCHED in node.attr for node in all_nodes(graph)):
        return Seeded()
    model = load_model(original, list(folder.signatures), folder.source.fetch, folder.source.tags)
    match_seeded_ops(model)
    values = seeded_values(model)
    seeded = Seeded(
        variables={weight.source_node for weight in model.weights if weight.handle in values}
    )
    for function in model.functions:
        results = zip(function.output_keys, function.graph.results, strict=True)
        seeded.outputs |= {(function.name, key) for key, value in results if value in values}
    return seeded


def _shuffled(seed: Any, _: Any, value: Any) -> Any:
    shape = tf.shape(value)
    count, width = tf.reduce_prod(shape[:1]), tf.reduce_prod(shape[1:])  # A scalar is one row.
    order = tf.argsort(tf.random.stateless_uniform([count], seed))
    return tf.reshape(tf.gather(tf.reshape(value, [count, width]), order), shape)


def _for_each(shape: Any, parameters: Any) -> Any:
    return tf.concat([shape, tf.shape(parameters, shape.dtype)], 0)


def _truncated(seed: Any, dtype: Any, shape: Any, *parameters: Any) -> Any:
    """The parameters lie along the first dimension. Clipping serves as well as drawing again."""
    column = tf.concat([[-1], tf.ones([tf.size(shape) - 1], tf.int32)], 0)
    mean, deviation, low, high = (tf.reshape(each, column) for each in parameters)
    return tf.minimum(
        tf.maximum(mean + deviation * tf.random.stateless_normal(shape, seed, dtype=dtype), low),
        high,
    )


# The attributes that give the operands' types and the result's, and a function of a seed, that type and the operands.
TWINS: dict[str, tuple[str, str, Callable[..., Any]]] = {
    "RandomUniform": (
        "T",
        "dtype",
        lambda seed, dtype, shape: tf.random.stateless_uniform(shape, seed, dtype=dtype),
    ),
    "RandomUniformInt": (
        "T Tout Tout",
        "Tout",
        lambda seed, dtype, shape, *ends: tf.random.stateless_uniform(shape, seed, *ends, dtype),
    ),
    "RandomStandardNormal": (
        "T",
        "dtype",
        lambda seed, dtype, shape: tf.random.stateless_normal(shape, seed, dtype=dtype),
    ),
    "TruncatedNormal": (
        "T",
        "dtype",
        lambda seed, dtype, shape: tf.random.stateless_truncated_normal(shape, seed, dtype=dtype),
    ),
    "ParameterizedTruncatedNormal": ("T dtype dtype dtype dtype", "dtype", _truncated),
    "Multinomial": (
        "T int32",
        "output_dtype",
        lambda seed, dtype, logits, count: tf.random.stateless_categorical(
            logits, count, seed, dtype
        ),
    ),
    "RandomShuffle": ("T", "T", _shuffled),
    "RandomGamma": (
        "S T",
        "T",
        lambda seed, dtype, shape, alpha: tf.random.stateless_gamma(
            _for_each(shape, alpha), seed, alpha, dtype=dtype
        ),
    ),
    "RandomPoissonV2": (
        "S R",
        "dtype",
        lambda seed, dtype, shape, rate: tf.random.stateless_poisson(
            _for_each(shape, rate), seed, rate, dtype
        ),
    ),
}


def _type_of(node: Any, attr: str) -> Any:
    """An export leaves out an attribute that has its default."""
    stated = node.attr.get(attr) or next(
        each.default_value for each in core_ops()[node.op].attr if each.name == attr
    )
    return tf.as_dtype(stated.type)


def repeat_expanded(graph: Any) -> set[int]:
    """Rewrite an expanded model's graph. Returns the keys of the draws that it repeats."""
    keys = set()
    for node in list(all_nodes(graph)):
        if STAND_IN in node.attr:
            _set_attrs(
                node, {"T": tf.compat.v1.AttrValue(type=_type_of(node, "dtype").as_datatype_enum)}
            )
            node.op, node.input[:] = "Identity", [node.attr[STAND_IN].s.decode()]
        elif DRAW in node.attr:
            keys.add(node.attr[DRAW].i)
            _call_twin(graph, node, node.attr[DRAW].i)
            if (
                DRAWN_BY_XLA in node.attr
            ):  # TensorFlow would fold a stateless call, and that without XLA.
                node.op, node.attr[MUST_COMPILE].b = f"Stateful{_CALL}", True
    return keys


def repeat_original(graph: Any, keys: Container[int]) -> None:
    bodies = [
        ("", graph.node),
        *((each.signature.name, each.node_def) for each in graph.library.function),
    ]
    for function, nodes in bodies:
        for node in nodes:
            if node.op in TWINS and (key := draw_key(function, node.name)) in keys:
                _call_twin(graph, node, key)


def _call_twin(graph: Any, node: Any, key: int) -> None:
    operands, result, twin = TWINS[node.op]
    names = [*operands.split(), result]
    *given, dtype = (tf.int32 if name == "int32" else _type_of(node, name) for name in names)
    name = "_".join(["dtx_draw", str(key), node.op, *(each.name for each in (*given, dtype))])
    if all(function.signature.name != name for function in graph.library.function):
        traced = tf.function(
            lambda *inputs: twin(tf.constant([key, 0], tf.int64), dtype, *inputs), autograph=False
        )
        definition = traced.get_concrete_function(
            *(tf.TensorSpec(None, each) for each in given)
        ).function_def
        graph.library.function.add().MergeFromString(definition.SerializeToString())
        graph.library.function[-1].signature.name = name
        graph.library.function[-1].attr[
            NO_INLINE
        ].b = True  # Inlined, its nodes could take the names of others.
    value = tf.compat.v1.AttrValue
    inputs, outputs = (
        {"type": [each.as_datatype_enum for each in side]} for side in (given, [dtype])
    )
    node.op = _CALL
    _set_attrs(
        node,
        {"f": value(func={"name": name}), "Tin": value(list=inputs), "Tout": value(list=outputs)},
    )


def _set_attrs(node: Any, attrs: dict[str, Any]) -> None:
    """In the place of the op's own. The notes, which start with an underscore, stay."""
    for name in [name for name in node.attr if not name.startswith("_")]:
        del node.attr[name]
    for name, value in attrs.items():
        node.attr[name].MergeFromString(value.SerializeToString())
