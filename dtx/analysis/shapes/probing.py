"""Infers result shapes with TensorFlow's own shape functions, without running any op.

This is for an op that has no rule, or that its rule fails on. Without its shapes, one such op
would hide the batch size, or even the rank, from all the ops after it. TensorFlow is slow to start
and noisy, so it runs in a child process, which starts only when it is needed.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from dtx.errors import InputError
from dtx.ir import HANDLES, Dim, Node, PartialShape, RawAttr, ShapeAttr, Value, dims
from dtx.rules import Trait, has
from dtx.subprocesses import ChildCrashed, ChildProcess
from dtx.tf import protos
from dtx.tf.ops import custom_ops
from dtx.tf.ops.custom_ops import CustomOps
from dtx.tf.ops.registry import deprecated_in
from dtx.tf.serialize import write_node

# A shape for each result of a node. None stands for an unknown rank, or an unknown size.
Shapes: TypeAlias = list[list[Dim | None] | None]
_StaticShapes: TypeAlias = list[list[int | None] | None]
# TensorFlow's shapes, its error message if it rejects the op, or None after a crash.
_Answer: TypeAlias = _StaticShapes | str | None

_PROBED_NODE = "op"
_RECENT_GRAPH_VERSION = 1000  # Up to version 21, a scalar's shape would read as unknown.
_USUAL_SIZES = (840, 1320)  # These have many divisors, so that most ops accept them.
_EXTREME_SIZES = (0, 1, 2, 7, 840 << 20)


class _Trial(NamedTuple):
    """The result shapes that TensorFlow infers when each dynamic size is given a number."""

    numbers: dict[Dim, int]
    shapes: _StaticShapes


def probe_shapes(node: Node) -> Shapes:
    """The shapes of a node's results, as far as TensorFlow can tell them.

    TensorFlow knows no symbolic sizes. So a size that it cannot infer is tried with several
    numbers for the operands' dynamic sizes, and is taken to be the one that it always equals.
    """
    unknown: Shapes = [None] * len(node.outputs)
    if not any(map(_needs_shape, node.outputs)):
        return unknown
    if _has_raw_attr(node) or any(value.dtype in HANDLES for value in node.inputs):
        return unknown
    static_shapes = _infer(node)
    if not isinstance(static_shapes, list) or static_shapes == unknown:
        return unknown

    operand_sizes = dict.fromkeys(size for value in node.inputs for size in value.dims)
    dynamic_sizes: list[Dim] = [size for size in operand_sizes if not isinstance(size, int)]
    trials = []
    for numbers in _trial_numbers(dynamic_sizes):
        answer = _infer(node, numbers)
        if isinstance(answer, list):
            trials.append(_Trial(numbers, answer))

    def with_dynamic_sizes(result: int, shape: list[int | None]) -> list[Dim | None]:
        return [
            _matching_size(dynamic_sizes, trials, result, dim) if size is None else size
            for dim, size in enumerate(shape)
        ]

    return [
        None if shape is None else with_dynamic_sizes(result, shape)
        for result, shape in enumerate(static_shapes)
    ]


def _needs_shape(value: Value) -> bool:
    is_static = value.declared is not None and None not in value.declared
    return value.dtype not in HANDLES and not is_static


def _has_raw_attr(node: Node) -> bool:
    """Such an attribute may name a function, which the graph of a probe would lack."""
    return any(isinstance(attr, RawAttr) for attr in node.attrs.values())


def _trial_numbers(dynamic_sizes: list[Dim]) -> Iterator[dict[Dim, int]]:
    """Yields numbers for the sizes.

    Each size is the least in one trial and the greatest in another, so that a result that is a
    minimum, or is rounded, is not mistaken for one of the sizes.
    """
    for base in _USUAL_SIZES:
        usual = {size: base * factor for factor, size in enumerate(dynamic_sizes, start=1)}
        yield usual
    for size in dynamic_sizes:
        for number in _EXTREME_SIZES:
            yield usual | {size: number}


def _matching_size(
    candidates: Sequence[Dim], trials: Sequence[_Trial], result: int, dim: int
) -> Dim | None:
    """The one candidate that equals this dimension of a result in all trials, of at least two."""
    matching = list(candidates)
    usable_trials = 0
    for trial in trials:
        if shape := trial.shapes[result]:
            usable_trials += 1
            inferred = shape[dim] if dim < len(shape) else None
            matching = [size for size in matching if trial.numbers[size] == inferred]
    return matching[0] if len(matching) == 1 and usable_trials > 1 else None


def infer_with(node: Node, shapes: Mapping[Value, PartialShape]) -> list[PartialShape] | None:
    """The results' shapes if some operands had these, or None if TensorFlow would reject those."""
    unknown: list[PartialShape] = [None] * len(node.outputs)
    if _has_raw_attr(node) or has(node, Trait.TRUSTS_RANKS):
        return unknown
    answer = _infer(node, shapes=shapes)
    if isinstance(answer, list):
        return [None if shape is None else tuple(shape) for shape in answer]
    # The shapes are not at fault if TensorFlow rejects the op without them too.
    if isinstance(answer, str) and not rejection_reason(node):
        return None
    return unknown


def rejection_reason(node: Node) -> str:
    """Why TensorFlow would not build this op on its operands, or "" if it would."""
    answer = _infer(node)
    if not isinstance(answer, str):
        return ""
    cause = answer.partition(" for '{{")[0]  # A dump of the node follows.
    return cause.strip().partition("\n")[0]


def _infer(
    node: Node,
    numbers: Mapping[Dim, int] | None = None,
    shapes: Mapping[Value, PartialShape] | None = None,
) -> _Answer:
    """Asks TensorFlow about a graph of only this node and a source for each operand.

    `numbers` gives values to dynamic sizes, and `shapes` overrides the shapes of some operands.
    """
    graph = protos.GraphDef()
    retired = deprecated_in(node.op)
    graph.versions.producer = retired - 1 if retired else _RECENT_GRAPH_VERSION
    operand_names = [f"operand_{position}" for position in range(len(node.inputs))]
    for name, value in zip(operand_names, node.inputs, strict=True):
        if shapes and value in shapes:
            op = "Placeholder"
            attrs: dict[str, object] = {"shape": ShapeAttr(shapes[value])}
        elif _is_plain_constant(value):
            op = "Const"
            attrs = {"value": value.constant}
        else:
            op = "Placeholder"
            attrs = {"shape": ShapeAttr(_numbered_shape(value, numbers or {}))}
        write_node(graph.node.add(), name, op, [], "", {"dtype": value.dtype, **attrs})
    write_node(graph.node.add(), _PROBED_NODE, node.op, operand_names, "", node.attrs)
    return _ask_tensorflow(graph.SerializeToString(deterministic=True), custom_ops.chosen())


def _is_plain_constant(value: Value) -> bool:
    """Whether all elements are known, and none is a symbolic size."""
    if value.constant is None or not value.is_known:
        return False
    return not any(dims.symbols(value.constant.flat))


def _numbered_shape(value: Value, numbers: Mapping[Dim, int]) -> PartialShape:
    if value.tf_shape is None:
        return None
    return tuple(size if isinstance(size, int) else numbers.get(size) for size in value.tf_shape)


@functools.lru_cache(maxsize=4096)
def _ask_tensorflow(graph: bytes, custom: CustomOps) -> _Answer:
    function = "dtx.tf.child.python_api:infer_shapes"
    try:
        answer: _Answer = _tensorflow_process(custom).call(function, graph, _PROBED_NODE, custom)
    except ChildCrashed:  # A shape function crashed on this node. The next gets a new process.
        return None
    except InputError:  # The custom ops do not load. A step that cannot do without them says so.
        return None
    return answer


@functools.cache
def _tensorflow_process(custom: CustomOps) -> ChildProcess:
    """A process for each choice of custom ops, since TensorFlow cannot unregister any."""
    return ChildProcess()
