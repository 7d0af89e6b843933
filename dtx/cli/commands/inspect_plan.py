"""The commands `dtx inspect layouts`, `collectives`, `costs` and `program`, which show a plan."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from dtx.cli import console, options
from dtx.errors import InputError, nearest
from dtx.text import Json

if TYPE_CHECKING:
    from dtx.report.document import Report, Signature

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
    show_all: options.All = False,
    as_json: options.Json = False,
) -> None:
    """Show each tensor's layout, and its global and local shape.

    If --match leaves one tensor, draw which device holds which block of it.
    """
    from dtx.report.render import tables

    report = _report_of(source, planning)
    if as_json:
        console.show_json(report if match is None else tables.select(report, match))
    else:
        console.show(tables.layouts(report, match, show_all))
    _show_warnings(report, source)


@options.grouped()
def collectives(
    source: Source,
    planning: options.Planning,
    show_all: options.All = False,
    as_json: options.Json = False,
) -> None:
    """Show each transfer and its cause, largest first."""
    from dtx.report.render import tables

    report = _report_of(source, planning)
    if as_json:
        by_signature = {
            name: {
                **_assumptions_json(signature),
                "communication_bytes": signature.communication_bytes,
                "collectives": tables.largest_first(signature.collectives),
            }
            for name, signature in report.signatures.items()
        }
        console.show_json(by_signature)
    else:
        console.show(tables.collectives(report, show_all))
    _show_warnings(report, source)


@options.grouped()
def costs(source: Source, planning: options.Planning, as_json: options.Json = False) -> None:
    """Show each device's weights, peak memory, work and traffic."""
    from dtx.report.devices import fullest_device, largest_at_peak_on
    from dtx.report.render import tables

    report = _report_of(source, planning)
    if as_json:
        by_signature = {
            name: {
                "device_weight_bytes": report.device_weight_bytes,
                **_assumptions_json(signature),
                "device_activation_bytes": signature.device_activation_bytes,
                "device_flops": signature.device_flops,
                "device_sent_bytes": signature.device_sent_bytes,
                "fullest_device": fullest_device(report, signature),
                "largest_at_peak": signature.largest_at_peak,
                "largest_at_peak_on": largest_at_peak_on(signature),
                "overhead_at_peak": signature.overhead_at_peak,
                "estimated_seconds": signature.estimated_seconds or None,
            }
            for name, signature in report.signatures.items()
        }
        console.show_json(by_signature)
    else:
        console.show(tables.device_costs(report))
    _show_warnings(report, source)


@options.grouped()
def program(model: options.Model, planning: options.Planning, match: options.Match = None) -> None:
    """List the steps that every device takes, in order.

    Each line has a step's results, its operands, their layouts, the bytes that it holds or moves,
    and its node. --match keeps the steps whose node, op or kind of collective it matches.
    """
    from dtx.inspection.listing import program_lines
    from dtx.report.stored import is_stored

    if is_stored(model):
        raise InputError(
            f"{model} holds a plan's results, but not its steps. "
            "Give the original model and its spec."
        )
    console.show(program_lines(planning.request(model).plan(), match))


def _assumptions_json(signature: "Signature") -> Json:
    """Return the sizes and guesses that a signature's costs are based on."""
    return {
        "sample_shapes": {key: entry.sample_shape for key, entry in signature.inputs.items()},
        "loops_counted_once": signature.loops_counted_once,
        "guesses": signature.guesses,
    }


def _report_of(source: Path, planning: options.Planning) -> "Report":
    """Read the report if `source` is an earlier result, and otherwise plan it as a model."""
    from dtx.report.stored import is_stored

    if is_stored(source):
        return _read_stored_report(source, planning)

    from dtx.report.building import build_report

    return build_report(planning.request(source).plan())


def _read_stored_report(source: Path, planning: options.Planning) -> "Report":
    """Read a report. Of the planning options, only --signature can still apply to it."""
    from dtx.report.stored import read_report

    inapplicable = [
        name for name, value in vars(planning).items() if value and name != "signatures"
    ]
    if inapplicable:
        raise InputError(
            f"{source} is planned already, so it takes no {' or '.join(inapplicable)}. "
            "Give the original model."
        )
    report = read_report(source)
    if planning.signatures:
        for name in planning.signatures:
            if name not in report.signatures:
                advice = nearest(name, report.signatures)
                raise InputError(f"{source} has no signature {name!r}.{advice}")
        report.signatures = {name: report.signatures[name] for name in planning.signatures}
    return report


def _show_warnings(report: "Report", source: Path) -> None:
    from dtx.report.paths import found_from
    from dtx.report.stored import is_stored

    spec = report.source.spec
    if spec and is_stored(source):
        folder = source if source.is_dir() else source.parent
        spec = os.path.relpath(found_from(folder, report.source).spec or spec)
    for warning in report.warnings:
        location = f"{spec}:{warning.spec_line}: " if warning.spec_line else ""
        console.warn(location + warning.message)
