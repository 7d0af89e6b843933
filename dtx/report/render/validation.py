"""Words the result of a validation, in the same way for the terminal and the page."""

from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from dtx.report.document import Compared, Match, Validation
from dtx.text import Line, counted, listed, table

_MAX_LISTED = 8
_OUTCOME_STYLES = {"ok": "", "partly": "yellow", "differs": "red"}


class Verdict(NamedTuple):
    """The overall outcome, in a word and in a sentence."""

    word: str
    sentence: str


class ResultRow(NamedTuple):
    """The table row of one output, one variable or a group of variables."""

    signature: str
    result: str
    error: str
    tolerance: str
    outcome: str


def verdict(result: Validation) -> Verdict:
    if result.passed:
        passed = f"Validation passed on {result.ran_on}"
        if result.expected:
            passed += f", against the outputs in {result.expected}"
        if not result.not_compared:
            return Verdict("passed", f"{passed}.")
        skipped = counted(len(result.not_compared), "result")
        return Verdict("partly", f"{passed}, with {skipped} not compared.")
    divergence = result.first_divergence
    if divergence is None:
        return Verdict("failed", "Failed.")
    word = "failed" if divergence.is_mismatch else "not validated"
    return Verdict(word, f"{word.capitalize()}: {divergence.message}")


def result_rows(result: Validation) -> list[ResultRow]:
    rows = []
    for signature, compared in result.signatures.items():
        skipped = {entry.name for entry in result.not_compared if entry.signature == signature}
        for name, match in _listed_matches(compared, skipped):
            outcome = _outcome(match, is_skipped=name in skipped)
            tolerance = f"{match.tolerance:.0e}" if match.tolerance else "exact"
            rows.append(ResultRow(signature, name, _error_text(match, outcome), tolerance, outcome))
    return rows


def _listed_matches(compared: Compared, skipped: Container[str]) -> list[tuple[str, Match]]:
    """Every output and the first variables that differ. Other variables share summary rows."""
    variables = compared.variables.items()
    failed = [(name, match) for name, match in variables if not match.passed]
    passed = [match for name, match in variables if match.passed and name not in skipped]
    matches = [*compared.outputs.items(), *failed[:_MAX_LISTED]]
    if unlisted := [match for _, match in failed[_MAX_LISTED:]]:
        matches.append((counted(len(unlisted), "more variable"), _worst(unlisted)))
    if passed:
        title = f"{counted(len(passed), 'variable')} after {counted(compared.calls, 'call')}"
        matches.append((title, _worst(passed)))
    return matches


def _worst(matches: list[Match]) -> Match:
    return max(matches, key=lambda match: match.error or 0)


def _outcome(match: Match, is_skipped: bool) -> str:
    if not match.passed:
        return "differs"
    return "partly" if is_skipped else "ok"


def _error_text(match: Match, outcome: str) -> str:
    if match.error:
        return f"{match.error:.1e}"
    # "partly" means only that the replicas agree with each other, which is no error of 0.
    if match.error is None or outcome == "partly":
        return "-"
    return "0"


def extra_call_notes(result: Validation) -> list[str]:
    """Says how many further calls were made at other input sizes, if any were."""
    calls = sum(len(compared.other_sizes) for compared in result.signatures.values())
    return [f"That includes {counted(calls, 'call')} on uneven or tiny sizes."] if calls else []


def result_lines(result: Validation) -> list[Line]:
    """The table of results for the terminal, coloured by outcome."""
    lines = []
    if rows := result_rows(result):
        head, *body = table(
            ["signature", "result", "error", "tolerance", ""], rows, right_aligned=(2, 3)
        )
        lines.append(head)
        for line, row in zip(body, rows, strict=True):
            lines.append(Line(line.text, _OUTCOME_STYLES[row.outcome]))
    lines.extend(Line(note, "dim") for note in extra_call_notes(result))
    return lines


def caveats(result: Validation) -> list[str]:
    """The validation's warnings, and what it did not compare and why."""
    names_by_cause = defaultdict(list)
    for entry in result.not_compared:
        names_by_cause[entry.signature, entry.reason].append(entry.name)
    skipped = [
        f"not compared in {signature}: {listed(names, _MAX_LISTED)}: {reason}"
        for (signature, reason), names in names_by_cause.items()
    ]
    return [*result.warnings, *skipped]
