"""The Plan: a model's shardings, Programs and costs. Making one reads no weights."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.analysis.analysis import Analysis
from dtx.ir import Function, Model, Table, Value, Weight
from dtx.ir.editing import Users
from dtx.planning.cost.costs import Costs
from dtx.planning.cost.host_memory import held_throughout, peak_with_host
from dtx.planning.cost.overlap import CallTime, call_time
from dtx.planning.cost.timing import Timer
from dtx.planning.lookup_groups import group_lookups
from dtx.planning.partition.partitioner import Partitioned
from dtx.planning.programs import ProgramFactory
from dtx.planning.rematerialization import rematerialize
from dtx.planning.resolve.pins import Pinned
from dtx.planning.resolve.placements import Placements
from dtx.planning.resolve.resolved_spec import ResolvedFunction, ResolvedSpec, resolve_spec
from dtx.planning.scheduling import schedule
from dtx.planning.shardings import Shardings
from dtx.planning.table_sharing import HeldTable, choose_holders, share_tables
from dtx.planning.tiling.choosing import tile
from dtx.planning.tiling.summary import Tiling
from dtx.planning.topology import ONE_PROCESS, Topology
from dtx.sharding import CostModel, Layout, Mesh, PerDevice, Place
from dtx.spec import CAPACITIES, Assumption, Spec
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
    topology: Topology

    @functools.cached_property
    def activation_bytes(self) -> PerDevice:
        """The most that each device holds in a call, beside its weights."""
        program = self.partitioned.program
        return peak_with_host(self.costs.peak, program, self.cost_model, self.topology)

    @functools.cached_property
    def time(self) -> CallTime:
        """The estimated time of one call."""
        return call_time(self.partitioned.program, Timer(self.topology, self.cost_model))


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

    @functools.cached_property
    def device_loading_bytes(self) -> PerDevice:
        """The most that each device holds beside its weights, while the model is loaded.

        A weight is read straight into its variable. But a table's keys and values are all read
        before it is filled.
        """
        first = self.signatures[0]
        tables = _weight_bytes(self.model.tables, self.tables, first.partitioned, first.cost_model)
        return tables + self.initializer.costs.peak if self.initializer else tables

    def by_stage(self, amounts: NDArray[Any]) -> NDArray[Any]:
        """For each stage, the largest amount that any of its devices has."""
        assert self.spec.stages is not None
        largest: NDArray[Any] = amounts[self.mesh.groups((self.spec.stages.axis,))].max(0)
        return largest

    def busy_shares(self, signature: FunctionPlan) -> NDArray[np.float64]:
        """For each stage, the share of a call's estimated time in which it works."""
        time = signature.time
        shares: NDArray[np.float64] = self.by_stage(time.busy) / (time.seconds or 1)
        return np.minimum(shares, 1)

    def beside_weights(self, *signatures: FunctionPlan) -> PerDevice:
        """Each device's peak without its weights: in loading, and in these signatures or in any."""
        activations = [each.activation_bytes for each in signatures or self.signatures]
        highest: PerDevice = np.max([self.device_loading_bytes, *activations], 0)
        return highest

    def overhead(self, signature: FunctionPlan, device: int) -> int:
        """The part of `beside_weights` that the tensors at the call's peak do not explain."""
        for_host_or_loading = self.beside_weights(signature) - signature.costs.peak
        return signature.costs.overhead_at_peak(device) + int(for_host_or_loading[device])

    def memory(self, *signatures: FunctionPlan) -> PerDevice:
        return self.device_weight_bytes + self.beside_weights(*signatures)

    def limited_bytes(self, name: str) -> PerDevice:
        """Each device's bytes of what one of the `CAPACITIES` limits."""
        return self.device_weight_bytes if name == "max_device_weights" else self.memory()

    def over_limit(self, name: str) -> PerDevice:
        """The bytes by which each device exceeds one of the spec's `CAPACITIES`, or else 0."""
        limit = self.spec.limits.capacities.get(name)
        if limit is None:
            return np.zeros_like(self.device_weight_bytes)
        over: PerDevice = np.maximum(self.limited_bytes(name) - self.spec.by_device(limit), 0)
        return over

    def excess(self) -> PerDevice:
        """The most by which each device exceeds the spec's limits on weights and on memory."""
        excess: PerDevice = np.max([self.over_limit(name) for name in CAPACITIES], 0)
        return excess

    def most_weights(self) -> int:
        """The bytes of weights on the device that has the most."""
        return int(self.device_weight_bytes.max())

    def most_memory(self, *signatures: FunctionPlan) -> int:
        """The memory of the fullest device, in these signatures or in any."""
        return int(self.memory(*signatures).max())

    def seconds(self) -> float:
        """The estimated time for one call of each signature."""
        return sum(signature.time.seconds for signature in self.signatures)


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

    weight_budgets = np.full(resolved.mesh[spec.stages.axis], np.inf)
    for limit in spec.limits.capacities.values():
        weight_budgets = np.minimum(weight_budgets, limit.value)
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
        room = _room(resolved, tables, partitioned, function.cost_model, topology)
        tiling = tile(model, function, partitioned, room) if function.tiles else None
        if room is not None:
            anchors = partitioned.anchors.values()
            at_peak, *_ = function.estimate.cost_models_for_peak()
            rematerialize(function.function, program, anchors, at_peak, room)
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
                topology=topology,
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
    topology: Topology,
) -> PerDevice | None:
    """The bytes that the spec's limit on memory leaves for each device's activations."""
    limit = resolved.spec.limits.max_device_memory
    if limit is None:
        return None
    variables = resolved.analysis.model.variables
    weights = _weight_bytes(variables, tables, partitioned, cost_model)
    beside = held_throughout(partitioned.program, cost_model, topology)
    return np.array(resolved.spec.by_device(limit), np.int64) - weights - beside


def _state_to_lock(model: Model, function: Function, mutable_state: set[Value]) -> set[Value]:
    """The mutable state that a signature uses. The initializer runs alone, and needs no lock."""
    if not mutable_state or function not in model.functions:
        return set()
    users = Users(function.graph)
    return {handle for handle in mutable_state if users.count(handle)}
