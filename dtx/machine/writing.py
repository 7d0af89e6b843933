"""Writes a Machine as the YAML text of its file, with a comment on each figure."""

import math
from collections.abc import Iterator, Mapping

from dtx.ir import DType
from dtx.machine.model import Link, Machine, Rates
from dtx.machine.parser import FORMAT_KEY, FORMAT_VERSION

_PREFIXES = ("", "k", "M", "G", "T", "P")


def machine_text(machine: Machine, measured_on: str) -> str:
    processor = "process" if machine.shares_cores else "device"
    lines = [
        f"# Measured by dtx calibrate on {measured_on}. Pass this file as --machine.",
        f"{FORMAT_KEY}: {FORMAT_VERSION}",
        f"device_type: {machine.device_type}",
        f"processes: {machine.processes}",
        f"devices_per_process: {machine.devices_per_process}",
    ]
    if machine.memory:
        lines.append(f"memory: {_sizes(machine.memory)}  # free for a model, in each {processor}")
    lines += ["", f"# The speed of one {processor}, while all are busy."]
    if machine.processors > 1:
        lines.append(f"speedup_when_alone: {machine.speedup_when_alone:.2f}")
    lines += [
        f"memory_bandwidth: {_rate(machine.memory_bandwidth, 'B')}",
        f"op_floor: {_microseconds(machine.op_floor)}",
        f"compiled_call_floor: {_microseconds(machine.compiled_call_floor)}",
        "arithmetic:  # Other ops than products and convolutions count one FLOP for each element.",
        *_rate_lines(machine.rates),
    ]
    if machine.compiled_rates:
        lines += ["compiled_arithmetic:  # under XLA", *_rate_lines(machine.compiled_rates)]

    lines += ["", "links:  # Overlap is the share of a transfer that hides behind arithmetic."]
    if machine.client:
        lines.append(f"  client: {_link(machine.client)}  # for inputs and outputs")
    lines.append(f"  within_process: {_link(machine.within_process)}")
    for (first, second), link in machine.between_processes.items():
        lines.append(f"  {first}-{second}: {_link(link)}")
    return "\n".join(lines) + "\n"


def _rate_lines(rates: Rates) -> Iterator[str]:
    for kind, by_type in rates.arithmetic.items():
        yield f"  {kind}: {_rates_by_type(by_type)}"
    yield (
        f"  half_rate_rows: {rates.half_rate_rows:.0f}"
        "  # A product with so few rows runs at half its rate."
    )


def _rates_by_type(by_type: Mapping[DType, float]) -> str:
    if len(by_type) == 1:
        return _rate(by_type[DType.float32], "FLOP")
    return _flow({dtype.name: _rate(rate, "FLOP") for dtype, rate in by_type.items()})


def _link(link: Link) -> str:
    entries = {"latency": _microseconds(link.latency)}
    if link.bandwidth < math.inf:
        entries["bandwidth"] = _rate(link.bandwidth, "B")
    if link.overlap < 1:
        entries["overlap"] = f"{link.overlap:.2f}"
    return _flow(entries)


def _flow(entries: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{key}: {text}" for key, text in entries.items()) + "}"


def _sizes(sizes: tuple[int, ...]) -> str:
    texts = [f"{size >> 20} MiB" for size in sizes]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"


def _rate(per_second: float, unit: str) -> str:
    power = min(int(math.log10(max(per_second, 1))) // 3, len(_PREFIXES) - 1)
    return f"{_three_digits(per_second / 1000**power)} {_PREFIXES[power]}{unit}/s"


def _microseconds(seconds: float) -> str:
    return f"{_three_digits(seconds * 1e6)} us"


def _three_digits(number: float) -> str:
    decimals = 2 if number < 10 else int(number < 100)
    return f"{number:.{decimals}f}"
