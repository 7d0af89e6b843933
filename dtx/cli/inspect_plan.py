"""dtx inspect layouts, collectives and costs"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from dtx.cli import options
from dtx.cli.showing import All, Match, plan_options, show, show_json, warn
from dtx.errors import InputError, nearest

Source = Annotated[
    Path, Argument(metavar="MODEL|OUT", help="A model to plan, or a folder that dtx expand wrote.", show_default=False)
]


def layouts(
    source: Source,
    mesh: options.Mesh = None,
    spec: options.Spec = None,
    match: Match = None,
    everything: All = False,
    signatures: options.Signatures = None,
    shapes: options.Shapes = None,
    samples: options.Samples = None,
    fetch: options.Fetch = None,
    tags: options.Tags = None,
    as_json: options.Json = False,
) -> None:
    """Show each tensor's layout, and its global and local shape.

    If --match leaves one tensor, draw which device holds which block of it.
    """
    from dtx.report.render import tables

    with _report(source, plan_options(mesh, spec, signatures, shapes, samples, fetch, tags)) as report:
        if as_json:
            show_json(report if match is None else tables.select(report, match))
        else:
            show(tables.layouts(report, match, everything))


def collectives(
    source: Source,
    mesh: options.Mesh = None,
    spec: options.Spec = None,
    everything: All = False,
    signatures: options.Signatures = None,
    shapes: options.Shapes = None,
    samples: options.Samples = None,
    fetch: options.Fetch = None,
    tags: options.Tags = None,
    as_json: options.Json = False,
) -> None:
    """Show each transfer and its cause, largest first."""
    from dtx.report.render import tables

    with _report(source, plan_options(mesh, spec, signatures, shapes, samples, fetch, tags)) as report:
        if not as_json:
            return show(tables.collectives(report, everything))
        plans = _figures(report, "communication_bytes", "collectives")
        show_json({name: plan | {"collectives": tables.largest_first(plan["collectives"])} for name, plan in plans})


def costs(
    source: Source,
    mesh: options.Mesh = None,
    spec: options.Spec = None,
    signatures: options.Signatures = None,
    shapes: options.Shapes = None,
    samples: options.Samples = None,
    fetch: options.Fetch = None,
    tags: options.Tags = None,
    as_json: options.Json = False,
) -> None:
    """Show each device's weights, peak memory, work and traffic."""
    from dtx.report.render import tables

    with _report(source, plan_options(mesh, spec, signatures, shapes, samples, fetch, tags)) as report:
        if not as_json:
            return show(tables.device_costs(report))
        plans = _figures(report, "device_activation_bytes", "device_flops", "device_sent_bytes", "largest_at_peak")
        show_json({name: {"device_weight_bytes": report["device_weight_bytes"]} | plan for name, plan in plans})


def _figures(report: dict[str, Any], *keys: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, plan in report["signatures"].items():
        assumed = {key: entry["sample_shape"] for key, entry in plan["inputs"].items()}
        yield name, {"sample_shapes": assumed} | {key: plan[key] for key in ("loops_counted_once", *keys)}


@contextlib.contextmanager
def _report(source: Path, keywords: dict[str, Any]) -> Iterator[dict[str, Any]]:
    from dtx.report.stored import blaming, is_stored, read_stored

    if not is_stored(source):
        from dtx import api

        yield (report := api.analyze(source, **keywords))
        warn(report)
        return
    asked = keywords.pop("signatures")
    if given := [key for key, value in keywords.items() if value]:
        raise InputError(f"{source} is planned already, so it takes no {' or '.join(given)}. Give the original model.")
    report = read_stored(source)
    if "dtx_baseline" in report:
        raise InputError(
            f"{source} is a baseline, which only dtx check and dtx diff read. Give the model and its spec."
        )
    with blaming(source):
        for name in asked:
            if name not in report["signatures"]:
                raise InputError(f"{source} has no signature {name!r}.{nearest(name, report['signatures'])}")
        yield report | {"signatures": {name: report["signatures"][name] for name in asked or report["signatures"]}}
        warn(report)
