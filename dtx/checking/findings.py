"""What a check or a comparison has to say."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from dtx.report.names import label, repeats
from dtx.report.wording import Json
from dtx.text import size

MOST_DETAILS = 5


class Detail(NamedTuple):
    text: str
    spec_lines: tuple[int, ...] = ()


@dataclass(frozen=True)
class Finding:
    severity: Literal["error", "warning", "note"]
    code: str
    message: str
    spec_line: int | None = None
    details: tuple[Detail, ...] = ()
    signatures: tuple[str, ...] = ()

    def to_json(self) -> Json:
        details = [{"text": text, "spec_lines": list(lines)} for text, lines in self.details]
        return vars(self) | {"spec_line": self.spec_line or None, "details": details, "signatures": [*self.signatures]}


class Share(NamedTuple):
    """One contributor to a cost."""

    name: str
    what: str
    amount: int
    spec_lines: tuple[int, ...] = ()


def lines_of(causes: Iterable[Json]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(cause["spec_line"] for cause in causes if cause.get("spec_line")))


def largest(shares: Iterable[Share], unit: Callable[[int], str] = size) -> tuple[Detail, ...]:
    """The largest contributors, with repeated layers as one."""
    keyed = {f"{share.name}/{at}": share for at, share in enumerate(shares)}
    groups = [[keyed[key] for key in group] for group in repeats(keyed, lambda key: keyed[key][1:])]
    groups.sort(key=lambda group: -group[0].amount * len(group))

    def detail(group: Sequence[Share]) -> Detail:
        first, names = group[0], label([share.name for share in group])
        times = f" x{len(group)}" if len(group) > 1 else ""
        return Detail(f"{unit(first.amount * len(group))}: {names}{times}, {first.what}", first.spec_lines)

    rest = [share for group in groups[MOST_DETAILS:] for share in group]
    others = [Detail(f"{unit(sum(share.amount for share in rest))}: {len(rest):,} more")] if rest else []
    return (*map(detail, groups[:MOST_DETAILS]), *others)


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding where several signatures have the same."""
    signatures: dict[Finding, list[str]] = {}
    for finding in findings:
        signatures.setdefault(replace(finding, signatures=()), []).extend(finding.signatures)
    return [replace(finding, signatures=tuple(names)) for finding, names in signatures.items()]
