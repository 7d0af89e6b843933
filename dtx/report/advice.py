"""Warns about plans that are valid but probably not what the user wants.

Each warning has a code that programs rely on. The checks here concern the model and the spec.
Those on wasted memory, traffic and work are in `inefficiencies.py`.
"""

from collections import defaultdict
from collections.abc import Iterator

from dtx.planning.plan import Plan
from dtx.report import inefficiencies
from dtx.report.causes import Tracer
from dtx.report.document import Advice, Report
from dtx.report.names import fold_names
from dtx.report.over_limit import explain_over_limit
from dtx.report.tiles import advise_on_tiles
from dtx.sharding.exported import EXPORTED_SHARDING
from dtx.text import listed, spans
from dtx.tf.ops.random_ops import MISMATCH_WARNING
from dtx.tf.ops.xla import UNOPENED, WHY_REPLICATED


def advise(plan: Plan, report: Report, tracer: Tracer) -> list[Advice]:
    """All warnings about a plan, with each message once."""
    warnings = [
        *_stages_over_limit(plan),
        *_left_out_signatures(plan),
        *_unmatched_random_ops(plan),
        *_unknown_ranks(plan),
        *_ignored_shardings(plan),
        *_unused_axes(plan),
        *_unused_assumptions(plan),
        *inefficiencies.replicated_weights(plan, report),
        *inefficiencies.gathered_weights(report),
        *inefficiencies.round_trips(plan, tracer),
        *inefficiencies.imbalance(plan, report, tracer),
        *_empty_stages(plan, report),
        *_fallbacks(plan, report),
        *inefficiencies.idle_splits(plan, tracer),
        *advise_on_tiles(report),
    ]
    return list({warning.message: warning for warning in warnings}.values())


def _stages_over_limit(plan: Plan) -> Iterator[Advice]:
    if sentences := explain_over_limit(plan):
        yield Advice("no-cut-fits", " ".join(sentences))


def _left_out_signatures(plan: Plan) -> Iterator[Advice]:
    for name, reason in plan.model.left_out.items():
        yield Advice("signature-left-out", f"{name} is left out, since {reason}.")


def _unmatched_random_ops(plan: Plan) -> Iterator[Advice]:
    names_by_reason: dict[str, dict[str, None]] = defaultdict(dict)
    for node in plan.model.nodes:
        if MISMATCH_WARNING in node.attrs:
            names_by_reason[node.attrs[MISMATCH_WARNING]][node.name] = None
    for reason, names in names_by_reason.items():
        yield Advice(
            "seeded-random",
            f"{listed(fold_names(names))} may not give the original's seeded numbers: {reason}.",
        )


def _unknown_ranks(plan: Plan) -> Iterator[Advice]:
    """Warns of inputs of unknown rank, in signatures that have no other input to split."""
    keys: list[str] = []
    for function in plan.model.functions:
        if not any(value.rank for value in function.graph.args):
            keys.extend(key for key, value in function.inputs.items() if value.shape is None)
    has_axes_to_split_over = plan.micro_mesh.devices > plan.mesh.ways(plan.spec.placing_axes)
    if keys and has_axes_to_split_over:
        yield Advice(
            "unknown-rank",
            f"the model does not fix the rank of {listed(dict.fromkeys(keys))}, so every device "
            f"gets all of it. To split it, give its rank, as in --shape '{keys[0]}=?,?'.",
        )


def _ignored_shardings(plan: Plan) -> Iterator[Advice]:
    """Warns of shardings that the model declares and that did not become pins.

    A user whose spec has layouts of its own does not miss them, and gets no warning.
    """
    origins = {pin.origin for pin in plan.pins.values()}
    if plan.mesh.devices == 1 or "spec" in origins:
        return
    annotated = (node for node in plan.model.nodes if EXPORTED_SHARDING in node.attrs)
    for declared in dict.fromkeys(node.attrs[EXPORTED_SHARDING] for node in annotated):
        layout = declared.layout(plan.mesh, plan.spec.placing_axes)
        is_split = any(any(block) for block in declared.blocks)
        is_ignored = layout is None or "model" not in origins
        if is_split and is_ignored:
            yield Advice(
                "shardings-ignored",
                f"the model declares shardings for {declared.mesh_description}, "
                "and some do not fit this mesh. "
                "To take them as pins, give a mesh of the export's shape.",
            )


def _unused_axes(plan: Plan) -> Iterator[Advice]:
    used = {axis for sharding in plan.shardings.by_value.values() for axis in sharding.axes}
    for axis, count in plan.mesh.items():
        if count > 1 and axis not in used and axis not in plan.spec.placing_axes:
            yield Advice(
                "unused-axis",
                f"nothing is split over the axis {axis}, so {count} devices repeat each other's "
                "work. Use it in a layout, or take it out of the mesh.",
            )


def _unused_assumptions(plan: Plan) -> Iterator[Advice]:
    for entry in plan.unused_assumptions:
        yield Advice(
            "unused-assumption",
            f"{entry.key!r} under `assume` changes no cost, since the graph determines what it "
            "matches. Remove it.",
            spec_line=entry.line or None,
        )


def _empty_stages(plan: Plan, report: Report) -> Iterator[Advice]:
    stagings = [signature.staging for signature in report.signatures.values() if signature.staging]
    if not stagings or plan.spec.stages is None:
        return
    count = len(stagings[0].stages)
    empty = [
        index
        for index in range(count)
        if not any(staging.stages[index].layers for staging in stagings)
    ]
    if empty and count > 1:
        yield Advice(
            "empty-stage",
            f"the model has too few layers for {count} stages, and none is on stage "
            f"{listed(spans(empty))}. Use fewer stages, and split tensors over the other devices; "
            "dtx plan weighs both.",
            spec_line=plan.spec.stages.line or None,
        )


def _fallbacks(plan: Plan, report: Report) -> Iterator[Advice]:
    """Warns of the ops that run replicated and make their operands be gathered.

    A StableHLO module that could not be opened gets a warning even if nothing is gathered for it,
    since it prevents every split.
    """
    unopened = {
        node.name: node.attrs[WHY_REPLICATED] for node in plan.model.nodes if UNOPENED in node.attrs
    }
    for name, reason in unopened.items():
        yield Advice(
            "fallback", f"the compiled module in {name} runs unsplit on one device, as {reason}."
        )
    names_by_cause: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for signature in report.signatures.values():
        for fallback in signature.fallbacks:
            if fallback.sharded and fallback.node not in unopened:
                names_by_cause[fallback.op, fallback.reason][fallback.node] = None
    for (op, reason), names in names_by_cause.items():
        yield Advice(
            "fallback",
            f"{op} runs replicated on gathered operands, as {reason}: {listed(fold_names(names))}.",
        )
