"""The verdict of a check for people and for CI systems. In each format, names stay text."""

import os
import re
from collections.abc import Iterator
from xml.etree import ElementTree

from dtx.checking.findings import Finding
from dtx.checking.verdict import Verdict
from dtx.report.wording import COST_HEAD, cost_row, guess_lines
from dtx.sharding import Mesh
from dtx.text import Line, counted, json_text, printable, table

_STYLES = {"error": "bold red", "warning": "yellow", "note": ""}
_ANNOTATIONS = 10  # of each level, GitHub shows no more for one step
_IN_PROPERTIES = "%\r\n:,"


def _message(finding: Finding, signatures: int) -> str:
    """Signatures are named only where the finding does not hold for all of them."""
    some = finding.signatures if len(finding.signatures) < signatures else []
    return f"{finding.message} [in {', '.join(some)}]" if some else finding.message


def _details(finding: Finding) -> Iterator[str]:
    for detail in finding.details:
        lines, plural = ", ".join(map(str, detail.spec_lines)), "s" * (len(detail.spec_lines) > 1)
        yield f"{detail.text} (spec line{plural} {lines})" if lines else detail.text


def finding_lines(
    finding: Finding, spec: str | None, signatures: int, graded: bool = True
) -> list[Line]:
    place = f"{spec}:{finding.spec_line}: " if spec and finding.spec_line else ""
    grade = f"{finding.severity}: " if graded else ""
    head = f"{place}{grade}{finding.code}: {_message(finding, signatures)}"
    return [
        Line(head, _STYLES[finding.severity]),
        *(Line(f"    {text}") for text in _details(finding)),
    ]


def _verdict(result: Verdict) -> str:
    counts = {
        kind: sum(each.severity == kind for each in result.findings)
        for kind in ("error", "warning")
    }
    found = (
        " with " + " and ".join(counted(n, kind) for kind, n in counts.items() if n)
        if any(counts.values())
        else ""
    )
    return f"dtx check {'passed' if result.passed else 'failed'}{found}"


def _next_step(result: Verdict) -> str:
    baseline = result.baseline
    if baseline is None:
        guard = "add --baseline plan.json --update to record this plan, or set `limits` in the spec"
        return "" if result.limits else f"Nothing is guarded yet: {guard}."
    if baseline.updated:
        return (
            f"Recorded {baseline.path}. Commit it, and have CI run this command without --update "
            "(with --format github, junit or markdown, as suits)."
        )
    if not baseline.passed:
        return f"The plan differs from {baseline.path}. If that is meant, run this again with --update."
    if baseline.changed:
        return f"The plan is no worse than {baseline.path}. Run this again with --update to hold on to that."
    return f"The plan is the one in {baseline.path}."


def _cost_rows(result: Verdict) -> list[list[str]]:
    return [
        cost_row(
            name,
            result.device_weight_bytes,
            each,
            {cost for guess in each.guesses for cost in guess.affects},
        )
        for name, each in result.signatures.items()
    ]


def _guesses(result: Verdict) -> list[str]:
    return guess_lines([guess for each in result.signatures.values() for guess in each.guesses])


def text(result: Verdict) -> list[Line]:
    costs = _cost_rows(result)
    lines = [Line(f"Mesh {Mesh(result.mesh)}"), *table(COST_HEAD, costs, range(1, 6))]
    lines += [Line(result.assumptions), *map(Line, _guesses(result)), Line()]
    said = [Line(f"ok: {each.name}: {each.text}") for each in result.limits if each.passed]
    for finding in result.findings:
        said += finding_lines(finding, result.spec, len(result.signatures))
    verdict = Line(f"{_verdict(result)}.", "bold green" if result.passed else "bold red")
    return [
        *lines,
        *said,
        *[Line()] * bool(said),
        verdict,
        *map(Line, filter(None, [_next_step(result)])),
    ]


def _gravity(finding: Finding) -> int:
    """Broken limits come first, then what the plan costs, and the many changes of single layouts last."""
    if finding.code.startswith(("max_", "allow_")):
        return 0
    return 3 if finding.code in ("layout", "shape") else 2 if finding.code == "fallback" else 1


def github(result: Verdict) -> str:
    """Workflow commands, which put each finding on its line of the spec."""

    def escaped(words: str, special: str = "%\r\n") -> str:
        return "".join(f"%{ord(char):02X}" if char in special else char for char in words)

    def command(level: str, title: str, line: int | None, lines: list[str]) -> str:
        properties = (
            {"file": os.path.relpath(result.spec, root), "line": str(line or 1)}
            if result.spec
            else {}
        )
        pairs = (
            f"{k}={escaped(printable(v), _IN_PROPERTIES)}"
            for k, v in (properties | {"title": title}).items()
        )
        return f"::{level} {','.join(pairs)}::" + escaped("\n".join(map(printable, lines)))

    root = (
        os.environ.get("GITHUB_WORKSPACE") or os.curdir
    )  # GitHub looks a file up from the repository's root.
    commands = []
    for severity, level in (("error", "error"), ("warning", "warning"), ("note", "notice")):
        findings = sorted(
            (each for each in result.findings if each.severity == severity), key=_gravity
        )
        room = _ANNOTATIONS - (level == "notice")  # The verdict is a notice too.
        shown = findings if len(findings) <= room else findings[: room - 1]
        for finding in shown:
            causes = [line for detail in finding.details for line in detail.spec_lines]
            lines = [_message(finding, len(result.signatures)), *_details(finding)]
            commands.append(
                command(
                    level,
                    f"dtx {finding.code}",
                    finding.spec_line or next(iter(causes), None),
                    lines,
                )
            )
        if rest := [
            f"{each.code}: {_message(each, len(result.signatures))}"
            for each in findings[len(shown) :]
        ]:
            commands.append(
                command(level, f"dtx: {counted(len(rest), f'more {severity}')}", None, rest)
            )
    closing = [result.assumptions, *_guesses(result), *filter(None, [_next_step(result)])]
    return "\n".join(
        [
            *commands,
            f"::notice title={_verdict(result)}::" + escaped("\n".join(map(printable, closing))),
        ]
    )


def junit(result: Verdict) -> str:
    """One test case for each limit, and one for the baseline."""
    limits = [each.name for each in result.limits]
    errors = [finding for finding in result.findings if finding.severity == "error"]
    cases = {name: [each for each in errors if each.code == name] for name in limits}
    if result.baseline or not cases:
        cases["baseline" if result.baseline else "plan"] = [
            each for each in errors if each.code not in limits
        ]
    counts = {"tests": str(len(cases)), "failures": str(sum(map(bool, cases.values())))}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", {"name": "dtx check", "errors": "0"} | counts)
    for name, failures in cases.items():
        case = ElementTree.SubElement(suite, "testcase", classname="dtx.check", name=name)
        if failures:
            lines = (
                line
                for each in failures
                for line in finding_lines(each, result.spec, len(result.signatures))
            )
            failure = ElementTree.SubElement(
                case, "failure", message=printable(failures[0].message)
            )
            failure.text = "\n".join(printable(line.text) for line in lines)
    ElementTree.SubElement(suite, "system-out").text = "\n".join(
        printable(line.text) for line in text(result)
    )
    ElementTree.indent(root)
    return str(ElementTree.tostring(root, "us-ascii", xml_declaration=True), "ascii")


def markdown(result: Verdict) -> str:
    """For a comment on a pull request."""

    def code(words: str) -> str:
        """In a code span nothing is markup, a link or a mention."""
        fence = "`" * (max(map(len, re.findall("`+", words)), default=0) + 1)
        pad = " " * (len(fence) > 1)
        return f"{fence}{pad}{printable(words)}{pad}{fence}"

    def row(cells: list[str]) -> str:
        return f"| {' | '.join(cells)} |"

    costs = _cost_rows(result)
    lines = [f"### {_verdict(result)}", "", f"Mesh {code(str(Mesh(result.mesh)))}", ""]
    lines += [row([*COST_HEAD]), row(["---", *["---:"] * 5])]
    lines += [row([code(name).replace("|", "\\|"), *cells]) for name, *cells in costs]
    lines += ["", code(result.assumptions), ""]
    if guesses := _guesses(result):
        lines += [
            *(f"    {printable(line)}" for line in guesses),
            "",
        ]  # Indented, it is a block of code.
    for finding in result.findings:
        place = f", spec line {finding.spec_line}" if finding.spec_line else ""
        message = code(_message(finding, len(result.signatures)))
        lines.append(f"- **{finding.severity}** ({code(finding.code)}{place}): {message}")
        lines += [f"  - {code(detail)}" for detail in _details(finding)]
    lines += [f"- ok ({code(each.name)}): {each.text}" for each in result.limits if each.passed]
    step = _next_step(result)
    if result.baseline:
        before, _, after = step.partition(f" {result.baseline.path}")
        step = f"{before} {code(result.baseline.path)}{after}"
    return "\n".join([*lines, "", step]).rstrip()


WRITERS = {"json": json_text, "github": github, "junit": junit, "markdown": markdown}
