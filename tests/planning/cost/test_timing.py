"""The estimate of time, against figures that are worked out on paper."""

import math

import pytest
import tensorflow as tf

from dtx.ir import DType
from dtx.machine import Link, OpKind, Rates
from tests.support.harness import Bench, F, N
from tests.support.machines import products_at, topology

BY_ROWS = {"inputs": {"a0": ["x", None]}, "outputs": {"*": ["x", None]}}
SUMMED = {"inputs": {"a0": [None, "x"], "a1": ["x", None]}, "outputs": {"*": None}}
FREE = products_at(math.inf)


def seconds(function, inputs, /, machine, devices=1, **sections):
    return Bench(function, inputs, topology=machine).plan({"x": devices}, **sections).seconds()


def product(machine, devices=1, rows=10, **sections):
    """Of 2 * rows * 20 * 30 FLOPs."""
    return seconds(tf.matmul, [F(rows, 20), F(20, 30)], machine, devices, **sections)


@pytest.mark.parametrize(("bandwidth", "expected"), [(1e9, 0.012), (1e5, 0.044)])
def test_an_op_takes_the_longer_of_its_arithmetic_and_its_traffic(bandwidth, expected):
    assert product(topology(memory_bandwidth=bandwidth)) == pytest.approx(expected)


def test_the_floor_comes_on_top_of_each_op_unless_xla_fuses_them():
    def extra(compile, count):
        def function(x):
            for _ in range(count):
                x = tf.sin(x)
            return x

        return seconds(function, [F(3)], topology(compile=compile, op_floor=1.0))

    assert extra("off", 7) - extra("off", 2) == pytest.approx(5)
    assert extra("on", 7) == extra("on", 2)


def test_a_narrow_product_is_slow():
    machine = topology(rates=products_at(1e6, half_rate_rows=4))
    assert product(machine, rows=4) == pytest.approx(2 * product(topology(), rows=4))


def test_a_rate_goes_by_kind_and_type():
    arithmetic = {
        OpKind.PRODUCT: {DType.float32: 1e6, DType.float64: 1e5},
        OpKind.ELEMENTWISE: {DType.float32: math.inf},
        OpKind.TRANSCENDENTAL: {DType.float32: 100},
    }
    machine = topology(rates=Rates(arithmetic))
    wide = [F(10, 20, dtype="float64"), F(20, 30, dtype="float64")]
    assert seconds(tf.matmul, wide, machine) == pytest.approx(10 * product(machine))
    assert seconds(tf.exp, [F(50, dtype="float64")], machine) == pytest.approx(0.5)
    assert seconds(tf.abs, [F(50)], machine) == 0


def test_a_lookup_reads_full_cache_lines_of_only_its_rows():
    def lookup(width):
        return seconds(tf.gather, [F(1000, width), N(10, high=9)], topology(memory_bandwidth=1))

    assert lookup(2) == 10 * (8 + 128)
    assert lookup(40) == 10 * (160 + 256)


def test_devices_that_share_cores_gain_nothing():
    shared, separate = topology(device_type="cpu"), topology()
    assert product(shared, 2, **BY_ROWS) == pytest.approx(product(shared))
    assert product(separate, 2, **BY_ROWS) == pytest.approx(product(separate) / 2)


def test_a_process_is_faster_while_the_others_are_idle():
    links = {(0, 1): Link(0)}
    machine = topology(2, device_type="cpu", between_processes=links, speedup_when_alone=1.5)
    assert product(machine) == pytest.approx(0.012 / 1.5)
    assert product(machine, 2, **BY_ROWS) == pytest.approx(0.006)


@pytest.mark.parametrize(("devices", "hops"), [(2, 1), (4, 2)])
def test_a_sum_pays_for_its_hops_and_its_bytes(devices, hops):
    machine = topology(2, rates=FREE, within_process=Link(latency=1, bandwidth=1200))
    sent_by_each = 2 * (devices - 1) / devices
    assert product(machine, devices, **SUMMED) == pytest.approx(hops + sent_by_each)


def test_a_group_goes_at_the_pace_of_its_slowest_link():
    links = {(0, 1): Link(1), (2, 3): Link(2), (0, 2): Link(10), (1, 3): Link(20)}
    machine = topology(processes=4, rates=FREE, between_processes=links)
    bench = Bench(tf.matmul, [F(10, 20), F(20, 30)], topology=machine)
    assert bench.plan({"y": 2, "x": 2}, **SUMMED).seconds() == 2
    assert bench.plan({"x": 2, "y": 2}, **SUMMED).seconds() == 20


@pytest.mark.parametrize(("overlap", "expected"), [(1, 0.024), (0.5, 0.029), (0, 0.034)])
def test_a_transfer_hides_behind_work_that_does_not_need_it(overlap, expected):
    def function(x, first, second):
        return x @ first @ second

    machine = topology(within_process=Link(latency=0.01, overlap=overlap))
    layouts = {"a0": ["x", None], "a1": None, "a2": ["x", None]}
    inputs = [F(30, 20), F(20, 20), F(20, 20)]
    time = seconds(function, inputs, machine, 2, inputs=layouts, outputs={"*": ["x", None]})
    assert time == pytest.approx(expected)


def test_inputs_and_outputs_travel_by_way_of_the_first_process():
    links = {"client": Link(1, bandwidth=400), "between_processes": {(0, 1): Link(0, 100)}}
    machine = topology(processes=2, **links)
    # 400 bytes each way. Half of them go on to the second process, and come back from it.
    assert seconds(tf.abs, [F(10, 10)], machine, 2, **BY_ROWS) == pytest.approx(1 + 2 + 4)
