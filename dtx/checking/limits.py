"""Checking a plan against the `limits` of its spec."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from dtx.checking.findings import Contribution, Finding, largest, lines_of
from dtx.planning.cost.kinds import Cost
from dtx.planning.plan import FunctionPlan, Plan
from dtx.report.devices import device_memory, index_of_largest, weights_on
from dtx.report.document import Report, Signature, Transfer
from dtx.report.names import layer_of
from dtx.report.wording import OVERHEAD, device_title
from dtx.text import counted, flops_text, guess_mark, size_text


class LimitResult(Struct):
    """How a plan fares against one limit."""

    name: str
    limit: int
    actual: int
    passed: bool
    text: str


class _Measurement(NamedTuple):
    """What a limit bounds, for one signature or for the model."""

    amount: int
    contributions: Iterable[Contribution]  # gone through only if the limit is broken
    signature: str | None = None
    is_guessed: bool = False
    device: int | None = None  # the one that has the amount, if the limit is on a single device
    allowed: int | None = None  # what the limit allows that device


class _Metric(NamedTuple):
    """How to measure and describe what one key under `limits` bounds."""

    subject: str
    measure: Callable[[Plan, Report], Iterator[_Measurement]]
    unit: Callable[[int], str] = size_text


def enforce(plan: Plan, report: Report) -> tuple[list[LimitResult], list[Finding]]:
    """A result for each limit that is set, and a finding for each that is broken."""
    results = []
    findings = []
    for name, limit in vars(plan.spec.limits).items():
        if limit is None:
            continue
        metric = _METRICS[name]
        measurements = list(metric.measure(plan, report))
        worst = max(measurements, key=lambda each: each.amount - (each.allowed or 0))
        stated = limit.value if worst.allowed is None else worst.allowed
        if name.startswith("allow_"):
            most = 0
            passed = worst.amount == 0 or limit.value
            allowed = "they are" if limit.value else "none is"
            text = f"{metric.subject}: {worst.amount}, and {allowed} allowed"
        else:
            most = stated
            passed = worst.amount <= most
            text = _against_bound(metric, worst, most)
        results.append(LimitResult(name, stated, worst.amount, passed, text))
        if not passed:
            over = [
                each.signature
                for each in measurements
                if each.signature and each.amount > (most if each.allowed is None else each.allowed)
            ]
            details = largest(worst.contributions, metric.unit, guess_mark(worst.is_guessed))
            if worst.device is not None:
                text += f", on {device_title(report.mesh, worst.device)}"
            findings.append(Finding("error", name, text, limit.line or None, details, over))
    return results, findings


def _against_bound(metric: _Metric, measured: _Measurement, bound: int) -> str:
    actual = f"{metric.subject}: {guess_mark(measured.is_guessed)}{metric.unit(measured.amount)}"
    if measured.amount <= bound:
        return f"{actual}, within the limit of {metric.unit(bound)}"
    excess = metric.unit(measured.amount - bound)
    percentage = f" (+{measured.amount / bound - 1:.1%})" if bound else ""
    return f"{actual}, {excess} over the limit of {metric.unit(bound)}{percentage}"


def peak_contributions(signature: Signature) -> list[Contribution]:
    """The largest activations at the peak of a signature's fullest device."""
    return [
        Contribution(live.tensor, "live at the peak", live.bytes, lines_of(live.causes))
        for live in signature.largest_at_peak
    ]


def _weight_contributions(report: Report, device: int) -> list[Contribution]:
    contributions = []
    for name, size in weights_on(report, device).items():
        entry = report.variables[name]
        what = f"{'table' if entry.table else 'weight'} {entry.layout_text()}"
        contributions.append(Contribution(name, what, size, lines_of([entry])))
    return contributions


def _work_contributions(signature: FunctionPlan, device: int) -> Iterator[Contribution]:
    """A device's arithmetic, by layer and by whether the layer's ops are split."""
    amounts: Counter[tuple[str, str]] = Counter()
    for step, flops in signature.costs.flops_by_step(device).items():
        used = {axis for value in (*step.inputs, *step.outputs) for axis in value.sharding.axes}
        axes = [axis for axis in signature.cost_model.mesh.physical if axis in used]
        what = f"split over {', '.join(axes)}" if axes else "not split"
        amounts[layer_of(step.node.name), what] += flops
    for (layer, what), amount in amounts.items():
        yield Contribution(layer, what, amount)


def _of_transfer(transfer: Transfer, amount: int) -> Contribution:
    what = f"{transfer} for {transfer.cause_op}"
    return Contribution(transfer.layer, what, amount, lines_of(transfer.causes))


def _traffic(_: Plan, report: Report) -> Iterator[_Measurement]:
    for name, call in report.signatures.items():
        transfers = [_of_transfer(transfer, transfer.bytes) for transfer in call.collectives]
        yield _Measurement(call.communication_bytes, transfers, name, Cost.TRAFFIC in call.guessed)


def _collectives(_: Plan, report: Report) -> Iterator[_Measurement]:
    for name, call in report.signatures.items():
        transfers = [_of_transfer(transfer, transfer.repeats) for transfer in call.collectives]
        yield _Measurement(call.collective_count, transfers, name, Cost.COLLECTIVES in call.guessed)


def _fullest(plan: Plan, name: str, amounts: Sequence[int]) -> tuple[int, int]:
    """The device that has the least room under one of the `CAPACITIES`, and what it is allowed."""
    allowed = plan.spec.by_device(plan.spec.limits.capacities[name])
    over = [amount - most for amount, most in zip(amounts, allowed, strict=True)]
    device = index_of_largest(over)
    return device, allowed[device]


def _weights(plan: Plan, report: Report) -> Iterator[_Measurement]:
    amounts = report.device_weight_bytes
    device, allowed = _fullest(plan, "max_device_weights", amounts)
    weights = _weight_contributions(report, device)
    yield _Measurement(amounts[device], weights, device=device, allowed=allowed)


def _memory(plan: Plan, report: Report) -> Iterator[_Measurement]:
    for name, call in report.signatures.items():
        amounts = device_memory(report, call)
        device, allowed = _fullest(plan, "max_device_memory", amounts)
        held = _weight_contributions(report, device)
        if device == call.largest_at_peak_on:
            held += peak_contributions(call)
            if call.overhead_at_peak:
                held.append(Contribution("overhead", OVERHEAD, call.overhead_at_peak))
        is_guessed = Cost.MEMORY in call.guessed
        yield _Measurement(amounts[device], held, name, is_guessed, device, allowed)


def _work(plan: Plan, report: Report) -> Iterator[_Measurement]:
    for signature in plan.signatures:
        name = signature.function.name
        call = report.signatures[name]
        device = index_of_largest(call.device_flops)
        layers = _work_contributions(signature, device)
        is_guessed = Cost.WORK in call.guessed
        yield _Measurement(call.device_flops[device], layers, name, is_guessed, device)


def _replicated(plan: Plan, report: Report) -> Iterator[_Measurement]:
    limit = plan.spec.limits.max_replicated_variable
    assert limit is not None
    weights = _weight_contributions(report, device=0)
    replicated = [weight for weight in weights if report.variables[weight.name].is_replicated]
    largest_bytes = max((weight.amount for weight in replicated), default=0)
    too_large = [weight for weight in replicated if weight.amount > limit.value]
    yield _Measurement(largest_bytes, too_large)


def _fallbacks(_: Plan, report: Report) -> Iterator[_Measurement]:
    for name, call in report.signatures.items():
        ops = [Contribution(op.node, f"{op.op}, as {op.reason}", 1) for op in call.fallbacks]
        yield _Measurement(len(ops), ops, name)


def _guesses(_: Plan, report: Report) -> Iterator[_Measurement]:
    for name, call in report.signatures.items():
        guesses = [
            Contribution(guess.name, f"{guess.what}; give it under `{guess.section}`", 1)
            for guess in call.guesses
        ]
        yield _Measurement(len(guesses), guesses, name)


_METRICS = {
    "max_communication": _Metric("traffic in one call", _traffic),
    "max_device_weights": _Metric("weights on the fullest device", _weights),
    "max_device_memory": _Metric("peak memory on the fullest device", _memory),
    "max_replicated_variable": _Metric("the largest replicated weight", _replicated),
    "max_collectives": _Metric("collectives in one call", _collectives, "{:,}".format),
    "max_device_flops": _Metric("work on the busiest device", _work, flops_text),
    "allow_fallbacks": _Metric(
        "ops that run replicated", _fallbacks, lambda count: counted(count, "op")
    ),
    "allow_guesses": _Metric(
        "guesses that costs rest on", _guesses, lambda count: counted(count, "guess", "guesses")
    ),
}
