"""`dtx explain`: why a tensor has its layout, from a pin through the conflicts on the way."""

from collections.abc import Iterable, Iterator

from dtx.errors import InputError
from dtx.ir import Node, Value
from dtx.ir.editing import Users
from dtx.planning.partition.expander import Alternative
from dtx.planning.plan import FunctionPlan, Plan
from dtx.report.causes import Link, Tracer
from dtx.report.document import Report, Signature
from dtx.report.names import fold_names
from dtx.report.render.tables import no_match
from dtx.report.wording import sizes_note
from dtx.rules import Trait, has
from dtx.sharding import MICRO, Sharding
from dtx.spec.globs import canonical, matches
from dtx.text import Json, listed


def explain(plan: Plan, report: Report, name: str) -> Json:
    """What `dtx explain --json` prints.

    `name` is that of an input, an output, a weight or a tensor. It may also be a glob, or the end
    of a name, if only one matches.
    """
    tracer = Tracer(plan)
    function, value = _find(plan, name)
    kind, name = tracer.name(value)
    signature = report.signatures[function.function.name]
    entries = report.variables if kind == "variable" else getattr(signature, f"{kind}s")
    if name in entries:
        type_text = entries[name].type_text()
        place = entries[name].place
    else:
        type_text = repr(value).rpartition(": ")[2]
        place = tracer.place(value)

    is_pinned = value in plan.pins
    table = next((held for each, held in plan.tables.items() if each.handle is value), None)
    is_replicated = not is_pinned and not table and not _mesh_axes(tracer.sharding(value))
    # For a replicated tensor, trace the operand whose split ends there.
    traced = value
    if is_replicated:
        traced = _split_operand(tracer, value) or value
    axes = [] if is_pinned else _mesh_axes(tracer.sharding(traced))
    chains = {axis: tracer.chain(traced, axis) for axis in axes}

    nearby = _ops_around(function, value)
    on_the_way = [link.node for chain in chains.values() for link in chain]
    nearby_names = {node.name for node in nearby}
    transfers = [
        transfer
        for transfer in signature.collectives
        if transfer.node in nearby_names or transfer.tensor == traced.name
    ]
    return {
        "name": name,
        "kind": kind,
        "signature": function.function.name,
        "type": type_text,
        "layout": tracer.layout_text(value),
        "at": place.to_json(),
        "placed_because": [_why_there(plan, function, value, axis) for axis in place.to_json()],
        "pin": tracer.pin(value) if is_pinned else None,
        "held_on": table.holders if table else None,
        "whole_because": _why_replicated(plan, tracer, function, value) if is_replicated else None,
        "chains": [_chain(plan, tracer, traced, axis, links) for axis, links in chains.items()],
        "conflicts": list(_conflicts(plan, tracer, dict.fromkeys([*on_the_way, *nearby]))),
        "transfers": transfers,
        "tiles": _tiles(signature, kind, name),
        "assumptions": sizes_note([signature]),
    }


def _tiles(signature: Signature, kind: str, name: str) -> Json | None:
    """How loops over tiles compute and read an input, an output or a tensor."""
    tiling = signature.tiling
    if not tiling or kind == "variable":
        return None
    tensor_name = signature.outputs[name].tensor if kind == "output" else name
    tensor = None if kind == "input" else signature.tensors.get(tensor_name)
    node_name = tensor_name.partition(":")[0]
    return {
        "counts": tiling.counts.get(name) if kind == "input" else None,
        "computed": (tensor.tile or None) if tensor else None,
        "untiled": next((op for op in tiling.untiled_ops if op.node == node_name), None),
        "read": {
            loop.name: loop.reads[tensor_name] for loop in tiling.loops if tensor_name in loop.reads
        },
    }


def _find(plan: Plan, asked: str) -> tuple[FunctionPlan, Value]:
    """The tensor that a name stands for. Of several signatures, `serving_default` is preferred."""
    functions = sorted(plan.signatures, key=lambda each: each.function.name != "serving_default")
    known: dict[str, tuple[FunctionPlan, Value]] = {}
    for function in functions:
        for name, value in _named_values(plan, function):
            known.setdefault(name, (function, value))

    asked = canonical(asked)
    if asked in known:
        return known[asked]
    fitting = [name for name in known if matches([name], asked) or name.endswith(f"/{asked}")]
    if not fitting:
        raise no_match(asked, known)
    if len({known[name][1] for name in fitting}) > 1:
        examples = listed(fold_names(fitting), 6)
        raise InputError(f"{asked!r} fits {len(fitting):,} names; give one of them: {examples}")
    return known[fitting[0]]


def _named_values(plan: Plan, signature: FunctionPlan) -> Iterator[tuple[str, Value]]:
    """A signature's inputs, outputs, weights and tensors, under each of their names."""
    function = signature.function
    yield from function.inputs.items()
    yield from signature.outputs.items()
    users = Users(function.graph)
    for weight in plan.model.variables:
        if users.count(weight.handle):
            yield from ((name, weight.handle) for name in weight.names)
    for node in function.graph.walk():
        yield from ((value.name, value) for value in node.outputs)
    yield from ((value.name, value) for value in plan.analysis.folded[function])


def _mesh_axes(sharding: Sharding) -> list[str]:
    """The axes along which its blocks differ, without that of the micro-batches."""
    return [axis for axis in (*sharding.axes, *sharding.pending) if axis != MICRO]


def _split_operand(tracer: Tracer, value: Value) -> Value | None:
    """The first operand of its op that is not replicated."""
    if value.producer is None or value.is_known:
        return None
    split = (operand for operand in value.producer.inputs if _mesh_axes(tracer.sharding(operand)))
    return next(split, None)


def _ops_around(function: FunctionPlan, value: Value) -> list[Node]:
    """The op that produces a value, and those that use the value or a copy of it."""
    graph = function.function.graph
    # An output is a Value of its own, so that it can have another layout than the graph's result.
    results = dict(zip(function.outputs.values(), graph.results, strict=True))
    producer = results.get(value, value).producer
    nodes = [producer] if producer else []
    copies = {value}
    for node in graph.walk():
        if not copies.isdisjoint(node.inputs):
            nodes.append(node)
            if has(node, Trait.KEEPS_ELEMENTS):
                copies.update(node.outputs)
    return nodes


def _why_there(plan: Plan, function: FunctionPlan, value: Value, axis: str) -> str:
    """Why only some indices of this axis hold the value."""
    placements = plan.placements
    if value in placements.lines and axis in placements.values[value]:
        return f"{plan.spec.location(placements.lines[value])} places it along {axis}"
    if value in placements.experts:
        return (
            f"it is a slice of a weight that is split over {axis}, "
            "and it costs less to bring the data to it"
        )
    if value.producer is not None and axis in placements.nodes.get(value.producer, ()):
        return f"its op runs beside a weight or an operand that has its place along {axis}"
    if value in function.function.graph.args:
        return f"along {axis}, it is fed only to the devices that use it"
    if plan.spec.stages and axis == plan.spec.stages.axis:
        return (
            "balancing the stages leaves it there; "
            "what is small or cheap is on each stage that uses it"
        )
    return f"along {axis}, that moves the fewest bytes"


def _why_replicated(plan: Plan, tracer: Tracer, function: FunctionPlan, value: Value) -> str:
    if value.is_known:
        return (
            "it is a constant, or follows from sizes alone, "
            "so each device computes the block that it needs"
        )
    if value.producer is not None and value not in function.partitioned.held:
        return "no device computes it: only its shape is used"
    for fallback in function.partitioned.fallbacks:
        if fallback.node is value.producer:
            return f"its op, {fallback.node.op}, runs replicated: {fallback.reason}"
    if reasons := plan.shardings.reasons.get(value):
        return (
            f"{reasons[0].node.name} would take it split over {', '.join(reasons[0].axes)}, but "
            "every device can have all of it, and slicing it is free, whereas gathering it is not"
        )
    if operand := _split_operand(tracer, value):
        _, name = tracer.name(operand)
        layout = tracer.layout_text(operand)
        return f"its operand {name} is {layout}, which is reduced or gathered on the way"
    return "no split from the spec reaches it"


def _chain(plan: Plan, tracer: Tracer, value: Value, axis: str, links: list[Link]) -> Json:
    """The ops through which one axis propagated to a value."""
    start = links[0].source if links else value
    steps = [
        {
            "name": tracer.name(link.target)[1],
            "layout": tracer.layout_text(link.target),
            "node": link.node.name,
            "op": link.node.op,
            "forward": link.forward,
        }
        for link in links
    ]
    pin = tracer.pin(start) if start in plan.pins else None
    return {"axis": axis, "start": tracer.name(start)[1], "pin": pin, "steps": steps}


def _conflicts(plan: Plan, tracer: Tracer, nodes: Iterable[Node]) -> Iterator[Json]:
    """For each of these ops whose tensors disagreed, the options that were priced."""
    for function in plan.signatures:
        for node in nodes:
            if node in function.partitioned.alternatives:
                yield _conflict(plan, tracer, function, node)


def _conflict(plan: Plan, tracer: Tracer, function: FunctionPlan, node: Node) -> Json:
    options = function.partitioned.alternatives[node]
    sizes = {
        key: [function.decision_model.size(dim) for dim in value.dims]
        for key, value in function.function.inputs.items()
    }
    tensors = [
        _tensor(plan, tracer, "operand", value, tracer.sharding(value))
        for value, _ in _read_operands(node, options[0])
    ]
    tensors += [
        _tensor(plan, tracer, "result", value, plan.shardings.of(value)) for value in node.outputs
    ]
    ranked = sorted(options, key=lambda option: (not option.chosen, option.bytes))
    return {
        "node": node.name,
        "op": node.op,
        "priced_at": sizes,
        "tensors": tensors,
        "options": [_option(plan, node, option) for option in ranked],
    }


def _read_operands(node: Node, option: Alternative) -> list[tuple[Value, Sharding]]:
    """The operands whose elements the op reads, each with its sharding under this option."""
    pairs = zip(node.inputs, option.operands, strict=True)
    return [(value, sharding) for value, sharding in pairs if sharding is not None]


def _option(plan: Plan, node: Node, option: Alternative) -> Json:
    operands = [
        sharding.describe(value.dims, plan.micro_mesh)
        for value, sharding in _read_operands(node, option)
    ]
    return {"operands": operands, "bytes": option.bytes, "chosen": option.chosen}


def _tensor(plan: Plan, tracer: Tracer, role: str, value: Value, sharding: Sharding) -> Json:
    return {
        "role": role,
        "name": value.name,
        "layout": sharding.describe(value.dims, plan.micro_mesh),
        "causes": tracer.causes([value], (*sharding.axes, *sharding.pending)),
    }
