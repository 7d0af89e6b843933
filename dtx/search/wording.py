"""Words what a search found: the costs of its plan, or why nothing fits."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from dtx.planning.cost.kinds import Cost
from dtx.planning.cost.timing import Rates
from dtx.planning.guesses import Guesses
from dtx.planning.plan import FunctionPlan, Plan
from dtx.report.over_limit import weights_on_device
from dtx.search.attempts import Attempt, excess
from dtx.search.ilp.highs import GAP
from dtx.search.ilp.problem import Budget
from dtx.search.writing import layout_text
from dtx.spec import Spec
from dtx.spec.staging import STAGE_AXIS
from dtx.spec.writing import key_text
from dtx.text import counted, flops_text, guess_mark, listed, merge_alike, size_text

_ROUNDING_ERROR = 1e-6
_MAX_LISTED_TENSORS = 5
_ROUNDS_UP_TO_ONE = 0.9995  # At three significant digits.


def cost_lines(plan: Plan, rates: Rates, guesses_by_signature: Sequence[Guesses]) -> Iterator[str]:
    """Sentences on a plan's memory, on each signature's time and traffic, and on the rates."""
    is_peak_guessed = any(guesses.affect(Cost.MEMORY) for guesses in guesses_by_signature)
    peak = guess_mark(is_peak_guessed) + size_text(plan.most_memory())
    yield f"A device holds at most {size_text(plan.most_weights())} of weights, {peak} at the peak."
    by_name = {
        key_text(signature.function.name): list(_call_cost_lines(plan, rates, signature, guesses))
        for signature, guesses in zip(plan.signatures, guesses_by_signature, strict=True)
    }
    for names, (first, *others) in merge_alike(by_name).items():
        yield from (f"{names}: {first}", *others)
    bandwidths = ", ".join(f"{rates.along(axis) / 1e9:g} GB/s along {axis}" for axis in plan.mesh)
    latency = _duration(rates.latency)
    yield f"Rates: {flops_text(int(rates.flops))}/s; {bandwidths}; {latency} a collective."


def _call_cost_lines(
    plan: Plan, rates: Rates, signature: FunctionPlan, guesses: Guesses
) -> Iterator[str]:
    costs = signature.costs
    marks = {cost: guess_mark(guesses.affect(cost)) for cost in Cost}
    collectives = counted(sum(transfer.repeats for transfer in costs.transfers), "collective")
    yield (
        f"about {_duration(plan.seconds(rates, signature))} a call; "
        f"{marks[Cost.WORK]}{flops_text(int(costs.flops.max()))} a device; "
        f"{marks[Cost.TRAFFIC]}{costs.communication:,} bytes in "
        f"{marks[Cost.COLLECTIVES]}{collectives}."
    )
    if plan.spec.stages:
        idle_share = plan.pipeline(rates, signature).idle_share
        mark = guess_mark(any(guesses.affect(cost) for cost in Cost if cost != Cost.MEMORY))
        yield f"Its stages are idle for {mark}{idle_share:.0%} of that time."


def mesh_title(spec: Spec) -> str:
    """A spec's mesh, the axis of its stages unless the axis's name says that, and its tiles."""
    title = str(spec.mesh)
    if spec.stages and spec.stages.axis != STAGE_AXIS:
        title += f" with stages along {spec.stages.axis}"
    if spec.tiles:
        title += f" in {counted(max(math.prod(entry.counts) for entry in spec.tiles), 'tile')}"
    return title


def verdict(spec: Spec, attempt: Attempt | None) -> str:
    """How the search on one mesh ended, in a few words."""
    title = mesh_title(attempt.plan.spec if attempt else spec)
    if attempt is None:
        return f"{title} gave no result"
    if not attempt.fits:
        return f"{title} does not fit"
    return f"{title} takes {_duration(attempt.seconds)}"


def optimality_gap(seconds: float, bound: float) -> str:
    """Says how far a plan's estimated time is above the solver's lower bound."""
    if bound > seconds * (1 + _ROUNDING_ERROR):
        return (
            f"The plan beats the candidates' bound of {_duration(bound)}, "
            "so how near it is to the best is unknown."
        )
    share = 1 - bound / seconds if seconds else 0
    share = max(share, GAP)  # The solver proves no smaller gap.
    percent = math.ceil(round(share * 1000, 3)) / 10  # Rounded up, since it is a bound.
    return f"By this estimate, the best of all candidates would save at most {percent:g}%."


def shortfall(plan: Plan, budget: Budget) -> list[str]:
    """Lines that say why even the smallest plan does not fit, and what would."""
    if excess(plan, budget).weights:
        device = int(plan.device_weight_bytes.argmax())
        sizes = _weight_sizes(plan, device)
        resource = "weights"
        limit = budget.weights
        least = plan.most_weights()
        way_out = "use more devices"
    else:
        resource = "memory"
        limit = budget.memory
        least = plan.most_memory()
        way_out = "use more devices or smaller inputs"
        signature = max(plan.signatures, key=plan.most_memory)
        device = int(plan.memory(signature).argmax())
        sizes = _weight_sizes(plan, device)
        for tensor, amount in signature.costs.largest_at_peak(device):
            layout = tensor.sharding.describe(tensor.dims, plan.micro_mesh)
            sizes[f"tensor {tensor.name} {layout}"] += amount
    unsplit = [
        table.name
        for table, held in plan.tables.items()
        if held.total_bytes and device in held.holders and not held.axes
    ]
    if unsplit:
        way_out += f". The search splits no lookup table: pin {listed(unsplit)} under `variables`"
    return [
        f"no layouts fit in {size_text(limit or 0)} of {resource} a device. The least found is "
        f"{size_text(least)}, on the mesh {mesh_title(plan.spec)}. "
        f"The fullest is device {device}, and the largest there are:",
        *(
            f"{size_text(amount):>10}  {name}"
            for name, amount in sizes.most_common(_MAX_LISTED_TENSORS)
        ),
        *(_largest_untiled_op(plan) if resource == "memory" else ()),
        f"Pass --max-device-{resource} {least}, or {way_out}.",
    ]


def _largest_untiled_op(plan: Plan) -> Iterator[str]:
    tilings = (signature.tiling for signature in plan.signatures if signature.tiling)
    steps = [step for tiling in tilings for step in tiling.untiled_steps]
    if steps:
        largest = max(steps, key=lambda step: step.bytes)
        node = largest.step.node
        yield f"Tiles cannot go through {node.name} ({node.op}), as {largest.reason}."


def _weight_sizes(plan: Plan, device: int) -> Counter[str]:
    """The bytes of each weight on a device, by a text with its layout and spec lines."""
    user_keys = {pin.key for pin in plan.spec.variables if pin.line}
    sizes: Counter[str] = Counter()
    for weight, amount in weights_on_device(plan, device).items():
        layout = plan.place(weight).appended_to(layout_text(plan.layout(weight.handle)))
        text = f"{'table' if weight in plan.tables else 'weight'} {weight.name} {layout}"
        pin = plan.pins.get(weight.handle)
        if pin and pin.key in user_keys:
            text += f", pinned at {plan.spec.location(pin.line)}"
        if weight.handle in plan.placements.lines:
            text += f", placed at {plan.spec.location(plan.placements.lines[weight.handle])}"
        sizes[text] = amount
    return sizes


def _duration(seconds: float) -> str:
    """A time with three significant digits. Estimates go down to microseconds."""
    for scale, unit in ((1, "s"), (1e3, "ms")):
        if seconds * scale >= _ROUNDS_UP_TO_ONE:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"
