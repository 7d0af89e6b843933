"""Collectives as IR ops, and relayouts between any two layouts."""

import numpy as np
import pytest
import tensorflow as tf

from dtx.emit.emitter import DeviceGraph, Emitter
from dtx.ir.dtypes import DType
from dtx.ir.graph import Node
from dtx.ir.verifier import Malformed
from dtx.lowering.transport import collectives
from dtx.sharding.layout import Layout
from dtx.sharding.mesh import Mesh
from dtx.sharding.tensor_sharding import Reducer, Sharding
from dtx.spmd.collectives import AllReduce
from dtx.spmd.fetches import AllGather, AllScatter, AllToAll, ReduceScatter
from dtx.spmd.program import Sharded
from dtx.spmd.verifier import verify_step
from dtx.tf import protos
from dtx.tf.serialize import write_node
from tests.support.harness import Bench, F, In, assert_close, random_layout

MESH, SHAPE, NODE = Mesh({"x": 2, "y": 3}), (5, 4), Node("test", "Identity", [])
NUMBERS = ["float16", "bfloat16", "float32", "float64"]
NUMBERS += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NUMPY = {
    "Add": np.sum,
    "Mul": np.prod,
    "Min": np.min,
    "Max": np.max,
    "Any": np.any,
    "All": np.all,
    "Pick": np.sum,
}


def held(layout, dtype="float32", pending=(), reducer=None, shape=SHAPE):
    dims = Sharding.of(Layout.parse(layout), shape, MESH).dims
    return Sharded("t", DType[dtype], SHAPE, sharding=Sharding(dims, pending, reducer))


def run(step, blocks):
    graph = DeviceGraph(MESH)
    emitter = Emitter(graph, 0, graph.top, "test")
    given = [
        emitter.on(device).constant(block, step.inputs[0].dtype)
        for device, block in enumerate(blocks)
    ]
    results = collectives.lower(step, [given], emitter)[0]
    graph_def = protos.GraphDef()
    for node in graph.nodes:
        write_node(
            graph_def.node.add(),
            node.name,
            node.op,
            [ref.name for ref in node.inputs],
            "",
            node.attrs,
        )
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(
            tf.compat.v1.GraphDef.FromString(graph_def.SerializeToString()), name=""
        )
        return session.run([ref.name for ref in results])


@pytest.mark.parametrize("reducer", Reducer)
@pytest.mark.parametrize(
    ("kind", "layout"),
    [(AllReduce, [None, None]), (ReduceScatter, ["y", None]), (ReduceScatter, [None, "y"])],
)
def test_reductions_over_groups(kind, layout, reducer):
    for dtype in ["bool"] if reducer in (Reducer.ANY, Reducer.ALL) else NUMBERS:
        partials = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 5, (2, 3, *SHAPE))
        step = kind(NODE, [held([None, None], dtype, ("y",), reducer)], [held(layout, dtype)])
        expected = NUMPY[reducer.value](partials, 1).astype(DType[dtype].numpy)
        for device, got in enumerate(run(step, partials.reshape(6, *SHAPE))):
            assert_close(got, Layout.parse(layout).block(expected[device // 3], MESH, device))


@pytest.mark.parametrize(
    ("kind", "source", "target", "message"),
    [
        (AllScatter, held(["x", None]), held([None, None]), "call for AllGather"),
        (AllGather, held([None, None]), held(["x", None]), "call for AllScatter"),
        (AllGather, held(["x", None]), held([None], shape=(5,)), "rank"),
        (AllScatter, held([None], shape=(5,)), held(["x", None]), "rank"),
        (AllToAll, held(["x", None]), held([None, "y"]), "call for Relayout"),
        (AllReduce, held([None, None]), held([None, None]), "pending"),
        (
            AllReduce,
            held([None, None], pending=("x",), reducer=Reducer.ANY),
            held([None, None]),
            "bool",
        ),
        (
            ReduceScatter,
            held([None, None], pending=("x",), reducer=Reducer.ADD),
            held(["y", None]),
            "reduced axes",
        ),
    ],
)
def test_shape_rules(kind, source, target, message):
    with pytest.raises(Malformed, match=message):
        verify_step(kind(NODE, [source], [target]))


def test_every_type_moves():
    dtypes = [*NUMBERS, "bool", "complex64", "string"]
    bench = Bench(lambda *xs: list(xs), [In((7, 5), dtype) for dtype in dtypes])
    for target, kind in ([None, None], "AllGather"), ([None, "x"], "AllToAll"):
        assert bench.run({"x": 3}, inputs={"*": ["x", None]}, outputs={"*": target}).kinds == [
            kind
        ] * len(dtypes)


@pytest.mark.parametrize("seed", range(40))
def test_a_relayout_sends_each_device_only_what_it_lacks(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(int(size) for size in rng.choice([1, 2, 5, 6, 12, 18], 3))
    mesh = Mesh([{"x": 2, "y": 3}, {"x": 2, "y": 2, "z": 2}, {"x": 4, "y": 1}][seed % 3])
    is_dynamic = seed % 4 == 0

    def draw():
        entries = zip(random_layout(3, mesh, rng), shape, strict=True)
        groups = int(rng.choice([1, 2, 3]))
        return [
            {"axes": e, "groups": groups} if e and size % groups == 0 and not is_dynamic else e
            for e, size in entries
        ]

    source, target = draw(), draw()
    outcome = Bench(tf.identity, [F(*shape)], dynamic=shape * is_dynamic).run(
        mesh, inputs={"a0": source}, outputs={"out0": target}
    )
    numbered = np.arange(np.prod(shape)).reshape(shape)
    blocks = [
        [Layout.parse(each).block(numbered, mesh, device) for each in (target, source)]
        for device in range(mesh.devices)
    ]
    assert (
        outcome.moved
        == outcome.plan.signatures[0].costs.communication
        == 4 * sum(np.setdiff1d(*pair).size for pair in blocks)
    )
