"""Graphs as text after each pass, and what the verifier refuses."""

import pytest
import tensorflow as tf

from dtx.ir import DType, Graph, Node, Value
from dtx.ir.verifier import Malformed, verify_graph
from dtx.planning.request import Request
from dtx.spec import Spec
from tests.support import export

FOLDED = """
graph(x: float32[x[0], 3])
  rows: float32[] = Const(3.0)
  loop:2: float32[x[0], 3] = While(x)
    condition(loop/carried_2: float32[x[0], 3])
      loop/Const: int32[2] = Const([0, 1])
      loop/Sum: float32[] = Sum(loop/carried_2, loop/Const)
      loop/Less: bool[] = Less(loop/Sum, rows)
      loop/Identity: bool[] = Identity(loop/Less)
      return loop/Identity
    body(loop/carried_7: float32[x[0], 3])
      loop/add: float32[x[0], 3] = AddV2(loop/carried_7, x)
      loop/Identity_2: float32[x[0], 3] = Identity(loop/add)
      return loop/Identity_2
  Identity: float32[x[0], 3] = Identity(loop:2)
  Identity_1: float32[x[0], 3] = Identity(Identity)
  return Identity_1
"""


def test_each_pass_can_be_printed(tmp_path, monkeypatch):
    def function(x):
        rows = tf.cast(tf.shape(x)[1], tf.float32, "rows")
        return tf.while_loop(lambda y: tf.reduce_sum(y) < rows, lambda y: [y + x], [x], name="loop")

    monkeypatch.setenv("DTX_DUMP_DIR", str(tmp_path / "dumps"))
    Request(export(tmp_path, function, {"x": [None, 3]})).analyze(Spec())
    files = sorted((tmp_path / "dumps" / "run-1" / "serving_default").iterdir())
    assert "= Shape(" in files[0].read_text()
    assert files[-1].read_text().strip() == FOLDED.strip()


def chain():
    x = Value("x", DType.float32, ())
    first = Node("first", "Neg", [x])
    second = Node("second", "Neg", [first.add_output(x.dtype, ())])
    return Graph([x], [first, second], [second.add_output(x.dtype, ())])


def leak_from_a_branch(graph):
    first = graph.nodes[0]
    graph.nodes[0] = Node("choice", "If", graph.args, regions=[Graph(nodes=[first]), Graph()])


def unlike_branches(graph):
    graph.nodes.append(
        Node("choice", "If", graph.args, regions=[Graph(results=graph.args), Graph()])
    )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda graph: graph.nodes.reverse(), "first is used where it is not defined"),
        (lambda graph: graph.nodes.append(graph.nodes[0]), "first is defined twice"),
        (lambda graph: graph.nodes.pop(), "at the boundary: second is used"),
        (lambda graph: setattr(graph.results[0], "producer", None), "another producer"),
        (leak_from_a_branch, r"at second \(Neg\): first is used where"),
        (unlike_branches, "its regions must match its results"),
    ],
)
def test_the_verifier_names_what_a_pass_broke(damage, cause):
    verify_graph(graph := chain())
    damage(graph)
    with pytest.raises(Malformed, match=cause):
        verify_graph(graph)
