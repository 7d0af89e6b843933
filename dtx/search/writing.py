"""The spec that a search writes, and what it says when nothing fits."""

import json
import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace

from dtx.analysis.analysis import Analysis
from dtx.planning.cost.timing import Rates
from dtx.planning.guesses import Cost, Guesses
from dtx.planning.plan import Plan
from dtx.planning.resolve.pins import tensor_names
from dtx.report.names import natural
from dtx.search.ilp.highs import GAP
from dtx.search.ilp.problem import Budget
from dtx.search.pinning import Pins, excess
from dtx.sharding import Layout
from dtx.spec import Spec, match
from dtx.spec.globs import shorten
from dtx.spec.staging import STAGE_AXIS
from dtx.spec.writing import amount_line, key_text, mesh_line, place_line, sizes_line, stages_line
from dtx.text import counted, flops, rough, size

_HEADER = "# Layouts found by dtx plan."
_ROUNDING = 1e-6
_LISTED = 5  # tensors that stand in the way


def spec_text(spec: Spec, pins: Pins, analysis: Analysis, use_globs: bool = True) -> str:
    """All that `spec` holds, and the pins."""
    assert spec.mesh is not None
    model = analysis.model
    aliases: dict[str, Mapping[str, Sequence[str]]] = {
        "variables": {weight.name: weight.names for weight in model.weights},
        "tensors": {value.name: names for value, names in tensor_names(analysis).items()},
    }
    # Flags beat the spec, which a file cannot say, so each input is given by its own key.
    keys = {key: [key] for function in model.functions for key in function.input_keys}
    shapes = [
        replace(entry, key=key)
        for key, entry in match(spec.shapes, keys, "input", spec, []).items()
    ]
    sections = {"shapes": [*map(sizes_line, shapes)], "samples": [*map(sizes_line, spec.samples)]}
    sections["assume"] = [amount_line(entry.key, entry.value) for entry in spec.assume]
    for section in ("inputs", "variables", "tensors", "outputs"):
        found = {name: layout for (where, name), layout in pins.items() if where == section}
        found = shorten(found, aliases[section]) if use_globs and section in aliases else found
        sections[section] = [
            f"{key_text(pin.key)}: {_layout(pin.layout)}  # given" for pin in getattr(spec, section)
        ]
        sections[section] += [
            f"{key_text(key)}: {_layout(layout)}"
            for key, layout in sorted(found.items(), key=lambda pair: natural(pair[0]))
        ]
    sections["place"] = [f"{place_line(home)}  # given" for home in spec.place]
    limits = ((field.name, getattr(spec.limits, field.name)) for field in fields(spec.limits))
    sections["limits"] = [f"{name}: {_limit(name, limit.value)}" for name, limit in limits if limit]
    lines = [mesh_line(spec.mesh), *([stages_line(spec.stages)] if spec.stages else [])]
    for section, entries in sections.items():
        lines += [f"{section}:", *(f"  {entry}" for entry in entries)] if entries else []
    return "\n".join(lines) + "\n"


def cost_lines(plan: Plan, rates: Rates) -> Iterator[str]:
    guesses = [Guesses(signature) for signature in plan.signatures]
    peak = rough(any(each.affect(Cost.MEMORY) for each in guesses)) + size(plan.most_memory())
    yield f"On the fullest device: {size(plan.most_weights())} of weights, {peak} at the peak."
    for signature, each in zip(plan.signatures, guesses, strict=True):
        costs, mark = signature.costs, {cost: rough(each.affect(cost)) for cost in Cost}
        count = counted(sum(transfer.repeats for transfer in costs.transfers), "collective")
        yield (
            f"{key_text(signature.function.name)}: about {duration(plan.seconds(rates, signature))} a call; "
            f"{mark[Cost.WORK]}{flops(int(costs.flops.max()))} a device; "
            f"{mark[Cost.TRAFFIC]}{costs.communication:,} bytes in {mark[Cost.COLLECTIVES]}{count}."
        )
        if plan.spec.stages:
            yield f"Its stages are idle for {plan.pipeline(rates, signature).idle_share:.0%} of that time."
    bandwidths = ", ".join(f"{rates.along(axis) / 1e9:g} GB/s along {axis}" for axis in plan.mesh)
    yield f"Rates: {flops(int(rates.flops))}/s; {bandwidths}; {duration(rates.latency)} a collective."


def comment(lines: Sequence[str]) -> str:
    wrapped = (
        textwrap.fill(line, 118, initial_indent="# ", subsequent_indent="#   ") for line in lines
    )
    return "\n".join([_HEADER, *wrapped]) + "\n"


def shortfall(plan: Plan, budget: Budget) -> list[str]:
    """Why even the smallest plan does not fit."""
    device = int(plan.device_weight_bytes().argmax())
    weights = {
        weight: count
        for weight in plan.model.weights
        if (count := int(plan.weight_bytes(weight)[device]))
    }
    given = {pin.key for pin in plan.spec.variables if pin.line}
    sizes = Counter[str]()
    for weight, count in weights.items():
        pin = plan.pins.get(weight.handle)
        cause = f", pinned at {plan.spec.where(pin.line)}" if pin and pin.key in given else ""
        if weight.handle in plan.placements.lines:
            cause += f", placed at {plan.spec.where(plan.placements.lines[weight.handle])}"
        sizes[
            f"weight {weight.name} {plan.place(weight).beside(_layout(plan.layout(weight.handle)))}{cause}"
        ] = count
    if excess(plan, budget)[0]:
        what, option, limit, least = (
            "weights",
            "--max-device-weights",
            budget.weights,
            plan.most_weights(),
        )
        ways_out = "use more devices"
    else:
        what, option, limit, least = (
            "memory",
            "--max-device-memory",
            budget.memory,
            plan.most_memory(),
        )
        ways_out = "use more devices or smaller inputs"
        fullest = max(plan.signatures, key=lambda each: each.costs.peak.max())
        for value, count in fullest.costs.largest_at_peak:
            sizes[
                f"tensor {value.name} {value.sharding.describe(value.dims, plan.micro_mesh)}"
            ] += count
    return [
        f"no layouts fit in {size(limit or 0)} of {what} a device. The least found is {size(least)}, on the mesh "
        f"{mesh_title(plan.spec)}. The largest on the fullest device are:",
        *(f"{size(count):>10}  {name}" for name, count in sizes.most_common(_LISTED)),
        f"Pass {option} {least}, or {ways_out}.",
    ]


def mesh_title(spec: Spec) -> str:
    axis = spec.stages.axis if spec.stages else STAGE_AXIS
    return str(spec.mesh) if axis == STAGE_AXIS else f"{spec.mesh} with stages along {axis}"


def duration(seconds: float) -> str:
    scale, unit = next(
        ((s, u) for s, u in ((1, "s"), (1e3, "ms")) if seconds * s >= 0.9995), (1e6, "us")
    )
    return f"{seconds * scale:.3g} {unit}"


def distance(seconds: float, bound: float) -> str:
    """From the plan's estimate to the solver's lower bound."""
    if bound > seconds * (1 + _ROUNDING):
        return f"The plan beats the candidates' bound of {duration(bound)}, so how near it is to the best is unknown."
    share = max(1 - bound / seconds if seconds else 0, GAP)  # The solver proves no less.
    percent = math.ceil(round(share * 1000, 3)) / 10  # up, since it is a bound
    return f"By this estimate, the best of all candidates would save at most {percent:g}%."


def _layout(layout: Layout) -> str:
    return str(layout) if layout.axes else "replicated"


def _limit(name: str, value: int) -> str:
    if name.startswith("allow_") or name == "max_collectives" or not value:
        return json.dumps(value)
    units = (("GiB", 2**30), ("MiB", 2**20), ("GB", 10**9), ("MB", 10**6), ("KiB", 2**10), ("", 1))
    return next(f"{value // scale}{unit}" for unit, scale in units if value % scale == 0)
