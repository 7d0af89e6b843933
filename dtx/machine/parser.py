"""Reads a machine's file. As for a spec, all its faults are reported together, with their lines."""

import functools
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from dtx import bounds
from dtx.errors import Fault, InputError, SpecError, suggestion
from dtx.ir import HANDLES, DType
from dtx.machine.model import Link, Machine, OpKind, ProcessPair, Rates
from dtx.spec import tree, values
from dtx.spec.tree import YamlNode

T = TypeVar("T")

FORMAT_KEY = "dtx_machine"
FORMAT_VERSION = 1

_NOUN = "machine file"
_REQUIRED_KEYS = ("device_type", "arithmetic", "memory_bandwidth", "links")
_KEYS = (
    FORMAT_KEY,
    *_REQUIRED_KEYS,
    "processes",
    "devices_per_process",
    "memory",
    "speedup_when_alone",
    "op_floor",
    "compiled_call_floor",
    "compiled_arithmetic",
)
_NAMED_LINKS = ("within_process", "client")
_PROCESS_PAIR = re.compile(r"([0-9]{1,4}) *- *([0-9]{1,4})")
_TYPES = {dtype.name: dtype for dtype in DType if dtype not in HANDLES}

_Entries = dict[str, YamlNode]


def read_machine(path: str | Path) -> Machine:
    """Raises SpecError if the file has faults."""
    return _Parser(path).parse(tree.read_text(path, _NOUN))


class _Parser:
    def __init__(self, path: str | Path) -> None:
        self._path = path
        self._faults: list[Fault] = []

    def parse(self, text: str) -> Machine:
        root = tree.from_yaml(text, str(self._path), self._add_fault)
        if not isinstance(root.value, dict) or root.value.keys().isdisjoint(_KEYS):
            raise tree.refusal(self._path, "not a machine file. dtx calibrate -o FILE writes one.")
        version = root.value.get(FORMAT_KEY)
        if version and version.value != FORMAT_VERSION:
            cause = "this dtx cannot read that format. Upgrade it, or run dtx calibrate again."
            raise tree.refusal(self._path, cause, version.line)

        entries = self._entries(root, _KEYS, _REQUIRED_KEYS)
        value = functools.partial(self._value, entries)
        processes = value("processes", _parse_device_count, 1)
        links = self._entries(entries.get("links"), None, required=("within_process",))
        compiled = entries.get("compiled_arithmetic")
        machine = Machine(
            device_type=value("device_type", _parse_device_type, "cpu"),
            processes=processes,
            devices_per_process=value("devices_per_process", _parse_device_count, 1),
            memory=value("memory", values.parse_sizes, ()),
            rates=self._rates(entries.get("arithmetic")),
            compiled_rates=self._rates(compiled) if compiled else None,
            memory_bandwidth=value("memory_bandwidth", values.parse_bandwidth, 1.0),
            speedup_when_alone=value("speedup_when_alone", _number_within(1, 4096), 1.0),
            op_floor=value("op_floor", values.parse_duration, 0.0),
            compiled_call_floor=value("compiled_call_floor", values.parse_duration, 0.0),
            within_process=self._link(links.get("within_process")),
            client=self._link(links["client"]) if "client" in links else None,
            between_processes=self._links_between(links, processes),
        )
        if not self._faults:
            self._check_counts(machine, entries)
        if self._faults:
            raise SpecError(sorted(self._faults, key=lambda fault: fault.line or 0), _NOUN)
        return machine

    def _check_counts(self, machine: Machine, entries: _Entries) -> None:
        if machine.processes > 1 and not machine.between_processes:
            self._add_fault(
                entries["links"].line,
                "several processes need a link between them, as in "
                "0-1: {latency: 200 us, bandwidth: 1 GB/s}",
            )
        if len(machine.memory) not in (0, 1, machine.processors):
            noun = "process" if machine.shares_cores else "device"
            self._add_fault(
                entries["memory"].line,
                f"memory: give one size, or one for each {noun}, of which there are "
                f"{machine.processors}",
            )

    def _rates(self, node: YamlNode | None) -> Rates:
        entries = self._entries(node, [*OpKind, "half_rate_rows"], required=(OpKind.PRODUCT,))
        return Rates(
            {kind: self._rates_by_type(entries, kind) for kind in OpKind if kind in entries},
            half_rate_rows=self._value(entries, "half_rate_rows", _number_within(0, 1e6), 0.0),
        )

    def _rates_by_type(self, entries: _Entries, kind: OpKind) -> dict[DType, float]:
        """A kind has one rate, or a rate for each of some types."""
        if not isinstance(entries[kind].value, dict):
            return {DType.float32: self._value(entries, kind, values.parse_flop_rate, 1.0)}
        by_name = self._entries(entries[kind], _TYPES, required=("float32",))
        return {
            _TYPES[name]: self._value(by_name, name, values.parse_flop_rate, 1.0)
            for name in by_name
        }

    def _links_between(self, links: _Entries, processes: int) -> dict[ProcessPair, Link]:
        found = {}
        for key, node in links.items():
            if key in _NAMED_LINKS:
                continue
            numbers = _PROCESS_PAIR.fullmatch(key)
            first, second = sorted(map(int, numbers.groups())) if numbers else (0, 0)
            if first == second:
                self._add_fault(
                    node.line,
                    f"unknown link {key!r}. Write {', '.join(_NAMED_LINKS)}, "
                    "or the numbers of two processes, as in 0-1.",
                )
            elif second >= processes:
                self._add_fault(node.line, f"{key}: the processes are 0 to {processes - 1}")
            elif (first, second) in found:
                self._add_fault(node.line, f"{key} is given twice. A link goes both ways.")
            else:
                found[first, second] = self._link(node)
        return found

    def _link(self, node: YamlNode | None) -> Link:
        entries = self._entries(node, ("latency", "bandwidth", "overlap"), required=("latency",))
        return Link(
            latency=self._value(entries, "latency", values.parse_duration, 0.0),
            bandwidth=self._value(entries, "bandwidth", values.parse_bandwidth, Link.bandwidth),
            overlap=self._value(entries, "overlap", _number_within(0, 1), Link.overlap),
        )

    def _entries(
        self, node: YamlNode | None, known: Collection[str] | None, required: Collection[str]
    ) -> _Entries:
        """The entries of a mapping that have known keys. A missing mapping is already a fault."""
        if node is None:
            return {}
        if not isinstance(node.value, dict):
            self._add_fault(node.line, f"write `key: value` entries, with {', '.join(required)}")
            return {}
        entries = {}
        for key, entry in node.value.items():
            if known is None or key in known:
                entries[key] = entry
            else:
                self._add_fault(entry.line, f"unknown key {key!r}.{suggestion(key, known)}")
        for key in required:
            if key not in entries:
                self._add_fault(node.line, f"{key} is missing. Add it, or run dtx calibrate again.")
        return entries

    def _value(self, entries: _Entries, key: str, parse: Callable[[Any], T], default: T) -> T:
        if key not in entries:
            return default
        try:
            return parse(entries[key].plain())
        except InputError as error:
            self._add_fault(entries[key].line, f"{key}: {error}")
            return default

    def _add_fault(self, line: int, cause: str) -> None:
        self._faults.append(Fault.in_file(self._path, line, cause))


def _parse_device_type(value: Any) -> str:
    if str(value).lower() not in ("cpu", "gpu"):
        raise InputError(f"{value!r} is neither cpu nor gpu")
    return str(value).lower()


def _parse_device_count(value: Any) -> int:
    if not isinstance(value, int) or not 1 <= value <= bounds.MAX_DEVICES:
        raise InputError(f"{value!r} is not a whole number from 1 to {bounds.MAX_DEVICES:,}")
    return value


def _number_within(least: float, most: float) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,18})?", str(value)) or not (
            least <= float(value) <= most
        ):
            raise InputError(f"{value!r} is not a number from {least:g} to {most:,.0f}")
        return float(value)

    return parse
