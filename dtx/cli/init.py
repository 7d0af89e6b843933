"""dtx init and dtx schema, which help to write a spec"""

import enum
import shlex
from typing import Annotated

from typer import Argument

from dtx.cli import console, options


class Document(enum.StrEnum):
    spec = "spec"
    report = "report"
    baseline = "baseline"


@options.grouped(without=("spec",))
def init(
    model: options.Model,
    planning: options.Planning,
) -> None:
    """Print a starter spec with the model's own names.

    Weights are split over the axis called model, or else over the last of several. The batch is split over
    the first other axis.
    """
    from dtx.starter.writing import starter_spec
    from dtx.tf import custom_ops

    request = planning.request(model)
    flags = {"--signature": planning.signatures, "--fetch": planning.fetch, "--tags": planning.tags and [planning.tags]}
    words = [word for flag, values in flags.items() for value in values or () for word in (flag, value)]
    words += custom_ops.chosen().flags
    given = request.read_spec()
    console.show_document(starter_spec(request.analyze(given), given, shlex.join([str(model), *words])))


def schema(document: Annotated[Document, Argument(show_default=False)]) -> None:
    """Print the JSON Schema of a spec, a report or a baseline."""
    from importlib import resources

    from dtx.report.baseline import Baseline
    from dtx.report.document import Report
    from dtx.report.stored import schema_of

    if document == Document.spec:
        return console.show_document(resources.files("dtx").joinpath("schemas", "spec.schema.json").read_text("utf-8"))
    console.show_json(schema_of(Report if document == Document.report else Baseline))
