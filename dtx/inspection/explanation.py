"""Why a tensor has its layout: the chain from a pin, and the conflicts on the way."""

import itertools
from collections.abc import Iterable, Iterator

from dtx.errors import InputError
from dtx.ir import Node, Value
from dtx.ir.editing import Users
from dtx.planning.plan import FunctionPlan, Plan
from dtx.report.causes import Link, Tracer
from dtx.report.document import Report
from dtx.report.names import folded, matches
from dtx.report.render.tables import no_match
from dtx.report.wording import MICRO_MARK, assumptions, demand
from dtx.rules import Trait, has
from dtx.sharding import MICRO, Place, Sharding
from dtx.text import Json, Line, counted, listed, size

_FEW_STEPS = 8


def explain(plan: Plan, report: Report, name: str) -> Json:
    """`name` is that of an input, an output, a weight or a tensor, or a glob or an ending that fits just one."""
    tracer = Tracer(plan)
    function, value = _find(plan, name)
    kind, name = tracer.name(value)
    signature = report.signatures[function.function.name]
    entries = report.variables if kind == "variable" else getattr(signature, f"{kind}s")
    sharding = tracer.sharding(value)
    pinned = value in plan.pins
    axes = () if pinned else _real_axes(sharding)
    # For a whole tensor, the story is that of the operand whose split ends here.
    split = value if pinned or axes else _split_operand(tracer, value) or value
    held = tracer.sharding(split)
    chains = {axis: tracer.chain(split, axis) for axis in (() if pinned else _real_axes(held))}
    place = entries[name].place if name in entries else tracer.place(value)
    near = _ops_around(function, value)
    on_the_way = dict.fromkeys([*(link.node for chain in chains.values() for link in chain), *near])
    near_names = {node.name for node in near}
    return {
        "name": name,
        "kind": kind,
        "signature": function.function.name,
        "type": entries[name].type_text() if name in entries else repr(value).rpartition(": ")[2],
        "layout": tracer.described(value),
        "at": place.to_json(),
        "placed_because": [_why_there(plan, function, value, axis) for axis in place.to_json()],
        "pin": tracer.pin(value) if pinned else None,
        "whole_because": None if pinned or axes else _why_whole(plan, tracer, function, value),
        "chains": [_chain(plan, tracer, split, axis, links) for axis, links in chains.items()],
        "conflicts": list(_conflicts(plan, tracer, on_the_way)),
        "transfers": [
            each
            for each in signature.collectives
            if each.node in near_names or each.tensor == split.name
        ],
        "assumptions": assumptions([signature]),
    }


def _real_axes(sharding: Sharding) -> list[str]:
    return [axis for axis in (*sharding.axes, *sharding.pending) if axis != MICRO]


def _why_there(plan: Plan, function: FunctionPlan, value: Value, axis: str) -> str:
    placements, node, stages = plan.placements, value.producer, plan.spec.stages
    if value in placements.lines and axis in placements.values[value]:
        return f"{plan.spec.where(placements.lines[value])} places it along {axis}"
    if value in placements.experts:
        return f"it is cut from a weight that is split over {axis}, and it costs less to bring the data to it"
    if node is not None and axis in placements.nodes.get(node, ()):
        return f"its op runs beside a weight or an operand that has its place along {axis}"
    if value in function.function.graph.args:
        return f"along {axis}, it is fed only to the devices that use it"
    if stages and axis == stages.axis:
        return "the cuts that balance the stages leave it there; what is small or cheap is on each stage that uses it"
    return f"along {axis}, that moves the fewest bytes"


def _find(plan: Plan, asked: str) -> tuple[FunctionPlan, Value]:
    functions = sorted(plan.signatures, key=lambda each: each.function.name != "serving_default")
    known: dict[str, tuple[FunctionPlan, Value]] = {}
    for each in functions:
        users = Users(each.function.graph)
        named = [*each.function.inputs.items(), *each.outputs.items()]
        named += [
            (name, weight.handle)
            for weight in plan.model.weights
            if users.count(weight.handle)
            for name in weight.names
        ]
        tensors = (value for node in each.function.graph.walk() for value in node.outputs)
        named += [(value.name, value) for value in (*tensors, *plan.analysis.folded[each.function])]
        for name, value in named:
            known.setdefault(name, (each, value))
    asked = asked.removesuffix(":0")
    fitting = (
        [asked]
        if asked in known
        else [n for n in known if matches([n], asked) or n.endswith(f"/{asked}")]
    )
    if not fitting:
        raise no_match(asked, known)
    if len({known[name][1] for name in fitting}) > 1:
        raise InputError(
            f"{asked!r} fits {len(fitting):,} names; give one of them: {listed(folded(fitting), 6)}"
        )
    return known[fitting[0]]


def _ops_around(function: FunctionPlan, value: Value) -> list[Node]:
    """The op that makes a value, and those that use it or a copy of it."""
    graph = function.function.graph
    behind = dict(zip(function.outputs.values(), graph.results, strict=True)).get(value, value)
    nodes, copies = [*filter(None, [behind.producer])], {value}
    for node in graph.walk():
        if not copies.isdisjoint(node.inputs):
            nodes.append(node)
            copies.update(node.outputs if has(node, Trait.KEEPS_ELEMENTS) else ())
    return nodes


def _split_operand(tracer: Tracer, value: Value) -> Value | None:
    operands = value.producer.inputs if value.producer and not value.is_known else ()
    return next((operand for operand in operands if _real_axes(tracer.sharding(operand))), None)


def _why_whole(plan: Plan, tracer: Tracer, function: FunctionPlan, value: Value) -> str:
    node = value.producer
    if value.is_known:
        return "it is a constant, or follows from sizes alone, so each device makes the part that it needs"
    if node is not None and value not in function.partitioned.held:
        return "no device computes it: only its shape is used"
    for fallback in function.partitioned.fallbacks:
        if fallback.node is node:
            return f"its op, {fallback.node.op}, runs whole: {fallback.reason}"
    if reasons := plan.layouts.reasons.get(value):
        offer = f"{reasons[0].node.name} would take it split over {', '.join(reasons[0].axes)}"
        return f"{offer}, but it can be had whole, and slicing it there is free, whereas gathering it is not"
    if operand := _split_operand(tracer, value):
        held = f"{tracer.name(operand)[1]} is {tracer.described(operand)}"
        return f"its operand {held}, which is reduced or gathered on the way"
    return "no split from the spec reaches it"


def _chain(plan: Plan, tracer: Tracer, value: Value, axis: str, links: list[Link]) -> Json:
    start = links[0].source if links else value
    steps = [
        {
            "name": tracer.name(link.target)[1],
            "layout": tracer.described(link.target),
            "node": link.node.name,
            "op": link.node.op,
            "forward": link.forward,
        }
        for link in links
    ]
    pin = tracer.pin(start) if start in plan.pins else None
    return {"axis": axis, "start": tracer.name(start)[1], "pin": pin, "steps": steps}


def _conflicts(plan: Plan, tracer: Tracer, nodes: Iterable[Node]) -> Iterator[Json]:
    for function in plan.signatures:
        options = function.partitioned.options
        if not (disputed := [node for node in nodes if node in options]):
            continue
        cost_model = function.decision_model
        sizes = {
            key: [cost_model.size(dim) for dim in each.dims]
            for key, each in function.function.inputs.items()
        }
        for node in disputed:
            used = [
                at for at, sharding in enumerate(options[node][0].operands) if sharding is not None
            ]
            tensors = [("operand", node.inputs[at]) for at in used] + [
                ("result", each) for each in node.outputs
            ]
            yield {
                "node": node.name,
                "op": node.op,
                "priced_at": sizes,
                "tensors": [_wish(plan, tracer, role, value) for role, value in tensors],
                "options": [
                    {
                        "operands": [
                            sharding.describe(value.dims, plan.micro_mesh)
                            for sharding, value in zip(option.operands, node.inputs, strict=True)
                            if sharding is not None
                        ],
                        "bytes": option.bytes,
                        "chosen": option.chosen,
                    }
                    for option in sorted(
                        options[node], key=lambda each: (not each.chosen, each.bytes)
                    )
                ],
            }


def _wish(plan: Plan, tracer: Tracer, role: str, value: Value) -> Json:
    sharding = tracer.sharding(value) if role == "operand" else plan.layouts.of(value)
    causes = tracer.causes([value], (*sharding.axes, *sharding.pending))
    return {
        "role": role,
        "name": value.name,
        "layout": sharding.describe(value.dims, plan.micro_mesh),
        "causes": causes,
    }


def explanation_lines(found: Json, spec: str | None, everything: bool = False) -> list[Line]:
    layout = Place.parse(found["at"]).beside(found["layout"])
    lines = [
        Line(f"The {found['kind']} {found['name']}, {found['type']}, is {layout}", "bold"),
        Line(),
    ]
    if found["at"]:
        lines += [Line(f"Not every device has it: {'; '.join(found['placed_because'])}."), Line()]
    if MICRO in found["layout"]:
        lines += [Line(MICRO_MARK), Line()]
    if found["pin"]:
        lines += [Line(f"It is given: {demand(found['pin'], spec)}."), Line()]
    if found["whole_because"]:
        holders = "those that do" if found["at"] else "every device"
        lines += [Line(f"It is whole on {holders}: {found['whole_because']}."), Line()]
    goal = "that operand" if found["whole_because"] else "it"
    for chain in found["chains"]:
        start = demand(chain["pin"], spec) if chain["pin"] else f"it begins at {chain['start']}"
        lines += [Line(f"How the axis {chain['axis']} reaches {goal}", "bold"), Line(f"  {start}")]
        lines += [*_step_lines(chain["steps"], everything), Line()]
    for conflict in found["conflicts"]:
        lines += [*_conflict_lines(conflict), Line()]
    if not found["conflicts"]:
        lines += [Line("There is no conflict on the way, or at the ops that use it."), Line()]
    if found["transfers"]:
        lines.append(Line("Data that moves at the ops that make and use it", "bold"))
        for each in found["transfers"]:
            moved = f"{each.bytes_text()}, {each}"
            lines.append(
                Line(f"  {moved}: {each.weight or each.tensor}, {' -> '.join(each.ends())}")
            )
        lines += [Line(found["assumptions"]), Line()]
    return lines[:-1]


def _step_lines(steps: list[Json], everything: bool) -> Iterator[Line]:
    def line(step: Json) -> Line:
        way = "forward" if step["forward"] else "backward"
        return Line(f"  {way} through {step['op']} to {step['name']}: {step['layout']}")

    for _, group in itertools.groupby(steps, lambda step: (step["layout"], step["forward"])):
        run = list(group)
        if everything or len(steps) <= _FEW_STEPS or len(run) <= 3:
            yield from map(line, run)
        else:
            skipped = Line(
                f"  ... unchanged through {counted(len(run) - 2, 'op')}; --all shows them", "dim"
            )
            yield from (line(run[0]), skipped, line(run[-1]))


def _conflict_lines(conflict: Json) -> Iterator[Line]:
    yield Line(f"Conflict at {conflict['node']} ({conflict['op']})", "bold")
    for each in conflict["tensors"]:
        lines = [str(cause.spec_line) for cause in each["causes"] if cause.spec_line]
        cause = f", from spec line {', '.join(lines)}" if lines else ""
        yield Line(f"  the {each['role']} {each['name']} is {each['layout']}{cause}")
    sizes = " ".join(
        f"{key}={','.join(map(str, shape))}" for key, shape in conflict["priced_at"].items()
    )
    yield Line(f"  Settled by the bytes that each way moves, at {sizes}:")
    for option in conflict["options"]:
        way = f"{size(option['bytes']):>10}  with operands {' and '.join(option['operands'])}"
        yield Line(f"    chosen {way}", "green") if option["chosen"] else Line(f"           {way}")
