"""The limits on weights and memory under which each mesh is searched."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dtx.planning.plan import Plan
from dtx.planning.topology import Topology
from dtx.search.ilp.problem import Budget
from dtx.spec import STAGE_AXIS, Limit, Spec, StageFlags

Sizes = tuple[int, ...]  # One size for all devices, or one for each stage.


def with_capacities(spec: Spec, weights: Sizes | None = None, memory: Sizes | None = None) -> Spec:
    """Applies the limits from the command line. Several sizes ask for as many stages."""
    limits = spec.limits
    if weights:
        limits = replace(limits, max_device_weights=Limit(weights, line=None))
    if memory:
        limits = replace(limits, max_device_memory=Limit(memory, line=None))
    spec = replace(spec, limits=limits)
    count = max((len(limit.value) for limit in limits.capacities.values()), default=1)
    axis = spec.stages.axis if spec.stages else STAGE_AXIS
    # With a mesh, the sizes must fit the stages that it has. Any others are a fault of the spec.
    open_counts = (1, count) if spec.stages else (count,)
    if count == 1 or (spec.mesh and spec.mesh.get(axis) not in open_counts):
        return spec
    mesh, stages = StageFlags(stages=count).override(spec.mesh, spec.stages)
    return replace(spec, mesh=mesh, stages=stages)


def with_one_size(spec: Spec, choose: Callable[[Sizes], int]) -> Spec:
    """A spec in which each limit has only one of its sizes, for a plan without stages."""
    capacities = spec.limits.capacities.items()
    chosen: dict[str, Any] = {
        name: replace(limit, value=(choose(limit.value),)) for name, limit in capacities
    }
    return replace(spec, limits=replace(spec.limits, **chosen))


def with_machine_memory(spec: Spec, topology: Topology) -> Spec:
    """Takes the limit on memory from the machine's file, unless the user has given one."""
    machine = topology.machine
    if spec.limits.max_device_memory or not machine.memory:
        return spec
    mesh = spec.mesh
    assert mesh is not None
    if mesh.devices == 1:
        return with_capacities(spec, memory=(max(machine.memory),))
    processors = topology.process_count(mesh) if machine.shares_cores else mesh.devices
    sharing = math.ceil(mesh.devices / processors)
    if processors > len(machine.memory):
        return with_capacities(spec, memory=(min(machine.memory) // sharing,))

    by_device = [
        machine.memory[device * processors // mesh.devices] for device in range(mesh.devices)
    ]
    stage_axes = (spec.stages.axis,) if spec.stages else ()
    by_stage = [
        min(by_device[device] for device in devices) // sharing
        for devices in zip(*mesh.groups(stage_axes), strict=True)
    ]
    return with_capacities(
        spec, memory=tuple(by_stage[:1] if len(set(by_stage)) == 1 else by_stage)
    )


def total_budget(spec: Spec) -> Budget:
    """What one device of each stage and place may hold together."""
    assert spec.mesh is not None
    ways = spec.mesh.ways(spec.placing_axes)

    def total(limit: Limit[Sizes] | None) -> int | None:
        return None if limit is None else sum(limit.value) * ways // len(limit.value)

    return Budget(total(spec.limits.max_device_weights), total(spec.limits.max_device_memory))


def with_budget(spec: Spec, budget: Budget) -> Spec:
    """A spec whose limits on weights and memory are those of a budget."""

    def limit(size: int | None) -> Limit[Sizes] | None:
        return None if size is None else Limit((size,), line=None)

    limits = replace(
        spec.limits,
        max_device_weights=limit(budget.weights),
        max_device_memory=limit(budget.memory),
    )
    return replace(spec, limits=limits)


def fullness(plan: Plan, name: str) -> float:
    """The largest share of one of its limits that any device takes. It is 0 without the limit."""
    limit = plan.spec.limits.capacities.get(name)
    if limit is None:
        return 0
    amounts = zip(plan.limited_bytes(name).tolist(), plan.spec.by_device(limit), strict=True)
    return float(max(amount / max(allowed, 1) for amount, allowed in amounts))
