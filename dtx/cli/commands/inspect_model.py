"""The commands `dtx inspect shapes`, `names` and `ops`, which need only a model and no mesh."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from dtx.cli import console, options
from dtx.seal import sealed, sealed_proto

if TYPE_CHECKING:
    from dtx.ir import Model
    from dtx.output.guard import FileDestination


@options.grouped(without=("mesh", "tiles", "samples"))
def shapes(
    model: options.Model,
    planning: options.Planning,
    annotate: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Write the inlined GraphDef with _global_shape attributes, as .pb or .pbtxt.",
        ),
    ] = None,
    match: options.Match = None,
    show_all: options.All = False,
    as_json: options.Json = False,
) -> None:
    """Show the global shape of every tensor.

    Constants are left out, unless --all or --match asks for them.
    """
    from dtx.inspection import annotated, inventory
    from dtx.output.guard import FileDestination

    request = planning.request(model)
    destination = FileDestination(annotate, request.files) if annotate else None
    if destination:
        destination.check()
    loaded = request.load()
    annotated.infer_shapes(loaded, request.read_spec())
    listing = inventory.inventory(loaded, {}, match)
    wrote_message = _write_annotated_graph(loaded, destination) if destination else None

    asks_for_tensors = show_all or match is not None
    if as_json:
        console.show_json(listing)
    elif wrote_message and not asks_for_tensors:
        console.show(wrote_message)
    else:
        console.show(inventory.shape_lines(listing, fold=not show_all, constants=asks_for_tensors))


def _write_annotated_graph(model: "Model", destination: "FileDestination") -> str:
    """Write the file of --annotate, and return a line that describes it."""
    from dtx.inspection.annotated import annotated_graph

    graph = annotated_graph(model)
    if destination.path.suffix == ".pbtxt":
        destination.write(sealed(str(graph).encode()))
    else:
        destination.write(sealed_proto(graph.SerializeToString(deterministic=True)))
    return (
        f"Wrote {destination.path}: {len(graph.node):,} nodes and "
        f"{len(graph.library.function):,} functions."
    )


@options.grouped(without=("mesh", "tiles", "spec", "shapes", "samples"))
def names(
    model: options.Model,
    planning: options.Planning,
    match: options.Match = None,
    as_json: options.Json = False,
) -> None:
    """List every name that a spec may use."""
    from dtx.inspection import inventory
    from dtx.spec import Spec

    analysis = planning.request(model).analyze(Spec())
    listing = inventory.inventory(analysis.model, analysis.folded, match)
    if as_json:
        console.show_json(listing)
    else:
        console.show(inventory.name_lines(listing))


@options.grouped(without=("mesh", "tiles", "spec", "shapes", "samples"))
def ops(
    model: Annotated[
        Path | None,
        Argument(
            metavar="[MODEL]", help="List this model's ops that do not shard.", show_default=False
        ),
    ] = None,
    *,
    planning: options.Planning,
    shape_only: Annotated[
        bool, Option("--shape-only", help="List only the ops whose rule splits nothing.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """List the op types that have a rule.

    Most of them shard. Those marked "shape only" have a rule just for the shapes of their results,
    and run replicated. For a MODEL, --json lists its op types that have no rule, or with
    --shape-only those that are shape only.
    """
    from dtx.inspection import inventory
    from dtx.spec import Spec

    analysis = planning.request(model).analyze(Spec()) if model else None
    if as_json:
        console.show_json(inventory.op_types(analysis, shape_only))
    elif analysis and not shape_only:
        console.show(inventory.op_lines(analysis))
    else:
        console.show(inventory.marked(inventory.op_types(analysis, shape_only)))
