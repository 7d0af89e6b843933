"""Chooses which inputs and weights a starter spec splits, and along which dimension.

For weights, it uses the search's integer program with narrower questions. For tensor parallelism
only traffic counts, and only in plans that need no pins but those on weights. A matrix stays
replicated if splitting it costs far more, for each byte that it saves, than splitting does on
average.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from dtx.analysis.analysis import Analysis
from dtx.ir import DType, Function, Node, Value, Weight, dims, traversal
from dtx.machine import ROUND_FIGURES
from dtx.planning.cost.op_kinds import CACHE_LINE_BYTES
from dtx.planning.plan import make_plan
from dtx.planning.resolve.default_split import DefaultSplit
from dtx.planning.resolve.resolved_spec import ResolvedSpec, resolve_spec
from dtx.planning.topology import ONE_PROCESS, Topology
from dtx.report.inefficiencies import LARGE_WEIGHT
from dtx.rules import Trait, has
from dtx.rules.traits import original
from dtx.search.ilp.building import formulate
from dtx.search.ilp.candidates import Candidates
from dtx.search.ilp.formulation import Formulation
from dtx.search.ilp.pricing import Pricer
from dtx.search.ilp.problem import Budget, Choices, Table, Term
from dtx.search.ilp.solver import Solver
from dtx.search.pinning import is_matrix
from dtx.search.searching import TIME_LIMIT
from dtx.sharding import CostModel, Layout, Mesh, Sharding
from dtx.spec import Pin, Spec
from dtx.starter.leftovers import split_further

REPLICATED = Layout(ellipsis=0)

# The penalties to try for a byte that stays on a device, as multiples of the average time that
# saving a byte costs.
_PENALTY_FACTORS = (2, 3, 5, 8, 16, 32)
# Of the bytes that splitting could save, at most this share may stay unsaved.
_MAX_UNSAVED_SHARE = 0.05
# An all-reduce moves twice as much as an all-gather, so this factor makes the gather dearer.
_GATHER_FACTOR = 2.5
# On this machine only transfers take time.
_ONLY_TRANSFERS = Topology(
    machine=replace(
        ROUND_FIGURES.with_overrides(flops=1e30, latency=2.5e-6),
        memory_bandwidth=math.inf,
        op_floor=0,
        compiled_call_floor=0,
    )
)


def split_inputs(analysis: Analysis, given: Spec, axis: str) -> dict[str, int]:
    """The dimension that an axis splits, for the key of each input that is worth splitting.

    It is the one that dtx splits without a spec. A key that signatures share is split only if all
    of them agree on that.
    """
    assert given.mesh is not None
    model = analysis.model
    default = DefaultSplit(model, axis, given.mesh[axis])
    layouts = default.layouts({})
    if any(map(default.has_small_batch, model.functions)):
        # The planner chooses for the first axis of a mesh.
        axis_first = Mesh({axis: default.ways, **given.mesh})
        pins = make_plan(analysis, replace(given, mesh=axis_first, stages=None)).pins
        layouts = {value: pin.layout for value, pin in pins.items() if pin.origin == "default"}

    def split_dim(function: Function, value: Value) -> int | None:
        """An input too short for the axis is split only as part of a small batch of several."""
        if value not in layouts:
            return None
        dim = layouts[value].dim_of(axis)
        size = dims.static(value.dims)[dim]
        fills_axis = size is None or size >= default.ways
        is_small_batch = default.has_small_batch(function) and size != 1
        return dim if fills_axis or is_small_batch else None

    dims_by_key = defaultdict(set)
    for function in model.functions:
        for key, value in function.inputs.items():
            dims_by_key[key].add(split_dim(function, value))
    agreed = {key: choices.pop() for key, choices in dims_by_key.items() if len(choices) == 1}
    return {key: dim for key, dim in agreed.items() if dim is not None}


def split_matrices(analysis: Analysis, given: Spec, axis: str, size: int) -> dict[Weight, Layout]:
    """The matrices worth splitting over an axis, for tensor parallelism, with their layouts.

    `given` holds the input sizes at which to count costs.
    """
    model = analysis.model
    matrices = [weight for weight in model.weights if is_matrix(weight.handle)]
    if size == 1 or not matrices:
        return {}
    input_keys = dict.fromkeys(keys[0] for keys in model.input_names.values())
    spec = replace(given, mesh=Mesh({axis: size}), inputs=_replicating_pins(input_keys))
    resolved = _resolve_at_large_batch(analysis, spec)
    pricer = _TensorParallelPricer(resolved, matrices)
    formulation = formulate(resolved, Candidates(resolved), pricer, Budget())
    formulation.problem.seconds += _against_narrow_lookups(formulation)
    choices = _trade_traffic_for_memory(formulation, _size_terms(formulation, matrices))
    if choices is None:
        return {}
    layouts = _split_layouts(formulation, matrices, choices)
    return split_further(analysis, spec, layouts, matrices)


def split_tables(analysis: Analysis, given: Spec, inputs: Iterable[Pin]) -> dict[Weight, Layout]:
    """The embedding tables to split over a mesh's only axis, which splits the batch too.

    The estimated time decides whether a table is split by rows, by columns or not at all. But a
    table that is large enough to get a warning if replicated is always split.
    """
    model = analysis.model
    # An optimizer's slots have the shape of their table, and count as tables too.
    table_shapes = [handle.dims for handle in _looked_up_handles(model.nodes)]
    tables = [
        weight
        for weight in model.weights
        if is_matrix(weight.handle) and weight.handle.dims in table_shapes
    ]
    if not tables or given.mesh is None or given.mesh.devices == 1:
        return {}
    other_weights = _replicating_pins(
        weight.name for weight in model.weights if weight not in tables
    )
    spec = replace(given, inputs=tuple(inputs), variables=other_weights)
    resolved = _resolve_at_large_batch(analysis, spec)
    pricer = _StationaryWeightsPricer(ONE_PROCESS, tables)
    formulation = formulate(resolved, Candidates(resolved), pricer, Budget())

    prohibitions = []
    for term in _size_terms(formulation, tables).values():
        full_size = term.table.max()
        if full_size >= LARGE_WEIGHT and term.table.min() < full_size:
            ruled_out = np.where(term.table == full_size, np.inf, 0.0)
            prohibitions.append(Term(term.decisions, ruled_out))
    problem = replace(formulation.problem, seconds=[*formulation.problem.seconds, *prohibitions])
    solver = Solver(problem, formulation.representatives())
    solution = solver.fastest(Budget(), time.monotonic() + TIME_LIMIT)
    return _split_layouts(formulation, tables, solution.choices) if solution else {}


def _against_narrow_lookups(formulation: Formulation) -> Iterator[Term]:
    """Rules out cutting a table's rows below a cache line, where only transfers have a price."""
    resolved = formulation.resolved
    cost_model = resolved.functions[0].cost_model
    looked_up = _looked_up_handles(resolved.analysis.model.nodes)
    for weight in resolved.analysis.model.weights:
        if weight.handle not in looked_up:
            continue
        held = formulation.options_of(weight.handle)
        ruled_out = []
        for sharding in held.shardings:
            row = Sharding(sharding.dims[1:])
            elements = int(cost_model.local_elements(weight.handle.dims[1:], row).max())
            ruled_out.append(bool(row.axes) and elements * weight.dtype.size < CACHE_LINE_BYTES)
        yield Term((held.decision,), np.where(ruled_out, np.inf, 0.0))


def _replicating_pins(keys: Iterable[str]) -> tuple[Pin, ...]:
    return tuple(Pin(key, REPLICATED, line=0) for key in keys)


def _looked_up_handles(nodes: Iterable[Node]) -> set[Value]:
    """The handles of the variables in which these ops look up rows."""
    sources = (original(node.inputs[0]) for node in nodes if has(node, Trait.GATHERS))
    return {value for value in sources if value.dtype == DType.resource}


def _resolve_at_large_batch(analysis: Analysis, spec: Spec) -> ResolvedSpec:
    """Resolves a spec for the signatures, at the sizes by which the planner decides conflicts.

    A small sample would hide the traffic of activations.
    """
    resolved = resolve_spec(analysis, spec)
    signatures = resolved.functions[: len(analysis.model.functions)]
    functions = [replace(function, estimate=function.decision_estimate) for function in signatures]
    return replace(resolved, functions=functions)


def _size_terms(formulation: Formulation, weights: Iterable[Weight]) -> dict[Weight, Term]:
    """The Problem's terms for the bytes that these weights take on a device."""
    all_weights = formulation.resolved.analysis.model.weights
    # A last term may follow, for the lookup tables.
    terms = dict(zip(all_weights, formulation.problem.weights, strict=False))
    return {weight: terms[weight] for weight in weights}


def _split_layouts(
    formulation: Formulation, weights: Iterable[Weight], choices: Choices
) -> dict[Weight, Layout]:
    """The chosen layouts of those weights that the choices split."""
    layouts = {}
    for weight in weights:
        layout = formulation.boundary[weight.handle].at(choices)
        if layout.axes:
            layouts[weight] = layout.for_shape(dims.static(weight.handle.dims))
    return layouts


def _trade_traffic_for_memory(
    formulation: Formulation, sizes: Mapping[Weight, Term]
) -> Choices | None:
    """Splits nearly all bytes of the matrices, but leaves out those that are dearest to split.

    Each byte that stays on a device is charged a penalty in seconds, which rises until enough is
    split. If no penalty achieves that, every matrix is split as far as it can be.
    """
    deadline = time.monotonic() + TIME_LIMIT
    problem = replace(formulation.problem, weights=list(sizes.values()))
    representatives = formulation.representatives()
    fully_split = Solver(problem, representatives).least_weights(deadline)
    if fully_split is None:
        return None
    # Tables do not set the penalty: beside a huge one, every layer would stay replicated.
    kernels = _without_tables(formulation, sizes) or problem.weights
    kernel_savings = _saved_bytes(kernels, fully_split.choices)
    total_savings = _saved_bytes(problem.weights, fully_split.choices)
    if not fully_split.seconds or not kernel_savings:
        return fully_split.choices

    def saves_enough(choices: Choices) -> bool:
        share = 1 - _MAX_UNSAVED_SHARE
        return (
            _saved_bytes(kernels, choices) >= share * kernel_savings
            and _saved_bytes(problem.weights, choices) >= share * total_savings
        )

    for factor in _PENALTY_FACTORS:
        seconds_per_byte = factor * fully_split.seconds / kernel_savings
        penalties = [
            Term(term.decisions, seconds_per_byte * (term.table - term.table.min()))
            for term in problem.weights
        ]
        penalized = replace(problem, seconds=[*problem.seconds, *penalties])
        solution = Solver(penalized, representatives).fastest(Budget(), deadline)
        if solution and saves_enough(solution.choices):
            return solution.choices
    return fully_split.choices


def _without_tables(formulation: Formulation, sizes: Mapping[Weight, Term]) -> list[Term]:
    """The sizes of the matrices that are neither a table nor a head that scores its rows."""
    nodes = (constraint.node for constraint in formulation.resolved.constraints)
    tables = _looked_up_handles(nodes)
    head_shapes = [table.dims[::-1] for table in tables]
    return [
        term
        for weight, term in sizes.items()
        if weight.handle not in tables and weight.handle.dims not in head_shapes
    ]


def _saved_bytes(sizes: Iterable[Term], choices: Choices) -> float:
    """How many bytes fewer a device holds than if these weights were replicated."""
    return float(sum(term.table.max() - term.at(choices) for term in sizes))


class _StationaryWeightsPricer(Pricer):
    """Rules out moving some weights, since one that is gathered in every call saves no memory."""

    def __init__(self, topology: Topology, weights: Iterable[Weight]) -> None:
        super().__init__(topology)
        self._handles = {weight.handle for weight in weights}

    def _is_stationary(self, value: Value) -> bool:
        return original(value) in self._handles

    def relayout_seconds(
        self,
        value: Value,
        sources: Sequence[Sharding],
        targets: Sequence[Sharding],
        cost_model: CostModel,
    ) -> Table:
        seconds = super().relayout_seconds(value, sources, targets, cost_model)
        return np.where(seconds > 0, np.inf, 0.0) if self._is_stationary(value) else seconds


class _TensorParallelPricer(_StationaryWeightsPricer):
    """Allows only plans in which no matrix moves, and other tensors move only to be replicated.

    It also steers away from two things that propagation does badly without pins on tensors.
    Propagation postpones a gather, and may then need several. And where a product slices a
    replicated operand, it carries that split back to the operand's other users. So both a gather
    and such a slice are priced above an all-reduce.
    """

    def __init__(self, resolved: ResolvedSpec, matrices: Iterable[Weight]) -> None:
        super().__init__(_ONLY_TRANSFERS, matrices)
        products = {
            constraint.node
            for constraint in resolved.constraints
            if constraint.factors and constraint.factors.rule.flops is not None
        }

        def equally_large_operands(value: Value) -> list[Value]:
            if value.producer is None or value.producer in products:
                return []
            elements = dims.product(value.dims)
            operands = value.producer.inputs
            return [operand for operand in operands if dims.product(operand.dims) == elements]

        with_matrix = (node for node in products if any(map(self._is_stationary, node.inputs)))
        operands = (value for node in with_matrix for value in node.inputs)
        # The tensors that reach a product with a matrix, through ops that keep their size.
        self._multiplied = traversal.reachable(operands, equally_large_operands)

    def relayout_seconds(
        self,
        value: Value,
        sources: Sequence[Sharding],
        targets: Sequence[Sharding],
        cost_model: CostModel,
    ) -> Table:
        seconds = super().relayout_seconds(value, sources, targets, cost_model)
        if self._is_stationary(value):
            return seconds
        is_split_target = np.array([not target.is_replicated for target in targets])
        seconds = np.where(is_split_target & (seconds > 0), np.inf, seconds)
        if value.producer and value in self._multiplied:
            # A slice costs as much as the gather that would undo it.
            replicated = [Sharding.replicated(value.rank)]
            gathers = super().relayout_seconds(value, targets, replicated, cost_model)
            is_sliced = [source.is_replicated and not source.pending for source in sources]
            seconds[is_sliced] = gathers.T
        has_no_reduction = [not source.pending for source in sources]
        # An all-reduce also has two hops, where a gather has one.
        moves_data = seconds[has_no_reduction] > 0
        seconds[has_no_reduction] += moves_data * _ONLY_TRANSFERS.machine.within_process.latency
        seconds[has_no_reduction] *= _GATHER_FACTOR
        return seconds
