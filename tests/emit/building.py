"""Helpers that start a small device graph, and that read back what was emitted into it."""

import operator

import numpy as np

from dtx.emit import DeviceGraph, Emitter, Ref
from dtx.ir import DType, Value
from dtx.ir.dims import Symbol
from dtx.sharding import Mesh

_NUMPY_OPS = {
    "AddV2": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "Minimum": np.minimum,
    "Maximum": np.maximum,
    "Equal": operator.eq,
    "SelectV2": np.where,
    "Pack": lambda *rows: np.stack(rows),
    "Cast": lambda operand: operand,
    "Identity": lambda operand: operand,
}


def new_emitter(device=0, micro_batches=1):
    """An emitter at the top level of an empty graph for two real devices."""
    graph = DeviceGraph(Mesh({"x": 2}, micro_batches))
    graph.read_symbol = lambda symbol, emitter: placeholder(emitter, DType.int64, str(symbol.index))
    return Emitter(graph, device, graph.top, "op")


def placeholder(emitter, dtype=DType.float32, name="x"):
    return Ref(emitter.node("Placeholder", [], {"dtype": dtype}, [dtype], name))


def size(index=0, kind="input"):
    """A symbolic size. The graphs of `new_emitter` read it from a placeholder named `index`."""
    return Symbol(Value("x", DType.float32, None), index, kind).dim


def evaluate(ref, sizes=()):
    """Computes an integer tensor with NumPy, given the value of each `size`."""
    node = ref.node
    if node.op == "Const":
        return node.attrs["value"].tolist()
    if node.op == "Placeholder":
        return sizes[int(node.name.rpartition("/")[2])]
    operands = [evaluate(operand, sizes) for operand in node.inputs]
    return np.asarray(_NUMPY_OPS[node.op](*operands)).tolist()


def constant_operands(node):
    return [evaluate(ref) for ref in node.inputs if ref.node.is_constant]


def ops_of(nodes):
    return [node.op for node in nodes]
