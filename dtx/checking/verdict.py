"""Running `dtx check`: planning a model, and judging the plan by its limits and its baseline."""

import re
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict, replace

from dtx.checking.changes import NO_SLACK, compare
from dtx.checking.findings import Finding
from dtx.checking.limits import LimitResult, enforce
from dtx.errors import InputError
from dtx.output.guard import FileDestination
from dtx.planning.request import Request
from dtx.report.baseline import (
    Baseline,
    Figures,
    baseline_text,
    figures,
    is_baseline,
    summarize,
)
from dtx.report.building import build_report
from dtx.report.devices import fullest_device
from dtx.report.document import Guess, Report
from dtx.report.names import natural_key
from dtx.report.stored import read_baseline
from dtx.report.wording import sizes_note, time_notes

_SEVERITIES = ("error", "warning", "note")
_PERCENTAGE = re.compile(r"(?P<number>[0-9]{1,6}|[0-9]{0,6}\.[0-9]{1,20}) ?%?")


class SampledFigures(Figures):
    """A signature's costs, with the input sizes and the guesses that they were computed for."""

    sample_shapes: dict[str, list[int] | None]
    guesses: list[Guess]
    fullest_device: int
    estimated_seconds: float | UnsetType = UNSET  # if rates were given


class BaselineResult(Struct):
    """How a plan fares against its baseline."""

    path: str
    updated: bool
    passed: bool
    changed: bool
    slack_percent: float = 0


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


def check_plan(
    request: Request, baseline: Path | None, update: bool, slack: str | float | None = None
) -> Verdict:
    """Check a plan against its spec's limits and a baseline. `update` records the baseline anew.

    `slack` is the percentage by which a cost may exceed the baseline's, as in "5%" or 5.
    """
    if slack is not None and baseline is None:
        raise InputError("--slack is a margin over a baseline: add --baseline plan.json")
    allowed_rise = NO_SLACK if slack is None else _parse_percentage(slack)
    destination = None
    if update:
        if baseline is None:
            raise InputError("--update needs the file to write: add --baseline plan.json")
        destination = FileDestination(baseline, request.files, is_own=is_baseline)
        destination.check()  # before the planning, which takes time

    plan = request.plan()
    report = build_report(plan)
    summary = summarize(report)
    limits, broken_limits = enforce(plan, report)

    changes: list[Finding] = []
    baseline_result = None
    if baseline is not None:
        if recorded := _read_recorded(baseline, update):
            # An update drops the signatures that --signature leaves out, so they are gone too.
            unselected = () if update else set(plan.model.offered) - plan.model.left_out.keys()
            changes = compare(recorded, summary, report, allowed_rise, unselected)
        if destination:
            destination.write(baseline_text(summary).encode())
            changes = [replace(change, severity="note") for change in changes]
        baseline_result = BaselineResult(
            str(baseline),
            updated=update,
            passed=_has_no_error(changes),
            changed=bool(changes),
            slack_percent=float(allowed_rise * 100),
        )

    warnings = [
        Finding("warning", warning.code, warning.message, warning.spec_line)
        for warning in report.warnings
    ]
    findings = [*changes, *broken_limits, *warnings]
    findings.sort(key=lambda finding: _SEVERITIES.index(finding.severity))
    return Verdict(
        passed=_has_no_error(findings),
        spec=report.source.spec,
        mesh=report.mesh,
        device_weight_bytes=summary.device_weight_bytes,
        signatures={name: _figures(report, name) for name in summary.signatures},
        assumptions=" ".join(
            [*time_notes(report.signatures), sizes_note(report.signatures.values())]
        ),
        limits=limits,
        baseline=baseline_result,
        findings=findings,
    )


def _has_no_error(findings: Iterable[Finding]) -> bool:
    return all(finding.severity != "error" for finding in findings)


def _parse_percentage(slack: str | float) -> Fraction:
    percentage = _PERCENTAGE.fullmatch(str(slack).strip())
    if not percentage:
        raise InputError(f"--slack {slack} is not a percentage: write it as in 5% or 0.5%")
    return Fraction(percentage["number"]) / 100


def _figures(report: Report, name: str) -> SampledFigures:
    signature = report.signatures[name]
    keys = sorted(signature.inputs, key=natural_key)
    return SampledFigures(
        **asdict(figures(signature)),
        sample_shapes={key: signature.inputs[key].sample_shape for key in keys},
        guesses=signature.guesses,
        fullest_device=fullest_device(report, signature),
        estimated_seconds=signature.estimated_seconds,
    )


def _read_recorded(baseline: Path, update: bool) -> Baseline | None:
    if not update and not baseline.exists():
        raise InputError(
            f"there is no baseline at {baseline}. Record one by adding --update, and commit it."
        )
    try:
        return read_baseline(baseline)
    except InputError:
        if update:  # Replacing a missing or damaged baseline is what --update is for.
            return None
        raise
