"""What the verifier of graphs refuses."""

import pytest

from dtx.ir import DType, Graph, Node, Value
from dtx.ir.verifier import Malformed, verify_graph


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
