"""dtx plan"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from dtx.cli import console, options
from dtx.errors import InputError

if TYPE_CHECKING:
    from dtx.search.searching import Found

Devices = Annotated[
    int | None, Option("--devices", metavar="N", min=1, help="In place of --mesh: compare the meshes of N devices.")
]
MaxMemory = Annotated[
    str | None, Option("--max-device-memory", metavar="SIZE", help="For weights and live activations, as in 8GiB.")
]
MaxWeights = Annotated[str | None, Option("--max-device-weights", metavar="SIZE", help="For the weights alone.")]
Flops = Annotated[
    float | None, Option("--flops", metavar="RATE", help="A device's arithmetic in a second. Default: 10e12.")
]
Bandwidths = Annotated[
    list[str] | None,
    Option(
        "--bandwidth",
        metavar="[AXIS=]SIZE",
        help="What a device sends in a second, along one axis or all. Repeatable. Default: 10GB.",
    ),
]
Latency = Annotated[
    float | None, Option("--latency", metavar="MICROSECONDS", help="The cost of starting a collective. Default: 5.")
]
TimeLimit = Annotated[
    float | None, Option("--time-limit", metavar="SECONDS", help="Then take the best found so far. Default: 120.")
]


def plan(
    model: options.Model,
    mesh: options.Mesh = None,
    devices: Devices = None,
    spec: options.Spec = None,
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="FILE", help="The spec to write. Default: print it.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace a FILE that dtx plan did not write.")] = False,
    max_device_memory: MaxMemory = None,
    max_device_weights: MaxWeights = None,
    flops: Flops = None,
    bandwidths: Bandwidths = None,
    latency: Latency = None,
    time_limit: TimeLimit = None,
    signatures: options.Signatures = None,
    shapes: options.Shapes = None,
    samples: options.Samples = None,
    fetch: options.Fetch = None,
    tags: options.Tags = None,
) -> None:
    """Search for the fastest layouts that fit, and write them as a spec."""
    from dtx.files import write_atomically

    if out:
        _check_destination(out, model, force)
    with console.progress() as progress:
        found = find_layouts(
            model,
            progress,
            mesh=mesh,
            devices=devices,
            spec=spec,
            max_device_memory=max_device_memory,
            max_device_weights=max_device_weights,
            flops=flops,
            bandwidths=bandwidths,
            latency=latency,
            time_limit=time_limit,
            signatures=signatures or (),
            shapes=shapes or (),
            samples=samples or (),
            fetch=fetch or (),
            tags=options.split_tags(tags),
        )
    if out:
        write_atomically(out, found.text)
        print(f"Wrote {out} for the mesh {found.plan.mesh}.", *found.summary, sep="\n")
    else:
        print(found.text, end="")
    warn_about(found)


def find_layouts(
    model: Path,
    progress: Callable[[str], None],
    *,
    mesh: str | None,
    devices: int | None,
    spec: Path | None,
    max_device_memory: str | None,
    max_device_weights: str | None,
    flops: float | None,
    bandwidths: list[str] | None,
    latency: float | None,
    time_limit: float | None,
    signatures: Sequence[str],
    shapes: Sequence[str],
    samples: Sequence[str],
    fetch: Sequence[str],
    tags: Sequence[str] | None,
) -> "Found":
    from dtx import api
    from dtx.planning.timing import Rates
    from dtx.search.problem import Budget
    from dtx.search.searching import TIME_LIMIT, search
    from dtx.spec import read_spec

    if mesh is not None and devices is not None:
        raise InputError("give --mesh or --devices, not both")
    if time_limit is not None and not 0 < time_limit < math.inf:
        raise InputError("--time-limit must be a number of seconds above 0")
    by_axis = _bandwidths(bandwidths or ())
    rates = Rates(
        Rates.flops if flops is None else flops,
        by_axis.pop("", Rates.bandwidth),
        Rates.latency if latency is None else latency / 1e6,
        by_axis,
    )
    budget = Budget(_size("--max-device-weights", max_device_weights), _size("--max-device-memory", max_device_memory))
    given = read_spec(spec, mesh, shapes, samples)
    return search(
        lambda each: api.load_analysis(model, each, signatures, fetch, tags),
        given,
        budget,
        rates,
        devices,
        time_limit or TIME_LIMIT,
        progress,
    )


def warn_about(found: "Found") -> None:
    if found.timed_out:
        console.warn("the time limit stopped the search. Raise --time-limit for a result that every run repeats.")
    if found.assumed:
        sizes = " ".join(found.assumed)
        console.warn(f"the layouts suit the assumed sizes {sizes}. Give those that you will run with --sample.")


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
            raise InputError(f"--bandwidth is given twice for {f'the axis {axis!r}' if axis else 'all axes'}")
        rates[axis] = _size("--bandwidth", written.removesuffix("/s")) or 0
    return rates


def _check_destination(out: Path, model: Path, force: bool) -> None:
    from dtx.files import check_outside
    from dtx.search.writing import HEADER

    check_outside(out, [model])
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"cannot write {out}: give -o the name of a file in a folder that exists")
    if out.is_file() and not force:
        with out.open("rb") as file:
            if file.read(len(HEADER)) not in (b"", HEADER.encode()):
                raise InputError(f"{out} exists and dtx plan did not write it. Pass --force to replace it.")
