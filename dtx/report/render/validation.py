"""Words the result of a validation, in the same way for the terminal and the page."""

from collections import defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple

from dtx.report.document import Compared, Match, Validation
from dtx.text import Line, Table, TextElement, counted, listed, merge_alike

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


def verdict_line(result: Validation) -> Line:
    """The verdict of a validation that passed, for the terminal."""
    return Line(verdict(result).sentence, "bold yellow" if result.not_compared else "bold green")


def result_rows(result: Validation) -> list[ResultRow]:
    """Signatures with equal results share their rows."""
    by_signature = {name: list(_result_cells(result, name)) for name in result.signatures}
    return [
        ResultRow(names, *cells)
        for names, rows in merge_alike(by_signature).items()
        for cells in rows
    ]


def _result_cells(result: Validation, signature: str) -> Iterator[tuple[str, str, str, str]]:
    skipped = {entry.name for entry in result.not_compared if entry.signature == signature}
    for name, match in _listed_matches(result.signatures[signature], skipped):
        outcome = _outcome(match, is_skipped=name in skipped)
        tolerance = f"{match.tolerance:.0e}" if match.tolerance else "exact"
        yield name, _error_text(match, outcome), tolerance, outcome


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
    """Says at which sizes tiles were compared, and how many calls were made at further sizes."""
    extra_calls = _extra_calls(result)
    notes = [f"That includes {extra_calls}."] if extra_calls else []
    return notes + tiled_call_notes(result)


def tiled_call_notes(result: Validation) -> list[str]:
    notes = []
    calls = {name: each.tiled_call for name, each in result.signatures.items() if each.tiled_call}
    for names, call in merge_alike(calls).items():
        subject = names if len(result.signatures) > 1 else "It"
        note = f"{subject} ran at {call.sizes}, in {counted(call.tiles, 'tile')}."
        if call.reduced:
            note += " That is a smaller size, which the original can take in one piece."
        notes.append(note)
    return notes


def _extra_calls(result: Validation) -> str:
    calls = sum(len(compared.other_sizes) for compared in result.signatures.values())
    return f"{counted(calls, 'call')} on uneven or tiny sizes" if calls else ""


def result_lines(result: Validation) -> list[TextElement]:
    """The table of results for the terminal, coloured by outcome."""
    rows = result_rows(result)
    styles = [_OUTCOME_STYLES[row.outcome] for row in rows]
    table = Table(["signature", "result", "error", "tolerance", ""], rows, (2, 3), styles)
    return [table, *(Line(note, "dim") for note in extra_call_notes(result))]


def closeness_note(result: Validation) -> str:
    """What the table of a validation that passed comes to: the error nearest to its tolerance."""
    inexact = [
        (match.error, match.tolerance)
        for compared in result.signatures.values()
        for match in (*compared.outputs.values(), *compared.variables.values())
        if match.error and match.tolerance
    ]
    closeness = "All that was compared is equal"
    if inexact:
        error, tolerance = max(inexact, key=lambda pair: pair[0] / pair[1])
        closeness = f"Worst error {error:.1e} ({tolerance:.0e} allowed)"
    extra_calls = _extra_calls(result)
    return f"{closeness}, with {extra_calls}." if extra_calls else f"{closeness}."


def caveats(result: Validation) -> list[str]:
    """The validation's warnings, and what it did not compare and why."""
    names: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for entry in result.not_compared:
        names[entry.reason][entry.signature].append(entry.name)
    skipped = [
        f"not compared in {signatures}: {listed(results, _MAX_LISTED)}: {reason}"
        for reason, by_signature in names.items()
        for signatures, results in merge_alike(by_signature).items()
    ]
    return [*result.warnings, *skipped]
