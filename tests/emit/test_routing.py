"""Branches across devices, built from Switch and Merge."""

import pytest

from dtx.emit import Ref
from dtx.emit.routing import branch_scope, merge
from dtx.ir import DType
from tests.emit.building import new_emitter, placeholder


def predicates_of(outer):
    return {device: placeholder(outer.on(device), DType.bool) for device in (0, 1)}


@pytest.mark.parametrize("side", [0, 1])
def test_a_tensor_enters_a_branch_through_one_switch(side):
    outer = new_emitter()
    x, predicates = placeholder(outer), predicates_of(outer)
    inner = outer.on(0, branch_scope(outer, predicates, side))
    left, right = inner.op("AddV2", x, x).node.inputs
    assert left == right == Ref(left.node, side)
    assert (left.node.op, left.node.inputs) == ("Switch", [x, predicates[0]])
    assert left.node.scope is inner.scope


def test_a_constant_waits_for_the_pivot_of_its_own_device():
    outer = new_emitter()
    predicates = predicates_of(outer)
    scope = branch_scope(outer, predicates, 1)
    inner = outer.on(1, scope)
    constant = inner.constant(2, DType.int32)
    (pivot,) = constant.node.controls
    assert pivot is scope.pivots[1]
    ((switch, side),) = pivot.inputs
    assert (pivot.device, side, switch.inputs) == (1, 1, [predicates[1], predicates[1]])
    assert inner.op("Neg", constant).node.controls == []


def test_a_remote_tensor_is_received_before_it_is_switched():
    outer = new_emitter()
    x, predicates = placeholder(outer), predicates_of(outer)
    switch = outer.on(1, branch_scope(outer, predicates, 1)).capture(x).node
    copy, predicate = switch.inputs
    assert (switch.device, predicate) == (1, predicates[1])
    assert (copy.node.op, copy.device, copy.node.inputs) == ("Identity", 1, [x])
    assert copy.node.scope is outer.scope


def test_nested_branches_each_add_a_switch():
    outer = new_emitter()
    x, first, second = placeholder(outer), predicates_of(outer), predicates_of(outer)
    middle = outer.on(0, branch_scope(outer, first, 0))
    inner = middle.on(0, branch_scope(middle, second, 1))
    inner_switch, inner_side = inner.capture(x)
    outer_switch, outer_side = inner_switch.inputs[0]
    assert (outer_side, inner_side) == (0, 1)
    assert outer_switch.inputs == [x, first[0]]


def test_merge_takes_one_tensor_from_each_branch():
    outer = new_emitter()
    x, predicates = placeholder(outer), predicates_of(outer)
    scopes = [branch_scope(outer, predicates, side) for side in (1, 0)]
    negated = outer.on(0, scopes[0]).op("Neg", x)
    node = merge(outer, [negated, x], scopes).node
    assert (node.op, node.attrs) == ("Merge", {"T": DType.float32, "N": 2})
    assert (node.scope, node.controls) == (outer.scope, [])
    assert node.inputs[0] == negated
    switch, side = node.inputs[1]
    assert (switch.inputs, side) == ([x, predicates[0]], 0)


def test_a_tensor_cannot_leave_a_branch_without_a_merge():
    outer = new_emitter()
    inner = outer.on(0, branch_scope(outer, predicates_of(outer), 1))
    with pytest.raises(AssertionError, match="used outside its loop or branch"):
        outer.op("Neg", inner.constant(1, DType.int32))
