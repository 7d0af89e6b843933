"""Reading the condition of a loop."""

from collections.abc import Callable, Iterator

from dtx.ir import INDICES, Dim, Graph, Node, Value
from dtx.ir.passes import source
from dtx.rules.operands import made_by

# The operand that must be the smaller, and whether it may be equal.
_COMPARISONS = {"Less": (0, False), "LessEqual": (0, True), "Greater": (1, False), "GreaterEqual": (1, True)}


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


def step_of(body: Graph, at: int) -> int:
    """By how much each turn raises this one of a loop's variables; 0 unless it adds a fixed integer."""
    advance = made_by(body.results[at], "Add", "AddV2")
    if advance is None or source(advance.inputs[0]) is not body.args[at] or advance.inputs[1].dtype not in INDICES:
        return 0
    step = advance.inputs[1].constant
    return step.item() if step is not None and step.size == 1 and isinstance(step.item(), int) else 0


def is_counted(loop: Node) -> bool:
    """Whether a counter ends it, whatever else its body computes."""
    inner = {
        value for region in loop.regions for node in region.walk() if not node.is_constant for value in node.outputs
    }
    condition, body = loop.regions
    inner.update(condition.args)
    tests = (made_by(part, "Less", "LessEqual") for part in conjuncts(condition.results[0]))
    return any(
        counter in condition.args and step_of(body, condition.args.index(counter)) > 0 and bound not in inner
        for counter, bound in (map(source, test.inputs) for test in tests if test)
    )
