"""What a report says of XLA. That is known only once the device graphs are written."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from dtx.lowering.compilable import MOVES_DATA, Compilation
from dtx.planning.plan import Plan
from dtx.report.document import Advice, Compiled, LeftOut, Report
from dtx.report.names import folded
from dtx.text import listed

_LOST = "compilation-lost"


def note_compilation(report: Report, plan: Plan, compilations: Mapping[str, Compilation]) -> None:
    for name, done in compilations.items():
        if done.compiled or done.left_out:
            report.signatures[name].compiled = Compiled(
                pieces=max(done.pieces.values(), default=0),
                ops=len({node.name for node in done.compiled if not node.regions}),
                whole=[node.name for node in done.compiled if node.regions],
                left_out=[
                    LeftOut(node.name, node.op, why, node.compiled)
                    for node, why in done.left_out.items()
                ],
            )
    report.warnings += _losses(compilations)


def _losses(compilations: Mapping[str, Compilation]) -> Iterator[Advice]:
    """A loop that moves data is no loss that a user could mend, and its turns are still compiled."""
    by_cause: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for node, reason in (pair for done in compilations.values() for pair in done.left_out.items()):
        if node.compiled and reason != MOVES_DATA:
            by_cause[node.op, reason][node.name] = None
    for (op, reason), names in by_cause.items():
        yield Advice(
            _LOST,
            f"{op} was compiled in the original and is not here, as {reason}: {listed(folded(names))}.",
        )
