"""The result of a validation, in the same words for the terminal and the page."""

from collections import defaultdict
from typing import NamedTuple

from dtx.report.document import Match, Validation
from dtx.text import Line, counted, listed, table

_MOST_LISTED = 8
_STYLES = {"ok": "", "partly": "yellow", "differs": "red"}


class Verdict(NamedTuple):
    word: str
    sentence: str


def verdict(result: Validation) -> Verdict:
    if not result.passed:
        found = result.first_divergence
        word = "not validated" if found and not found.is_mismatch else "failed"
        return Verdict(word, f"{word.capitalize()}: {found.message}" if found else "Failed.")
    left = (
        f", with {counted(len(result.not_compared), 'result')} not compared"
        if result.not_compared
        else ""
    )
    return Verdict("partly" if left else "passed", f"Validation passed on {result.ran_on}{left}.")


def result_rows(result: Validation) -> list[list[str]]:
    """The signature, the result, its error, the tolerance and the outcome."""

    def worst(matches: list[Match]) -> Match:
        return max(matches, key=lambda match: match.error or 0)

    skipped = {(entry.signature, entry.name) for entry in result.not_compared}
    rows = []
    for signature, found in result.signatures.items():
        failed = [(name, match) for name, match in found.variables.items() if not match.passed]
        shown = [*found.outputs.items(), *failed[:_MOST_LISTED]]
        if rest := [match for _, match in failed[_MOST_LISTED:]]:
            shown.append((counted(len(rest), "more variable"), worst(rest)))
        if passed := [
            m
            for name, m in found.variables.items()
            if m.passed and (signature, name) not in skipped
        ]:
            shown.append(
                (
                    f"{counted(len(passed), 'variable')} after {counted(found.calls, 'call')}",
                    worst(passed),
                )
            )
        for name, match in shown:
            outcome = (
                "differs"
                if not match.passed
                else "partly"
                if (signature, name) in skipped
                else "ok"
            )
            # That replicas agree with each other is no error of 0.
            error = (
                f"{match.error:.1e}"
                if match.error
                else "-"
                if match.error is None or outcome == "partly"
                else "0"
            )
            rows.append(
                [
                    signature,
                    name,
                    error,
                    f"{match.tolerance:.0e}" if match.tolerance else "exact",
                    outcome,
                ]
            )
    return rows


def extent(result: Validation) -> list[str]:
    others = sum(len(each.other_sizes) for each in result.signatures.values())
    return [f"That includes {counted(others, 'call')} on uneven or tiny sizes."] if others else []


def result_lines(result: Validation) -> list[Line]:
    rows = result_rows(result)
    head, *lines = table(["signature", "result", "error", "tolerance", ""], rows, (2, 3))
    lines = [Line(line.text, _STYLES[row[-1]]) for line, row in zip(lines, rows, strict=True)]
    return [head] * bool(rows) + lines + [Line(text, "dim") for text in extent(result)]


def caveats(result: Validation) -> list[str]:
    names = defaultdict(list)
    for entry in result.not_compared:
        names[entry.signature, entry.reason].append(entry.name)
    skipped = (
        f"not compared in {key[0]}: {listed(each, _MOST_LISTED)}: {key[1]}"
        for key, each in names.items()
    )
    return [*result.warnings, *skipped]
