"""Asking TensorFlow's own shape functions about an op that has no rule, or that its rule fails on. No op is run.

Without its shapes, one such op would hide the batch size, or even the rank, from all the ops after it.
TensorFlow is slow to start and noisy, so it gets a process of its own, and only when it is needed.
"""

import atexit
import functools
import json
import subprocess
import sys
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from dtx.ir import HANDLES, Dim, Node, PartialShape, RawAttr, ShapeAttr, Value, dims
from dtx.rules import Trait, has
from dtx.tf import protos
from dtx.tf.ops import custom_ops
from dtx.tf.ops.custom_ops import CustomOps
from dtx.tf.ops.registry import retired_in
from dtx.tf.serialize import write_node

Shapes: TypeAlias = list[list[Dim | None] | None]
_Answer: TypeAlias = (
    list[list[int | None] | None] | str | None
)  # shapes, a refusal, or None after a crash

_SERVER = """
import json, os, sys
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # What registers custom ops may print.
{register}
for line in sys.stdin:
    try:
        with tf.Graph().as_default():
            graph = tf.compat.v1.GraphDef.FromString(bytes.fromhex(line))
            (op,) = tf.import_graph_def(graph, return_elements=["op"])
        answer = [None if t.shape.rank is None else t.shape.as_list() for t in op.outputs]
    except Exception as error:
        answer = str(error)
    print(json.dumps(answer), file=answers, flush=True)
"""
_USUAL = (840, 1320)  # sizes with many divisors, so that most ops accept them
_EXTREME = (0, 1, 2, 7, 840 << 20)


def probe_shapes(node: Node) -> Shapes:
    """A result's size is static where TensorFlow says so, and an operand's where it follows that in every trial."""
    unknown: Shapes = [None] * len(node.outputs)
    is_settled = all(
        v.dtype in HANDLES or (v.declared is not None and None not in v.declared)
        for v in node.outputs
    )
    if is_settled or _has_body(node) or any(v.dtype in HANDLES for v in node.inputs):
        return unknown
    dynamic: list[Dim] = list(
        dict.fromkeys(
            size for value in node.inputs for size in value.dims if not isinstance(size, int)
        )
    )
    if not isinstance(general := _infer(node, {}), list) or general == unknown:
        return unknown
    trials = [
        (numbers, shapes)
        for numbers in _numberings(dynamic)
        if isinstance(shapes := _infer(node, numbers), list)
    ]

    def size_of(result: int, dim: int) -> Dim | None:
        seen = [
            (numbers, shape[dim : dim + 1])
            for numbers, shapes in trials
            if (shape := shapes[result])
        ]
        followed = [
            size for size in dynamic if all([numbers[size]] == found for numbers, found in seen)
        ]
        return followed[0] if len(followed) == 1 and len(seen) > 1 else None

    return [
        None
        if shape is None
        else [size_of(result, dim) if size is None else size for dim, size in enumerate(shape)]
        for result, shape in enumerate(general)
    ]


def _has_body(node: Node) -> bool:
    return any(isinstance(attr, RawAttr) for attr in node.attrs.values())


def infer_with(node: Node, shapes: Mapping[Value, PartialShape]) -> list[PartialShape] | None:
    """The results' shapes if some operands have these; None if TensorFlow would refuse the op then."""
    answer = None if _has_body(node) or has(node, Trait.TRUSTS_RANKS) else _infer(node, {}, shapes)
    if isinstance(answer, str) and not refusal(node):
        return None
    found = answer if isinstance(answer, list) else [None] * len(node.outputs)
    return [None if shape is None else tuple(shape) for shape in found]


def _numberings(dynamic: list[Dim]) -> Iterator[dict[Dim, int]]:
    """Each size is the least in some trial and the greatest in another, so that a minimum or a rounding shows."""
    for base in _USUAL:
        yield (usual := {size: base * (at + 1) for at, size in enumerate(dynamic)})
    yield from (usual | {size: number} for size in dynamic for number in _EXTREME)


def refusal(node: Node) -> str:
    """Why TensorFlow would not build this op on these operands; empty if it would."""
    answer = _infer(node, {})
    return (
        answer.partition(" for '{{")[0].strip().partition("\n")[0]
        if isinstance(answer, str)
        else ""
    )


def _infer(
    node: Node, numbers: Mapping[Dim, int], shapes: Mapping[Value, PartialShape] | None = None
) -> _Answer:
    """TensorFlow's shapes for these values of the dynamic sizes, and these shapes in the place of operands' own."""
    graph = protos.GraphDef()
    retired = retired_in(node.op)
    graph.versions.producer = (
        retired - 1 if retired else 1000
    )  # Up to 21, a scalar's shape reads as unknown.
    for at, value in enumerate(node.inputs):
        attrs: dict[str, object] = {"dtype": value.dtype}
        if shapes and value in shapes:
            attrs["shape"] = ShapeAttr(shapes[value])
        elif (
            value.is_known
            and value.constant is not None
            and not any(dims.symbols(value.constant.flat))
        ):
            attrs["value"] = value.constant
        else:
            sizes = tuple(
                size if isinstance(size, int) else numbers.get(size)
                for size in value.own_shape or ()
            )
            attrs["shape"] = ShapeAttr(None if value.own_shape is None else sizes)
        write_node(
            graph.node.add(),
            f"operand_{at}",
            "Const" if "value" in attrs else "Placeholder",
            [],
            "",
            attrs,
        )
    write_node(
        graph.node.add(), "op", node.op, [each.name for each in graph.node[:-1]], "", node.attrs
    )
    return _ask(graph.SerializeToString(deterministic=True), custom_ops.chosen())


@functools.lru_cache(maxsize=4096)
def _ask(graph: bytes, custom: CustomOps) -> _Answer:
    server = _server(custom)
    assert server.stdin and server.stdout
    try:
        server.stdin.write(graph.hex().encode() + b"\n")
        return json.loads(server.stdout.readline())  # type: ignore[no-any-return]
    except (
        OSError,
        ValueError,
    ):  # A shape function crashed on this node. The next gets a new process.
        _server.cache_clear()
        return None


@functools.cache
def _server(custom: CustomOps) -> subprocess.Popen[bytes]:
    pipe, script = subprocess.PIPE, _SERVER.format(register=custom.script)
    server = subprocess.Popen(
        [sys.executable, "-P", "-c", script], 0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
    )
    atexit.register(server.wait)
    atexit.register(server.kill)
    return server
