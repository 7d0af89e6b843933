"""The sentences that all formats of `dtx check` share."""

from collections import Counter
from collections.abc import Callable, Iterator

from dtx.checking.findings import Finding
from dtx.checking.refusal import Refusal
from dtx.checking.verdict import Verdict
from dtx.report import wording
from dtx.text import Table, counted, size_text


def message(finding: Finding, signature_count: int) -> str:
    """It names the finding's signatures, unless the finding applies to all of them."""
    if 0 < len(finding.signatures) < signature_count:
        return f"{finding.message} [in {', '.join(finding.signatures)}]"
    return finding.message


def details(finding: Finding) -> Iterator[str]:
    for detail in finding.details:
        if detail.spec_lines:
            noun = "spec line" if len(detail.spec_lines) == 1 else "spec lines"
            yield f"{detail.text} ({noun} {', '.join(map(str, detail.spec_lines))})"
        else:
            yield detail.text


def headline(result: Verdict | Refusal) -> str:
    if isinstance(result, Refusal):
        return f"dtx check stopped at {counted(len(result.findings), 'fault')}"
    text = "dtx check passed" if result.passed else "dtx check failed"
    counts = Counter(finding.severity for finding in result.findings)
    found = [counted(counts[kind], kind) for kind in ("error", "warning") if counts[kind]]
    return f"{text} with {' and '.join(found)}" if found else text


def weights_clause(result: Verdict) -> str:
    return f"with at most {size_text(result.device_weight_bytes)} of weights on a device"


def next_step(result: Verdict, quote: Callable[[str], str] = str) -> str:
    """What the user should do now, or nothing. `quote` is applied to the baseline's path."""
    baseline = result.baseline
    if baseline is None:
        if result.limits:
            return ""
        return (
            "Nothing is guarded yet: add --baseline plan.json --update to record this plan, "
            "or set `limits` in the spec."
        )
    path = quote(baseline.path)
    if baseline.updated:
        return (
            f"Recorded {path}. Commit it, and have CI run this command without --update "
            "(with --format github, junit or markdown, as suits)."
        )
    if not baseline.passed:
        return f"The plan differs from {path}. If that is meant, run this again with --update."
    if not baseline.changed:
        return f"The plan is the one in {path}."
    if baseline.slack_percent:
        return (
            f"Traffic and memory are within {baseline.slack_percent:g}% of {path}. "
            "Run this again with --update to count from here."
        )
    return f"The plan is no worse than {path}. Run this again with --update to hold on to that."


def cost_table(result: Verdict) -> Table:
    costs = {}
    for name, figures in result.signatures.items():
        costs[name] = (figures, {cost for guess in figures.guesses for cost in guess.affects})
    return wording.cost_table(costs)


def guess_lines(result: Verdict) -> list[str]:
    signatures = result.signatures.values()
    return wording.guess_lines(guess for figures in signatures for guess in figures.guesses)
