"""Loops and branches that stay on one device, as a While or a Case."""

from dtx.emit import Ref
from dtx.emit.functional import DeviceRegion, FunctionalBuilder, if_positive
from dtx.emit.nodes import NO_FAILURE, argument
from dtx.ir import DType
from tests.emit.building import constant_operands, evaluate, new_emitter, ops_of, placeholder, size

F32, I32 = DType.float32, DType.int32


def add_case(outer, *emit_branches):
    """Returns the builder, and the results and the node of a Case whose branches defer failures."""
    builder, branches = FunctionalBuilder(outer), []
    for emit in emit_branches:
        scope = builder.new_scope(defers_failures=True)
        branches.append(DeviceRegion(scope, [emit(outer.on(0, scope))]))
    return builder, *builder.add_case(0, outer.ints(0), branches)


def add_while(outer, initial, limit, emit_body):
    """The same for a loop that carries one tensor while it is below a limit."""
    builder = FunctionalBuilder(outer)
    tested = argument(initial.dtype, 0, builder.new_scope())
    continues = outer.on(0, tested.node.scope).op("Less", tested, limit)
    carried = argument(initial.dtype, 0, builder.new_scope(defers_failures=True))
    result = emit_body(outer.on(0, carried.node.scope), carried)
    condition = DeviceRegion(tested.node.scope, [continues], args=[tested])
    body = DeviceRegion(carried.node.scope, [result], args=[carried])
    return builder, *builder.add_while(0, [initial], condition, body)


def checked_copy(inner, ref, message):
    inner.assertion(inner.op("IsFinite", ref), message)
    return inner.op("Identity", ref)


def test_every_branch_takes_all_that_any_branch_captures():
    outer = new_emitter()
    x, y = placeholder(outer), placeholder(outer, DType.int64)
    builder, results, node = add_case(
        outer, lambda inner: inner.op("Neg", x), lambda inner: inner.cast(y, F32)
    )
    assert (node.op, node.inputs[1:], results) == ("StatelessCase", [x, y], [Ref(node, 0)])
    assert (node.attrs["Tin"], node.attrs["Tout"]) == ([F32, DType.int64], [F32])
    first, second = node.bodies
    assert [arg.dtypes for arg in first.args] == [[F32], [DType.int64]]
    assert [arg.dtypes for arg in second.args] == [[F32], [DType.int64]]
    assert first.results[0].node.inputs == [Ref(first.args[0])]
    assert second.results[0].node.inputs == [Ref(second.args[1])]
    assert builder.completion(node) is node


def test_a_constant_is_copied_into_a_function():
    outer = new_emitter()
    two = outer.ints(2)
    _, _, node = add_case(outer, lambda inner: inner.op("Neg", two))
    (body,) = node.bodies
    assert (body.args, ops_of(body.nodes)) == ([], ["Const", "Neg"])
    assert evaluate(Ref(body.nodes[0])) == 2


def test_a_stateful_branch_makes_the_case_stateful():
    outer = new_emitter()
    handle = placeholder(outer, DType.resource)
    _, _, node = add_case(outer, lambda inner: inner.op("ReadVariableOp", handle, dtype=F32))
    assert node.op == "Case"


def test_a_failure_leaves_a_branch_as_a_code_and_is_raised_outside():
    outer = new_emitter()
    x = placeholder(outer)
    builder, results, node = add_case(
        outer,
        lambda inner: checked_copy(inner, checked_copy(inner, x, "first"), "second"),
        lambda inner: inner.op("Neg", x),
    )
    assert (results, node.dtypes) == ([Ref(node, 0)], [F32, I32])
    assert "Assert" not in ops_of(node.walk())
    failing, safe = node.bodies
    selects = [inner for inner in failing.nodes if inner.op == "SelectV2"]
    assert list(map(constant_operands, selects)) == [[NO_FAILURE, 0], [NO_FAILURE, 1]]
    assert failing.results[-1].node.op == "Minimum"
    assert evaluate(safe.results[-1]) == NO_FAILURE

    check = builder.completion(node)
    has_passed, message = (ref.node for ref in check.inputs)
    assert (check.op, has_passed.op, has_passed.inputs[0]) == ("Assert", "Equal", Ref(node, 1))
    assert constant_operands(has_passed) == [NO_FAILURE]
    assert evaluate(message.inputs[0]) == [b"first", b"second"]


def test_a_nested_failure_is_passed_to_the_enclosing_function():
    outer = new_emitter()
    x = placeholder(outer)
    scope = FunctionalBuilder(outer).new_scope(defers_failures=True)
    builder, _, node = add_case(outer.on(0, scope), lambda inner: checked_copy(inner, x, "nested"))
    assert builder.completion(node) is node
    assert scope.failures.messages == {"nested": 0}
    assert scope.failures.codes == {0: [Ref(node, 1)]}


def test_a_loop_carries_its_tensors_then_a_code_then_what_it_captures():
    outer = new_emitter()
    start, limit, step = (placeholder(outer) for _ in range(3))
    builder, results, node = add_while(
        outer, start, limit, lambda inner, value: inner.op("AddV2", value, step)
    )
    assert (node.op, node.attrs["T"]) == ("StatelessWhile", [F32, I32, F32, F32])
    assert (node.inputs[0], evaluate(node.inputs[1])) == (start, NO_FAILURE)
    assert node.inputs[2:] == [limit, step]
    assert results == [Ref(node, 0)]
    condition, body = node.bodies
    assert condition.results[0].node.inputs == [Ref(condition.args[0]), Ref(condition.args[2])]
    assert body.results[0].node.inputs == [Ref(body.args[0]), Ref(body.args[3])]
    assert body.results[1:] == [Ref(arg) for arg in body.args[1:]]
    assert builder.completion(node) is node


def test_a_loop_keeps_the_least_failure_code_of_its_iterations():
    outer = new_emitter()
    start, limit = placeholder(outer), placeholder(outer)
    builder, _, node = add_while(
        outer, start, limit, lambda inner, value: checked_copy(inner, value, "not finite")
    )
    body = node.attrs["body"]
    least = body.results[1].node
    assert (least.op, least.inputs[0]) == ("Minimum", Ref(body.args[1]))
    assert builder.completion(node).inputs[0].node.inputs[0] == Ref(node, 1)


def negate_if_positive(emitter, rows, **options):
    x = placeholder(emitter)
    (result,) = if_positive(
        emitter,
        rows,
        then=lambda inner: [inner.op("Neg", x)],
        otherwise=lambda inner: [inner.op("Exp", x)],
        **options,
    )
    return result.node


def test_a_static_size_needs_no_case():
    assert negate_if_positive(new_emitter(), 3).op == "Neg"
    assert negate_if_positive(new_emitter(), 0).op == "Exp"


def test_a_dynamic_size_chooses_the_branch_through_a_shape():
    node = negate_if_positive(new_emitter(device=3, micro_batches=2), size())
    assert (node.op, node.device, node.micro_batch) == ("StatelessCase", 1, 1)
    assert [ops_of(body.nodes) for body in node.bodies] == [["Exp"], ["Neg"]]
    index = node.inputs[0].node
    marker = index.inputs[0].node
    assert (index.op, marker.op) == ("Size", "Fill")
    assert [evaluate(marker.inputs[0], [rows]) for rows in (0, 1, 9)] == [[0], [1], [1]]
    assert node.for_xla() is node


def test_a_needless_case_is_a_plain_call_in_compiled_code():
    node = negate_if_positive(new_emitter(), size(), is_needless_in_xla=True)
    call = node.for_xla()
    assert (call.op, call.inputs) == ("PartitionedCall", node.inputs[1:])
    assert [ops_of(body.nodes) for body in call.bodies] == [["Neg"]]
