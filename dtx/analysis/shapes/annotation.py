"""Infers a function's shapes, assuming as little about dynamic sizes as a good plan allows.

Two dynamic sizes that meet in a broadcast are usually equal, but one of them may be 1. Allowing for
that hides their equality from later ops, such as a `Reshape`, which then cannot be split. Assuming
equality refuses some calls that the original model accepts, with a message that names the way out.
So `annotate` picks the weakest assumptions under which as much can be split as if all such sizes
were equal.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dtx.analysis.shapes.dominant_sizes import DominantSizes
from dtx.analysis.shapes.inference import Annotations, InferencePass
from dtx.analysis.shapes.unification import Assume, Equality
from dtx.errors import ModelError
from dtx.ir import Dim, DType, Function, Graph, PartialShape, Requirement, Value, dims
from dtx.ir.dims import Symbol
from dtx.rules.factors import Factors
from dtx.rules.ops.lists import ListShapes


@dataclass
class _Substitution:
    """Replaces input sizes by the other sizes that some op needs them to equal."""

    replacements: dict[Symbol, Dim] = field(default_factory=dict)
    requirements: list[Requirement] = field(default_factory=list)  # the checks that justify them

    def apply(self, size: Dim) -> Dim:
        def replacement(symbol: Symbol) -> Dim:
            if symbol in self.replacements:
                return self.apply(self.replacements[symbol])
            return symbol.dim

        return dims.substitute(size, replacement)

    def merge(self, first: Dim, second: Dim) -> bool:
        """Replace one size by the other, if either is a symbol. Returns whether that is new."""
        first = self.apply(first)
        second = self.apply(second)
        for kept, replaced in ((first, second), (second, first)):
            symbol = dims.as_symbol(replaced)
            if symbol and symbol not in dims.symbols([kept]):
                self.replacements[symbol] = kept
                return True
        return False

    def add_equalities(self, equalities: list[Equality]) -> bool:
        """Merge the sizes of each equality. Returns whether any of them is new."""
        has_changed = False
        for first, second, requirement in equalities:
            if self.merge(first, second):
                self.requirements.append(requirement)
                has_changed = True
        return has_changed


class _Outcome(NamedTuple):
    annotations: Annotations
    usual: _Substitution  # all the sizes that are usually equal
    applied: _Substitution  # those of them that the annotations treat as equal


def annotate(function: Function, inputs: Mapping[Value, PartialShape]) -> Annotations:
    """Give every tensor its shape, from the shapes of the inputs.

    This also sets the function's `requirements`, which each call must check, and its `usual_sizes`.
    """
    outcome = _infer_with_weakest_assumptions(function, inputs)
    usual = _Substitution(dict(outcome.usual.replacements))
    for first, second in outcome.annotations.usually_equal:
        usual.merge(first, second)
    function.usual_sizes = {
        symbol: outcome.applied.apply(usual.apply(symbol.dim)) for symbol in usual.replacements
    }
    return outcome.annotations


def _infer_with_weakest_assumptions(
    function: Function, inputs: Mapping[Value, PartialShape]
) -> _Outcome:
    """Infer shapes under the strongest assumptions, and then look for weaker ones that do as well.

    The first run is the only one if it assumed nothing. Otherwise it sets the target for up to
    three attempts with weaker assumptions. Each run overwrites the shapes in the graph, so the
    chosen run must come last: if no attempt reaches the target, the first run is repeated.
    """
    usual = _Substitution()
    try:
        strongest = _infer_to_fixed_point(function, inputs, usual, Assume.ALL_EQUAL)
    except ModelError:  # The fault may lie in the assumptions, and not in the model.
        required = _Substitution()
        annotations = _infer_to_fixed_point(function, inputs, required, Assume.NOTHING)
        return _Outcome(annotations, usual=required, applied=required)
    if not strongest.has_assumed and not any(check.is_assumed for check in usual.requirements):
        return _Outcome(strongest, usual, applied=usual)

    target = _count_obstacles(function.graph, strongest)
    attempts = [(_Substitution(), Assume.NOTHING), (_Substitution(), Assume.AS_NEEDED)]
    if usual.replacements:
        attempts.append((usual, Assume.NOTHING))
    wanted = DominantSizes()
    for substitution, assume in attempts:
        dominant_sizes = wanted if assume == Assume.AS_NEEDED else None
        annotations = _infer_to_fixed_point(function, inputs, substitution, assume, dominant_sizes)
        if _count_obstacles(function.graph, annotations) <= target:
            return _Outcome(annotations, usual, applied=substitution)
        wanted.add(annotations.wanted_dominances)  # This saves the next attempt a pass.
    annotations = _infer_to_fixed_point(function, inputs, usual, Assume.ALL_EQUAL)
    return _Outcome(annotations, usual, applied=usual)


def _infer_to_fixed_point(
    function: Function,
    inputs: Mapping[Value, PartialShape],
    substitution: _Substitution,
    assume: Assume,
    dominant_sizes: DominantSizes | None = None,
) -> Annotations:
    """Repeat inference until a pass learns nothing. It adds to `substitution` on the way.

    A pass can learn a dominant size, that two sizes are equal, or the shape of a list's items.
    """
    if dominant_sizes is None:
        dominant_sizes = DominantSizes()
    lists = ListShapes()
    while True:
        _set_input_shapes(inputs, substitution)
        dominant_sizes.substitute(substitution.apply)
        inference = InferencePass(lists, assume, dominant_sizes)
        inference.visit(function.graph)

        has_new_sizes = False
        if assume == Assume.AS_NEEDED:
            has_new_sizes = dominant_sizes.add(inference.annotations.wanted_dominances)
        # Dominant sizes come first. After a Reshape that lacked one, the equalities are between
        # sizes that mean nothing in the next pass.
        if not has_new_sizes:
            has_new_sizes = substitution.add_equalities(inference.equalities)

        if has_new_sizes:
            lists = ListShapes()
        elif not lists.end_pass():
            checks = [*substitution.requirements, *inference.host_requirements]
            function.requirements = _without_duplicates(checks)
            return inference.annotations


def _set_input_shapes(inputs: Mapping[Value, PartialShape], substitution: _Substitution) -> None:
    for value, shape in inputs.items():
        if shape is None or value.dtype == DType.variant:
            value.shape = None
            continue
        sizes = (
            Symbol(value, dim, "input").dim if size is None else size
            for dim, size in enumerate(shape)
        )
        value.shape = tuple(map(substitution.apply, sizes))


def _without_duplicates(checks: list[Requirement]) -> list[Requirement]:
    """One check for each slack. It has the text of the first, and the position of the last."""
    by_slack = {check.slack: check for check in reversed(checks)}
    return list(reversed(by_slack.values()))


def _count_obstacles(graph: Graph, annotations: Annotations) -> int:
    """A score for how much keeps the graph from being split or folded, with its current shapes."""
    count = 0
    for node in graph.walk():
        count += sum(map(_obstacles_in_tensor, node.outputs))
        if node in annotations.fallbacks:
            count += 1
        if factors := annotations.factors.get(node):
            count += _obstacles_in_op(factors)
    return count


def _obstacles_in_tensor(value: Value) -> int:
    """One if it is not folded, and one for an unknown rank or for each size read at run time."""
    count = 0 if value.is_known else 1
    if value.shape is None:
        return count + 1
    return count + sum(1 for size in value.dims if not dims.from_inputs([size]))


def _obstacles_in_op(factors: Factors) -> int:
    """One for each label that must stay unsplit, and one if a product must stay contiguous."""
    count = sum(1 for label in factors.unsplit if factors.sizes.get(label) != 1)
    # Contiguous blocks of a size that is a product cannot follow the splits of its factors.
    for label in factors.contiguous:
        for size in dims.broadcast_sizes(factors.sizes.get(label, 1)):
            if any(len(atoms) > 1 for atoms, _ in dims.terms(size)):
                return count + 1
    return count
