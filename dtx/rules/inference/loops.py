"""Reads a while loop's condition, and finds its counters (induction variables)."""

from collections.abc import Callable, Container, Iterator

from dtx.ir import INDICES, Dim, Graph, Node, Value
from dtx.ir.traversal import source
from dtx.rules.helpers.operands import is_number, made_by


def _conjuncts(test: Value) -> Iterator[Value]:
    """The conditions that `test` joins with LogicalAnd, or else `test` itself."""
    if conjunction := made_by(test, "LogicalAnd"):
        for operand in conjunction.inputs:
            yield from _conjuncts(operand)
    else:
        yield source(test)


def margins(test: Value, number: Callable[[Value], Dim | None]) -> Iterator[Dim | None]:
    """For each conjunct of a loop's condition, a size that is above 0 while the conjunct holds.

    For `i < n` that is `n - i`, where `number` gives the size that a tensor holds. It is None for a
    conjunct that does not compare two such sizes. Conjuncts that always hold are left out.
    """
    for conjunct in _conjuncts(test):
        if conjunct.is_known and conjunct.constant is not None and conjunct.constant.all():
            continue
        comparison = made_by(conjunct, "Less", "LessEqual", "Greater", "GreaterEqual")
        if comparison and conjunct.shape == ():
            yield _margin(comparison, number)
        else:
            yield None


def _margin(comparison: Node, number: Callable[[Value], Dim | None]) -> Dim | None:
    smaller, larger = comparison.inputs
    if comparison.op.startswith("Greater"):
        smaller, larger = larger, smaller
    low, high = number(smaller), number(larger)
    if low is None or high is None:
        return None
    return high - low + 1 if comparison.op.endswith("Equal") else high - low


def bounding_tests(test: Value, counters: Container[Value], iterations: Dim) -> list[Node]:
    """The Less ops of a condition that asks only whether counters are below `iterations`.

    The list is empty if the condition asks anything else.
    """
    tests = []
    for conjunct in _conjuncts(test):
        less = made_by(conjunct, "Less")
        if less is None:
            return []
        counter, bound = less.inputs
        if source(counter) not in counters or not is_number(bound, iterations):
            return []
        tests.append(less)
    return tests


def with_offset(number: Value) -> tuple[Value | None, int]:
    """An integer as a base plus a constant: `i + 3 - 1` is (i, 2), and `5` is (None, 5)."""
    offset = 0
    while (constant := _constant_integer(number)) is None:
        node = made_by(number, "Add", "AddV2", "Sub")
        if node is None:
            return source(number), offset
        left, right = node.inputs
        left_term, right_term = _constant_integer(left), _constant_integer(right)
        if right_term is not None:
            number = left
            offset += -right_term if node.op == "Sub" else right_term
        elif left_term is not None and node.op != "Sub":
            number = right
            offset += left_term
        else:
            return source(number), offset
    return None, offset + constant


def _constant_integer(value: Value) -> int | None:
    array = source(value).constant
    if value.dtype not in INDICES or array is None or array.size != 1:
        return None
    item = array.item()
    return item if isinstance(item, int) else None


def step_of(body: Graph, position: int) -> int:
    """What each iteration adds to one of a loop's variables, or 0 if that is not a constant."""
    base, step = with_offset(body.results[position])
    return step if base is body.args[position] else 0


def is_counted(loop: Node) -> bool:
    """Whether a counter that rises to a fixed bound ends the loop, whatever else it computes."""
    condition, body = loop.regions
    may_change = set(condition.args)
    for region in loop.regions:
        for node in region.walk():
            if not node.is_constant:
                may_change.update(node.outputs)
    for conjunct in _conjuncts(condition.results[0]):
        test = made_by(conjunct, "Less", "LessEqual")
        if test is None:
            continue
        counter, bound = map(source, test.inputs)
        rises = counter in condition.args and step_of(body, condition.args.index(counter)) > 0
        if rises and bound not in may_change:
            return True
    return False
