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
    inputs: options.Inputs = None,
    allow_unsafe_ops: options.AllowUnsafeOps = False,
) -> None:
    """Print a starter spec with the model's own names.

    Weights are split over the axis called model, or else over the last of several. The batch is split over
    the first other axis; if that is the only one, large tables are too. With --inputs, the model runs once, and the
    spec states the sizes and turns that it saw.
    """
    from dtx.analysis.analysis import raise_faults
    from dtx.planning.resolve.resolved_spec import NO_MESH
    from dtx.starter.writing import starter_spec
    from dtx.tf.ops import custom_ops

    request = planning.request(model)
    flags = {
        "--signature": planning.signatures,
        "--fetch": planning.fetch,
        "--tags": planning.tags and [planning.tags],
    }
    words = [
        word for flag, values in flags.items() for value in values or () for word in (flag, value)
    ]
    words += custom_ops.chosen().flags
    given = request.read_spec()
    analysis = request.analyze(given)
    raise_faults([*([NO_MESH] if given.mesh is None else []), *given.faults, *analysis.faults])
    if inputs is not None:
        from dtx.observation.observing import observe

        with console.progress() as progress:
            observed = observe(request, analysis, given, inputs, allow_unsafe_ops, progress)
        console.warn(
            *(
                f"{inputs} does not fit {name}, so its costs may still be guesses."
                for name in observed.skipped
            )
        )
        given = observed.spec
    console.show_document(starter_spec(analysis, given, shlex.join([str(model), *words])))


def schema(document: Annotated[Document, Argument(show_default=False)]) -> None:
    """Print the JSON Schema of a spec, a report or a baseline."""
    from importlib import resources

    from dtx.report.baseline import Baseline
    from dtx.report.document import Report
    from dtx.report.stored import schema_of

    if document == Document.spec:
        return console.show_document(
            resources.files("dtx").joinpath("schemas", "spec.schema.json").read_text("utf-8")
        )
    console.show_json(schema_of(Report if document == Document.report else Baseline))
