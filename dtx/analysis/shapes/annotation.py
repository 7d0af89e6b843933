"""Inferring a function's shapes until they settle, with as few guesses about sizes as a good plan allows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dtx.analysis.shapes.agreement import Guesses
from dtx.analysis.shapes.inference import Annotations, Inference
from dtx.analysis.shapes.leads import Leads
from dtx.errors import ModelError
from dtx.ir import Dim, DType, Function, PartialShape, Requirement, Value, dims
from dtx.ir.dims import Symbol
from dtx.rules.ops.lists import ListShapes


@dataclass
class _Names:
    """Sizes of inputs that are named after others, since an op needs them to be equal."""

    meanings: dict[Symbol, Dim] = field(default_factory=dict)
    reasons: list[Requirement] = field(default_factory=list)

    def of(self, dim: Dim) -> Dim:
        return dims.substitute(
            dim, lambda each: self.of(self.meanings[each]) if each in self.meanings else each.dim
        )

    def merge(self, first: Dim, second: Dim) -> bool:
        """Name one after the other, if either is a symbol. Says whether that is new."""
        for keep, drop in (map(self.of, pair) for pair in ((first, second), (second, first))):
            if (symbol := dims.as_symbol(drop)) and symbol not in dims.symbols([keep]):
                self.meanings[symbol] = keep
                return True
        return False

    def unify(self, first: Dim, second: Dim, reason: Requirement) -> bool:
        is_new = self.merge(first, second)
        self.reasons += [reason] if is_new else []
        return is_new


def annotate(function: Function, inputs: Mapping[Value, PartialShape]) -> Annotations:
    """Infer shapes from those of the inputs, and say what each call must check."""
    annotations, usual, names = _least_guessed(function, inputs)
    usual = _Names(dict(usual.meanings))
    for pair in annotations.usually_equal:
        usual.merge(*pair)
    function.usual_sizes = {symbol: names.of(usual.of(symbol.dim)) for symbol in usual.meanings}
    return annotations


def _least_guessed(
    function: Function, inputs: Mapping[Value, PartialShape]
) -> tuple[Annotations, _Names, _Names]:
    """Also returns the sizes that are usually equal, and those of them that the annotations take to be.

    Two dynamic sizes that meet in a broadcast are mostly equal, but one may be 1. Allowing for that hides from later
    ops, such as a Reshape, that the two are the same. So this takes the weakest guesses under which as many ops can be
    split as if all such sizes were equal. A call that breaks a guess fails with the way out.
    """
    names = _Names()
    try:
        guessed = _settle(function, inputs, names, Guesses.ALL)
    except ModelError:
        names = _Names()
        return _settle(function, inputs, names, Guesses.NONE), names, names
    if not guessed.has_guessed and not any(reason.is_assumed for reason in names.reasons):
        return guessed, names, names
    obstacles, leads = guessed.obstacles(function.graph), Leads()
    attempts = [(_Names(), Guesses.NONE), (_Names(), Guesses.NEEDED)]
    attempts += [(names, Guesses.NONE)] if names.meanings else []
    for given, guesses in attempts:
        found = _settle(
            function, inputs, given, guesses, leads if guesses == Guesses.NEEDED else None
        )
        if found.obstacles(function.graph) <= obstacles:
            return found, names, given
        leads.add(found.wanted_leads)  # This spares the next attempt a pass.
    return _settle(function, inputs, names, Guesses.ALL), names, names


def _settle(
    function: Function,
    inputs: Mapping[Value, PartialShape],
    names: _Names,
    guesses: Guesses,
    leads: Leads | None = None,
) -> Annotations:
    """A pass starts again when it has found a lead or two sizes to be one, or has learned the shape of a list's items.

    Leads come first: what follows a Reshape that lacked one has sizes that mean nothing in the next pass.
    """
    lists, leads = ListShapes(), leads or Leads()
    while True:
        for value, shape in inputs.items():
            sizes = (
                Symbol(value, at, "input").dim if size is None else size
                for at, size in enumerate(shape or ())
            )
            value.shape = (
                None
                if shape is None or value.dtype == DType.variant
                else tuple(map(names.of, sizes))
            )
        leads.rename(names.of)
        inference = Inference(lists, guesses, leads)
        inference.graph(function.graph)
        has_new_leads = guesses == Guesses.NEEDED and leads.add(inference.annotations.wanted_leads)
        if has_new_leads or sum(names.unify(*each) for each in inference.equalities):
            lists = ListShapes()
        elif not lists.take_news():
            distinct = {
                each.slack: each for each in reversed([*names.reasons, *inference.requirements])
            }
            function.requirements = list(distinct.values())[::-1]
            return inference.annotations
