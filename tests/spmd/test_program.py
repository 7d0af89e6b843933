"""A Program is data: it prints, it is verified, and it holds no code."""

import dataclasses
import enum

import pytest
import tensorflow as tf

from dtx.ir import Node, Value
from dtx.ir.verifier import Malformed
from dtx.planning.request import Request
from dtx.sharding import Sharding
from dtx.spmd import AllReduce
from dtx.spmd.verifier import verify_program
from tests.rules.ops.test_rules import CASES
from tests.support import dtx, export, normal
from tests.support.harness import build

SPEC = """
mesh: {m: 2}
inputs: {x: replicated}
variables: {up: [null, m], down: [m, null]}
"""
LISTING = """\
serving_default(x: float32[2, 4])
  %0: int32[] = Const(0)  # 4 B a device; Const
  %1: float32[4, 6] [null, m] = ReadVariableOp(up)  # 48 B a device; loop/in/ReadVariableOp
  %2: float32[6, 4] [m, null] = ReadVariableOp(down)  # 48 B a device; loop/out/ReadVariableOp
  %3: int32[], %4: float32[2, 4] = While(%0, x)  # 36 B a device; 3 iterations; loop
    condition(%5: int32[], %6: float32[2, 4])
      %7: int32[] = Const(3)  # 4 B a device; loop/Less/y
      %8: bool[] = Less(%5, %7)  # 1 B a device; loop/Less
      return %8
    body(%9: int32[], %10: float32[2, 4])
      %11: int32[] = Const(1)  # 4 B a device; loop/add/y
      %12: int32[] = AddV2(%9, %11)  # 4 B a device; loop/add
      %13: float32[2, 6] [null, m] = MatMul(%10, %1)  # 24 B a device; loop/in
      %14: float32[2, 6] [null, m] = Tanh(%13)  # 24 B a device; loop/Tanh
      %15: float32[2, 4] [null, null] pending Add(m) = MatMul(%14, %2)  # 32 B a device; loop/out
      %16: float32[2, 4] = AllReduce[m](%15 [null, null] pending Add(m))  # moves 64 B; on the first device along m; loop/out
      return %12, %16
  return %4""".splitlines()  # noqa: E501


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def function(x, up, down):
        def body(at, y):
            return at + 1, tf.matmul(tf.tanh(tf.matmul(y, up, name="in")), down, name="out")

        return tf.while_loop(lambda at, _: at < 3, body, (0, x), name="loop")[1]

    folder = tmp_path_factory.mktemp("program")
    (folder / "spec.yaml").write_text(SPEC)
    export(folder / "model", function, {"x": [2, 4]}, {"up": normal(4, 6), "down": normal(6, 4)})
    return folder


def listing(capsys, folder, *words):
    return dtx(
        capsys, "inspect", "program", folder / "model", "--spec", folder / "spec.yaml", *words
    )


def test_the_listing(folder, capsys):
    assert listing(capsys, folder)[1].splitlines()[2:-2] == LISTING


def test_a_match_keeps_its_steps_in_their_loops(folder, capsys):
    assert listing(capsys, folder, "--match", "AllReduce")[1].splitlines()[2:-2] == [
        LISTING[at] for at in (0, 4, 9, 15)
    ]
    status, _, err = listing(capsys, folder, "--match", "Tan")
    assert status == 2 and "Nearest: Tanh" in err


def drop_the_sum(body):
    (step,) = (step for step in body.steps if isinstance(step, AllReduce))
    body.steps.remove(step)
    body.results[body.results.index(step.outputs[0])] = step.inputs[0]


def split_twice(body):
    value = next(step for step in body.steps if step.node.op == "Tanh").outputs[0]
    value.sharding = Sharding((value.sharding.dims[1],) * 2)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda body: body.steps.reverse(), "used where it is not defined"),
        (lambda body: body.results.pop(), "its regions must keep the layouts"),
        (drop_the_sum, "still to be reduced"),
        (split_twice, "uses an axis twice"),
    ],
)
def test_the_verifier_names_what_a_pass_broke(folder, damage, cause):
    program = (
        Request(folder / "model", spec=folder / "spec.yaml")
        .plan()
        .signatures[0]
        .partitioned.program
    )
    damage(next(step for step in program.steps if step.regions).regions[1])
    with pytest.raises(Malformed, match=cause):
        verify_program(program)


def code_in(data, seen):
    if id(data) in seen or isinstance(data, (Node, Value, enum.Enum)):
        return []
    seen[id(data)] = data
    if dataclasses.is_dataclass(data):
        members = vars(data).values()
    elif isinstance(data, dict):
        members = data.values()
    elif isinstance(data, (list, tuple)):
        members = data
    else:
        return [data] if callable(data) else []
    return [code for member in members for code in code_in(member, seen)]


@pytest.mark.slow
def test_no_step_of_any_rule_holds_code(tmp_path):
    assert code_in([{"step": (len,)}], {}) == [len]
    for case in CASES:
        graph, outputs = build(case.function, case.inputs)
        (tmp_path / "graph.pb").write_bytes(graph.SerializeToString())
        plan = Request(tmp_path / "graph.pb", "x=2", fetch=outputs).plan()
        assert code_in(plan.signatures[0].partitioned.program, {}) == [], case.name
