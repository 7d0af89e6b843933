"""The command `dtx explain`, which traces a tensor's layout back to its cause."""

from typing import Annotated

from typer import Argument, Option

from dtx.cli import console, options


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
    show_all: Annotated[
        bool, Option("--all", help="Show every op that the layout propagated through.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Say why a tensor has its layout."""
    from dtx.inspection import explanation, explanation_text
    from dtx.report.building import build_report

    plan = planning.request(model).plan()
    report = build_report(plan)
    result = explanation.explain(plan, report, tensor)
    if as_json:
        console.show_json(result)
    else:
        console.show(explanation_text.explanation_lines(result, report.source.spec, show_all))
