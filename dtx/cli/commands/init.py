"""The commands `dtx init` and `dtx schema`, which help to write a spec."""

import enum
import shlex
from pathlib import Path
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

    Weights are split over the axis called model, or else over the last of several. The first other
    axis splits the batch, or another dimension if the batch is too small. If it is the only axis,
    it splits large tables too. With --inputs, the model runs once, and the spec records the sizes
    and loop iterations that were seen.
    """
    from dtx.planning.resolve.resolved_spec import NO_MESH
    from dtx.spec.matching import raise_faults
    from dtx.starter.writing import starter_spec

    request = planning.request(model)
    spec = request.read_spec()
    analysis = request.analyze(spec)
    mesh_faults = [NO_MESH] if spec.mesh is None else []
    raise_faults([*mesh_faults, *spec.faults, *analysis.faults])
    if inputs is not None:
        from dtx.observation.observing import observe

        with console.progress() as progress:
            observed = observe(request, analysis, spec, inputs, allow_unsafe_ops, progress)
        for signature in observed.skipped:
            console.warn(f"{inputs} does not fit {signature}, so its costs may still be guesses.")
        spec = observed.spec
    starter = starter_spec(analysis, spec, _loading_arguments(model, planning))
    console.show_document(starter.text)
    console.warn(*starter.warnings)


def _loading_arguments(model: Path, planning: options.Planning) -> str:
    """Return the shell words that load the same model again. A spec cannot hold these options."""
    from dtx.tf.ops import custom_ops

    words = [str(model)]
    for signature in planning.signatures or ():
        words += ["--signature", signature]
    for node in planning.fetch or ():
        words += ["--fetch", node]
    if planning.tags:
        words += ["--tags", planning.tags]
    return shlex.join([*words, *custom_ops.chosen().flags])


def schema(document: Annotated[Document, Argument(show_default=False)]) -> None:
    """Print the JSON Schema of a spec, a report or a baseline."""
    from importlib import resources

    from dtx.report.baseline import Baseline
    from dtx.report.document import Report
    from dtx.report.stored import schema_of

    if document == Document.spec:
        schema_file = resources.files("dtx").joinpath("schemas", "spec.schema.json")
        console.show_document(schema_file.read_text("utf-8"))
    elif document == Document.report:
        console.show_json(schema_of(Report))
    else:
        console.show_json(schema_of(Baseline))
