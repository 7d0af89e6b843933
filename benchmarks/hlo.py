"""The bytes that a compiled XLA program sends between devices, with each collective as a ring."""

from __future__ import annotations

import math
import re
from collections import defaultdict

from benchmarks.measuring import BenchmarkError

_COLLECTIVE = re.compile(
    r"= (?P<result>[^=]+?) (?P<op>(?:ragged-)?(?:all|collective)-[a-z-]+|reduce-scatter)\("
)


def traffic(hlo: str, devices: int) -> int:
    """A collective in a loop counts once for each iteration."""
    sent: dict[str, float] = defaultdict(float)  # by computation, in one run of it
    loops: dict[str, tuple[str, str]] = {}  # by body: the computation around it, and its While
    computation = ""
    for line in re.sub(r"/\*.*?\*/", "", hlo).splitlines():
        if header := re.match(r"(?:ENTRY )?(%\S+) .*\{$", line):
            computation = header[1]
        elif found := _COLLECTIVE.search(line):
            sent[computation] += _results_sent(found["op"], line, devices) * _bytes(found["result"])
        elif " while(" in line:
            for region in re.findall(r"(?:body|condition)=(%[\w.-]+)", line):
                loops[region] = (computation, line)

    def runs(computation: str) -> int:
        if computation not in loops:
            return 1
        around, loop = loops[computation]
        trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', loop)
        if not trips:
            raise BenchmarkError("cannot count the collectives of a loop with an unknown bound")
        return int(trips[1]) * runs(around)

    return round(sum(amount * runs(computation) for computation, amount in sent.items()))


def _results_sent(op: str, line: str, devices: int) -> float:
    """What all devices send together, as a multiple of one device's result."""
    if op == "collective-permute":
        pairs = re.findall(
            r"\{(\d+),(\d+)\}", line.partition("source_target_pairs=")[2].partition(" ")[0]
        )
        return sum(source != target for source, target in pairs)
    group = _group_size(line, devices)
    others = (group - 1) / group
    shares = {
        "all-reduce": 2 * others,
        "all-gather": others,
        "all-to-all": others,
        "reduce-scatter": group - 1,
    }
    if op not in shares:
        raise BenchmarkError(f"cannot count XLA's {op}")
    return devices * shares[op]


def _group_size(line: str, devices: int) -> int:
    groups = line.partition("replica_groups=")[2]
    if groups.startswith("{}"):
        return devices
    if listed := re.match(r"\{\{([\d,]+)\}", groups):
        return listed[1].count(",") + 1
    if reshaped := re.match(r"\[\d+,(\d+)\]<=", groups):
        return int(reshaped[1])
    if named := re.match(r"mesh\[(.*?)\].*? \{([\w', ]*)\}", groups):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        return math.prod(int(sizes[axis]) for axis in re.findall(r"'(\w+)'", named[2]))
    raise BenchmarkError(f"cannot read XLA's device groups in: {line.strip()}")


def _bytes(result: str) -> int:
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result)  # `pred` alone has no width in its name
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(","))))
        for bits, sizes in arrays
    )
