"""dtx check and dtx diff"""

import enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from dtx.cli import options
from dtx.cli.showing import plan_options, show, show_json


class Format(enum.StrEnum):
    text = "text"
    json = "json"
    github = "github"
    junit = "junit"
    markdown = "markdown"


def check(
    model: options.Model,
    mesh: options.Mesh = None,
    spec: options.Spec = None,
    baseline: Annotated[Path | None, Option(metavar="FILE", help="A recorded plan to hold this one to.")] = None,
    update: Annotated[bool, Option("--update", help="Record this plan as the baseline.")] = False,
    form: Annotated[Format, Option("--format", help="How to print the result.")] = Format.text,
    signatures: options.Signatures = None,
    shapes: options.Shapes = None,
    samples: options.Samples = None,
    fetch: options.Fetch = None,
    tags: options.Tags = None,
) -> None:
    """Fail if a plan breaks its limits or its baseline.

    It neither runs the model nor reads its weights. Against a baseline, these fail: a changed layout of an
    input, an output or a weight; more traffic or memory; a new op that runs whole.
    """
    from dtx import api
    from dtx.checking import formats

    keywords = plan_options(mesh, spec, signatures, shapes, samples, fetch, tags)
    result = api.check(model, baseline=baseline, update=update, **keywords)
    show(formats.text(result)) if form == Format.text else print(formats.WRITERS[form](result))
    if not result["passed"]:
        raise Exit(1)


def diff(
    old: Annotated[Path, Argument(metavar="A", help="A baseline, a report.json or an OUT.", show_default=False)],
    new: Annotated[Path, Argument(metavar="B", help="The same, of the later plan.", show_default=False)],
    as_json: options.Json = False,
) -> None:
    """Show what changed between two plans."""
    from dtx.checking.baseline import read_summary
    from dtx.checking.changes import compare
    from dtx.checking.formats import finding_lines
    from dtx.report.stored import blaming
    from dtx.report.wording import assumptions
    from dtx.text import Line

    before, after = read_summary(old), read_summary(new)
    with blaming(old, new):
        changes = [change.to_json() for change in compare(before, after)]
        assumed = Line(assumptions(after["signatures"].values()))
    if as_json:
        return show_json({"changes": changes})
    lines = [line for change in changes for line in finding_lines(change, None, len(after["signatures"]), graded=False)]
    show([*lines, assumed] if changes else [Line("The plans are the same.")])
