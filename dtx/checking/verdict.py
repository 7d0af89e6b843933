"""The verdict of `dtx check`."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from dtx.checking.changes import compare
from dtx.checking.findings import Finding
from dtx.checking.limits import LimitResult, enforce
from dtx.errors import InputError
from dtx.output.guard import FileDestination
from dtx.planning.request import Request
from dtx.report.baseline import Baseline, Figures, Recorded, baseline_text, is_baseline, summarize
from dtx.report.building import build_report
from dtx.report.document import Guess, Report
from dtx.report.stored import read_baseline
from dtx.report.wording import assumptions


class SampledFigures(Figures):
    sample_shapes: dict[str, list[int] | None]
    guesses: list[Guess]


class Guarded(Struct):
    """How a plan fares against its baseline."""

    path: str
    updated: bool
    passed: bool
    changed: bool


class Verdict(Struct):
    passed: bool
    spec: str | None
    mesh: dict[str, int]
    device_weight_bytes: int
    signatures: dict[str, SampledFigures]
    assumptions: str
    limits: list[LimitResult]
    baseline: Guarded | None
    findings: list[Finding]


def check_plan(request: Request, baseline: Path | None, update: bool) -> Verdict:
    """Hold a plan to the limits in its spec and to a baseline, which `update` records instead."""
    destination = None
    if update:
        if baseline is None:
            raise InputError("--update needs the file to write: add --baseline plan.json")
        destination = FileDestination(baseline, request.files, is_own=is_baseline)
        destination.check()
    plan = request.plan()
    report = build_report(plan)
    summary, guarded = summarize(report), None
    limits, findings = enforce(plan.spec.limits, report)
    if baseline is not None:
        changes = _changes(baseline, summary, report, update)
        if destination:
            destination.write(baseline_text(summary).encode())
            changes = [replace(change, severity="note") for change in changes]
        guarded = Guarded(
            str(baseline), update, all(each.severity != "error" for each in changes), bool(changes)
        )
        findings = [*changes, *findings]
    findings += [
        Finding("warning", each.code, each.message, each.spec_line) for each in report.warnings
    ]
    findings.sort(key=lambda finding: ("error", "warning", "note").index(finding.severity))
    passed = all(finding.severity != "error" for finding in findings)
    figures = {
        name: _figures(each, report.signatures[name].guesses)
        for name, each in summary.signatures.items()
    }
    weights, assumed = summary.device_weight_bytes, assumptions(report.signatures.values())
    return Verdict(
        passed,
        report.source.spec,
        report.mesh,
        weights,
        figures,
        assumed,
        limits,
        guarded,
        findings,
    )


def _figures(plan: Recorded, guesses: list[Guess]) -> SampledFigures:
    shapes = {key: entry.sample_shape for key, entry in plan.inputs.items()}
    return SampledFigures(
        plan.communication_bytes,
        plan.collectives,
        plan.peak_device_bytes,
        plan.device_flops,
        shapes,
        guesses,
    )


def _changes(baseline: Path, summary: Baseline, report: Report, update: bool) -> list[Finding]:
    if not update and not baseline.exists():
        raise InputError(
            f"there is no baseline at {baseline}. Record one by adding --update, and commit it."
        )
    try:
        return compare(read_baseline(baseline), summary, report)
    except InputError:
        if update:  # A missing or damaged baseline is what --update is there to mend.
            return []
        raise
