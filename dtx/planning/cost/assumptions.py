"""Finding the loops, tensors and branches that the spec's `assume` speaks of."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from dtx.analysis.analysis import Analysis
from dtx.analysis.derivation import Derivation
from dtx.errors import InputError
from dtx.ir import Function, Node, Value, dims
from dtx.spec import Amount, Assumption, Runs, Spec, match
from dtx.text import counted, shape_text

Thing: TypeAlias = Node | Value
_FORMS: dict[str, type | tuple[type, ...]] = {
    "loop, list or integer": (int, float),
    "tensor": tuple,
    "branch": Runs,
}


@dataclass
class Assumed:
    iterations: dict[Node, float] = field(default_factory=dict)
    extents: dict[Value, tuple[int | None, ...]] = field(
        default_factory=dict
    )  # a shape, or else an amount
    elements: dict[Value, tuple[int | None, ...]] = field(
        default_factory=dict
    )  # of integers that decide sizes
    runs: dict[Node, list[int]] = field(default_factory=dict)  # of each side of a branch
    unused: list[Assumption] = field(
        default_factory=list
    )  # all that these match follows from the graph


def in_signature(function: str, name: str) -> str:
    """The name that tells a node from its namesakes in other signatures."""
    return f"{function}/{name}"


def resolve_assumptions(analysis: Analysis, spec: Spec, faults: list[str]) -> Assumed:
    """An entry's form says what it is for, so a glob need not tell a loop from the tensors inside it."""
    assumed, used = Assumed(), set[Assumption]()
    for kind, form in _FORMS.items():
        if not (entries := [entry for entry in spec.assume if isinstance(entry.value, form)]):
            continue
        homes = {
            thing: each for each in analysis.derivations for thing in _things(analysis, each, form)
        }
        names = {
            thing: [thing.name, in_signature(each.name, thing.name)]
            for thing, each in homes.items()
        }
        for thing, entry in match(entries, names, kind, spec, faults).items():
            try:
                used |= (
                    {entry}
                    if _take(assumed, analysis.derivations[homes[thing]], thing, entry.value)
                    else set()
                )
            except InputError as error:
                faults.append(f"{spec.where(entry.line)}: {error}")
    assumed.unused = [entry for entry in spec.assume if entry not in used]
    return assumed


def _things(analysis: Analysis, function: Function, form: object) -> Iterator[Thing]:
    derivation, nodes = analysis.derivations[function], list(function.graph.walk())
    if form is Runs:
        yield from (node for node in nodes if node.regions and not node.is_loop)
    elif form is tuple:
        yield from (value for node in nodes for value in node.outputs)
        yield from (*analysis.folded[function], *derivation.tensors, *derivation.unknowns.values())
    else:
        yield from derivation.loops
        lists = [value for value in derivation.tensors if value in derivation.amounts]
        scalars = [value for value in derivation.unknowns.values() if value.shape == ()]
        taken = {
            loop.name for loop in derivation.loops
        }  # The first result of a loop bears the loop's name.
        yield from (value for value in (*lists, *scalars) if value.name not in taken)


def _take(assumed: Assumed, derivation: Derivation, thing: Thing, amount: Amount) -> bool:
    """Whether it settles anything."""
    if isinstance(amount, Runs):
        assert isinstance(thing, Node)
        sides, stated = list(map(thing.region_name, range(len(thing.regions)))), dict(amount.sides)
        if not stated or stated.keys() - sides:
            raise InputError(f"say how often {thing.name} takes its sides {', '.join(sides)}")
        assumed.runs[thing] = [stated.get(side, 0) for side in sides]
        return True
    numbers = amount if isinstance(amount, tuple) else (round(amount),)
    if isinstance(thing, Value) and any(
        s.kind == "element" and v is thing for s, v in derivation.unknowns.items()
    ):
        if len(numbers) != (count := dims.evaluate(dims.product(thing.dims), {})):
            raise InputError(f"{thing.name} holds {counted(count, 'integer')}: give each, or null")
        assumed.elements[thing] = numbers
        return True
    if any(
        number is not None and number < 0
        for number in (amount if isinstance(amount, tuple) else [amount])
    ):
        raise InputError(
            f"what is given for {thing.name} must not be negative; null leaves a size open"
        )
    if isinstance(thing, Node):
        turns = derivation.loops[thing]
        assert not isinstance(amount, tuple)
        if not (turns.is_exact and dims.from_inputs([turns.most or 0])):
            assumed.iterations[thing] = amount
        return thing in assumed.iterations
    if thing not in derivation.tensors or isinstance(amount, tuple) == (
        thing in derivation.amounts
    ):
        return False
    pairs = zip(numbers, dims.static(thing.dims), strict=False)
    if isinstance(amount, tuple) and (
        len(amount) != thing.rank or any(None not in p and p[0] != p[1] for p in pairs)
    ):
        raise InputError(
            f"the sizes given for {thing.name} do not fit its shape {shape_text(thing.static_shape)}"
        )
    assumed.extents[thing] = numbers
    return True
