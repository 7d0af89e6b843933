"""What a check or a comparison has to say."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from dtx.report.document import Cause, Placed
from dtx.report.names import label, repeats
from dtx.text import size

MOST_DETAILS = 5


class Detail(Struct):
    text: str
    spec_lines: list[int] = []


class Finding(Struct):
    severity: Literal["error", "warning", "note"]
    code: str
    message: str
    spec_line: int | None = None
    details: list[Detail] = []
    signatures: list[str] = []


class Share(NamedTuple):
    """One contributor to a cost."""

    name: str
    what: str
    amount: int
    spec_lines: tuple[int, ...] = ()


def lines_of(causes: Iterable[Cause | Placed | None]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(line for cause in causes if cause for line in cause.spec_lines))


def largest(
    shares: Iterable[Share], unit: Callable[[int], str] = size, mark: str = ""
) -> list[Detail]:
    """The largest contributors, with repeated layers as one."""
    keyed = {f"{share.name}/{at}": share for at, share in enumerate(shares)}
    groups = [[keyed[key] for key in group] for group in repeats(keyed, lambda key: keyed[key][1:])]
    groups.sort(key=lambda group: -group[0].amount * len(group))

    def detail(group: Sequence[Share]) -> Detail:
        first, names = group[0], label([share.name for share in group])
        times = f" x{len(group)}" if len(group) > 1 else ""
        return Detail(
            f"{mark}{unit(first.amount * len(group))}: {names}{times}, {first.what}",
            [*first.spec_lines],
        )

    rest = [share for group in groups[MOST_DETAILS:] for share in group]
    others = (
        [Detail(f"{mark}{unit(sum(share.amount for share in rest))}: {len(rest):,} more")]
        if rest
        else []
    )
    return [*map(detail, groups[:MOST_DETAILS]), *others]


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding where several signatures have the same."""
    alike: dict[str, Finding] = {}
    for finding in findings:
        bare = replace(finding, signatures=[])
        alike.setdefault(repr(bare), bare).signatures += finding.signatures
    return list(alike.values())
