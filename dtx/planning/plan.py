"""The Plan: a model's shardings, Programs and costs. Making one reads no weights."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dtx.analysis.analysis import Analysis
from dtx.ir import Function, Model, Table, Value, Weight
from dtx.ir.editing import Users
from dtx.planning.cost.costs import Costs
from dtx.planning.cost.pipeline import Pipeline
from dtx.planning.cost.timing import Rates
from dtx.planning.lookup_groups import group_lookups
from dtx.planning.partition.partitioner import Partitioned
from dtx.planning.programs import ProgramFactory
from dtx.planning.rematerialization import rematerialize
from dtx.planning.resolve.pins import Pinned
from dtx.planning.resolve.placements import Placements
from dtx.planning.resolve.resolved_spec import ResolvedFunction, ResolvedSpec, resolve_spec
from dtx.planning.scheduling import ONE_PROCESS, Topology, schedule
from dtx.planning.shardings import Shardings
from dtx.planning.table_sharing import HeldTable, choose_holders, share_tables
from dtx.planning.tiling.choosing import tile
from dtx.planning.tiling.summary import Tiling
from dtx.sharding import CostModel, Layout, Mesh, PerDevice, Place
from dtx.spec import Assumption, Spec
from dtx.spmd.instrumentation import after_program_pass

_MOST_STAGING_ATTEMPTS = 6


@dataclass(frozen=True)
class FunctionPlan(ResolvedFunction):
    """The plan of one signature, or of the initializer."""

    partitioned: Partitioned
    costs: Costs
    # The variables and tables that it uses and that some call changes. Calls that use these run one
    # at a time, or else devices could apply them in different orders.
    locked: set[Value]
    tiling: Tiling | None  # if any of its inputs has tiles


@dataclass(frozen=True)
class Plan:
    """How a model runs on a mesh. Reports and lowering both start from it."""

    analysis: Analysis
    spec: Spec
    mesh: Mesh  # the real devices, without the micro-batch axis
    pins: Mapping[Value, Pinned]
    placements: Placements
    shardings: Shardings  # without the micro-batches
    signatures: list[FunctionPlan]
    initializer: FunctionPlan | None
    topology: Topology
    tables: Mapping[Table, HeldTable]
    # The `assume` entries for what already follows from the graph.
    unused_assumptions: list[Assumption]

    @property
    def model(self) -> Model:
        return self.analysis.model

    @property
    def micro_mesh(self) -> Mesh:
        """The mesh of the Programs, which has the micro-batches as an axis."""
        return self.signatures[0].cost_model.mesh

    def layout(self, value: Value) -> Layout:
        """The layout of an input, an output or a weight's handle."""
        if value in self.pins:
            return self.pins[value].layout
        layout = self.shardings.of(value).layout(value.dims, self.mesh)
        assert layout is not None, f"propagation gave {value.name} a layout that cannot be written"
        return layout

    def place(self, weight: Weight) -> Place:
        """The devices that hold a weight."""
        return self.signatures[0].partitioned.held[weight.handle].place

    def weight_bytes(self, weight: Weight) -> PerDevice:
        """Each device's bytes of one weight or table."""
        first = self.signatures[0]
        return _weight_bytes([weight], self.tables, first.partitioned, first.cost_model)

    @functools.cached_property
    def device_weight_bytes(self) -> PerDevice:
        """Each device's bytes of all weights and tables."""
        first = self.signatures[0]
        return _weight_bytes(self.model.variables, self.tables, first.partitioned, first.cost_model)

    def by_stage(self, amounts: PerDevice) -> PerDevice:
        """For each stage, the largest amount that any of its devices has."""
        assert self.spec.stages is not None
        largest: PerDevice = amounts[self.mesh.groups((self.spec.stages.axis,))].max(0)
        return largest

    def excess(self) -> PerDevice:
        """The bytes by which each device exceeds the spec's limits on weights and on memory."""
        limits = self.spec.limits
        weights = self.device_weight_bytes
        excess: PerDevice = np.zeros_like(weights)
        if limits.max_device_weights:
            excess = np.maximum(excess, weights - limits.max_device_weights.value)
        if limits.max_device_memory:
            for signature in self.signatures:
                excess = np.maximum(excess, self.memory(signature) - limits.max_device_memory.value)
        return excess

    def most_weights(self) -> int:
        """The bytes of weights on the device that has the most."""
        return int(self.device_weight_bytes.max())

    def memory(self, signature: FunctionPlan) -> PerDevice:
        """Each device's weights plus its peak activations. The fullest device has the most."""
        return self.device_weight_bytes + signature.costs.peak

    def most_memory(self, *signatures: FunctionPlan) -> int:
        """The memory of the fullest device, in these signatures or in any."""
        return max(int(self.memory(each).max()) for each in signatures or self.signatures)

    def seconds(self, rates: Rates, *signatures: FunctionPlan) -> float:
        """The estimated time for one call of each of these signatures, or of each that there is."""
        return sum(
            self.pipeline(rates, signature).seconds for signature in signatures or self.signatures
        )

    def pipeline(self, rates: Rates, signature: FunctionPlan) -> Pipeline:
        """The estimated time of one call, and how busy each stage is during it."""
        axis = self.spec.stages.axis if self.spec.stages else None
        return Pipeline(signature.partitioned.program, signature.cost_model, rates, axis)


def _weight_bytes(
    weights: Sequence[Weight],
    tables: Mapping[Table, HeldTable],
    partitioned: Partitioned,
    cost_model: CostModel,
) -> PerDevice:
    """Each device's bytes of these weights. All signatures hold a weight alike."""
    total = cost_model.zeros()
    for weight in weights:
        if isinstance(weight, Table):
            total[tables[weight].holders] += tables[weight].block_bytes(cost_model.mesh)
            continue
        held = partitioned.held[weight.handle]
        elements = cost_model.local_elements(held.dims, held.sharding)
        total += elements * weight.dtype.size * cost_model.member_mask(held.place)
    return cost_model.sum_micro_batches(total)


def make_plan(analysis: Analysis, spec: Spec, topology: Topology = ONE_PROCESS) -> Plan:
    """Plans a model. Raises a SpecError that lists every fault of the spec.

    If nothing is pinned and a signature's batch is too small for the devices, each dimension of its
    inputs is tried, and the best is split.
    """
    resolved = resolve_spec(analysis, spec)
    by_batch = _plan_within_limits(resolved, topology)
    if resolved.default_split is None:
        return by_batch

    functions = analysis.model.functions
    plans = {(0,) * len(functions): by_batch}

    def plan_with(chosen: tuple[int, ...]) -> Plan:
        """The plan that splits these dimensions, one for each signature."""
        if chosen not in plans:
            default_dims = dict(zip(functions, chosen, strict=True))
            variant = resolve_spec(analysis, spec, default_dims=default_dims)
            plans[chosen] = _plan_within_limits(variant, topology)
        return plans[chosen]

    def costs_with(chosen: tuple[int, ...]) -> list[Costs]:
        return [signature.costs for signature in plan_with(chosen).signatures]

    return plan_with(resolved.default_split.best_dims(costs_with))


def _plan_within_limits(resolved: ResolvedSpec, topology: Topology) -> Plan:
    """Pipeline stages are kept within the spec's limits on weights and memory, if they can be."""
    spec = resolved.spec
    factory = ProgramFactory(resolved, topology.device_type)
    if spec.stages is None:
        return _build_plan(resolved, factory, (), topology)

    limits = (spec.limits.max_device_weights, spec.limits.max_device_memory)
    tightest_limit = min((limit.value for limit in limits if limit), default=np.inf)
    weight_budgets = np.full(resolved.mesh[spec.stages.axis], tightest_limit, float)
    attempts = []
    for _ in range(_MOST_STAGING_ATTEMPTS):
        plan = _build_plan(resolved, factory, weight_budgets.tolist(), topology)
        attempts.append(plan)
        # A stage's activations are known only once its boundaries are. If it turns out to be over
        # the limit, the next attempt allows it that many fewer bytes of weights.
        excess = plan.by_stage(plan.excess())
        weights = plan.by_stage(plan.device_weight_bytes)
        affordable = np.where(excess > 0, weights - excess, np.inf)
        if not (affordable < weight_budgets).any():
            break
        weight_budgets = np.minimum(weight_budgets, affordable)
    return min(attempts, key=lambda attempt: attempt.excess().max())


def _build_plan(
    resolved: ResolvedSpec,
    factory: ProgramFactory,
    weight_budgets: Sequence[float],
    topology: Topology,
) -> Plan:
    model = resolved.analysis.model
    mesh = resolved.mesh.physical
    programs = factory.build(weight_budgets)
    mutable_state = model.changed_by_calls if mesh.devices > 1 else set()
    tables = choose_holders(resolved, programs.functions, topology)
    function_plans = []
    for function, partitioned in zip(resolved.functions, programs.functions, strict=True):
        program = partitioned.program
        after_pass = functools.partial(
            after_program_pass,
            signature=function.function.name,
            program=program,
            cost_model=function.cost_model,
        )
        if group_lookups(function.function, program, resolved.analysis.factors):
            program.remove_dead_steps(set(partitioned.anchors.values()))
            after_pass("group_lookups")
        room = _room(resolved, tables, partitioned, function.cost_model)
        tiling = tile(model, function, partitioned, room) if function.tiles else None
        if room is not None:
            anchors = partitioned.anchors.values()
            rematerialize(function.function, program, anchors, function.cost_model, room)
            after_pass("rematerialize")
        if tables:
            share_tables(partitioned, tables, resolved.mesh)
            after_pass("share_tables")
        schedule(program, function.cost_model, topology)
        after_pass("schedule")
        function_plans.append(
            FunctionPlan(
                **vars(function),
                partitioned=partitioned,
                costs=Costs(program, function.estimate),
                locked=_state_to_lock(model, function.function, mutable_state),
                tiling=tiling,
            )
        )
    initializer = function_plans.pop() if model.initializer else None
    return Plan(
        analysis=resolved.analysis,
        spec=resolved.spec,
        mesh=mesh,
        pins=resolved.pins,
        placements=programs.placements,
        shardings=factory.shardings,
        signatures=function_plans,
        initializer=initializer,
        topology=topology,
        tables=tables,
        unused_assumptions=resolved.unused_assumptions,
    )


def _room(
    resolved: ResolvedSpec,
    tables: Mapping[Table, HeldTable],
    partitioned: Partitioned,
    cost_model: CostModel,
) -> PerDevice | None:
    """The bytes that the spec's limit on memory leaves for each device's activations."""
    limit = resolved.spec.limits.max_device_memory
    if limit is None:
        return None
    variables = resolved.analysis.model.variables
    return limit.value - _weight_bytes(variables, tables, partitioned, cost_model)


def _state_to_lock(model: Model, function: Function, mutable_state: set[Value]) -> set[Value]:
    """The mutable state that a signature uses. The initializer runs alone, and needs no lock."""
    if not mutable_state or function not in model.functions:
        return set()
    users = Users(function.graph)
    return {handle for handle in mutable_state if users.count(handle)}
