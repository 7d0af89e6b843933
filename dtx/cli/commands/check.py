"""The commands `dtx check` and `dtx diff`, which compare a plan with limits or another plan."""

import enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from dtx.cli import console, options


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
        Path | None, Option(metavar="FILE", help="A recorded plan to compare this one with.")
    ] = None,
    update: Annotated[bool, Option("--update", help="Record this plan as the baseline.")] = False,
    output_format: Annotated[
        Format, Option("--format", help="How to print the result.")
    ] = Format.text,
) -> None:
    """Fail if a plan breaks its limits or its baseline.

    The model is not run, and its weights are not read. Against a baseline, these fail: a changed
    layout of an input, an output or a weight; more traffic or memory; a new op that runs
    replicated.
    """
    from dtx.checking import formats
    from dtx.checking.verdict import check_plan

    verdict = check_plan(planning.request(model), baseline, update)
    if output_format == Format.text:
        console.show(formats.text(verdict))
    else:
        console.show_document(formats.WRITERS[output_format](verdict))
    if not verdict.passed:
        raise Exit(1)


def diff(
    old: Annotated[
        Path,
        Argument(
            metavar="A",
            help="The earlier plan: a baseline, a report.json or an OUT.",
            show_default=False,
        ),
    ],
    new: Annotated[
        Path,
        Argument(metavar="B", help="The later plan, in any of those forms.", show_default=False),
    ],
    as_json: options.Json = False,
) -> None:
    """Show what changed between two plans."""
    from dtx.checking.changes import compare
    from dtx.checking.formats import finding_lines
    from dtx.report.stored import read_baseline
    from dtx.report.wording import sizes_note

    before = read_baseline(old)
    after = read_baseline(new)
    changes = compare(before, after)
    if as_json:
        console.show_json({"changes": changes})
    elif not changes:
        console.show("The plans are the same.")
    else:
        lines = [
            line
            for change in changes
            for line in finding_lines(change, None, len(after.signatures), graded=False)
        ]
        console.show([*lines, sizes_note(after.signatures.values())])
