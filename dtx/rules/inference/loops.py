"""Reading the condition and the counters of a loop."""

from collections.abc import Callable, Container, Iterator

from dtx.ir import INDICES, Dim, Graph, Node, Value
from dtx.ir.traversal import source
from dtx.rules.helpers.operands import is_number, made_by

# The operand that must be the smaller, and whether it may be equal.
_COMPARISONS = {
    "Less": (0, False),
    "LessEqual": (0, True),
    "Greater": (1, False),
    "GreaterEqual": (1, True),
}


def conjuncts(test: Value) -> Iterator[Value]:
    """The things that must all hold."""
    if both := made_by(test, "LogicalAnd"):
        for part in both.inputs:
            yield from conjuncts(part)
    else:
        yield source(test)


def margins(test: Value, number: Callable[[Value], Dim | None]) -> Iterator[Dim | None]:
    """For each thing that must hold for a loop to go on, what must be above 0; None if it compares no integers."""
    for part in conjuncts(test):
        if part.is_known and part.constant is not None and part.constant.all():
            continue
        if (node := made_by(part, *_COMPARISONS)) and part.shape == ():
            smaller, may_equal = _COMPARISONS[node.op]
            low, high = number(node.inputs[smaller]), number(node.inputs[1 - smaller])
            yield None if low is None or high is None else high - low + may_equal
        else:
            yield None


def bounding_tests(test: Value, counters: Container[Value], turns: Dim) -> list[Node]:
    """The ops of a condition that only asks whether counters are below `turns`. Of any other condition, none."""
    parts = [made_by(part, "Less") for part in conjuncts(test)]
    found = [
        less
        for less in parts
        if less and source(less.inputs[0]) in counters and is_number(less.inputs[1], turns)
    ]
    return found if len(found) == len(parts) else []


def with_offset(number: Value) -> tuple[Value | None, int]:
    """An integer as another, or None, plus a constant."""
    offset = 0
    while (fixed := _fixed_integer(number)) is None:
        if (node := made_by(number, "Add", "AddV2", "Sub")) is None:
            return source(number), offset
        left, right = node.inputs
        if (term := _fixed_integer(right)) is not None:
            number, offset = left, offset - term if node.op == "Sub" else offset + term
        elif node.op != "Sub" and (term := _fixed_integer(left)) is not None:
            number, offset = right, offset + term
        else:
            return source(number), offset
    return None, offset + fixed


def _fixed_integer(value: Value) -> int | None:
    array = source(value).constant if value.dtype in INDICES else None
    return (
        array.item()
        if array is not None and array.size == 1 and isinstance(array.item(), int)
        else None
    )


def step_of(body: Graph, at: int) -> int:
    """What each turn adds to this one of a loop's variables; 0 unless it is a fixed integer."""
    base, step = with_offset(body.results[at])
    return step if base is body.args[at] else 0


def is_counted(loop: Node) -> bool:
    """Whether a counter ends it, whatever else its body computes."""
    inner = {
        value
        for region in loop.regions
        for node in region.walk()
        if not node.is_constant
        for value in node.outputs
    }
    condition, body = loop.regions
    inner.update(condition.args)
    tests = (made_by(part, "Less", "LessEqual") for part in conjuncts(condition.results[0]))
    return any(
        counter in condition.args
        and step_of(body, condition.args.index(counter)) > 0
        and bound not in inner
        for counter, bound in (map(source, test.inputs) for test in tests if test)
    )
