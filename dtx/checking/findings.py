"""Findings: the errors, warnings and notes that a check or a diff reports."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dtx.report.document import Cause, PlannedEntry
from dtx.report.names import fold_group, group_repeats
from dtx.text import size_text

MOST_DETAILS = 5


class Detail(Struct):
    """A line below a finding, such as one of the largest contributors to a cost."""

    text: str
    spec_lines: list[int] = []


class Finding(Struct):
    """One entry of `findings` in `dtx check --format json`. Only an error fails the check."""

    severity: Literal["error", "warning", "note"]
    code: str
    message: str
    spec_line: int | None = None
    details: list[Detail] = []
    signatures: list[str] = []  # those that it applies to


class Contribution(NamedTuple):
    """What one layer, weight or tensor adds to a cost."""

    name: str
    what: str
    amount: int
    spec_lines: tuple[int, ...] = ()


def lines_of(causes: Iterable[Cause | PlannedEntry | None]) -> tuple[int, ...]:
    """The distinct spec lines behind these causes or entries, in order."""
    return tuple(dict.fromkeys(line for cause in causes if cause for line in cause.spec_lines))


def largest(
    contributions: Iterable[Contribution], unit: Callable[[int], str] = size_text, mark: str = ""
) -> list[Detail]:
    """A detail for each of the largest contributions, and one for the rest.

    Layers that differ only in their numbers share a detail. `mark` goes before each amount.
    """
    # One layer may contribute several times, so each key gets a number.
    by_key = {f"{each.name}/{number}": each for number, each in enumerate(contributions)}
    key_groups = group_repeats(by_key, lambda key: by_key[key]._replace(name=""))
    groups = [[by_key[key] for key in keys] for keys in key_groups]
    groups.sort(key=_total, reverse=True)

    details = []
    for group in groups[:MOST_DETAILS]:
        first = group[0]
        names = fold_group([each.name for each in group])
        if len(group) > 1:
            names += f" x{len(group)}"
        text = f"{mark}{unit(_total(group))}: {names}, {first.what}"
        details.append(Detail(text, list(first.spec_lines)))
    rest = [each for group in groups[MOST_DETAILS:] for each in group]
    if rest:
        details.append(Detail(f"{mark}{unit(_total(rest))}: {len(rest):,} more"))
    return details


def _total(contributions: Sequence[Contribution]) -> int:
    return sum(each.amount for each in contributions)


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """The findings, with those that differ only in their signatures as one."""
    distinct: dict[str, Finding] = {}
    for finding in findings:
        bare = replace(finding, signatures=[])
        kept = distinct.setdefault(repr(bare), bare)
        kept.signatures += finding.signatures
    return list(distinct.values())
