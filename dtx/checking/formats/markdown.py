"""`dtx check` as a comment for a pull request, or a job summary."""

import re
from collections.abc import Sequence

from dtx.checking.findings import Finding
from dtx.checking.formats import wording
from dtx.checking.refusal import Refusal
from dtx.checking.verdict import Verdict
from dtx.sharding import Mesh
from dtx.text import Line, counted, printable

# GitHub refuses a comment of more than 65,536 characters. These limits on its parts, in bytes, add
# up to less, and leave room for what a workflow puts around the text.
_MOST_FOR_COSTS = 8_000
_MOST_FOR_GUESSES = 4_000
_MOST_FOR_FINDINGS = 40_000
_LONGEST_SPAN = 500  # in characters


def comment(result: Verdict | Refusal) -> str:
    title = f"### {wording.headline(result)}"
    if isinstance(result, Refusal):
        faults = [f"- **error**: {_code_span(fault.message)}" for fault in result.findings]
        return f"{title}\n\n{_as_many_as_fit(faults, _MOST_FOR_FINDINGS, 'fault')}"

    guesses = [f"    {_shortened(line)}" for line in wording.guess_lines(result)]
    # The findings are in order of severity, so the errors are the last to be left out.
    outcomes = [_list_item(finding, len(result.signatures)) for finding in result.findings]
    passed = [limit for limit in result.limits if limit.passed]
    outcomes += [f"- ok ({_code_span(limit.name)}): {limit.text}" for limit in passed]
    paragraphs = [
        title,
        f"Mesh {_code_span(str(Mesh(result.mesh)))}, {wording.weights_clause(result)}",
        _cost_table(result),
        _code_span(result.assumptions),
        _as_many_as_fit(guesses, _MOST_FOR_GUESSES, "line"),
        _as_many_as_fit(outcomes, _MOST_FOR_FINDINGS, "finding"),
        wording.next_step(result, quote=_code_span),
    ]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)


def _cost_table(result: Verdict) -> str:
    table = wording.cost_table(result)
    lines = [_table_row(table.head), _table_row(["---", *["---:"] * (len(table.head) - 1)])]
    for row in table.rows:
        assert not isinstance(row, Line)
        name, *cells = row
        # A bar ends a table's cell even inside a code span.
        lines.append(_table_row([_code_span(name).replace("|", "\\|"), *cells]))
    return _as_many_as_fit(lines, _MOST_FOR_COSTS, "row")


def _table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _list_item(finding: Finding, signature_count: int) -> str:
    location = f", spec line {finding.spec_line}" if finding.spec_line else ""
    message = _code_span(wording.message(finding, signature_count))
    head = f"- **{finding.severity}** ({_code_span(finding.code)}{location}): {message}"
    details = [f"  - {_code_span(detail)}" for detail in wording.details(finding)]
    return "\n".join([head, *details])


def _as_many_as_fit(items: Sequence[str], most_bytes: int, noun: str) -> str:
    """The first items, one to a line, and then how many did not fit."""
    used = 0
    for count, item in enumerate(items):
        used += len(item.encode()) + 1
        if used > most_bytes:
            rest = counted(len(items) - count, f"more {noun}")
            return "\n".join([*items[:count], "", f"And {rest}. `--format text` shows all."])
    return "\n".join(items)


def _shortened(words: str) -> str:
    text = printable(words)
    return text if len(text) <= _LONGEST_SPAN else f"{text[:_LONGEST_SPAN]}..."


def _code_span(words: str) -> str:
    """Inside a code span, nothing is markup, a link or a mention."""
    text = _shortened(words)
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest_run + 1)
    padding = " " if longest_run else ""
    return f"{fence}{padding}{text}{padding}{fence}"
