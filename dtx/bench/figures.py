"""What `dtx bench` finds, and how it says so."""

import math

from msgspec import Struct

from dtx.text import Line, counted, duration, listed, size, table

_MOST_INPUTS = 8
_LEAST_RATIO = 1.01  # however steady the calls are
_NOTCH = (
    1.58  # as in a box plot: medians whose notches do not overlap differ, with about 95% confidence
)


class Figures(Struct):
    ran_on: str
    load_seconds: float
    first_call_seconds: float
    call_seconds: float  # the median
    call_quartile_seconds: tuple[float, float]
    calls: int
    peak_device_bytes: int | None  # Only GPUs report it.

    @property
    def margin(self) -> float:
        """How far the median may be off, in seconds."""
        low, high = self.call_quartile_seconds
        return _NOTCH * (high - low) / math.sqrt(self.calls)


class Bench(Struct):
    signature: str
    input_shapes: dict[str, tuple[int, ...]]
    inputs: str | None  # the file, unless they were made up
    original: Figures
    expanded: Figures
    ratio: float  # of the medians, expanded to original
    verdict: str
    notes: list[str]


def verdict(original: Figures, expanded: Figures) -> str:
    quick, slow = sorted((original, expanded), key=lambda each: each.call_seconds)
    ratio = slow.call_seconds / quick.call_seconds
    if slow.call_seconds - quick.call_seconds <= slow.margin + quick.margin or ratio < _LEAST_RATIO:
        return "These calls show no clear difference in speed."
    way = "slower" if slow is expanded else "faster"
    return (
        f"The expanded model is {ratio:.{2 if ratio < 1.1 else 1}f} times {way} than the original."
    )


def bench_lines(bench: Bench) -> list[Line]:
    def cells(name: str, side: Figures) -> list[str]:
        times = map(duration, (side.load_seconds, side.first_call_seconds, side.call_seconds))
        memory = [] if side.peak_device_bytes is None else [size(side.peak_device_bytes)]
        return [
            name,
            side.ran_on,
            *times,
            " to ".join(map(duration, side.call_quartile_seconds)),
            *memory,
        ]

    head = ["model", "on", "load", "first call", "later calls", "middle half"]
    head += [] if bench.expanded.peak_device_bytes is None else ["peak/device"]
    rows = [cells("original", bench.original), cells("expanded", bench.expanded)]
    shapes = (
        f"{key}={','.join(map(str, shape)) or 'scalar'}"
        for key, shape in bench.input_shapes.items()
    )
    source = f"the inputs in {bench.inputs}" if bench.inputs else "made-up inputs"
    fed = f", on {source}: {listed(shapes, _MOST_INPUTS, ' ')}" if bench.input_shapes else ""
    method = f"Later calls are the median of {counted(bench.expanded.calls, 'call')} of {bench.signature}{fed}."
    return [
        *table(head, rows, range(2, len(head))),
        Line(method, "dim"),
        Line(bench.verdict, "bold"),
        *map(Line, bench.notes),
    ]
