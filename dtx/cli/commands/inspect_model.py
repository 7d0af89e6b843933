"""dtx inspect shapes, names and ops, which need no mesh"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dtx.cli import options
from dtx.cli.console import show, show_json


@options.grouped(without=("mesh", "samples"))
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
    everything: options.All = False,
    as_json: options.Json = False,
) -> None:
    """Show the global shape of every tensor.

    Constants are left out, unless --all or --match asks for them.
    """
    from dtx.inspection import annotated, inventory
    from dtx.output.guard import FileDestination
    from dtx.seal import sealed, sealed_proto

    request = planning.request(model)
    destination = FileDestination(annotate, request.files) if annotate else None
    if destination:
        destination.check()
    annotated.infer_shapes(loaded := request.load(), request.read_spec())
    found = inventory.inventory(loaded, {}, match)
    if destination:
        graph = annotated.annotated_graph(loaded)
        if destination.path.suffix == ".pbtxt":
            destination.write(sealed(str(graph).encode()))
        else:
            destination.write(sealed_proto(graph.SerializeToString(deterministic=True)))
    if as_json:
        show_json(found)
    elif annotate and match is None and not everything:
        show(
            f"Wrote {annotate}: {len(graph.node):,} nodes and {len(graph.library.function):,} functions."
        )
    else:
        show(
            inventory.shape_lines(
                found, fold=not everything, constants=everything or match is not None
            )
        )


@options.grouped(without=("mesh", "spec", "shapes", "samples"))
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
    found = inventory.inventory(analysis.model, analysis.folded, match)
    show_json(found) if as_json else show(inventory.name_lines(found))


@options.grouped(without=("mesh", "spec", "shapes", "samples"))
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
        bool, Option("--shape-only", help="Only the ops whose rule splits nothing.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """List the op types that have a rule.

    Most shard. Those marked "shape only" have a rule for the shapes of their results, and every device runs all of
    them. For a MODEL, --json lists its op types that have no rule, or with --shape-only those that have only that.
    """
    from dtx.inspection import inventory
    from dtx.spec import Spec

    analysis = planning.request(model).analyze(Spec()) if model else None
    if analysis and not shape_only and not as_json:
        return show(inventory.op_lines(analysis))
    types = inventory.op_types(analysis, shape_only)
    show_json(types) if as_json else show(inventory.marked(types))
