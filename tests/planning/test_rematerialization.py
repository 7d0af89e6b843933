"""Under a limit on memory, gathered weights are dropped and gathered again."""

import numpy as np
import pytest
import tensorflow as tf

from dtx.planning.topology import Topology
from dtx.planning.users import outputs_needing_steps
from dtx.spmd import Primitive
from tests.support.harness import Bench, F, assert_close, running

X4, LAYERS, WEIGHT = {"x": 4}, 6, 32 * 32 * 4
SPLIT = {"inputs": {"*": ["x", None]}, "outputs": {"*": ["x", None]}}


def gradients(use=tf.identity):
    def function(h, *weights):
        for w in weights:
            h = tf.tanh(h @ use(w / 8))
        return tf.gradients(h**2, weights)

    return function


def training(function, **options):
    return Bench(function, [F(64, 32), *[F(32, 32)] * LAYERS], **options)


def gathers(plan):
    transfers = plan.signatures[0].costs.transfers
    return sum(each.repeats for each in transfers if each.step.kind == "AllGather")


def limited(bench, size, **sections):
    return bench.run(X4, **(SPLIT | sections), limits={"max_device_memory": size})


def delays(plan):
    steps = plan.signatures[0].partitioned.program.walk()
    return sum(getattr(step, "kernel", None) is Primitive.AFTER for step in steps)


def widened(w):
    return tf.cast(tf.cast(w, tf.float16), tf.float32)


@pytest.mark.parametrize("use", [tf.identity, widened])
@pytest.mark.parametrize("compiled", ["off", "on"])
def test_only_as_much_is_gathered_again_as_the_limit_needs(use, compiled):
    bench = training(gradients(use), topology=Topology(compile=compiled))
    free = bench.plan(X4, **SPLIT)
    counts = [gathers(free)]
    for saving in (WEIGHT, 5 * WEIGHT // 2):
        plan = limited(bench, free.most_memory() - saving).plan
        assert plan.most_memory() <= free.most_memory() - saving
        counts.append(gathers(plan))
    assert counts[0] <= counts[1] < counts[2] < 2 * counts[0]


def test_a_generous_limit_changes_nothing():
    bench = training(gradients())
    free, plan = bench.plan(X4, **SPLIT), limited(bench, "1GiB").plan
    assert (gathers(plan), plan.most_memory(), delays(plan)) == (
        gathers(free),
        free.most_memory(),
        0,
    )


def test_a_limit_that_cannot_be_met_gives_the_smallest_plan():
    bench = training(gradients())
    assert limited(bench, 100).plan.most_memory() < bench.plan(X4, **SPLIT).most_memory()


def layers(h):
    rng = np.random.default_rng(0)
    for at in range(LAYERS):
        h = tf.tanh(h @ tf.constant(rng.normal(size=(32, 32)) / 8, tf.float32, name=f"w{at}"))
    return h


def test_weights_are_gathered_inside_a_loop_that_cannot_hold_them_all():
    def function(h):
        return tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, layers(h)), (0, h))[1]

    bench = Bench(function, [F(512, 32)])
    free = bench.plan(X4, **SPLIT, variables={"*": ["x", None]})
    limit = free.most_memory() - 2 * WEIGHT
    plan = limited(bench, limit, variables={"*": ["x", None]}).plan
    assert gathers(free) == LAYERS < gathers(plan) < 3 * LAYERS
    assert plan.most_memory() <= limit


@pytest.mark.parametrize("form", ["linked", "optimised"])
def test_each_gather_of_a_weight_waits_for_the_layer_before(form):
    bench = Bench(layers, [F(512, 32)])
    limit = bench.plan(X4, **SPLIT, variables={"*": ["x", None]}).most_memory() - WEIGHT
    plan = limited(bench, limit, variables={"*": ["x", None]}).plan
    assert delays(plan) + 1 == gathers(plan) == LAYERS
    with running(plan, form) as call:
        assert_close(call(bench.feed)[0]["out0"], bench.expected[0])


def test_a_gather_waits_for_nothing_that_only_another_output_needs():
    def towers(first, second, *weights):
        for w in weights[:3]:
            first = tf.tanh(first @ w)
        for w in weights[3:]:
            second = tf.tanh(second @ w)
        return first, second

    constants = [np.full((64, 64), number / 99, "f") for number in range(6)]
    bench = Bench(lambda *inputs: towers(*inputs, *map(tf.constant, constants)), [F(2048, 64)] * 2)
    plan = limited(bench, 60_000, variables={"*": ["x", None]}).plan
    signature = plan.signatures[0]
    needing = outputs_needing_steps(signature.function, signature.partitioned.program)
    assert delays(plan) and {len(outputs) for outputs in needing.values()} == {1}
