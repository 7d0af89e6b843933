"""Deciding how a program runs, once it is settled what it moves. Nothing here changes the bytes moved."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from dtx.errors import InputError
from dtx.ir import HANDLES, Effect, dims
from dtx.rules import Trait, has
from dtx.sharding import MICRO, Axes, CostModel, Mesh
from dtx.spmd import (
    AllGather,
    AllReduce,
    Collective,
    Compute,
    Program,
    ReduceScatter,
    Relayout,
    Sharded,
    Step,
)

SMALL_BYTES = 64 * 1024  # below this, a transfer's latency outweighs its size


@dataclass(frozen=True)
class Topology:
    """How a program is run. The devices are dealt out to the processes in equal, consecutive runs."""

    processes: int = 1
    device_type: str = "cpu"
    compile: str = "auto"  # what XLA compiles: what the original compiled, all that it can, or only what it must

    def __post_init__(self) -> None:
        if self.compile not in ("auto", "on", "off"):
            raise InputError(f"unknown way to compile {self.compile!r}: use auto, on or off")
        if self.device_type not in ("cpu", "gpu"):
            raise InputError(f"unknown device type {self.device_type!r}: use cpu or gpu")
        if self.processes < 1:
            raise InputError(f"the number of processes must be 1 or more, not {self.processes}")

    def shares_memory(self, mesh: Mesh, axes: Axes) -> bool:
        """Whether the devices of each group can hand one another a tensor without copying it."""
        if self.device_type != "cpu" or self.processes == 1:
            return self.device_type == "cpu"
        return all(
            len({device * self.processes // mesh.devices for device in group}) == 1
            for group in mesh.groups(axes)
        )


ONE_PROCESS = Topology()


def schedule(program: Program, cost_model: CostModel, topology: Topology) -> None:
    """Summing on one device is quickest in shared memory. Elsewhere that device would carry the group's traffic."""
    for each in (program, *(region for step in program.walk() for region in step.regions)):
        _schedule_region(each, cost_model, topology)


def _schedule_region(program: Program, cost_model: CostModel, topology: Topology) -> None:
    reductions = [
        step for step in program.steps if isinstance(step, AllReduce) and MICRO not in step.axes
    ]
    is_shared = {
        axes: topology.shares_memory(cost_model.mesh.real, axes)
        for axes in {step.axes for step in reductions}
    }
    for step in reductions:
        step.uses_reduce_scatter = not is_shared[step.axes] and not _is_small(step, cost_model)
    for axes, at in sorted(
        {(s.axes, s.at) for s in reductions if is_shared[s.axes]},
        key=lambda k: (k[0], k[1].indices),
    ):
        _leave_to_leaders(
            program, [step for step in reductions if (step.axes, step.at) == (axes, at)], cost_model
        )
    _merge_small(program, cost_model)


def _is_small(step: Collective, cost_model: CostModel) -> bool:
    whole = step.outputs[0] if isinstance(step, AllGather) else step.inputs[0]
    return int(whole.local_bytes(cost_model).max()) < SMALL_BYTES


def _leave_to_leaders(program: Program, reductions: list[AllReduce], cost_model: CostModel) -> None:
    """Do replicated work that follows a sum only where the sum is, and send on its result instead.

    In a tensor-parallel transformer that is every bias, residual and normalisation.
    """
    axes, sums = reductions[0].axes, {step.outputs[0] for step in reductions}
    users: dict[Sharded, list[Step | None]] = defaultdict(list)
    for value in program.results:
        users[value].append(None)
    led, followers = set(sums), []
    taken = {
        value for step in program.steps if step.leaders for value in step.outputs
    }  # along other axes
    for step in program.steps:
        for value in step.used():
            users[value].append(step)
        if (
            not led.isdisjoint(step.inputs)
            and step.at == reductions[0].at
            and _is_replicated(step, axes, taken)
        ):
            followers.append(step)
            led.update(step.outputs)
    inside = set(followers)
    for step in reversed(followers):  # Several views of one tensor would each be sent.
        if (
            isinstance(step, Compute)
            and step.view
            and not any(u in inside for v in step.outputs for u in users[v])
        ):
            inside.remove(step)
            led.difference_update(step.outputs)

    def sizes(values: Iterable[Sharded]) -> Counter[object]:
        return Counter(
            (dims.product(v.dims) * v.dtype.size, v.local_bytes(cost_model).tobytes())
            for v in values
        )

    makers = {value: step for step in (*inside, *reductions) for value in step.outputs}
    while led:
        pending, part = [next(iter(led))], set()
        while pending:
            if (value := pending.pop()) in led:
                led.remove(value)
                part.add(value)
                steps = [step for step in (*users[value], makers[value]) if step and step in inside]
                pending += [other for step in steps for other in (*step.inputs, *step.outputs)]
        sent = [value for value in part if any(user not in inside for user in users[value])]
        # A user that is left to the leaders along other axes would not take what is counted as sent.
        is_taken = not any(user and user.leaders for value in sent for user in users[value])
        is_taken &= all(
            user is None or user.at == reductions[0].at for value in sent for user in users[value]
        )
        if (
            is_taken
            and sizes(sent) == sizes(part & sums)
            and not any(value.anchored for value in part)
        ):
            for value in part:
                makers[value].leaders = axes


def _is_replicated(step: Step, axes: Axes, taken: set[Sharded]) -> bool:
    if not isinstance(step, Compute) or step.effect != Effect.NONE or step.work is not None:
        return False
    return all(
        value.dtype not in HANDLES
        and value not in taken
        and not value.ragged
        and {*axes}.isdisjoint(value.sharding.axes)
        and not value.sharding.pending
        for value in (*step.inputs, *step.outputs)
    )


def _merge_small(program: Program, cost_model: CostModel) -> None:
    """Let small collectives of one kind whose operands are ready at the same time travel as one."""
    steps = (
        step for step in program.steps if isinstance(step, (AllReduce, AllGather, ReduceScatter))
    )
    kinds = {step: kind for step in steps if (kind := _batch_kind(step, cost_model))}
    # A weight is read just before its first use, but is ready from the start.
    sent = {step.inputs[0] for step in kinds}
    reads = (
        step
        for step in program.steps
        if has(step.node, Trait.READS_VARIABLE) and not step.node.controls
    )
    early = {
        step
        for step in reads
        if step.effect and step.outputs[0] in sent and step.inputs[0].producer is None
    }
    program.steps.sort(key=lambda step: step not in early)
    made_at = {value: at for at, step in enumerate(program.steps) for value in step.outputs}
    batches: dict[Hashable, tuple[int, list[Collective]]] = {}
    for step, kind in kinds.items():
        if kind not in batches or made_at.get(step.inputs[0], -1) >= batches[kind][0]:
            batches[kind] = (made_at[step.outputs[0]], [])
        step.batch = batches[kind][1]
        step.batch.append(step)


def _batch_kind(step: AllReduce | Relayout, cost_model: CostModel) -> Hashable:
    """None if it must travel alone."""
    (value,), (result,) = step.inputs, step.outputs
    if (
        step.leaders
        or not all(isinstance(size, int) for size in value.dims)
        or not _is_small(step, cost_model)
    ):
        return None
    if MICRO in step.axes or (
        isinstance(step, Relayout) and not step.is_among_peers(cost_model.mesh)
    ):
        return None
    split = step.even_split(cost_model.mesh) if isinstance(step, Relayout) else (0, step.axes)
    return split and (
        step.kind,
        split[1],
        value.carried,
        result.carried,
        value.sharding.reducer,
        step.at,
    )
