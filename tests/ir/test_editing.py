"""The map of users, the builder, and the edits that passes share."""

from dtx.ir import DType, Graph, Node, Value
from dtx.ir.editing import Builder, Users, replace_nodes, replace_uses
from dtx.ir.printer import graph_lines


def branching():
    """`square = x * x`, and a branch that returns that or its negation."""
    x = Value("x", DType.float32, ())
    square = Node("square", "Mul", [x, x], compiled=True)
    negation = Node("negation", "Neg", [square.add_output(x.dtype, ())])
    sides = [
        Graph([], [negation], [negation.add_output(x.dtype, ())]),
        Graph([], [], square.outputs),
    ]
    branch = Node("branch", "If", [x], regions=sides)
    return Graph([x], [square, branch], [branch.add_output(x.dtype, ())]), square, negation, branch


def test_users_are_found_in_regions_and_counted_with_results():
    graph, square, negation, branch = branching()
    users = Users(graph)
    (x,) = graph.args
    assert users.uses(x) == [(square, 0), (square, 1), (branch, 0)]
    assert not users.is_returned(x)
    assert users.of(square.outputs[0]) == [negation]
    assert users.is_returned(square.outputs[0])
    assert users.count(square.outputs[0]) == 2


def test_new_nodes_are_named_and_compiled_like_their_origin():
    _, square, _, _ = branching()
    builder = Builder(square)
    two = builder.constant("two", 2, DType.float32)
    builder.value("power", "Pow", [square.inputs[0], two], {}, DType.float32)
    described = [(node.name, node.op, node.compiled) for node in builder.nodes]
    assert described == [("square/two", "Const", True), ("square/power", "Pow", True)]


def test_a_node_in_a_region_is_replaced_by_its_operand():
    graph, _, negation, _ = branching()
    assert not replace_nodes(graph, lambda node: None)
    assert replace_nodes(graph, lambda node: [] if node is negation else None)
    replace_uses(graph, {negation.outputs[0]: negation.inputs[0]})
    lines = [line.strip() for line in graph_lines(graph)]
    assert lines[3:7] == ["then()", "return square", "else()", "return square"]
