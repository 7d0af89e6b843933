"""Running `dtx check`: planning a model, and judging the plan by its limits and its baseline."""

from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from dtx.checking.changes import compare
from dtx.checking.findings import Finding
from dtx.checking.limits import LimitResult, enforce
from dtx.errors import InputError
from dtx.output.guard import FileDestination
from dtx.planning.request import Request
from dtx.report.baseline import (
    Baseline,
    Figures,
    RecordedSignature,
    baseline_text,
    is_baseline,
    summarize,
)
from dtx.report.building import build_report
from dtx.report.document import Guess, Report
from dtx.report.stored import read_baseline
from dtx.report.wording import sizes_note

_SEVERITIES = ("error", "warning", "note")


class SampledFigures(Figures):
    """A signature's costs, with the input sizes and the guesses that they were computed for."""

    sample_shapes: dict[str, list[int] | None]
    guesses: list[Guess]


class BaselineResult(Struct):
    """How a plan fares against its baseline."""

    path: str
    updated: bool
    passed: bool
    changed: bool


class Verdict(Struct):
    """What `dtx check --format json` prints, and `dtx.check` returns."""

    passed: bool
    spec: str | None
    mesh: dict[str, int]
    device_weight_bytes: int
    signatures: dict[str, SampledFigures]
    assumptions: str
    limits: list[LimitResult]
    baseline: BaselineResult | None
    findings: list[Finding]


def check_plan(request: Request, baseline: Path | None, update: bool) -> Verdict:
    """Check a plan against its spec's limits and a baseline. `update` records the baseline anew."""
    destination = None
    if update:
        if baseline is None:
            raise InputError("--update needs the file to write: add --baseline plan.json")
        destination = FileDestination(baseline, request.files, is_own=is_baseline)
        destination.check()  # before the planning, which takes time

    plan = request.plan()
    report = build_report(plan)
    summary = summarize(report)
    limits, broken_limits = enforce(plan.spec.limits, report)

    changes: list[Finding] = []
    baseline_result = None
    if baseline is not None:
        changes = _changes(baseline, summary, report, update)
        if destination:
            destination.write(baseline_text(summary).encode())
            changes = [replace(change, severity="note") for change in changes]
        baseline_result = BaselineResult(
            str(baseline), updated=update, passed=_has_no_error(changes), changed=bool(changes)
        )

    warnings = [
        Finding("warning", warning.code, warning.message, warning.spec_line)
        for warning in report.warnings
    ]
    findings = [*changes, *broken_limits, *warnings]
    findings.sort(key=lambda finding: _SEVERITIES.index(finding.severity))
    figures = {
        name: _figures(recorded, report.signatures[name].guesses)
        for name, recorded in summary.signatures.items()
    }
    return Verdict(
        passed=_has_no_error(findings),
        spec=report.source.spec,
        mesh=report.mesh,
        device_weight_bytes=summary.device_weight_bytes,
        signatures=figures,
        assumptions=sizes_note(report.signatures.values()),
        limits=limits,
        baseline=baseline_result,
        findings=findings,
    )


def _has_no_error(findings: Iterable[Finding]) -> bool:
    return all(finding.severity != "error" for finding in findings)


def _figures(recorded: RecordedSignature, guesses: list[Guess]) -> SampledFigures:
    return SampledFigures(
        communication_bytes=recorded.communication_bytes,
        collectives=recorded.collectives,
        peak_device_bytes=recorded.peak_device_bytes,
        device_flops=recorded.device_flops,
        sample_shapes={key: entry.sample_shape for key, entry in recorded.inputs.items()},
        guesses=guesses,
    )


def _changes(baseline: Path, summary: Baseline, report: Report, update: bool) -> list[Finding]:
    if not update and not baseline.exists():
        raise InputError(
            f"there is no baseline at {baseline}. Record one by adding --update, and commit it."
        )
    try:
        return compare(read_baseline(baseline), summary, report)
    except InputError:
        if update:  # Replacing a missing or damaged baseline is what --update is for.
            return []
        raise
