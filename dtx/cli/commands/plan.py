"""The command `dtx plan`, and the options of its search, which `dtx expand --auto` shares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from dtx.cli import console, options
from dtx.cli.results import warn_about_search
from dtx.errors import InputError

if TYPE_CHECKING:
    from dtx.planning.cost.timing import Rates
    from dtx.planning.request import Request
    from dtx.progress import Progress
    from dtx.search.searching import SearchResult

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
        Option(metavar="SIZE", help="A device's limit for weights and activations, as in 8GiB."),
    ] = None
    max_device_weights: Annotated[
        str | None, Option(metavar="SIZE", help="A device's limit for the weights alone.")
    ] = None
    flops: Annotated[
        float | None,
        Option(metavar="RATE", help="A device's FLOPs per second. Default: 10e12."),
    ] = None
    bandwidth: Annotated[
        list[str] | None,
        Option(
            metavar="[AXIS=]SIZE",
            help="The bytes that a device sends per second, along one axis or all. Repeatable. "
            "Default: 10GB.",
        ),
    ] = None
    latency: Annotated[
        float | None,
        Option(metavar="MICROSECONDS", help="The cost of starting a collective. Default: 5."),
    ] = None
    time_limit: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Stop after this long, with the best so far. Default: 120."),
    ] = None

    @property
    def is_given(self) -> bool:
        """Whether the user gave any of these options."""
        return any(value not in (None, []) for value in vars(self).values())

    @property
    def asks_for_search(self) -> bool:
        """Whether the user gave an option that only a search can honour."""
        goals = (self.devices, self.max_device_memory, self.max_device_weights)
        return any(goal is not None for goal in goals)

    def search(self, request: "Request", progress: "Progress") -> "SearchResult":
        """Parse these options, and search for the fastest layouts with them."""
        from dtx.search.ilp.problem import Budget
        from dtx.search.searching import TIME_LIMIT, search

        if request.mesh is not None and self.devices is not None:
            raise InputError("give --mesh or --devices, not both")
        if self.time_limit is not None and not 0 < self.time_limit < math.inf:
            raise InputError("--time-limit must be a number of seconds above 0")
        rates = self._rates()
        max_weights = _parse_size_option("--max-device-weights", self.max_device_weights)
        max_memory = _parse_size_option("--max-device-memory", self.max_device_memory)
        budget = Budget(max_weights, max_memory)
        time_limit = self.time_limit or TIME_LIMIT
        spec = request.read_spec() if self.devices is None else request.read_open_spec()
        return search(request.analyze, spec, budget, rates, self.devices, time_limit, progress)

    def _rates(self) -> "Rates":
        from dtx.planning.cost.timing import Rates

        axis_bandwidths = _parse_bandwidths(self.bandwidth or ())
        bandwidth = axis_bandwidths.pop(_ALL_AXES, Rates.bandwidth)
        flops = Rates.flops if self.flops is None else self.flops
        latency = Rates.latency if self.latency is None else self.latency / _MICROSECONDS_PER_SECOND
        return Rates(flops, bandwidth, latency, axis_bandwidths)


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
) -> None:
    """Search for the fastest layouts that fit, and write them as a spec."""
    from dtx.output.guard import FileDestination
    from dtx.seal import sealed

    destination = FileDestination(out, [model], force) if out else None
    if destination:
        destination.check_early()
    with console.progress() as progress:
        found = searching.search(planning.request(model), progress)
    if destination:
        warnings = destination.write(sealed(found.text.encode()))
        console.warn(*warnings)
        console.show([f"Wrote {out} for the mesh {found.plan.mesh}.", *found.summary])
    else:
        console.show_document(found.text)
    warn_about_search(found)


def _parse_size_option(option: str, text: str | None) -> int | None:
    from dtx.spec import parse_size

    if text is None:
        return None
    try:
        return parse_size(text)
    except InputError as error:
        raise InputError(f"{option}: {error}") from None


def _parse_bandwidths(flags: Sequence[str]) -> dict[str, float]:
    """Return bytes per second by mesh axis. One flag may hold several, as in 10GB,model=100GB."""
    items = [item for flag in flags for item in flag.split(",")]
    bandwidths: dict[str, float] = {}
    for item in items:
        axis, _, size = (text.strip() for text in item.rpartition("="))
        if axis in bandwidths:
            subject = "all axes" if axis == _ALL_AXES else f"the axis {axis!r}"
            raise InputError(f"--bandwidth is given twice for {subject}")
        bandwidths[axis] = _parse_size_option("--bandwidth", size.removesuffix("/s")) or 0
    return bandwidths
