"""dtx init and dtx schema, which help to write a spec"""

import enum
import shlex
from typing import Annotated

from typer import Argument

from dtx.cli import options


class Document(enum.StrEnum):
    spec = "spec"
    report = "report"


def init(
    model: options.Model,
    mesh: options.Mesh = None,
    signatures: options.Signatures = None,
    shapes: options.Shapes = None,
    samples: options.Samples = None,
    fetch: options.Fetch = None,
    tags: options.Tags = None,
) -> None:
    """Print a starter spec with the model's own names.

    Weights are split over the axis called model, or else over the last of several. The batch is split over
    the first other axis.
    """
    from dtx import api
    from dtx.spec import read_spec
    from dtx.starter.writing import starter_spec

    given = read_spec(None, mesh, shapes or (), samples or ())
    analysis = api.load_analysis(model, given, signatures or (), fetch or (), options.split_tags(tags))
    flags = {"--signature": signatures, "--fetch": fetch, "--tags": tags and [tags]}
    words = [word for flag, values in flags.items() for value in values or () for word in (flag, value)]
    print(starter_spec(analysis, given, shlex.join([str(model), *words])))


def schema(document: Annotated[Document, Argument(show_default=False)]) -> None:
    """Print the JSON Schema of a spec or of report.json."""
    from importlib import resources

    print(resources.files("dtx").joinpath("schemas", f"{document}.schema.json").read_text("utf-8"), end="")
