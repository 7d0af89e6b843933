"""dtx plan"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from dtx.cli import console, options
from dtx.errors import InputError
from dtx.text import listed

if TYPE_CHECKING:
    from dtx.planning.request import Request
    from dtx.search.searching import Found


@dataclass
class Searching:
    devices: Annotated[
        int | None,
        Option(metavar="N", min=1, help="In place of --mesh: compare the meshes of N devices."),
    ] = None
    max_device_memory: Annotated[
        str | None, Option(metavar="SIZE", help="For weights and live activations, as in 8GiB.")
    ] = None
    max_device_weights: Annotated[
        str | None, Option(metavar="SIZE", help="For the weights alone.")
    ] = None
    flops: Annotated[
        float | None,
        Option(metavar="RATE", help="A device's arithmetic in a second. Default: 10e12."),
    ] = None
    bandwidth: Annotated[
        list[str] | None,
        Option(
            metavar="[AXIS=]SIZE",
            help="What a device sends in a second, along one axis or all. Repeatable. Default: 10GB.",
        ),
    ] = None
    latency: Annotated[
        float | None,
        Option(metavar="MICROSECONDS", help="The cost of starting a collective. Default: 5."),
    ] = None
    time_limit: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Then take the best found so far. Default: 120."),
    ] = None

    def find(self, request: "Request", progress: Callable[[str], None]) -> "Found":
        from dtx.planning.cost.timing import Rates
        from dtx.search.ilp.problem import Budget
        from dtx.search.searching import TIME_LIMIT, search

        if request.mesh is not None and self.devices is not None:
            raise InputError("give --mesh or --devices, not both")
        if self.time_limit is not None and not 0 < self.time_limit < math.inf:
            raise InputError("--time-limit must be a number of seconds above 0")
        by_axis = _bandwidths(self.bandwidth or ())
        flops = Rates.flops if self.flops is None else self.flops
        latency = Rates.latency if self.latency is None else self.latency / 1e6
        rates = Rates(flops, by_axis.pop("", Rates.bandwidth), latency, by_axis)
        weights = _size("--max-device-weights", self.max_device_weights)
        budget = Budget(weights, _size("--max-device-memory", self.max_device_memory))
        seconds = self.time_limit or TIME_LIMIT
        spec = request.read_spec() if self.devices is None else request.read_open_spec()
        return search(request.analyze, spec, budget, rates, self.devices, seconds, progress)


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
        found = searching.find(planning.request(model), progress)
    if destination:
        console.warn(*destination.write(sealed(found.text.encode())))
        console.show([f"Wrote {out} for the mesh {found.plan.mesh}.", *found.summary])
    else:
        console.show_document(found.text)
    warn_about(found)


def warn_about(found: "Found") -> None:
    if found.timed_out:
        console.warn(
            "the time limit stopped the search. Raise --time-limit for a result that every run repeats."
        )
    if found.assumed:
        sizes = " ".join(found.assumed)
        console.warn(
            f"the layouts suit the assumed sizes {sizes}. Give those that you will run with --sample."
        )
    if found.guesses:
        console.warn(
            f"the layouts suit the guesses {listed(found.guesses, between='; ')}. "
            "State the real figures under `assume` in a --spec; dtx init --inputs FILE measures them."
        )


def _size(option: str, text: str | None) -> int | None:
    from dtx.spec import parse_size

    try:
        return None if text is None else parse_size(text)
    except InputError as error:
        raise InputError(f"{option}: {error}") from None


def _bandwidths(flags: Sequence[str]) -> dict[str, float]:
    """By axis; the rate for all others has the key ''."""
    rates: dict[str, float] = {}
    for item in (item for flag in flags for item in flag.split(",")):
        axis, _, written = (part.strip() for part in item.rpartition("="))
        if axis in rates:
            raise InputError(
                f"--bandwidth is given twice for {f'the axis {axis!r}' if axis else 'all axes'}"
            )
        rates[axis] = _size("--bandwidth", written.removesuffix("/s")) or 0
    return rates
