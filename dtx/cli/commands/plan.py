"""The command `dtx plan`, and the options of its search, which `dtx expand --auto` shares."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Option

from dtx.cli import console, options
from dtx.cli.results import warn_about_search
from dtx.errors import InputError

if TYPE_CHECKING:
    from dtx.planning.request import Request
    from dtx.progress import Progress
    from dtx.search.searching import SearchResult

T = TypeVar("T")

# The key of the bandwidth that --bandwidth gives without naming an axis.
_ALL_AXES = ""
_MICROSECONDS_PER_SECOND = 1e6


@dataclass
class Searching:
    """The options of the search for layouts: the devices, their limits and their speeds."""

    devices: Annotated[
        int | None,
        Option(metavar="N", min=1, help="In place of --mesh: compare the meshes of N devices."),
    ] = None
    max_device_memory: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="A device's limit for weights and activations, as in 8GiB, or one for each stage, "
            "as in 16GiB,8GiB. With no mesh, dtx finds the fewest devices that fit.",
        ),
    ] = None
    max_device_weights: Annotated[
        str | None, Option(metavar="SIZE", help="Likewise, for the weights alone.")
    ] = None
    flops: Annotated[
        float | None,
        Option(metavar="RATE", help="A device's FLOPs per second. Default: --machine's, or 10e12."),
    ] = None
    bandwidth: Annotated[
        list[str] | None,
        Option(
            metavar="[AXIS=]SIZE",
            help="The bytes that a device sends per second, along one axis or all. Repeatable. "
            "Default: --machine's, or 10GB.",
        ),
    ] = None
    latency: Annotated[
        float | None,
        Option(metavar="MICROSECONDS", help="A small transfer's time. Default: --machine's, or 5."),
    ] = None
    time_limit: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Stop after this long, with the best so far. Default: 120."),
    ] = None

    @property
    def asks_for_search(self) -> bool:
        """Whether the user gave an option that only a search can honour."""
        goals = (self.devices, self.max_device_memory, self.max_device_weights)
        return any(goal is not None for goal in goals)

    def with_rates(self, request: "Request") -> "Request":
        """Return the request with the rates that these options override."""
        if self.flops is None and not self.bandwidth and self.latency is None:
            return request
        axis_bandwidths = _parse_bandwidths(self.bandwidth or ())
        machine = request.topology.machine.with_overrides(
            flops=self.flops,
            bandwidth=axis_bandwidths.pop(_ALL_AXES, None),
            latency=None if self.latency is None else self.latency / _MICROSECONDS_PER_SECOND,
            axis_bandwidths=axis_bandwidths,
        )
        return replace(request, topology=replace(request.topology, machine=machine))

    def search(self, request: "Request", progress: "Progress") -> "SearchResult":
        """Parse these options, and search for the fastest layouts with them."""
        from dtx.search.capacities import with_capacities
        from dtx.search.searching import TIME_LIMIT, search
        from dtx.spec import STAGE_AXIS
        from dtx.spec.values import parse_sizes

        if request.mesh is not None and self.devices is not None:
            raise InputError("give --mesh or --devices, not both")
        if self.time_limit is not None and not 0 < self.time_limit < math.inf:
            raise InputError("--time-limit must be a number of seconds above 0")
        weights = _parse_option("--max-device-weights", self.max_device_weights, parse_sizes)
        memory = _parse_option("--max-device-memory", self.max_device_memory, parse_sizes)
        has_limit = weights or memory or request.topology.machine.device_type
        is_mesh_open = self.devices is not None or (has_limit and request.stages is None)
        spec = request.read_open_spec() if is_mesh_open else request.read_spec()
        spec = with_capacities(spec, weights, memory)
        # --micro-batches alone makes a mesh of one stage.
        is_mesh_implied = spec.mesh == {STAGE_AXIS: 1} and not (request.mesh or request.stages)
        return search(
            request.analyze,
            spec,
            request.topology,
            self.devices,
            self.time_limit or TIME_LIMIT,
            progress,
            is_mesh_implied=is_mesh_implied and request.micro_batches is not None,
        )


@options.grouped()
def plan(
    model: options.Model,
    planning: options.Planning,
    searching: Searching,
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="FILE", help="The spec to write. Default: print it."),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="If FILE is not as dtx plan wrote it, rename it first.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Search for the fastest layouts that fit, and write them as a spec."""
    from dtx.output.guard import FileDestination
    from dtx.seal import sealed
    from dtx.search.wording import choice

    sources = [model, *filter(None, [planning.machine])]
    destination = FileDestination(out, sources, force) if out else None
    if destination:
        destination.check_early()
    with console.progress() as progress:
        found = searching.search(searching.with_rates(planning.request(model)), progress)
    summary = found.summary
    if destination:
        console.warn(*destination.write(sealed(summary.spec.encode())))
    if as_json:
        console.show_json(summary)
    elif destination:
        console.show([f"Wrote {out} for the mesh {found.plan.mesh}.", *found.cost_lines, ""])
        console.show(choice(summary))
    else:
        console.show_document(summary.spec)
    warn_about_search(summary)


def _parse_option(option: str, text: str | None, parse: Callable[[str], T]) -> T | None:
    if text is None:
        return None
    try:
        return parse(text)
    except InputError as error:
        raise InputError(f"{option}: {error}") from None


def _parse_bandwidths(flags: Sequence[str]) -> dict[str, float]:
    """Return bytes per second by mesh axis. One flag may hold several, as in 10GB,model=100GB."""
    from dtx.spec import parse_size

    items = [item for flag in flags for item in flag.split(",")]
    bandwidths: dict[str, float] = {}
    for item in items:
        axis, _, size = (text.strip() for text in item.rpartition("="))
        if axis in bandwidths:
            subject = "all axes" if axis == _ALL_AXES else f"the axis {axis!r}"
            raise InputError(f"--bandwidth is given twice for {subject}")
        bandwidths[axis] = _parse_option("--bandwidth", size.removesuffix("/s"), parse_size) or 0
    return bandwidths
