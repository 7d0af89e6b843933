"""The output formats of `dtx check`. In each, names from the model are escaped to plain text."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from dtx.checking.findings import Finding
from dtx.checking.verdict import Verdict
from dtx.report.wording import COST_HEAD, cost_row, guess_lines
from dtx.sharding import Mesh
from dtx.text import Line, counted, json_text, printable, table

_STYLES = {"error": "bold red", "warning": "yellow", "note": ""}
_GITHUB_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}
_MOST_ANNOTATIONS = 10  # GitHub shows no more of each level for one step
# What a GitHub workflow command must percent-encode.
_SPECIAL_IN_MESSAGES = "%\r\n"
_SPECIAL_IN_PROPERTIES = "%\r\n:,"


# What all formats say.


def _message(finding: Finding, signature_count: int) -> str:
    """It names the finding's signatures, unless the finding applies to all of them."""
    if 0 < len(finding.signatures) < signature_count:
        return f"{finding.message} [in {', '.join(finding.signatures)}]"
    return finding.message


def _details(finding: Finding) -> Iterator[str]:
    for detail in finding.details:
        if detail.spec_lines:
            noun = "spec line" if len(detail.spec_lines) == 1 else "spec lines"
            yield f"{detail.text} ({noun} {', '.join(map(str, detail.spec_lines))})"
        else:
            yield detail.text


def _headline(result: Verdict) -> str:
    headline = "dtx check passed" if result.passed else "dtx check failed"
    counts = Counter(finding.severity for finding in result.findings)
    found = [counted(counts[kind], kind) for kind in ("error", "warning") if counts[kind]]
    return f"{headline} with {' and '.join(found)}" if found else headline


def _next_step(result: Verdict) -> str:
    """What the user should do now, or nothing."""
    baseline = result.baseline
    if baseline is None:
        if result.limits:
            return ""
        return (
            "Nothing is guarded yet: add --baseline plan.json --update to record this plan, "
            "or set `limits` in the spec."
        )
    path = baseline.path
    if baseline.updated:
        return (
            f"Recorded {path}. Commit it, and have CI run this command without --update "
            "(with --format github, junit or markdown, as suits)."
        )
    if not baseline.passed:
        return f"The plan differs from {path}. If that is meant, run this again with --update."
    if baseline.changed:
        return f"The plan is no worse than {path}. Run this again with --update to hold on to that."
    return f"The plan is the one in {path}."


def _cost_rows(result: Verdict) -> list[list[str]]:
    rows = []
    for name, figures in result.signatures.items():
        guessed = {cost for guess in figures.guesses for cost in guess.affects}
        rows.append(cost_row(name, result.device_weight_bytes, figures, guessed))
    return rows


def _guesses(result: Verdict) -> list[str]:
    return guess_lines([guess for each in result.signatures.values() for guess in each.guesses])


# For the terminal.


def finding_lines(
    finding: Finding, spec: str | None, signature_count: int, graded: bool = True
) -> list[Line]:
    """A finding in the style of a compiler's message. Unless `graded`, it omits the severity."""
    location = f"{spec}:{finding.spec_line}: " if spec and finding.spec_line else ""
    severity = f"{finding.severity}: " if graded else ""
    head = f"{location}{severity}{finding.code}: {_message(finding, signature_count)}"
    details = [Line(f"    {detail}") for detail in _details(finding)]
    return [Line(head, _STYLES[finding.severity]), *details]


def text(result: Verdict) -> list[Line]:
    lines = [Line(f"Mesh {Mesh(result.mesh)}"), *table(COST_HEAD, _cost_rows(result), range(1, 6))]
    lines += [Line(result.assumptions), *map(Line, _guesses(result)), Line()]

    outcomes = [Line(f"ok: {limit.name}: {limit.text}") for limit in result.limits if limit.passed]
    for finding in result.findings:
        outcomes += finding_lines(finding, result.spec, len(result.signatures))
    if outcomes:
        lines += [*outcomes, Line()]

    lines.append(Line(f"{_headline(result)}.", "bold green" if result.passed else "bold red"))
    if next_step := _next_step(result):
        lines.append(Line(next_step))
    return lines


# For GitHub Actions.


def github(result: Verdict) -> str:
    """Workflow commands, which annotate each finding's line of the spec."""
    commands: list[str] = []
    for severity in _GITHUB_LEVELS:
        commands += _annotations(result, severity)
    closing = [result.assumptions, *_guesses(result)]
    if next_step := _next_step(result):
        closing.append(next_step)
    commands.append(f"::notice title={_headline(result)}::{_command_message(closing)}")
    return "\n".join(commands)


def _annotations(result: Verdict, severity: str) -> Iterator[str]:
    """The findings of one severity. If GitHub would not show all, the last one lists the rest."""
    level = _GITHUB_LEVELS[severity]
    findings = sorted((each for each in result.findings if each.severity == severity), key=_rank)
    # The closing summary is a notice too.
    room = _MOST_ANNOTATIONS - 1 if level == "notice" else _MOST_ANNOTATIONS
    shown = findings if len(findings) <= room else findings[: room - 1]
    signature_count = len(result.signatures)

    for finding in shown:
        cause_lines = (line for detail in finding.details for line in detail.spec_lines)
        spec_line = finding.spec_line or next(cause_lines, None)
        lines = [_message(finding, signature_count), *_details(finding)]
        yield _command(level, f"dtx {finding.code}", result.spec, spec_line, lines)
    if rest := findings[len(shown) :]:
        title = f"dtx: {counted(len(rest), f'more {severity}')}"
        lines = [f"{finding.code}: {_message(finding, signature_count)}" for finding in rest]
        yield _command(level, title, result.spec, None, lines)


def _rank(finding: Finding) -> int:
    """Broken limits come first, then costs, then fallbacks, and the many single layouts last."""
    if finding.code.startswith(("max_", "allow_")):
        return 0
    return {"fallback": 2, "layout": 3, "shape": 3}.get(finding.code, 1)


def _command(
    level: str, title: str, spec: str | None, spec_line: int | None, lines: Sequence[str]
) -> str:
    properties = {}
    if spec:
        # GitHub looks the file up from the repository's root.
        root = os.environ.get("GITHUB_WORKSPACE") or os.curdir
        properties = {"file": os.path.relpath(spec, root), "line": str(spec_line or 1)}
    properties["title"] = title
    pairs = [
        f"{key}={_percent_encoded(printable(value), _SPECIAL_IN_PROPERTIES)}"
        for key, value in properties.items()
    ]
    return f"::{level} {','.join(pairs)}::{_command_message(lines)}"


def _command_message(lines: Sequence[str]) -> str:
    return _percent_encoded("\n".join(map(printable, lines)), _SPECIAL_IN_MESSAGES)


def _percent_encoded(words: str, special: str) -> str:
    return "".join(f"%{ord(char):02X}" if char in special else char for char in words)


# For test reports.


def junit(result: Verdict) -> str:
    """JUnit XML, with one test case for each limit and one for the baseline."""
    cases = _test_cases(result)
    failed = [name for name, errors in cases.items() if errors]
    counts = {"tests": str(len(cases)), "failures": str(len(failed))}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", {"name": "dtx check", "errors": "0"} | counts)
    for name, errors in cases.items():
        case = ElementTree.SubElement(suite, "testcase", classname="dtx.check", name=name)
        if errors:
            lines = []
            for error in errors:
                lines += finding_lines(error, result.spec, len(result.signatures))
            failure = ElementTree.SubElement(case, "failure", message=printable(errors[0].message))
            failure.text = _plain(lines)
    ElementTree.SubElement(suite, "system-out").text = _plain(text(result))
    ElementTree.indent(root)
    return str(ElementTree.tostring(root, "us-ascii", xml_declaration=True), "ascii")


def _test_cases(result: Verdict) -> dict[str, list[Finding]]:
    """The errors of each case. There is always at least one case."""
    limit_names = [limit.name for limit in result.limits]
    errors = [finding for finding in result.findings if finding.severity == "error"]
    cases = {name: [error for error in errors if error.code == name] for name in limit_names}
    other_errors = [error for error in errors if error.code not in limit_names]
    if result.baseline:
        cases["baseline"] = other_errors
    elif not cases:
        cases["plan"] = other_errors
    return cases


def _plain(lines: Sequence[Line]) -> str:
    return "\n".join(printable(line.text) for line in lines)


# For a pull request.


def markdown(result: Verdict) -> str:
    """A comment for a pull request, or a job summary."""
    lines = [f"### {_headline(result)}", "", f"Mesh {_code_span(str(Mesh(result.mesh)))}", ""]
    lines += [_table_row(COST_HEAD), _table_row(["---", *["---:"] * 5])]
    for name, *cells in _cost_rows(result):
        # A bar ends a table's cell even inside a code span.
        lines.append(_table_row([_code_span(name).replace("|", "\\|"), *cells]))
    lines += ["", _code_span(result.assumptions), ""]
    if guesses := _guesses(result):
        code_block = [f"    {printable(line)}" for line in guesses]
        lines += [*code_block, ""]

    for finding in result.findings:
        location = f", spec line {finding.spec_line}" if finding.spec_line else ""
        message = _code_span(_message(finding, len(result.signatures)))
        lines.append(f"- **{finding.severity}** ({_code_span(finding.code)}{location}): {message}")
        lines += [f"  - {_code_span(detail)}" for detail in _details(finding)]
    passed = [limit for limit in result.limits if limit.passed]
    lines += [f"- ok ({_code_span(limit.name)}): {limit.text}" for limit in passed]

    next_step = _next_step(result)
    if result.baseline:
        path = result.baseline.path
        next_step = next_step.replace(f" {path}", f" {_code_span(path)}", 1)
    return "\n".join([*lines, "", next_step]).rstrip()


def _code_span(words: str) -> str:
    """Inside a code span, nothing is markup, a link or a mention."""
    longest_run = max(map(len, re.findall("`+", words)), default=0)
    fence = "`" * (longest_run + 1)
    padding = " " if longest_run else ""
    return f"{fence}{padding}{printable(words)}{padding}{fence}"


def _table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


WRITERS = {"json": json_text, "github": github, "junit": junit, "markdown": markdown}
