"""The result of a validation, for the terminal."""

from collections import defaultdict

from dtx.report.document import Match, Validation
from dtx.text import Line, counted, listed, table

_MOST_LISTED = 8
_STYLES = {"ok": "", "partly": "yellow", "differs": "red"}


def result_lines(result: Validation) -> list[Line]:
    def worst(matches: list[Match]) -> Match:
        return max(matches, key=lambda match: match.error or 0)

    skipped = {(entry.signature, entry.name) for entry in result.not_compared}
    rows = []
    for signature, found in result.signatures.items():
        failed = [(name, match) for name, match in found.variables.items() if not match.passed]
        shown = [*found.outputs.items(), *failed[:_MOST_LISTED]]
        if rest := [match for _, match in failed[_MOST_LISTED:]]:
            shown.append((counted(len(rest), "more variable"), worst(rest)))
        if passed := [m for name, m in found.variables.items() if m.passed and (signature, name) not in skipped]:
            shown.append((f"{counted(len(passed), 'variable')} after {counted(found.calls, 'call')}", worst(passed)))
        for name, match in shown:
            error = "-" if match.error is None else f"{match.error:.1e}" if match.error else "0"
            verdict = "differs" if not match.passed else "partly" if (signature, name) in skipped else "ok"
            rows.append([signature, name, error, f"{match.tolerance:.0e}" if match.tolerance else "exact", verdict])
    head, *lines = table(["signature", "result", "error", "tolerance", ""], rows, (2, 3))
    lines = [Line(line.text, _STYLES[row[-1]]) for line, row in zip(lines, rows, strict=True)]
    others = sum(len(each.other_sizes) for each in result.signatures.values())
    notes = [Line(f"That includes {counted(others, 'call')} on uneven or tiny sizes.", "dim")] if others else []
    return [head] * bool(rows) + lines + notes


def caveats(result: Validation) -> list[str]:
    names = defaultdict(list)
    for entry in result.not_compared:
        names[entry.signature, entry.reason].append(entry.name)
    skipped = (f"not compared in {key[0]}: {listed(each, _MOST_LISTED)}: {key[1]}" for key, each in names.items())
    return [*result.warnings, *skipped]
