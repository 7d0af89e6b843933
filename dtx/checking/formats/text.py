"""`dtx check` and `dtx diff` for the terminal."""

from dtx.checking.findings import Finding
from dtx.checking.formats import wording
from dtx.checking.verdict import Verdict
from dtx.sharding import Mesh
from dtx.text import Line, TextElement

_STYLES = {"error": "bold red", "warning": "yellow", "note": ""}


def finding_lines(
    finding: Finding, spec: str | None, signature_count: int, graded: bool = True
) -> list[Line]:
    """A finding in the style of a compiler's message. Unless `graded`, it omits the severity."""
    location = f"{spec}:{finding.spec_line}: " if spec and finding.spec_line else ""
    severity = f"{finding.severity}: " if graded else ""
    head = f"{location}{severity}{finding.code}: {wording.message(finding, signature_count)}"
    details = [Line(f"    {detail}") for detail in wording.details(finding)]
    return [Line(head, _STYLES[finding.severity]), *details]


def verdict_lines(result: Verdict) -> list[TextElement]:
    lines: list[TextElement] = [
        Line(f"Mesh {Mesh(result.mesh)}, {wording.weights_clause(result)}"),
        wording.cost_table(result),
        Line(result.assumptions),
        *map(Line, wording.guess_lines(result)),
        Line(),
    ]
    outcomes = [Line(f"ok: {limit.name}: {limit.text}") for limit in result.limits if limit.passed]
    for finding in result.findings:
        outcomes += finding_lines(finding, result.spec, len(result.signatures))
    if outcomes:
        lines += [*outcomes, Line()]

    style = "bold green" if result.passed else "bold red"
    lines.append(Line(f"{wording.headline(result)}.", style))
    if next_step := wording.next_step(result):
        lines.append(Line(next_step))
    return lines
