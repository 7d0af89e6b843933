"""dtx explain"""

from typing import Annotated

from typer import Argument, Option

from dtx.cli import options
from dtx.cli.console import show, show_json


@options.grouped()
def explain(
    model: options.Model,
    tensor: Annotated[
        str,
        Argument(
            metavar="TENSOR",
            help="A tensor, weight, input or output: its name, the end of its name, or a glob.",
            show_default=False,
        ),
    ],
    planning: options.Planning,
    everything: Annotated[bool, Option("--all", help="Show every op on the way.")] = False,
    as_json: options.Json = False,
) -> None:
    """Say why a tensor has its layout."""
    from dtx.inspection import explanation
    from dtx.report.building import build_report

    report = build_report(plan := planning.request(model).plan())
    found = explanation.explain(plan, report, tensor)
    show_json(found) if as_json else show(
        explanation.explanation_lines(found, report.source.spec, everything)
    )
