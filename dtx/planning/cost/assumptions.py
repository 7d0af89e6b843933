"""Resolves the spec's `assume` section, which gives numbers that only the cost estimates use.

An entry gives a loop's iterations, how often a branch takes each side, the shape of a tensor that
depends on data, the length of a list, the value of an integer tensor that decides a size, or the
entries of a lookup table.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from dtx.analysis.analysis import Analysis
from dtx.analysis.derivation import SizeFormulas
from dtx.errors import Fault, InputError
from dtx.ir import Function, Model, Node, Table, Value, dims
from dtx.ir.dims import are_compatible
from dtx.spec import Amount, Assumption, BranchCounts, Spec, match
from dtx.text import counted, shape_text

Target: TypeAlias = Node | Value  # what an entry is about: a loop, a branch or a tensor
Numbers: TypeAlias = tuple[int | None, ...]  # None leaves a number open


@dataclass
class Assumed:
    """The entries of `assume`, by the loops, branches and tensors that they match."""

    iterations: dict[Node, float] = field(default_factory=dict)  # of each loop
    runs: dict[Node, list[int]] = field(default_factory=dict)  # of each side of a branch
    # A tensor's shape. For a list or a tensor of unknown rank, its number of items or elements.
    extents: dict[Value, Numbers] = field(default_factory=dict)
    # The elements of an integer tensor that decides a size.
    elements: dict[Value, Numbers] = field(default_factory=dict)
    table_entries: dict[Table, int] = field(default_factory=dict)
    # The entries that change nothing, because all that they match follows from the graph.
    unused: list[Assumption] = field(default_factory=list)
    at_most: "Assumed | None" = None  # the entries of `assume_at_most`, if there are any

    def at_peak(self) -> "Assumed | None":
        """The figures for the peak of memory, if they differ. A branch takes its largest side."""
        if not self.at_most and not self.runs:
            return None
        at_most = self.at_most or Assumed()
        return Assumed(
            iterations=self.iterations | at_most.iterations,
            extents=self.extents | at_most.extents,
            elements=self.elements | at_most.elements,
        )


def in_signature(function: str, name: str) -> str:
    """The name that distinguishes a node from those of the same name in other signatures."""
    return f"{function}/{name}"


def _targets_of_number(analysis: Analysis, function: Function) -> list[Target]:
    derivation = analysis.size_formulas[function]
    lists = [value for value in derivation.dynamic_tensors if value in derivation.flat_sizes]
    scalars = [value for value in derivation.unknowns.values() if value.shape == ()]
    # The first result of a loop has the loop's name, and the name is to mean the loop.
    loop_names = {loop.name for loop in derivation.loops}
    tensors = [value for value in (*lists, *scalars) if value.name not in loop_names]
    return [*derivation.loops, *tensors]


def _targets_of_shape(analysis: Analysis, function: Function) -> list[Target]:
    derivation = analysis.size_formulas[function]
    results = [value for node in function.graph.walk() for value in node.outputs]
    folded = analysis.folded[function]
    return [*results, *folded, *derivation.dynamic_tensors, *derivation.unknowns.values()]


def _targets_of_runs(analysis: Analysis, function: Function) -> list[Target]:
    return [node for node in function.graph.walk() if node.regions and not node.is_loop]


class _Form(NamedTuple):
    """One form that an entry's value can have, and what an entry of that form can match."""

    types: type | tuple[type, ...]
    noun: str  # for messages
    find_targets: Callable[[Analysis, Function], list[Target]]


_FORMS = (
    _Form((int, float), "loop, list or integer", _targets_of_number),
    _Form(tuple, "tensor", _targets_of_shape),
    _Form(BranchCounts, "branch", _targets_of_runs),
)


def resolve_assumptions(analysis: Analysis, spec: Spec, faults: list[Fault]) -> Assumed:
    """Matches the entries against the model. Mistakes in them are added to `faults`.

    An entry matches only what its form suits, so a glob need not tell a loop from its tensors.
    """
    assumed = Assumed()
    used = _record_tables(assumed, analysis.model, spec, faults)
    others = [entry for entry in spec.assume if entry not in used]
    for form in _FORMS:
        entries = [entry for entry in others if isinstance(entry.value, form.types)]
        if not entries:
            continue
        function_of = {
            target: function
            for function in analysis.size_formulas
            for target in form.find_targets(analysis, function)
        }
        names = {
            target: [target.name, in_signature(function.name, target.name)]
            for target, function in function_of.items()
        }
        for target, entry in match(entries, names, form.noun, spec, faults).items():
            derivation = analysis.size_formulas[function_of[target]]
            try:
                if _record(assumed, derivation, target, entry.value):
                    used.add(entry)
            except InputError as error:
                faults.append(spec.fault(entry.line, str(error)))
    assumed.unused = [entry for entry in spec.assume if entry not in used]
    if spec.assume_at_most:
        largest = replace(spec, assume=spec.assume_at_most, assume_at_most=())
        assumed.at_most = resolve_assumptions(analysis, largest, faults)
        if assumed.at_most.runs or assumed.at_most.table_entries:
            cause = "give branches and lookup tables under `assume`, and not under `assume_at_most`"
            faults.append(spec.fault(spec.assume_at_most[0].line, cause))
        assumed.unused += assumed.at_most.unused
    return assumed


def _record_tables(
    assumed: Assumed, model: Model, spec: Spec, faults: list[Fault]
) -> set[Assumption]:
    """Records and returns the entries that give a number for a table's name. No glob does."""
    tables = {name: table for table in model.tables for name in table.names}
    used = set()
    for entry in spec.assume:
        if entry.key in tables and isinstance(entry.value, (int, float)):
            if entry.value < 0:
                faults.append(
                    spec.fault(entry.line, f"{entry.key} cannot have fewer than 0 entries")
                )
            assumed.table_entries[tables[entry.key]] = round(entry.value)
            used.add(entry)
    return used


def _record(assumed: Assumed, derivation: SizeFormulas, target: Target, amount: Amount) -> bool:
    """Adds one match to `assumed`. Returns False if the graph already decides the number."""
    if isinstance(amount, BranchCounts):
        assert isinstance(target, Node)
        assumed.runs[target] = _side_counts(target, amount)
        return True
    if isinstance(target, Node):
        assert not isinstance(amount, tuple)  # A shape matches only tensors.
        return _record_iterations(assumed, derivation, target, amount)
    return _record_tensor(assumed, derivation, target, amount)


def _side_counts(branch: Node, runs: BranchCounts) -> list[int]:
    sides = [branch.region_name(side) for side in range(len(branch.regions))]
    given = dict(runs.sides)
    if not given or any(side not in sides for side in given):
        raise InputError(f"say how often {branch.name} takes its sides {', '.join(sides)}")
    return [given.get(side, 0) for side in sides]


def _record_iterations(
    assumed: Assumed, derivation: SizeFormulas, loop: Node, count: float
) -> bool:
    _check_not_negative(loop, [count])
    trips = derivation.loops[loop]
    if trips.is_exact and dims.from_inputs([trips.bound or 0]):
        return False
    assumed.iterations[loop] = count
    return True


def _record_tensor(
    assumed: Assumed, derivation: SizeFormulas, tensor: Value, amount: float | Numbers
) -> bool:
    is_shape = isinstance(amount, tuple)
    numbers = amount if isinstance(amount, tuple) else (round(amount),)
    elements_decide_sizes = any(
        symbol.kind == "element" and value is tensor
        for symbol, value in derivation.unknowns.items()
    )
    if elements_decide_sizes:
        count = dims.evaluate(dims.product(tensor.dims), {})
        if len(numbers) != count:
            raise InputError(f"{tensor.name} holds {counted(count, 'integer')}: give each, or null")
        assumed.elements[tensor] = numbers
        return True

    _check_not_negative(tensor, amount if isinstance(amount, tuple) else [amount])
    # A list, or a tensor of unknown rank, takes a single number. Any other takes a shape.
    takes_shape = tensor not in derivation.flat_sizes
    if tensor not in derivation.dynamic_tensors or is_shape != takes_shape:
        return False
    if is_shape and not are_compatible(numbers, dims.static(tensor.dims)):
        shape = shape_text(tensor.static_shape)
        raise InputError(f"the sizes given for {tensor.name} do not fit its shape {shape}")
    assumed.extents[tensor] = numbers
    return True


def _check_not_negative(target: Target, numbers: Iterable[float | None]) -> None:
    if any(number is not None and number < 0 for number in numbers):
        raise InputError(
            f"what is given for {target.name} must not be negative; null leaves a size open"
        )
