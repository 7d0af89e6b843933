"""dtx check and dtx diff"""

import enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from dtx.cli import options
from dtx.cli.console import show, show_document, show_json


class Format(enum.StrEnum):
    text = "text"
    json = "json"
    github = "github"
    junit = "junit"
    markdown = "markdown"


@options.grouped()
def check(
    model: options.Model,
    planning: options.Planning,
    baseline: Annotated[
        Path | None, Option(metavar="FILE", help="A recorded plan to hold this one to.")
    ] = None,
    update: Annotated[bool, Option("--update", help="Record this plan as the baseline.")] = False,
    form: Annotated[Format, Option("--format", help="How to print the result.")] = Format.text,
) -> None:
    """Fail if a plan breaks its limits or its baseline.

    It neither runs the model nor reads its weights. Against a baseline, these fail: a changed layout of an
    input, an output or a weight; more traffic or memory; a new op that runs whole.
    """
    from dtx.checking import formats
    from dtx.checking.verdict import check_plan

    verdict = check_plan(planning.request(model), baseline, update)
    show(formats.text(verdict)) if form == Format.text else show_document(
        formats.WRITERS[form](verdict)
    )
    if not verdict.passed:
        raise Exit(1)


def diff(
    old: Annotated[
        Path, Argument(metavar="A", help="A baseline, a report.json or an OUT.", show_default=False)
    ],
    new: Annotated[
        Path, Argument(metavar="B", help="The same, of the later plan.", show_default=False)
    ],
    as_json: options.Json = False,
) -> None:
    """Show what changed between two plans."""
    from dtx.checking.changes import compare
    from dtx.checking.formats import finding_lines
    from dtx.report.stored import read_baseline
    from dtx.report.wording import assumptions

    changes = compare(read_baseline(old), after := read_baseline(new))
    if as_json:
        return show_json({"changes": changes})
    lines = [
        line
        for change in changes
        for line in finding_lines(change, None, len(after.signatures), graded=False)
    ]
    show([*lines, assumptions(after.signatures.values())] if changes else "The plans are the same.")
