"""dtx inspect shapes, names and ops, which need no mesh"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dtx.cli import options
from dtx.cli.showing import All, Match, show, show_json


def shapes(
    model: options.Model,
    annotate: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the inlined GraphDef with _global_shape attributes, as .pb or .pbtxt."),
    ] = None,
    match: Match = None,
    everything: All = False,
    spec: options.Spec = None,
    signatures: options.Signatures = None,
    shapes: options.Shapes = None,
    fetch: options.Fetch = None,
    tags: options.Tags = None,
    as_json: options.Json = False,
) -> None:
    """Show the global shape of every tensor.

    Constants are left out, unless --all or --match asks for them.
    """
    from dtx.files import check_outside, write_atomically
    from dtx.inspection import annotated, inventory
    from dtx.load.model import load_model
    from dtx.spec import read_spec

    if annotate:
        check_outside(annotate, [model, *filter(None, [spec])])
    loaded = load_model(model, signatures or (), fetch or (), options.split_tags(tags))
    annotated.infer_shapes(loaded, read_spec(spec, shapes=shapes or ()))
    found = inventory.inventory(loaded, {}, match)
    if annotate:
        graph = annotated.annotated_graph(loaded)
        is_text = annotate.suffix == ".pbtxt"
        write_atomically(annotate, str(graph) if is_text else graph.SerializeToString(deterministic=True))
    if as_json:
        show_json(found)
    elif annotate and match is None and not everything:
        print(f"Wrote {annotate}: {len(graph.node):,} nodes and {len(graph.library.function):,} functions.")
    else:
        show(inventory.shape_lines(found, fold=not everything, constants=everything or match is not None))


def names(
    model: options.Model,
    match: Match = None,
    signatures: options.Signatures = None,
    fetch: options.Fetch = None,
    tags: options.Tags = None,
    as_json: options.Json = False,
) -> None:
    """List every name that a spec may use."""
    from dtx import api
    from dtx.inspection import inventory
    from dtx.spec import Spec

    analysis = api.load_analysis(model, Spec(), signatures or (), fetch or (), options.split_tags(tags))
    found = inventory.inventory(analysis.model, analysis.folded, match)
    show_json(found) if as_json else show(inventory.name_lines(found))


def ops(
    model: Annotated[
        Path | None, Argument(metavar="[MODEL]", help="List this model's op types that have none.", show_default=False)
    ] = None,
    signatures: options.Signatures = None,
    fetch: options.Fetch = None,
    tags: options.Tags = None,
    as_json: options.Json = False,
) -> None:
    """List the op types that have a sharding rule."""
    from dtx import api
    from dtx.inspection import inventory
    from dtx.rules import supported_ops
    from dtx.spec import Spec

    if model is None:
        return show_json(supported_ops()) if as_json else print("\n".join(supported_ops()))
    analysis = api.load_analysis(model, Spec(), signatures or (), fetch or (), options.split_tags(tags))
    show_json(sorted(inventory.ops_without_rule(analysis))) if as_json else show(inventory.op_lines(analysis))
