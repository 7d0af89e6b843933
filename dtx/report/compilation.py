"""Adds to a report what XLA compiles, which is known only once the device graphs are written."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from dtx.lowering.compilable import MOVES_DATA, Compilation
from dtx.report.document import Advice, Compiled, LeftOut, Report
from dtx.report.names import fold_names
from dtx.text import listed


def record_compilation(report: Report, compilations: Mapping[str, Compilation]) -> None:
    """Records each signature's compilation, and warns of ops that are no longer compiled."""
    for name, compilation in compilations.items():
        if compilation.compiled or compilation.left_out:
            report.signatures[name].compiled = _describe(compilation)
    report.warnings.extend(_lost_compilation(compilations))


def _describe(compilation: Compilation) -> Compiled:
    return Compiled(
        pieces=max(compilation.pieces.values(), default=0),
        ops=len({node.name for node in compilation.compiled if not node.regions}),
        whole=[node.name for node in compilation.compiled if node.regions],
        left_out=[
            LeftOut(node=node.name, op=node.op, reason=reason, was_compiled=node.compiled)
            for node, reason in compilation.left_out.items()
        ],
    )


def _lost_compilation(compilations: Mapping[str, Compilation]) -> Iterator[Advice]:
    """Warns of the ops that the original model compiled and the expanded one does not.

    A loop that moves data between devices gets no warning: a user cannot change that, and the
    ops in its body are still compiled.
    """
    names_by_cause: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for compilation in compilations.values():
        for node, reason in compilation.left_out.items():
            if node.compiled and reason != MOVES_DATA:
                names_by_cause[node.op, reason][node.name] = None
    for (op, reason), names in names_by_cause.items():
        yield Advice(
            "compilation-lost",
            f"{op} was compiled in the original and is not here, as {reason}: "
            f"{listed(fold_names(names))}.",
        )
