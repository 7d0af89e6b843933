"""How to split each matrix for tensor parallelism: the search's program, with a narrower question.

Only traffic counts, and only in plans that need no pin but the weights'. A matrix stays whole if splitting it costs far
more, for each byte that it saves, than splitting does on average.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dtx.analysis.analysis import Analysis
from dtx.ir import DType, Node, Value, Weight, dims, traversal
from dtx.planning.cost.timing import Rates
from dtx.planning.resolve.resolved_spec import ResolvedSpec, resolve_spec
from dtx.report.inefficiencies import LARGE_WEIGHT
from dtx.rules import Trait, has
from dtx.rules.traits import original
from dtx.search.ilp.candidates import Candidates
from dtx.search.ilp.formulation import Formulation
from dtx.search.ilp.pricing import Pricer
from dtx.search.ilp.problem import Budget, Choices, Table, Term
from dtx.search.ilp.repeats import representatives
from dtx.search.ilp.solver import Solver
from dtx.search.searching import TIME_LIMIT
from dtx.sharding import CostModel, Layout, Mesh, Sharding
from dtx.spec import Pin, Spec

_FAR_MORE = (2, 3, 5, 8, 16, 32)  # each is tried in turn, until little enough stays whole
_LITTLE = 0.05  # of the bytes that splitting could save
_GATHER_FACTOR = 2.5  # an all-reduce moves twice what a gather does


def is_matrix(weight: Weight) -> bool:
    return sum(size != 1 for size in weight.handle.dims) > 1


def split_matrices(analysis: Analysis, given: Spec, axis: str, size: int) -> dict[Weight, Layout]:
    """Those that are worth splitting over this axis. `given` holds the sizes to price."""
    model = analysis.model
    if size == 1 or not (matrices := list(filter(is_matrix, model.weights))):
        return {}
    whole = (
        Pin(key, Layout(rest=0), 0)
        for key in dict.fromkeys(keys[0] for keys in model.input_names.values())
    )
    resolved = _at_large_batch(
        analysis, replace(given, mesh=Mesh({axis: size}), inputs=tuple(whole))
    )
    formulation = Formulation(
        resolved, Candidates(resolved), _PlainMoves(resolved, matrices), Budget()
    )
    held = {
        each: term
        for each, term in zip(model.weights, formulation.problem.weights, strict=True)
        if is_matrix(each)
    }
    choices = _choose(formulation, held)
    return {} if choices is None else _layouts(formulation, matrices, choices)


def split_tables(analysis: Analysis, given: Spec, inputs: Iterable[Pin]) -> dict[Weight, Layout]:
    """The tables to split, by rows or by columns, over a mesh's only axis, which splits the batch too.

    Time decides, but no table stays whole that is large enough for a warning.
    """
    model = analysis.model
    looked_up = _tables(model.nodes)
    tables = [
        each
        for each in model.weights
        if is_matrix(each) and any(_is_like(each, t) for t in looked_up)
    ]
    if not tables or given.mesh is None or given.mesh.devices == 1:
        return {}
    others = (Pin(each.name, Layout(rest=0), 0) for each in model.weights if each not in tables)
    resolved = _at_large_batch(
        analysis, replace(given, inputs=tuple(inputs), variables=tuple(others))
    )
    formulation = Formulation(
        resolved, Candidates(resolved), _WeightsStay(Rates(), tables), Budget()
    )
    problem, rules = formulation.problem, []
    for weight, term in zip(model.weights, problem.weights, strict=True):
        if weight in tables and term.table.min() < term.table.max() >= LARGE_WEIGHT:
            rules.append(
                Term(term.decisions, np.where(term.table == term.table.max(), np.inf, 0.0))
            )
    alike = representatives(problem, merge_layers=not formulation.is_small)
    found = Solver(replace(problem, seconds=[*problem.seconds, *rules]), alike).fastest(
        Budget(), time.monotonic() + TIME_LIMIT
    )
    return _layouts(formulation, tables, found.choices) if found else {}


def _tables(nodes: Iterable[Node]) -> set[Value]:
    picked = (original(node.inputs[0]) for node in nodes if has(node, Trait.PICKS))
    return {value for value in picked if value.dtype == DType.resource}


def _is_like(weight: Weight, table: Value) -> bool:
    """An optimizer's slots have their table's shape."""
    return weight.handle.dims == table.dims


def _at_large_batch(analysis: Analysis, spec: Spec) -> ResolvedSpec:
    """At the sizes by which the planner settles conflicts, so that a small sample does not hide the traffic."""
    resolved = resolve_spec(analysis, spec)
    parts = [
        replace(part, cost_model=part.decision_model)
        for part in resolved.functions[: len(analysis.model.functions)]
    ]
    return replace(resolved, functions=parts)


def _layouts(
    formulation: Formulation, weights: Iterable[Weight], choices: Choices
) -> dict[Weight, Layout]:
    options = {weight: formulation.boundary[weight.handle] for weight in weights}
    chosen = {weight: layouts[choices[decision]] for weight, (decision, layouts) in options.items()}
    return {
        weight: each.for_shape(dims.static(weight.handle.dims))
        for weight, each in chosen.items()
        if each.axes
    }


def _choose(formulation: Formulation, held: Mapping[Weight, Term]) -> Choices | None:
    """Each byte on a device pays a rent. Tables do not set it, nor the head that scores a table's rows: beside a huge
    one, every layer would stay whole.
    """
    problem, deadline = (
        replace(formulation.problem, weights=list(held.values())),
        time.monotonic() + TIME_LIMIT,
    )
    alike = representatives(problem, merge_layers=not formulation.is_small)
    if (lightest := Solver(problem, alike).lightest(deadline)) is None:
        return None
    tables = _tables(constraint.node for constraint in formulation.resolved.constraints)
    tables |= {
        weight.handle
        for weight in held
        if any(weight.handle.dims == each.dims[::-1] for each in tables)
    }
    kernels = [
        term for weight, term in held.items() if weight.handle not in tables
    ] or problem.weights

    def saved(choices: Choices) -> NDArray[np.float64]:
        return np.array(
            [
                sum(t.table.max() - t.at(choices) for t in terms)
                for terms in (kernels, problem.weights)
            ]
        )

    most = saved(lightest.choices)
    for factor in _FAR_MORE if lightest.seconds and most[0] else ():
        rent = factor * lightest.seconds / most[0]
        rents = [
            Term(term.decisions, rent * (term.table - term.table.min())) for term in problem.weights
        ]
        found = Solver(replace(problem, seconds=[*problem.seconds, *rents]), alike).fastest(
            Budget(), deadline
        )
        if found and all(saved(found.choices) >= (1 - _LITTLE) * most):
            return found.choices
    return lightest.choices


class _WeightsStay(Pricer):
    """None of these moves: one that is gathered for every call saves no memory."""

    def __init__(self, rates: Rates, weights: Iterable[Weight]) -> None:
        super().__init__(rates)
        self._handles = {weight.handle for weight in weights}

    def moves(
        self,
        value: Value,
        sources: Sequence[Sharding],
        targets: Sequence[Sharding],
        cost_model: CostModel,
    ) -> Table:
        table = super().moves(value, sources, targets, cost_model)
        return np.where(table > 0, np.inf, 0.0) if original(value) in self._handles else table


class _PlainMoves(_WeightsStay):
    """No matrix moves, and another tensor moves only to be whole again.

    Without pins on tensors, propagation puts a gather off and may then need several. It also carries the slice that a
    product takes of a whole operand back to that one's other users. So both are priced above an all-reduce.
    """

    def __init__(self, resolved: ResolvedSpec, matrices: Iterable[Weight]) -> None:
        super().__init__(Rates(flops=1e30), matrices)
        products = {
            constraint.node
            for constraint in resolved.constraints
            if constraint.factors and constraint.factors.rule.flops is not None
        }
        weighted = (
            node for node in products if not self._handles.isdisjoint(map(original, node.inputs))
        )

        def as_large(value: Value) -> list[Value]:
            operands = (
                value.producer.inputs if value.producer and value.producer not in products else []
            )
            return [
                each for each in operands if dims.product(each.dims) == dims.product(value.dims)
            ]

        self._multiplied = traversal.reachable(
            (value for node in weighted for value in node.inputs), as_large
        )

    def moves(
        self,
        value: Value,
        sources: Sequence[Sharding],
        targets: Sequence[Sharding],
        cost_model: CostModel,
    ) -> Table:
        table = super().moves(value, sources, targets, cost_model)
        if original(value) in self._handles:
            return table
        prices = np.where([not each.is_replicated for each in targets] & (table > 0), np.inf, table)
        if value.producer and value in self._multiplied:
            is_whole = [each.is_replicated and not each.pending for each in sources]
            prices[is_whole] = (
                super().moves(value, targets, [Sharding.replicated(value.rank)], cost_model).T
            )
        prices[[not each.pending for each in sources]] *= _GATHER_FACTOR
        return prices
