"""Checking a plan against the `limits` of its spec."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from dtx.checking.findings import Contribution, Finding, largest, lines_of
from dtx.planning.cost.kinds import Cost
from dtx.report.document import Report, Signature, Transfer
from dtx.sharding import Mesh
from dtx.spec import Limit, Limits
from dtx.text import counted, guess_mark, size_text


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
    contributions: list[Contribution]
    signature: str | None = None
    is_guessed: bool = False


class _Metric(NamedTuple):
    """How to measure and describe what one key under `limits` bounds."""

    subject: str
    measure: Callable[[Report, Limit[int]], Iterator[_Measurement]]
    unit: Callable[[int], str] = size_text


def enforce(limits: Limits, report: Report) -> tuple[list[LimitResult], list[Finding]]:
    """A result for each limit that is set, and a finding for each that is broken."""
    results = []
    findings = []
    for name, limit in vars(limits).items():
        if limit is None:
            continue
        metric = _METRICS[name]
        measurements = list(metric.measure(report, limit))
        worst = max(measurements, key=lambda each: each.amount)
        if name.startswith("allow_"):
            most = 0
            passed = worst.amount == 0 or limit.value
            allowed = "they are" if limit.value else "none is"
            text = f"{metric.subject}: {worst.amount}, and {allowed} allowed"
        else:
            most = limit.value
            passed = worst.amount <= most
            text = _against_bound(metric, worst, most)
        results.append(LimitResult(name, limit.value, worst.amount, passed, text))
        if not passed:
            over = [
                each.signature for each in measurements if each.signature and each.amount > most
            ]
            details = largest(worst.contributions, metric.unit, guess_mark(worst.is_guessed))
            findings.append(Finding("error", name, text, limit.line or None, details, over))
    return results, findings


def _against_bound(metric: _Metric, measured: _Measurement, bound: int) -> str:
    actual = f"{metric.subject}: {guess_mark(measured.is_guessed)}{metric.unit(measured.amount)}"
    if measured.amount <= bound:
        return f"{actual}, within the limit of {metric.unit(bound)}"
    excess = metric.unit(measured.amount - bound)
    percentage = f" (+{measured.amount / bound - 1:.1%})" if bound else ""
    return f"{actual}, {excess} over the limit of {metric.unit(bound)}{percentage}"


def peak_contributions(plan: Signature) -> list[Contribution]:
    """The largest activations at a signature's peak."""
    return [
        Contribution(live.tensor, "live at the peak", live.bytes, lines_of(live.causes))
        for live in plan.largest_at_peak
    ]


def _weight_contributions(report: Report, loads: Sequence[int]) -> list[Contribution]:
    """The weights on the device with the greatest load."""
    mesh = Mesh(report.mesh)
    device = loads.index(max(loads))
    return [
        Contribution(name, f"weight {entry.layout_text()}", entry.device_bytes, lines_of([entry]))
        for name, entry in report.variables.items()
        if device in entry.holders(mesh)
    ]


def _of_transfer(transfer: Transfer, amount: int) -> Contribution:
    what = f"{transfer} for {transfer.cause_op}"
    return Contribution(transfer.layer, what, amount, lines_of(transfer.causes))


def _traffic(report: Report, _: Limit[int]) -> Iterator[_Measurement]:
    for name, plan in report.signatures.items():
        transfers = [_of_transfer(transfer, transfer.bytes) for transfer in plan.collectives]
        yield _Measurement(plan.communication_bytes, transfers, name, Cost.TRAFFIC in plan.guessed)


def _collectives(report: Report, _: Limit[int]) -> Iterator[_Measurement]:
    for name, plan in report.signatures.items():
        transfers = [_of_transfer(transfer, transfer.repeats) for transfer in plan.collectives]
        yield _Measurement(plan.collective_count, transfers, name, Cost.COLLECTIVES in plan.guessed)


def _weights(report: Report, _: Limit[int]) -> Iterator[_Measurement]:
    loads = report.device_weight_bytes
    yield _Measurement(max(loads), _weight_contributions(report, loads))


def _memory(report: Report, _: Limit[int]) -> Iterator[_Measurement]:
    for name, plan in report.signatures.items():
        by_device = zip(report.device_weight_bytes, plan.device_activation_bytes, strict=True)
        loads = [weights + activations for weights, activations in by_device]
        contributions = [*_weight_contributions(report, loads), *peak_contributions(plan)]
        yield _Measurement(plan.peak_device_bytes, contributions, name, Cost.MEMORY in plan.guessed)


def _replicated(report: Report, limit: Limit[int]) -> Iterator[_Measurement]:
    weights = _weight_contributions(report, report.device_weight_bytes)
    replicated = [weight for weight in weights if report.variables[weight.name].is_replicated]
    largest_bytes = max((weight.amount for weight in replicated), default=0)
    too_large = [weight for weight in replicated if weight.amount > limit.value]
    yield _Measurement(largest_bytes, too_large)


def _fallbacks(report: Report, _: Limit[int]) -> Iterator[_Measurement]:
    for name, plan in report.signatures.items():
        ops = [Contribution(op.node, f"{op.op}, as {op.reason}", 1) for op in plan.fallbacks]
        yield _Measurement(len(ops), ops, name)


def _guesses(report: Report, _: Limit[int]) -> Iterator[_Measurement]:
    for name, plan in report.signatures.items():
        guesses = [
            Contribution(guess.name, f"{guess.what}; give it under `{guess.section}`", 1)
            for guess in plan.guesses
        ]
        yield _Measurement(len(guesses), guesses, name)


_METRICS = {
    "max_communication": _Metric("traffic in one call", _traffic),
    "max_device_weights": _Metric("weights on the fullest device", _weights),
    "max_device_memory": _Metric("peak memory on the fullest device", _memory),
    "max_replicated_variable": _Metric("the largest replicated weight", _replicated),
    "max_collectives": _Metric("collectives in one call", _collectives, "{:,}".format),
    "allow_fallbacks": _Metric(
        "ops that run replicated", _fallbacks, lambda count: counted(count, "op")
    ),
    "allow_guesses": _Metric(
        "guesses that costs rest on", _guesses, lambda count: counted(count, "guess", "guesses")
    ),
}
