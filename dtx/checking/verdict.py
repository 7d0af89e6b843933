"""The verdict of `dtx check`, as plain data."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from dtx.checking.baseline import read_summary, summarize, write_baseline
from dtx.checking.changes import compare
from dtx.checking.findings import Finding
from dtx.checking.limits import enforce
from dtx.errors import InputError
from dtx.report.stored import blaming
from dtx.report.wording import Json, assumptions
from dtx.spec import Limits


def check_report(report: Json, limits: Limits, baseline: Path | None = None, update: bool = False) -> Json:
    summary = summarize(report)
    verdicts, findings = enforce(limits, report)
    recorded = None
    if baseline is not None:
        changes = _changes(baseline, summary, report, update)
        if update:
            write_baseline(baseline, summary)
            changes = [replace(change, severity="note") for change in changes]
        passed = all(change.severity != "error" for change in changes)
        recorded = {"path": str(baseline), "updated": update, "passed": passed, "changed": bool(changes)}
        findings = [*changes, *findings]
    findings += [Finding("warning", each["code"], each["message"], each["spec_line"]) for each in report["warnings"]]
    findings.sort(key=lambda finding: ("error", "warning", "note").index(finding.severity))
    figures = ("communication_bytes", "collectives", "peak_device_bytes", "device_flops")
    return {
        "passed": all(finding.severity != "error" for finding in findings),
        "spec": report["source"]["spec"],
        "mesh": report["mesh"],
        "device_weight_bytes": summary["device_weight_bytes"],
        "signatures": {
            name: {key: plan[key] for key in figures}
            | {"sample_shapes": {key: entry["sample_shape"] for key, entry in plan["inputs"].items()}}
            for name, plan in summary["signatures"].items()
        },
        "assumptions": assumptions(report["signatures"].values()),
        "limits": verdicts,
        "baseline": recorded,
        "findings": [finding.to_json() for finding in findings],
    }


def _changes(baseline: Path, summary: Json, report: Json, update: bool) -> list[Finding]:
    if not update and not baseline.exists():
        raise InputError(f"there is no baseline at {baseline}. Record one by adding --update, and commit it.")
    try:
        old = read_summary(baseline)
        with blaming(baseline):
            return compare(old, summary, report)
    except InputError:
        if update:  # A missing or damaged baseline is what --update is there to mend.
            return []
        raise
