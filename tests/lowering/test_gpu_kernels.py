"""Plans for GPUs avoid what TensorFlow's GPU kernels do differently. They run on CPUs here."""

import numpy as np
import pytest
import tensorflow as tf

from dtx.emit import Emitter
from dtx.lowering.linking import link
from dtx.planning.topology import Topology
from tests.support.harness import CAN_PLAN_FOR_GPUS, Bench, F, N

pytestmark = pytest.mark.skipif(
    not CAN_PLAN_FOR_GPUS, reason="this TensorFlow lists no GPU kernels"
)

GPUS = Topology(device_type="gpu")
BY_BATCH = ["x", None, None, None]
BY_CHANNEL = [None, None, None, "x"]


def normalized_with_gradients(is_training):
    def function(image, upstream, scale):
        running = (scale, tf.exp(scale))
        result = tf.compat.v1.nn.fused_batch_norm(
            image, scale, -scale, *running, is_training=is_training
        )[0]
        return result, *tf.gradients(result, [image, scale], upstream)

    return function


def batch_norm_kernels(is_training, topology, image, upstream):
    inputs = [F(5, 3, 3, 4), F(5, 3, 3, 4), F(4)]
    bench = Bench(normalized_with_gradients(is_training), inputs, topology=topology)
    outcome = bench.run(
        {"x": 2}, inputs={"a0": image, "a1": upstream}, outputs={"out0": image, "out1": upstream}
    )
    nodes = link(outcome.plan, "test").nodes
    inner = [each for node in nodes for body in node.bodies for each in body.nodes]
    return {node.op for node in [*nodes, *inner] if node.op.startswith("FusedBatchNorm")}


@pytest.mark.parametrize("upstream", [BY_BATCH, BY_CHANNEL, "replicated"])
@pytest.mark.parametrize("image", [BY_BATCH, BY_CHANNEL, "replicated"])
def test_batch_norm_in_training_never_meets_the_kernels_inverse_deviation(image, upstream):
    assert batch_norm_kernels(True, GPUS, image, upstream) == set()


@pytest.mark.parametrize(("is_training", "topology"), [(False, GPUS), (True, Topology())])
def test_batch_norm_keeps_its_kernels_otherwise(is_training, topology):
    kernels = batch_norm_kernels(is_training, topology, BY_CHANNEL, BY_CHANNEL)
    assert kernels == {"FusedBatchNormV3", "FusedBatchNormGradV3"}


def test_batch_norm_that_cannot_be_decomposed_runs_on_the_cpu():
    def function(image, upstream, scale, shape):
        of_unknown_rank = tf.reshape(upstream, tf.boolean_mask(shape, shape > 0))
        return normalized_with_gradients(True)(image, of_unknown_rank, scale)

    inputs = [F(5, 3, 3, 4), F(5, 3, 3, 4), F(4), N(4, make=lambda _: [5, 3, 3, 4])]
    linked = link(Bench(function, inputs, topology=GPUS).run({"x": 1}).plan, "test")
    (kernel,) = (node for node in linked.nodes if node.op.startswith("FusedBatchNorm"))
    assert kernel.op == "FusedBatchNormGradV3" and linked.assigner.is_kept_on_cpu(kernel)


@pytest.fixture
def poolings(monkeypatch):
    """Makes the sparse segment ops refuse a result without rows, as on a GPU, and lists them."""
    add = Emitter.typed_node
    added = []

    def refusing(emitter, op, *operands, **attrs):
        if op.endswith("WithNumSegments"):
            table, *others, count = operands
            has_rows = emitter.op("Greater", count, 0)
            operands = (emitter.checked(table, has_rows, "no rows"), *others, count)
            added.append(op)
        return add(emitter, op, *operands, **attrs)

    monkeypatch.setattr(Emitter, "typed_node", refusing)
    return added


@pytest.mark.parametrize("table", ["replicated", ["y", None], ["x", None]])
def test_bags_with_an_empty_block(poolings, table):
    def function(table, ids):
        return tf.nn.safe_embedding_lookup_sparse(table, tf.sparse.from_dense(ids))

    bench = Bench(function, [F(7, 3), N(5, 4, high=7)], dynamic=(5,), topology=GPUS)
    bench.run({"x": 4, "y": 2}, inputs={"a0": table, "a1": ["x", None]})
    assert poolings


@pytest.mark.parametrize("entries", [0, 6])
def test_bags_whose_number_follows_from_the_data(poolings, entries):
    def function(table, ids, segments):
        return tf.sparse.segment_sum(table, ids, segments)

    inputs = [F(8, 3), N(entries, high=8), N(entries, make=np.sort)]
    bench = Bench(function, inputs, dynamic=(entries,), topology=GPUS)
    bench.run({"x": 2}, inputs={"a0": ["x", None]})
    assert poolings
