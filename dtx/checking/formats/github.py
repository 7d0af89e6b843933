"""`dtx check` as the workflow commands of GitHub Actions, which annotate lines of files."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dtx.checking.findings import Finding
from dtx.checking.formats import wording
from dtx.checking.refusal import Refusal
from dtx.checking.verdict import Verdict
from dtx.text import counted, printable

_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}
_MOST_ANNOTATIONS = 10  # GitHub shows no more of each level for one step
# What a workflow command must percent-encode.
_SPECIAL_IN_MESSAGES = "%\r\n"
_SPECIAL_IN_PROPERTIES = "%\r\n:,"


class _Annotation(NamedTuple):
    code: str
    lines: Sequence[str]  # the message, and then its details
    file: str | None
    line: int | None


def annotations(result: Verdict | Refusal) -> str:
    if isinstance(result, Refusal):
        faults = [
            _Annotation(fault.code, [fault.message], fault.file, fault.line)
            for fault in result.findings
        ]
        return "\n".join(_commands("error", faults))

    commands: list[str] = []
    for severity in _LEVELS:
        findings = [finding for finding in result.findings if finding.severity == severity]
        findings.sort(key=_rank)
        commands += _commands(severity, [_annotation(finding, result) for finding in findings])
    closing = [result.assumptions, *wording.guess_lines(result)]
    if next_step := wording.next_step(result):
        closing.append(next_step)
    commands.append(f"::notice title={wording.headline(result)}::{_message(closing)}")
    return "\n".join(commands)


def _rank(finding: Finding) -> int:
    """Broken limits come first, then costs, then fallbacks, and the many single layouts last."""
    if finding.code.startswith(("max_", "allow_")):
        return 0
    return {"fallback": 2, "layout": 3, "shape": 3}.get(finding.code, 1)


def _annotation(finding: Finding, result: Verdict) -> _Annotation:
    cause_lines = (line for detail in finding.details for line in detail.spec_lines)
    lines = [wording.message(finding, len(result.signatures)), *wording.details(finding)]
    return _Annotation(
        finding.code, lines, result.spec, finding.spec_line or next(cause_lines, None)
    )


def _commands(severity: str, entries: Sequence[_Annotation]) -> Iterator[str]:
    """The annotations of one severity. If GitHub would not show all, the last lists the rest."""
    level = _LEVELS[severity]
    # The closing summary is a notice too.
    room = _MOST_ANNOTATIONS - 1 if level == "notice" else _MOST_ANNOTATIONS
    shown = entries if len(entries) <= room else entries[: room - 1]
    for entry in shown:
        yield _command(level, f"dtx {entry.code}", entry.file, entry.line, entry.lines)
    if rest := entries[len(shown) :]:
        title = f"dtx: {counted(len(rest), f'more {severity}')}"
        lines = [f"{entry.code}: {entry.lines[0]}" for entry in rest]
        yield _command(level, title, rest[0].file, None, lines)


def _command(
    level: str, title: str, file: str | None, line: int | None, lines: Sequence[str]
) -> str:
    properties = {}
    if file:
        # GitHub looks the file up from the repository's root.
        root = os.environ.get("GITHUB_WORKSPACE") or os.curdir
        properties = {"file": os.path.relpath(file, root), "line": str(line or 1)}
    properties["title"] = title
    pairs = [
        f"{key}={_percent_encoded(printable(value), _SPECIAL_IN_PROPERTIES)}"
        for key, value in properties.items()
    ]
    return f"::{level} {','.join(pairs)}::{_message(lines)}"


def _message(lines: Sequence[str]) -> str:
    return _percent_encoded("\n".join(map(printable, lines)), _SPECIAL_IN_MESSAGES)


def _percent_encoded(words: str, special: str) -> str:
    return "".join(f"%{ord(char):02X}" if char in special else char for char in words)
