"""What the commands that show a plan share."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from dtx.cli import console, options

if TYPE_CHECKING:
    from dtx.report.wording import Json
    from dtx.text import Line

Match = Annotated[str | None, Option("--match", metavar="GLOB", help="Only the names that this matches.")]
All = Annotated[bool, Option("--all", help="List everything, and fold no repeated layers.")]


def plan_options(
    mesh: str | None,
    spec: Path | None,
    signatures: list[str] | None,
    shapes: list[str] | None,
    samples: list[str] | None,
    fetch: list[str] | None,
    tags: str | None,
) -> dict[str, Any]:
    """The flags as keywords for dtx.api."""
    repeated = {"signatures": signatures, "shapes": shapes, "samples": samples, "fetch": fetch}
    return {"mesh": mesh, "spec": spec, "tags": options.split_tags(tags)} | {k: v or () for k, v in repeated.items()}


def show(lines: Iterable[Line]) -> None:
    from rich.text import Text

    from dtx.text import printable

    out = console.stdout()
    if out.is_terminal:
        out.print(Text("\n").join(Text(printable(line.text), line.style) for line in lines), soft_wrap=True)
    else:
        print("\n".join(printable(line.text) for line in lines))


def show_json(document: object) -> None:
    print(json.dumps(document, indent=1))


def warn(report: Json) -> None:
    for warning in report["warnings"]:
        line = warning.get("spec_line")
        console.warn(f"{report['source']['spec']}:{line}: {warning['message']}" if line else warning["message"])
