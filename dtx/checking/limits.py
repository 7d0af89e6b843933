"""Holding a plan to the `limits` of its spec."""

from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from dtx.checking.findings import Finding, Share, largest, lines_of
from dtx.report.document import Report, Signature
from dtx.sharding import Mesh
from dtx.spec import Limit, Limits
from dtx.text import counted, rough, size


class LimitResult(Struct):
    """How a plan fares against one limit."""

    name: str
    limit: int
    actual: int
    passed: bool
    text: str


class _Measure(Struct):
    subject: str
    amount: int
    shares: list[Share]
    signature: str | None = None
    is_guessed: bool = False


def enforce(limits: Limits, report: Report) -> tuple[list[LimitResult], list[Finding]]:
    """A verdict for each limit that is set, and a finding for each that is broken."""
    verdicts, findings = [], []
    for name, limit in vars(limits).items():
        if limit is None:
            continue
        measures, unit = _MEASURES[name]
        taken = list(measures(report, limit))
        worst = max(taken, key=lambda each: each.amount)
        is_switch, mark = name.startswith("allow_"), rough(worst.is_guessed)
        allowed = 0 if is_switch else limit.value
        passed = worst.amount <= allowed or (is_switch and limit.value)
        if is_switch:
            text = f"{worst.subject}: {worst.amount}, and {'they are' if limit.value else 'none is'} allowed"
        else:
            margin = f"{unit(worst.amount - allowed)} over" if not passed else "within"
            share = f" (+{worst.amount / allowed - 1:.1%})" if allowed and not passed else ""
            text = f"{worst.subject}: {mark}{unit(worst.amount)}, {margin} the limit of {unit(allowed)}{share}"
        verdicts.append(LimitResult(name, limit.value, worst.amount, passed, text))
        if not passed:
            broken = [each.signature for each in taken if each.signature and each.amount > allowed]
            details = largest(worst.shares, unit, mark)
            findings.append(Finding("error", name, text, limit.line or None, details, broken))
    return verdicts, findings


def _weight_shares(report: Report, loads: Sequence[int]) -> dict[str, Share]:
    """On the device with the greatest load."""
    mesh, device = Mesh(report.mesh), loads.index(max(loads))
    return {
        name: Share(name, f"weight {entry.layout_text()}", entry.device_bytes, lines_of([entry]))
        for name, entry in report.variables.items()
        if device in entry.holders(mesh)
    }


def peak_shares(plan: Signature) -> list[Share]:
    return [
        Share(each.tensor, "live at the peak", each.bytes, lines_of(each.causes))
        for each in plan.largest_at_peak
    ]


def _transfer_shares(plan: Signature, key: str) -> list[Share]:
    return [
        Share(each.layer, f"{each} for {each.cause_op}", getattr(each, key), lines_of(each.causes))
        for each in plan.collectives
    ]


def _traffic(report: Report, _: Limit[int]) -> Iterator[_Measure]:
    for name, plan in report.signatures.items():
        shares = _transfer_shares(plan, "bytes")
        yield _Measure(
            "traffic in one call", plan.communication_bytes, shares, name, "traffic" in plan.guessed
        )


def _collectives(report: Report, _: Limit[int]) -> Iterator[_Measure]:
    for name, plan in report.signatures.items():
        shares = _transfer_shares(plan, "repeats")
        yield _Measure(
            "collectives in one call",
            plan.collective_count,
            shares,
            name,
            "collectives" in plan.guessed,
        )


def _weights(report: Report, _: Limit[int]) -> Iterator[_Measure]:
    shares = list(_weight_shares(report, report.device_weight_bytes).values())
    yield _Measure("weights on the fullest device", max(report.device_weight_bytes), shares)


def _memory(report: Report, _: Limit[int]) -> Iterator[_Measure]:
    for name, plan in report.signatures.items():
        loads = [
            sum(pair)
            for pair in zip(report.device_weight_bytes, plan.device_activation_bytes, strict=True)
        ]
        shares = [*_weight_shares(report, loads).values(), *peak_shares(plan)]
        yield _Measure(
            "peak memory on the fullest device",
            plan.peak_device_bytes,
            shares,
            name,
            "memory" in plan.guessed,
        )


def _replicated(report: Report, limit: Limit[int]) -> Iterator[_Measure]:
    shares = _weight_shares(report, report.device_weight_bytes)
    whole = [s for name, s in shares.items() if report.variables[name].is_replicated]
    most = max((share.amount for share in whole), default=0)
    yield _Measure(
        "the largest replicated weight",
        most,
        [share for share in whole if share.amount > limit.value],
    )


def _fallbacks(report: Report, _: Limit[int]) -> Iterator[_Measure]:
    for name, plan in report.signatures.items():
        shares = [Share(each.node, f"{each.op}, as {each.reason}", 1) for each in plan.fallbacks]
        yield _Measure("ops that run whole", len(shares), shares, name)


def _guesses(report: Report, _: Limit[int]) -> Iterator[_Measure]:
    for name, plan in report.signatures.items():
        shares = [
            Share(each.name, f"{each.what}; state it under `{each.section}`", 1)
            for each in plan.guesses
        ]
        yield _Measure("guesses that costs rest on", len(shares), shares, name)


_MEASURES: dict[
    str, tuple[Callable[[Report, Limit[int]], Iterator[_Measure]], Callable[[int], str]]
] = {
    "max_communication": (_traffic, size),
    "max_device_weights": (_weights, size),
    "max_device_memory": (_memory, size),
    "max_replicated_variable": (_replicated, size),
    "max_collectives": (_collectives, "{:,}".format),
    "allow_fallbacks": (_fallbacks, lambda count: counted(count, "op")),
    "allow_guesses": (_guesses, lambda count: counted(count, "guess", "guesses")),
}
