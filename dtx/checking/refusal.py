"""The result of a check that could not be made, for a fault in the spec, model or baseline."""

from pathlib import Path

from msgspec import Struct

from dtx.checking.findings import Finding
from dtx.errors import DtxError, ModelError, SpecError


class FaultFinding(Finding, kw_only=True):
    """A fault, with its file and line where those are known."""

    file: str | None
    line: int | None


class Refusal(Struct):
    """What `dtx check --format json` prints in place of a Verdict."""

    passed: bool
    findings: list[FaultFinding]


def refusal_for(error: DtxError, model: Path) -> Refusal:
    findings = []
    for fault in error.located_faults():
        file = fault.file or (model if isinstance(error, ModelError) else None)
        finding = FaultFinding(
            severity="error",
            code="fault",
            message=fault.message,
            spec_line=fault.line if isinstance(error, SpecError) else None,
            file=str(file) if file else None,
            line=fault.line,
        )
        findings.append(finding)
    return Refusal(passed=False, findings=findings)
