"""What each pass does to a Program, shown on the text that DTX_DUMP_DIR writes after it."""

import re

import pytest
import tensorflow as tf

from tests.support import normal
from tests.support.harness import Bench, F

TYPES_AND_SIZES = re.compile(r": float32\[[\d, ]*\]|(moves )?[\d.]+ (B|KiB)( a device)?; ")


@pytest.fixture
def programs_after(tmp_path, monkeypatch):
    """A function that plans a Bench, and returns each pass's Program without types and sizes."""

    def plan(bench, mesh, **sections):
        monkeypatch.setenv("DTX_DUMP_DIR", str(tmp_path))
        bench.plan(mesh, **sections)
        programs = {}
        for file in (tmp_path / "run-1" / "serving_default").iterdir():
            _, pass_name = file.stem.split("-", 1)
            programs[pass_name] = "\n" + TYPES_AND_SIZES.sub("", file.read_text())
        return programs

    return plan


ONE_SUM = """
serving_default(a0, a1, a2, a3)
  %0 = AddN(a0, a1, a2, a3)  # total
  return %0
"""
CHAINED = """
serving_default(a0, a1, a2, a3)
  %0 = AddN(a0, a1)  # total
  %1 = AddN(%0, a2)  # total
  %2 = AddN(%1, a3)  # total
  return %2
"""


def test_chain_sums_adds_two_tensors_at_a_time(programs_after):
    bench = Bench(lambda *terms: tf.add_n(terms, "total"), [F(4), F(4), F(4), F(4)])
    after = programs_after(bench, {"s": 2}, stages={"axis": "s"})
    assert after["partition"] == ONE_SUM
    assert after["chain_sums"] == CHAINED


UNPLACED = """
serving_default(a0)
  %1 = ReadVariableOp(%0)  # first_weight
  %2 = MatMul(a0, %1)  # first
  %4 = ReadVariableOp(%3)  # second_weight
  %5 = MatMul(%2, %4)  # second
  return %5
"""
PLACED = """
serving_default(a0)
  %1 = ReadVariableOp(%0)  # at s=0; first_weight
  %2 = MatMul(a0, %1)  # at s=0; first
  %3 = Send[s](%2)  # to s=1; first
  %5 = ReadVariableOp(%4)  # at s=1; second_weight
  %6 = MatMul(%3, %5)  # at s=1; second
  return %6
"""


def test_place_gives_each_stage_a_layer_and_sends_between_them(programs_after):
    def two_layers(x):
        for name in ("first", "second"):
            weight = tf.constant(normal(128, 128, seed=len(name)), name=f"{name}_weight")
            x = tf.matmul(x, weight, name=name)
        return x

    after = programs_after(Bench(two_layers, [F(8, 128)]), {"s": 2}, stages={"axis": "s"})
    assert after["chain_sums"] == UNPLACED
    assert after["place"] == PLACED


UNSCHEDULED = """
serving_default(a0 [null, m], a1 [m, null])
  %0 [null, null] pending Add(m) = MatMul(a0, a1)  # product
  %1 = AllReduce[m](%0 [null, null] pending Add(m))  # product
  %2 = Relu(%1)  # activation
  return %2
"""
SCHEDULED = """
serving_default(a0 [null, m], a1 [m, null])
  %0 [null, null] pending Add(m) = MatMul(a0, a1)  # product
  %1 = AllReduce[m](%0 [null, null] pending Add(m))  # on the first device along m; product
  %2 = Relu(%1)  # on the first device along m; activation
  return %2
"""


def test_schedule_leaves_the_work_after_a_sum_to_one_device(programs_after):
    def layer(x, w):
        return tf.nn.relu(tf.matmul(x, w, name="product"), "activation")

    bench = Bench(layer, [F(4, 8), F(8, 4)])
    after = programs_after(bench, {"m": 2}, inputs={"a0": [None, "m"], "a1": ["m", None]})
    assert after["partition"] == UNSCHEDULED
    assert after["schedule"] == SCHEDULED
