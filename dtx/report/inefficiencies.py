"""Finds the layouts that waste memory, traffic or work, and words a warning for each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dtx.ir import dims
from dtx.ir.traversal import in_order
from dtx.planning.cost.costs import shares_of_work
from dtx.planning.plan import FunctionPlan, Plan
from dtx.report.causes import Tracer
from dtx.report.devices import index_of_largest
from dtx.report.document import Advice, Cause, Report
from dtx.report.names import fold_names
from dtx.report.wording import sizes_note
from dtx.sharding import MICRO
from dtx.spmd import (
    AllGather,
    Collective,
    Compute,
    Program,
    ReduceScatter,
    Relayout,
    Sharded,
    Step,
)
from dtx.text import counted, listed, size_text

LARGE_WEIGHT = 16 * 2**20  # From this many bytes on, a replicated weight gets a warning.
SMALL_TRANSFER = 64 * 2**10  # Gathering a bias or a scale is not worth a warning.
IMBALANCE = 1.3  # The ratio of the largest share to the mean share that gets a warning.
NEARLY_ALL = 0.9  # A split is idle if one device still does this share of the original's work.
_MIN_IMBALANCED_FLOPS = 10**6  # Below this, the few ops that run on one device tip the balance.


def _first_spec_line(causes: Iterable[Cause]) -> int | None:
    return next((cause.spec_line for cause in causes if cause.spec_line), None)


def replicated_weights(plan: Plan, report: Report) -> Iterator[Advice]:
    """Warns of large weights that are replicated although no pin asks for that."""
    if plan.mesh.devices == 1 or plan.spec.limits.max_replicated_variable is not None:
        return
    sizes = {
        name: variable.bytes
        for name, variable in report.variables.items()
        if variable.is_replicated
        and len(variable.holders(plan.mesh)) == plan.mesh.devices
        and variable.bytes >= LARGE_WEIGHT
        and variable.origin == "inferred"
    }
    if sizes:
        largest_first = sorted(sizes, key=lambda name: -sizes[name])
        yield Advice(
            "replicated-weight",
            f"every device holds all of {listed(fold_names(largest_first))} "
            f"({size_text(sum(sizes.values()))}). "
            "Split it under `variables`, or pin it there as replicated if that is meant.",
        )


def gathered_weights(report: Report) -> Iterator[Advice]:
    """Warns of weights that are stored split and all-gathered for use."""
    sizes_by_line: dict[int | None, dict[str, int]] = defaultdict(dict)
    for signature in report.signatures.values():
        for transfer in signature.collectives:
            if transfer.weight and transfer.whole and transfer.bytes >= SMALL_TRANSFER:
                own_line = report.variables[transfer.weight].spec_line
                line = own_line or _first_spec_line(transfer.causes)
                sizes_by_line[line][transfer.weight] = transfer.bytes
    for line, sizes in sizes_by_line.items():
        yield Advice(
            "gathered-weight",
            f"{listed(fold_names(sizes))} is split, but gathered in full in every call "
            f"({size_text(sum(sizes.values()))}). Unless that is to save memory, "
            "replicate it or split "
            "it to suit the op that reads it; see dtx explain.",
            spec_line=line,
        )


def round_trips(plan: Plan, tracer: Tracer) -> Iterator[Advice]:
    """Warns of tensors that move to another layout, and back again a few cheap ops later."""

    def layout_text(tensor: Sharded) -> str:
        return tensor.sharding.describe(tensor.dims, plan.micro_mesh)

    trips_by_line: dict[int | None, dict[str, str]] = defaultdict(dict)
    for signature in plan.signatures:
        for there, back in _inverse_relayouts(signature):
            involved = [*there.node.outputs, *back.node.inputs]
            line = _first_spec_line(tracer.causes(involved, (*there.axes, *back.axes)))
            trips_by_line[line][there.inputs[0].name] = (
                f"from {layout_text(there.inputs[0])} to {layout_text(there.outputs[0])} "
                f"and back at {back.node.name}"
            )
    for line, trips in trips_by_line.items():
        name, trip = next(iter(trips.items()))
        others = f" So do {counted(len(trips) - 1, 'other')}." if len(trips) > 1 else ""
        message = f"{name} moves {trip}.{others} Keep one layout through those ops."
        yield Advice("round-trip", message, spec_line=line)


def _inverse_relayouts(signature: FunctionPlan) -> Iterator[tuple[Relayout, Relayout]]:
    """Pairs of relayouts that undo each other, with only shape-preserving ops between them."""
    moves_data = {transfer.step for transfer in signature.costs.transfers}
    last_relayout: dict[Sharded, Relayout] = {}  # The one that gave each tensor its sharding.
    for step in signature.partitioned.program.walk():
        if isinstance(step, Relayout) and not isinstance(step, ReduceScatter):
            there = last_relayout.get(step.inputs[0])
            goes_back = there and there.inputs[0].sharding == step.outputs[0].sharding
            if there and goes_back and (there in moves_data or step in moves_data):
                yield there, step
            else:
                last_relayout[step.outputs[0]] = step
        elif isinstance(step, Compute) and step.work is None:
            for result in step.outputs:
                same_shape = [operand for operand in step.inputs if operand.dims == result.dims]
                keeps_sharding = all(
                    operand in last_relayout and operand.sharding == result.sharding
                    for operand in same_shape
                )
                if same_shape and keeps_sharding:
                    last_relayout[result] = last_relayout[same_shape[0]]


def imbalance(plan: Plan, report: Report, tracer: Tracer) -> list[Advice]:
    """Warns of pins with very uneven blocks or, if there are none, once of uneven work."""
    if warnings := list(_uneven_blocks(plan, tracer)):
        return warnings
    warning = _uneven_work(plan, report)
    return [warning] if warning else []


class _UnevenSplit(NamedTuple):
    spec_line: int | None
    dim: int
    length: int  # Of the dimension, or of one group if it is split in groups.
    ways: int


def _uneven_blocks(plan: Plan, tracer: Tracer) -> Iterator[Advice]:
    names_by_split: dict[_UnevenSplit, dict[str, None]] = defaultdict(dict)
    for value, pin in plan.pins.items():
        shape = dims.static(value.dims)
        for dim, (split, full_length) in enumerate(zip(pin.layout.dims, shape, strict=False)):
            ways = plan.mesh.ways(split.axes)
            length = (full_length or 0) // split.groups
            if length and _ceil_div(length, ways) * ways >= IMBALANCE * length:
                _, name = tracer.name(value)
                names_by_split[_UnevenSplit(pin.line or None, dim, length, ways)][name] = None
    for (line, dim, length, ways), names in names_by_split.items():
        largest_block = _ceil_div(length, ways)
        empty_blocks = ways - _ceil_div(length, largest_block)
        empty = f", and {empty_blocks} of them hold nothing" if empty_blocks else ""
        yield Advice(
            "unbalanced",
            f"dimension {dim} of {listed(fold_names(names))} is {length} split {ways} ways: "
            f"the largest block is {largest_block * ways / length:.1f} times the mean{empty}. "
            "Split another dimension, or choose an axis size that divides it.",
            spec_line=line,
        )


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def _uneven_work(plan: Plan, report: Report) -> Advice | None:
    if plan.spec.placing_axes or plan.placements.experts:
        # Devices run different layers or experts, whose sizes decide who does the most.
        return None
    for name, signature in report.signatures.items():
        work = signature.device_flops
        if max(work) < _MIN_IMBALANCED_FLOPS:
            continue
        ratio = max(work) * len(work) / sum(work)
        if ratio >= IMBALANCE:
            return Advice(
                "unbalanced",
                f"in {name}, device {index_of_largest(work)} does {ratio:.1f} times the mean "
                "arithmetic, since some sizes do not divide by their axes. "
                f"{sizes_note([signature])}",
            )
    return None


def idle_splits(plan: Plan, tracer: Tracer) -> Iterator[Advice]:
    """Warns of signatures in which tensors are split, but one device still does nearly all work.

    Work is counted at a large batch unless the spec gives one, and so not taken from the report.
    At a small batch, the work on weights would hide the work on the batch.
    """
    for signature in plan.signatures:
        program = signature.partitioned.program
        if not _splits_over_devices(program):
            continue
        cost_model = signature.decision_model
        shares = shares_of_work(program, cost_model)
        no_work = cost_model.sum_micro_batches(cost_model.zeros())
        busiest = max(sum((per_device for _, per_device, _ in shares), no_work))
        original = sum(unsplit for _, _, unsplit in shares)
        if not original or busiest < NEARLY_ALL * original:
            continue
        heaviest, _, _ = max(shares, key=lambda share: share[1].max())
        explanation, line = _explain_idle_split(signature, heaviest, tracer)
        yield Advice(
            "idle-split",
            f"in {signature.function.name} the split saves no time: the busiest device does "
            f"{min(busiest / original, 1):.0%} of the original's work. {explanation} "
            "See dtx inspect program.",
            spec_line=line,
        )


def _splits_over_devices(program: Program) -> bool:
    """Whether any operand is split over a mesh axis, as opposed to into micro-batches."""
    operands = (operand for step in program.walk() for operand in step.inputs)
    return any(axis != MICRO for operand in operands for axis in operand.sharding.axes)


def _explain_idle_split(
    signature: FunctionPlan, heaviest: Step, tracer: Tracer
) -> tuple[str, int | None]:
    """A sentence on why the heaviest step is not split, and the spec line behind that."""
    collective = _collective_that_ends_split(signature.partitioned.program, heaviest)
    if collective is None:
        node = heaviest.node
        return f"Most is in {node.name} ({node.op}), which no split reaches.", None
    node = collective.node
    fallbacks = signature.partitioned.fallbacks
    why = next((f", as {fallback.reason}" for fallback in fallbacks if fallback.node is node), "")
    line = _first_spec_line(tracer.causes(node.inputs, collective.axes))
    return f"It ends at {node.name} ({node.op}){why}.", line


def _collective_that_ends_split(program: Program, heaviest: Step) -> Collective | None:
    """A collective that feeds the heaviest step, or else the program's first all-gather."""
    producers = {value: step for step in program.walk() for value in step.outputs}

    def predecessors(step: Step) -> list[Step]:
        if isinstance(step, Collective) and step.axes:
            return []
        return [producers[operand] for operand in step.inputs if operand in producers]

    for step in in_order([heaviest], predecessors):
        if isinstance(step, Collective) and step.axes:
            return step
    return next((step for step in program.walk() if isinstance(step, AllGather)), None)
