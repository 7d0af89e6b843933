"""dtx inspect layouts, collectives, costs and program"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from dtx.cli import console, options
from dtx.cli.console import show, show_json
from dtx.errors import InputError, nearest

if TYPE_CHECKING:
    from dtx.report.document import Report

Source = Annotated[
    Path,
    Argument(
        metavar="MODEL|OUT",
        help="A model to plan, or a folder that dtx expand wrote.",
        show_default=False,
    ),
]


@options.grouped()
def layouts(
    source: Source,
    planning: options.Planning,
    match: options.Match = None,
    everything: options.All = False,
    as_json: options.Json = False,
) -> None:
    """Show each tensor's layout, and its global and local shape.

    If --match leaves one tensor, draw which device holds which block of it.
    """
    from dtx.report.render import tables

    report = _report(source, planning)
    if as_json:
        show_json(report if match is None else tables.select(report, match))
    else:
        show(tables.layouts(report, match, everything))
    _warn(report)


@options.grouped()
def collectives(
    source: Source,
    planning: options.Planning,
    everything: options.All = False,
    as_json: options.Json = False,
) -> None:
    """Show each transfer and its cause, largest first."""
    from dtx.report.render import tables

    report = _report(source, planning)
    if as_json:
        plans = _figures(report, "communication_bytes", "collectives")
        show_json(
            {
                name: plan | {"collectives": tables.largest_first(plan["collectives"])}
                for name, plan in plans
            }
        )
    else:
        show(tables.collectives(report, everything))
    _warn(report)


@options.grouped()
def costs(source: Source, planning: options.Planning, as_json: options.Json = False) -> None:
    """Show each device's weights, peak memory, work and traffic."""
    from dtx.report.render import tables

    report = _report(source, planning)
    plans = _figures(
        report, "device_activation_bytes", "device_flops", "device_sent_bytes", "largest_at_peak"
    )
    figures = {
        name: {"device_weight_bytes": report.device_weight_bytes} | plan for name, plan in plans
    }
    show_json(figures) if as_json else show(tables.device_costs(report))
    _warn(report)


@options.grouped()
def program(model: options.Model, planning: options.Planning, match: options.Match = None) -> None:
    """List the steps that every device takes, in order.

    Each line has a step's results, its operands, their layouts, the bytes that it holds or moves, and its node.
    --match keeps the steps whose node, op or kind of collective it matches.
    """
    from dtx.inspection.listing import program_lines
    from dtx.report.stored import is_stored

    if is_stored(model):
        raise InputError(
            f"{model} holds a plan's results, but not its steps. Give the original model and its spec."
        )
    show(program_lines(planning.request(model).plan(), match))


def _figures(report: "Report", *keys: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, plan in report.signatures.items():
        assumed = {key: entry.sample_shape for key, entry in plan.inputs.items()}
        shown = ("loops_counted_once", "guesses", *keys)
        yield name, {"sample_shapes": assumed} | {key: getattr(plan, key) for key in shown}


def _report(source: Path, planning: options.Planning) -> "Report":
    from dtx.report.stored import is_stored, read_report

    if not is_stored(source):
        from dtx.report.building import build_report

        return build_report(planning.request(source).plan())
    if given := [key for key, value in vars(planning).items() if value and key != "signatures"]:
        raise InputError(
            f"{source} is planned already, so it takes no {' or '.join(given)}. Give the original model."
        )
    report = read_report(source)
    for name in planning.signatures or ():
        if name not in report.signatures:
            raise InputError(
                f"{source} has no signature {name!r}.{nearest(name, report.signatures)}"
            )
    report.signatures = {
        name: report.signatures[name] for name in planning.signatures or report.signatures
    }
    return report


def _warn(report: "Report") -> None:
    for each in report.warnings:
        console.warn(
            f"{report.source.spec}:{each.spec_line}: {each.message}"
            if each.spec_line
            else each.message
        )
