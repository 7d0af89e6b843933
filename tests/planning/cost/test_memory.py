"""The estimate of memory counts what TensorFlow really holds."""

import tensorflow as tf

from dtx.planning.cost.execution_order import CONCURRENT_OPS
from dtx.planning.topology import Topology
from dtx.report import wording
from dtx.report.building import build_report
from tests.support import normal
from tests.support.harness import Bench, F

ONE, MIB = {"x": 1}, 1 << 20


def peak(function, inputs, /, mesh=ONE, **sections):
    return int(Bench(function, inputs).plan(mesh, **sections).beside_weights().max())


def test_what_waits_for_nothing_is_there_from_the_start():
    def layers(count):
        def function(x, w, scale):
            for at in range(count):
                x = x @ (w * (scale + at))
            return x

        return peak(function, [F(1, 64), F(64, 64), F()])

    assert layers(9) - layers(3) == 6 * 64 * 64 * 4


def test_only_a_few_independent_products_run_at_once():
    def branches(count):
        def function(x, *others):
            return [tf.reduce_max(x @ other) for other in others]

        return peak(function, [F(100, 1), *[F(1, 100)] * count]) // (100 * 100 * 4)

    assert [branches(count) for count in (1, 3, 20)] == [1, 3, CONCURRENT_OPS]


def test_what_a_device_receives_counts_in_transit_too():
    block = 25 * 4
    gathered = peak(tf.identity, [F(100)], {"x": 4}, inputs={"a0": ["x"]}, outputs={"*": None})
    assert gathered == block + 4 * block + 2 * 3 * block


def test_an_einsum_counts_the_copies_that_it_transposes():
    def einsum(equation):
        return peak(lambda a, b: tf.einsum(equation, a, b), [F(8, 8, 8), F(8, 8, 8)]) // 2048

    assert einsum("bij,bjk->bik") == einsum("bij,bkj->bik") == 3
    assert einsum("ibj,bjk->bik") == 4
    assert einsum("ibj,jbk->ibk") == 6


def test_a_large_buffer_takes_more_than_its_bytes():
    assert peak(tf.identity, [F(5 * MIB // 4)]) == 6 * MIB


def test_the_first_worker_also_holds_the_joined_output():
    def peaks(processes):
        bench = Bench(lambda x: tf.tile(x, [1, 50_000]), [F(2, 1)], topology=Topology(processes))
        return bench.plan({"x": 2}, inputs={"a0": ["x", None]}).beside_weights() // 200_000

    assert peaks(1).tolist() == [1, 1]
    # Its own block, the other in transit and as a tensor, and both joined.
    assert peaks(2).tolist() == [5, 2]


def test_under_a_limit_the_casts_of_weights_wait_for_their_layers():
    def function(x):
        for at in range(6):
            w = tf.constant(normal(512, 512, seed=at) / 24, tf.float16)
            x = tf.tanh(x @ tf.cast(w, tf.float32))
        return x

    bench = Bench(function, [F(2, 512)])
    assert bench.plan(ONE).most_memory() > 9 * MIB
    assert bench.run(ONE, limits={"max_device_memory": "6MiB"}).plan.most_memory() <= 6 * MIB


def test_a_worker_holds_its_graph_and_the_first_holds_all():
    def peaks(count):
        def chain(x):
            for _ in range(count):
                x = tf.sin(x)
            return x

        return Bench(chain, [F(2)], topology=Topology(2)).plan({"x": 2}).beside_weights()

    assert (peaks(11) - peaks(1)).tolist() == [3 * 80 << 10, 80 << 10]


def test_the_report_says_what_the_tensors_at_the_peak_leave_unexplained():
    def overhead(inputs, /, mesh, **sections):
        report = build_report(Bench(tf.identity, inputs).plan(mesh, **sections))
        (signature,) = report.signatures.values()
        return signature.overhead_at_peak, wording.overhead_notes(signature)

    assert overhead([F(100)], ONE) == (0, [])
    assert overhead([F(5 * MIB // 4)], ONE)[0] == MIB
    in_transit, (note,) = overhead([F(100)], {"x": 4}, inputs={"a0": ["x"]}, outputs={"*": None})
    assert in_transit == 2 * 3 * 25 * 4 and "600 B" in note
