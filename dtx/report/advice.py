"""Warnings about plans that are valid but poor."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from dtx.ir import dims
from dtx.ir.traversal import in_order
from dtx.planning.cost.costs import shares_of_work
from dtx.planning.plan import FunctionPlan, Plan
from dtx.report.causes import Tracer
from dtx.report.document import Advice, Cause, Report
from dtx.report.names import folded
from dtx.report.over_limit import misfit
from dtx.report.wording import assumptions
from dtx.sharding import MICRO
from dtx.sharding.exported import EXPORTED_SHARDING
from dtx.spmd import AllGather, Collective, Compute, ReduceScatter, Relayout, Sharded, Step
from dtx.text import counted, listed, size, spans
from dtx.tf.ops.random_ops import UNMATCHED
from dtx.tf.ops.xla import UNOPENED, WHY_WHOLE

LARGE_WEIGHT = 16 * 2**20
SMALL_TRANSFER = 64 * 2**10  # gathering a bias or a scale is not worth a warning
IMBALANCE = 1.3  # the largest share, over the mean
NEARLY_ALL = 0.9  # of the original's work
_IMBALANCED_FLOPS = 10**6  # below this, the few ops that run once tip the balance


def advise(plan: Plan, report: Report, tracer: Tracer) -> list[Advice]:
    blocks = list(_unbalanced_blocks(plan, tracer))
    found = [
        *_misfit(plan),
        *_left_out(plan),
        *_unmatched_draws(plan),
        *_unknown_ranks(plan),
        *_unfit_shardings(plan),
        *_unused_axes(plan),
        *_unused_assumptions(plan),
        *_replicated_weights(plan, report),
        *_gathered_weights(report),
        *_round_trips(plan, tracer),
        *(blocks or itertools.islice(_unbalanced_work(plan, report), 1)),
        *_empty_stages(plan, report),
        *_fallbacks(plan, report),
        *(warning for each in plan.signatures for warning in _idle_split(each, tracer)),
    ]
    return list({warning.message: warning for warning in found}.values())


def _first_line(causes: Iterable[Cause]) -> int | None:
    return next((cause.spec_line for cause in causes if cause.spec_line), None)


def _misfit(plan: Plan) -> Iterator[Advice]:
    if lines := misfit(plan):
        yield Advice("no-cut-fits", " ".join(lines))


def _left_out(plan: Plan) -> Iterator[Advice]:
    for name, reason in plan.model.left_out.items():
        yield Advice("signature-left-out", f"{name} is left out, since {reason}.")


def _unmatched_draws(plan: Plan) -> Iterator[Advice]:
    by_reason: dict[str, dict[str, None]] = defaultdict(dict)
    for node in plan.model.nodes:
        if UNMATCHED in node.attrs:
            by_reason[node.attrs[UNMATCHED]][node.name] = None
    for reason, names in by_reason.items():
        yield Advice(
            "seeded-random",
            f"{listed(folded(names))} may not give the original's seeded numbers: {reason}.",
        )


def _unknown_ranks(plan: Plan) -> Iterator[Advice]:
    unsplittable = (
        each for each in plan.model.functions if not any(value.rank for value in each.graph.args)
    )
    keys = [
        key for each in unsplittable for key, value in each.inputs.items() if value.shape is None
    ]
    if keys and plan.micro_mesh.devices > plan.mesh.ways(plan.spec.placing_axes):
        yield Advice(
            "unknown-rank",
            f"the model does not fix the rank of {listed(list(dict.fromkeys(keys)))}, so every device gets all of it. "
            f"To split it, give its rank, as in --shape '{keys[0]}=?,?'.",
        )


def _unfit_shardings(plan: Plan) -> Iterator[Advice]:
    """A spec with layouts of its own shows that the export's are not missed."""
    origins = {pin.origin for pin in plan.pins.values()}
    if plan.mesh.devices == 1 or "spec" in origins:
        return
    for stated in dict.fromkeys(
        node.attrs[EXPORTED_SHARDING]
        for node in plan.model.nodes
        if EXPORTED_SHARDING in node.attrs
    ):
        layout = stated.layout(plan.mesh, plan.spec.placing_axes)
        if any(map(any, stated.blocks)) and (layout is None or "model" not in origins):
            yield Advice(
                "shardings-ignored",
                f"the export states shardings for {stated.made_for}, and some do not fit this mesh. "
                "To take them as pins, give a mesh of the export's shape.",
            )


def _unused_axes(plan: Plan) -> Iterator[Advice]:
    used = {axis for sharding in plan.layouts.shardings.values() for axis in sharding.axes}
    for axis, count in plan.mesh.items():
        if count > 1 and axis not in used and axis not in plan.spec.placing_axes:
            yield Advice(
                "unused-axis",
                f"nothing is split over the axis {axis}, so {count} devices repeat each other's work. "
                "Use it in a layout, or take it out of the mesh.",
            )


def _unused_assumptions(plan: Plan) -> Iterator[Advice]:
    for entry in plan.unused:
        message = f"{entry.key!r} under `assume` changes no cost, since the graph settles what it matches. Remove it."
        yield Advice("unused-assumption", message, entry.line or None)


def _replicated_weights(plan: Plan, report: Report) -> Iterator[Advice]:
    large = {
        name: entry.bytes
        for name, entry in report.variables.items()
        if entry.is_replicated and entry.bytes >= LARGE_WEIGHT and entry.origin == "inferred"
    }
    if large and plan.mesh.devices > 1 and plan.spec.limits.max_replicated_variable is None:
        names = listed(folded(sorted(large, key=lambda name: -large[name])))
        yield Advice(
            "replicated-weight",
            f"every device holds all of {names} ({size(sum(large.values()))}). "
            "Split it under `variables`, or pin it there as replicated if that is meant.",
        )


def _gathered_weights(report: Report) -> Iterator[Advice]:
    by_line: dict[int | None, dict[str, int]] = defaultdict(dict)
    for transfer in (each for plan in report.signatures.values() for each in plan.collectives):
        if transfer.weight and transfer.whole and transfer.bytes >= SMALL_TRANSFER:
            line = report.variables[transfer.weight].spec_line or _first_line(transfer.causes)
            by_line[line][transfer.weight] = transfer.bytes
    for line, weights in by_line.items():
        yield Advice(
            "gathered-weight",
            f"{listed(folded(weights))} is split, but gathered whole in every call ({size(sum(weights.values()))}). "
            "Unless that is to save memory, replicate it or split it to suit the op that reads it; see dtx explain.",
            line,
        )


def _round_trips(plan: Plan, tracer: Tracer) -> Iterator[Advice]:
    by_line: dict[int | None, dict[str, str]] = defaultdict(dict)
    for there, back in (pair for each in plan.signatures for pair in _returns(each)):
        ends = [*there.node.outputs, *back.node.inputs]
        line = _first_line(tracer.causes(ends, (*there.axes, *back.axes)))
        home, away = (
            each.sharding.describe(each.dims, plan.micro_mesh)
            for each in (there.inputs[0], there.outputs[0])
        )
        by_line[line][there.inputs[0].name] = f"from {home} to {away} and back at {back.node.name}"
    for line, trips in by_line.items():
        name, way = next(iter(trips.items()))
        others = f" So do {counted(len(trips) - 1, 'other')}." if len(trips) > 1 else ""
        yield Advice(
            "round-trip", f"{name} moves {way}.{others} Keep one layout through those ops.", line
        )


def _returns(plan: FunctionPlan) -> Iterator[tuple[Relayout, Relayout]]:
    """Pairs of relayouts that undo each other, with only ops between them that keep the shape."""
    moving = {transfer.step for transfer in plan.costs.transfers}
    left: dict[Sharded, Relayout] = {}
    for step in plan.partitioned.program.walk():
        if isinstance(step, Relayout) and not isinstance(step, ReduceScatter):
            there = left.get(step.inputs[0])
            if (
                there
                and there.inputs[0].sharding == step.outputs[0].sharding
                and moving & {there, step}
            ):
                yield there, step
            else:
                left[step.outputs[0]] = step
        elif isinstance(step, Compute) and step.work is None:
            for result in step.outputs:
                alike = [value for value in step.inputs if value.dims == result.dims]
                if alike and all(
                    value in left and value.sharding == result.sharding for value in alike
                ):
                    left[result] = left[alike[0]]


def _unbalanced_blocks(plan: Plan, tracer: Tracer) -> Iterator[Advice]:
    found: dict[tuple[int | None, int, int, int], list[str]] = defaultdict(list)
    for value, pin in plan.pins.items():
        for dim, (split, length) in enumerate(
            zip(pin.layout.dims, dims.static(value.dims), strict=False)
        ):
            ways, part = plan.mesh.ways(split.axes), (length or 0) // split.groups
            if part and -(-part // ways) * ways >= IMBALANCE * part:
                found[pin.line or None, dim, part, ways].append(tracer.name(value)[1])
    for (line, dim, part, ways), names in found.items():
        step = -(-part // ways)
        empty = ways - -(-part // step)
        yield Advice(
            "unbalanced",
            f"dimension {dim} of {listed(folded(dict.fromkeys(names)))} is {part} split {ways} ways: the largest block "
            f"is {step * ways / part:.1f} times the mean{f', and {empty} of them hold nothing' if empty else ''}. "
            "Split another dimension, or choose an axis size that divides it.",
            line,
        )


def _unbalanced_work(whole: Plan, report: Report) -> Iterator[Advice]:
    """Where parts of the model are placed, their sizes decide who does most."""
    for name, plan in (
        () if whole.spec.placing_axes or whole.placements.experts else report.signatures.items()
    ):
        work = plan.device_flops
        if (
            max(work) >= _IMBALANCED_FLOPS
            and (ratio := max(work) * len(work) / sum(work)) >= IMBALANCE
        ):
            yield Advice(
                "unbalanced",
                f"in {name}, device {work.index(max(work))} does {ratio:.1f} times the mean arithmetic, since "
                f"some sizes do not divide by their axes. {assumptions([plan])}",
            )


def _empty_stages(plan: Plan, report: Report) -> Iterator[Advice]:
    stagings = [each.staging for each in report.signatures.values() if each.staging]
    if not stagings or plan.spec.stages is None or (count := len(stagings[0].stages)) == 1:
        return
    if empty := [at for at in range(count) if not any(each.stages[at].layers for each in stagings)]:
        yield Advice(
            "empty-stage",
            f"the model has too few layers for {count} stages, and none is on stage {listed(spans(empty))}. "
            "Use fewer stages, and split tensors over the other devices; dtx plan weighs both.",
            plan.spec.stages.line or None,
        )


def _fallbacks(whole: Plan, report: Report) -> Iterator[Advice]:
    """A module that was not opened stands in the way of every split, even where nothing is gathered for it."""
    unopened = {
        node.name: node.attrs[WHY_WHOLE] for node in whole.model.nodes if UNOPENED in node.attrs
    }
    for name, reason in unopened.items():
        yield Advice(
            "fallback", f"the compiled module in {name} runs whole on one device, as {reason}."
        )
    by_op: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for fallback in (each for plan in report.signatures.values() for each in plan.fallbacks):
        if fallback.sharded and fallback.node not in unopened:
            by_op[fallback.op, fallback.reason][fallback.node] = None
    for (op, reason), nodes in by_op.items():
        yield Advice(
            "fallback",
            f"{op} runs whole on gathered operands, as {reason}: {listed(folded(nodes))}.",
        )


def _idle_split(plan: FunctionPlan, tracer: Tracer) -> Iterator[Advice]:
    """At a large batch, unless one is stated: at a small one the work on weights would hide that on the batch."""
    program, cost_model = plan.partitioned.program, plan.decision_model
    if not any(
        {*value.sharding.axes} - {MICRO} for step in program.walk() for value in step.inputs
    ):
        return
    shares = shares_of_work(program, cost_model)
    busiest, total = (
        max(sum((own for _, own, _ in shares), cost_model.folded(cost_model.zeros()))),
        sum(whole for *_, whole in shares),
    )
    if not total or busiest < NEARLY_ALL * total:
        return
    heaviest = max(shares, key=lambda share: share[1].max())[0]
    makers = {value: step for step in program.walk() for value in step.outputs}

    def earlier(step: Step) -> list[Step]:
        return (
            []
            if isinstance(step, Collective) and step.axes
            else [makers[v] for v in step.inputs if v in makers]
        )

    ends: list[Collective] = [
        step for step in in_order([heaviest], earlier) if isinstance(step, Collective) and step.axes
    ]
    ends += [step for step in program.walk() if isinstance(step, AllGather)]
    advice, line = (
        f"Most is in {heaviest.node.name} ({heaviest.node.op}), which no split reaches.",
        None,
    )
    if ends:
        node, axes = ends[0].node, ends[0].axes
        why = next(
            (f", as {each.reason}" for each in plan.partitioned.fallbacks if each.node is node), ""
        )
        advice, line = (
            f"It ends at {node.name} ({node.op}){why}.",
            _first_line(tracer.causes(node.inputs, axes)),
        )
    share = f"the busiest device does {min(busiest / total, 1):.0%} of the original's work"
    message = f"in {plan.function.name} the split saves no time: {share}. {advice} See dtx inspect program."
    yield Advice("idle-split", message, line)
