"""The nodes that an Emitter adds: their names, devices, operands and control edges."""

import numpy as np
import pytest

from dtx.emit import HOST, Ref
from dtx.ir import DType, dims, requirements
from dtx.sharding import IndexRun
from tests.emit.building import constant_operands, evaluate, new_emitter, ops_of, placeholder, size


def test_nodes_are_named_after_their_device_and_op():
    emitter = new_emitter(device=1)
    x = placeholder(emitter)
    first = emitter.op("Neg", x)
    second = emitter.op("Neg", first)
    emitter.on(HOST).op("Neg", second)
    assert [(node.name, node.device) for node in emitter.graph.nodes] == [
        ("device_1/x", 1),
        ("device_1/op/Neg", 1),
        ("device_1/op/Neg_1", 1),
        ("host/op/Neg", HOST),
    ]
    assert second.node.inputs == [first]
    assert second.node.attrs == {"T": DType.float32}
    assert second.name == "device_1/op/Neg_1:0"


def test_a_micro_batch_runs_on_a_real_device():
    emitter = new_emitter(device=5, micro_batches=3)
    x = placeholder(emitter)
    assert (x.device, x.node.micro_batch, x.node.name) == (1, 2, "device_1/x")
    assert emitter.on(0).at_producer_of(x).device == 5


def test_only_a_tensor_of_another_device_is_received():
    emitter = new_emitter()
    x = placeholder(emitter)
    assert emitter.received(x) == x
    copy = emitter.on(1).received(x)
    assert (copy.node.op, copy.device, copy.node.inputs) == ("Identity", 1, [x])


def test_small_constants_are_reused_on_their_device():
    emitter = new_emitter()
    pair = emitter.constant([1, 2], DType.int32)
    assert emitter.constant([1, 2], DType.int32) == pair
    assert emitter.constant([[1, 2]], DType.int32) != pair
    assert emitter.constant([1, 2], DType.uint32) != pair
    assert emitter.on(1).constant([1, 2], DType.int32).device == 1
    large = np.zeros(65)
    assert emitter.constant(large, DType.int32) != emitter.constant(large, DType.int32)


@pytest.mark.parametrize(("value", "dtype"), [(2**31 - 1, DType.int32), (2**31, DType.int64)])
def test_integers_are_int32_where_they_fit(value, dtype):
    ref = new_emitter().ints([0, value])
    assert (ref.dtype, evaluate(ref)) == (dtype, [0, value])


@pytest.mark.parametrize(
    ("expression", "values", "expected"),
    [
        (lambda a, b: 3 * a * b + a - 4, (5, 2), 31),
        (lambda a, b: a // 4, (11, 0), 2),
        (lambda a, b: [dims.minimum(a, b), dims.maximum(a, b), 7], (5, 2), [2, 5, 7]),
        (lambda a, b: a // b, (7, 2), 3),
        (lambda a, b: a // b, (7, 0), 0),
    ],
)
def test_symbolic_sizes_are_computed_at_run_time(expression, values, expected):
    ref = new_emitter().ints(expression(size(0), size(1)), DType.int64)
    assert evaluate(ref, values) == expected


def test_a_size_is_computed_once_and_in_int64():
    emitter, rows = new_emitter(), size()
    ref = emitter.ints(2 * rows)
    assert emitter.ints(2 * rows) == ref
    assert ops_of(emitter.graph.nodes) == ["Placeholder", "Const", "Mul", "Cast"]
    assert ref.node.attrs == {"SrcT": DType.int64, "DstT": DType.int32}
    assert emitter.graph.input_size_nodes == set(emitter.graph.nodes)


def test_a_size_that_depends_on_data_is_not_an_input_size():
    emitter = new_emitter()
    ref = emitter.ints(size(kind="size") + 1, DType.int64)
    assert ref.node in emitter.graph.size_nodes
    assert emitter.graph.input_size_nodes == set()


def test_side_effects_form_a_chain():
    emitter = new_emitter()
    gate = emitter.typed_node("NoOp")
    emitter.after = [gate]
    first = emitter.stateful(emitter.typed_node("NoOp"))
    second = emitter.stateful(emitter.typed_node("NoOp"))
    assert (first.controls, second.controls) == ([gate], [gate, first])
    assert emitter.effects == [first, second]


def test_opposite_shifts_cancel_even_through_a_reshape():
    emitter = new_emitter()
    indices = placeholder(emitter, DType.int64)
    assert emitter.shifted(indices, 0) == indices
    shifted = emitter.shifted(indices, 10)
    assert (shifted.node.op, constant_operands(shifted.node)) == ("AddV2", [10])
    assert emitter.shifted(shifted, -10) == indices
    assert emitter.shifted(shifted, -9).node.inputs[0] == shifted
    restored = emitter.shifted(emitter.op("Reshape", shifted, [-1]), -10)
    assert (restored.node.op, restored.node.inputs[0]) == ("Reshape", indices)


def test_a_contiguous_selection_is_one_slice():
    emitter = new_emitter()
    x = placeholder(emitter)
    assert emitter.select(x, 2, {}) == x
    node = emitter.select(x, 2, {1: IndexRun(2, 3)}).node
    assert (node.op, constant_operands(node)) == ("Slice", [[0, 2], [-1, 3]])


def test_an_empty_selection_starts_at_zero():
    emitter = new_emitter()
    node = emitter.select(placeholder(emitter), 1, {0: IndexRun(99, 0)}).node
    assert constant_operands(node) == [[0], [0]]


def test_a_strided_selection_slices_its_range_first():
    emitter = new_emitter()
    strided = emitter.select(placeholder(emitter), 2, {1: IndexRun(7, 3, -2)}).node
    assert (strided.op, constant_operands(strided)[-1]) == ("StridedSlice", [1, -2])
    assert (strided.attrs["begin_mask"], strided.attrs["end_mask"]) == (0b11, 0b11)
    assert constant_operands(strided.inputs[0].node) == [[0, 3], [-1, 5]]


def test_a_selection_of_high_rank_is_a_split():
    emitter = new_emitter()
    node, slot = emitter.select(placeholder(emitter), 9, {4: IndexRun(2, 3)})
    assert (node.op, slot, constant_operands(node)) == ("SplitV", 1, [[2, 3, -1], 4])


def test_an_empty_fill_is_a_constant():
    emitter = new_emitter()
    assert emitter.fill([0, 3], 1, DType.float32).node.attrs["value"].shape == (0, 3)
    assert constant_operands(emitter.fill([2], 1.5, DType.float32).node) == [[2], 1.5]
    assert constant_operands(emitter.fill([2], 0, DType.string).node) == [[2], b""]


def test_a_checked_tensor_waits_for_its_assertion():
    emitter = new_emitter()
    x = placeholder(emitter)
    node = emitter.checked(x, placeholder(emitter, DType.bool), "bad index").node
    (check,) = node.controls
    assert (node.op, node.inputs) == ("Identity", [x])
    assert (check.op, check.inputs[0].node.op) == ("Assert", "All")
    assert constant_operands(check) == [b"bad index"]


def test_requirements_are_checked_in_order():
    emitter, rows = new_emitter(), size()
    assert emitter.require([]) == []
    (last,) = emitter.require(
        [requirements.not_empty(rows, "the batch"), requirements.at_most(rows, 8, "too many")]
    )
    (first,) = last.controls
    assert evaluate(first.inputs[1]).startswith(b"the batch must not be empty")
    assert evaluate(last.inputs[1]).startswith(b"too many")
    slack, zero = last.inputs[0].node.inputs
    assert (evaluate(slack, [3]), evaluate(zero)) == (5, 0)
    assert [evaluate(shown, [3]) for shown in last.inputs[2:]] == [3, 8]


def test_split_returns_each_result_of_its_node():
    emitter = new_emitter()
    refs = emitter.split(placeholder(emitter), [1, 2, 3], dim=1)
    node = refs[0].node
    assert refs == [Ref(node, 0), Ref(node, 1), Ref(node, 2)]
    assert constant_operands(node) == [[1, 2, 3], 1]
    assert emitter.concat(refs[:1], 1) == refs[0]
    assert emitter.concat(refs, 1).node.attrs["N"] == 3
