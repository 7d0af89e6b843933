"""dtx explain"""

from typing import Annotated

from typer import Argument, Option

from dtx.cli import options
from dtx.cli.showing import plan_options, show, show_json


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
    mesh: options.Mesh = None,
    spec: options.Spec = None,
    everything: Annotated[bool, Option("--all", help="Show every op on the way.")] = False,
    signatures: options.Signatures = None,
    shapes: options.Shapes = None,
    samples: options.Samples = None,
    fetch: options.Fetch = None,
    tags: options.Tags = None,
    as_json: options.Json = False,
) -> None:
    """Say why a tensor has its layout."""
    from dtx import api
    from dtx.inspection import explanation
    from dtx.report.building import build_report

    plan = api.load_plan(model, **plan_options(mesh, spec, signatures, shapes, samples, fetch, tags))
    report = build_report(plan)
    found = explanation.explain(plan, report, tensor)
    show_json(found) if as_json else show(explanation.explanation_lines(found, report["source"]["spec"], everything))
