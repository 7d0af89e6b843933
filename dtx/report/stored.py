"""Reports and baselines as files: reading them back, and their schemas."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from dtx.errors import InputError
from dtx.ir import DType
from dtx.report.baseline import MARK, Baseline, summarize
from dtx.report.document import At, Laid, Report, Sampled
from dtx.sharding import Mesh, Place

_EXPAND = "Expand the model again."


def is_stored(path: Path) -> bool:
    """Whether a path is a folder that `dtx expand` wrote, or a JSON file, rather than a model."""
    return (path / "report.json").is_file() if path.is_dir() else path.suffix == ".json"


def read_report(path: Path) -> Report:
    if isinstance(document := _read(path), Baseline):
        raise InputError(
            f"{path} is a baseline, which only dtx check and dtx diff read. Give the model and its spec."
        )
    return document


def read_baseline(path: Path) -> Baseline:
    """From a baseline, a report.json or the folder around one."""
    return document if isinstance(document := _read(path), Baseline) else summarize(document)


def schema_of(kind: type[Report | Baseline]) -> dict[str, Any]:
    parts = msgspec.json.schema(kind)["$defs"]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **parts.pop(kind.__name__),
        "$defs": parts,
    }


def _read(path: Path) -> Report | Baseline:
    file = path / "report.json" if path.is_dir() else path
    record = "Record a baseline with: dtx check MODEL --spec SPEC --baseline FILE --update"
    way_out = _EXPAND if file.name == "report.json" else record
    try:
        written = json.loads(file.read_bytes(), parse_float=_number)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not JSON ({error}). {way_out}") from error
    if not isinstance(written, dict) or written.get("format", written.get(MARK)) != 1:
        raise InputError(f"{file} is not a report or a baseline of format 1. {way_out}")
    if "mesh_order" not in written and list(written) == sorted(written):
        written[
            "mesh_order"
        ] = []  # It has only its keys for the order of the axes, and a formatter sorted those.
    try:
        _check(document := _converted(written, Baseline if MARK in written else Report))
    except ValueError as error:
        raise InputError(
            f"{file} is damaged: {error}. {record if MARK in written else _EXPAND}"
        ) from error
    return document


def _converted(written: dict[str, Any], kind: type[Report | Baseline]) -> Report | Baseline:
    """msgspec writes `[...]` for a name in the path of a fault. That entry is found by halving."""
    try:
        return msgspec.convert(written, kind)
    except msgspec.ValidationError as error:
        fault = str(error)

    def fails_with(part: dict[str, Any], entries: list[tuple[str, Any]], last: int) -> bool:
        part.clear()
        part.update(entries[: last + 1])
        try:
            return not msgspec.convert(written, kind)
        except msgspec.ValidationError as error:
            return str(error) == fault

    part: Any = written
    cause, at, path = fault.rpartition(" - at `$")
    for key, index in re.findall(r"\.(\w+)|\[(\d*)\.*\]", path if at else ""):
        if not key and not index:
            fails = partial(fails_with, part, entries := list(part.items()))
            fails(last := bisect_left(range(len(entries)), True, key=fails))
            key = entries[last][0]
            path = path.replace("[...]", f"[{key!r}]", 1)
        part = part[int(index) if index else key]
    raise ValueError(cause + at + path)


def _number(text: str) -> float:
    """JSON has one kind of number, so a formatter may write 4 as 4.0."""
    return int(number) if (number := float(text)).is_integer() else number


def _check(document: Report | Baseline) -> None:
    """What types cannot say: that the parts fit the mesh and one another. It also puts the mesh's axes in order."""
    order = document.mesh_order or list(document.mesh)
    _require(sorted(order) == sorted(document.mesh), "mesh_order", "Expected the axes of the mesh")
    document.mesh = {axis: document.mesh[axis] for axis in order}
    key = "mesh"
    try:
        mesh = Mesh(document.mesh)
        for key, entry in _entries(document):
            _require(
                entry.dtype_name in DType.__members__,
                f"{key}.dtype",
                f"Unknown type {entry.dtype_name!r}",
            )
            entry.layout.check_axes(mesh)
            _check_place(entry.at, mesh, f"{key}.at")
            for shape in (entry.shape, entry.sample_shape if isinstance(entry, Sampled) else None):
                if shape is not None:
                    entry.layout.for_shape([size or 0 for size in shape])
    except InputError as error:
        _require(False, key, str(error))
    if isinstance(document, Report):
        figures = {"device_weight_bytes": document.device_weight_bytes}
        for name, plan in document.signatures.items():
            for each in ("device_activation_bytes", "device_flops", "device_sent_bytes"):
                figures[f"signatures[{name!r}].{each}"] = getattr(plan, each)
            _require(
                {*plan.updates} <= {*document.variables},
                f"signatures[{name!r}].updates",
                "Expected variables",
            )
            for at, transfer in enumerate(plan.collectives):
                for end in ("from_at", "to_at"):
                    _check_place(
                        getattr(transfer, end),
                        mesh,
                        f"signatures[{name!r}].collectives[{at}].{end}",
                    )
            fits = not plan.staging or len(plan.staging.stages) == document.mesh.get(
                plan.staging.axis
            )
            _require(
                fits,
                f"signatures[{name!r}].staging",
                "Expected a stage for each index of a mesh axis",
            )
        for name, variable in document.variables.items():
            _require(
                variable.name == name, f"variables[{name!r}].names", "Expected its own name first"
            )
        for name, table in document.tables.items():
            _require(
                {table.keys, table.values} <= {*document.variables},
                f"tables[{name!r}]",
                "Expected variables",
            )
        for key, numbers in figures.items():
            _require(len(numbers) == mesh.devices, key, "Expected a figure for each device")


def _check_place(at: At, mesh: Mesh, key: str) -> None:
    fits = all(
        axis in mesh and max(each) < mesh[axis] for axis, each in Place.parse(at or {}).indices
    )
    _require(fits, key, f"Expected indices of the mesh {mesh}")


def _entries(document: Report | Baseline) -> Iterator[tuple[str, Laid]]:
    yield from ((f"variables[{name!r}]", entry) for name, entry in document.variables.items())
    for name, plan in document.signatures.items():
        for section in ("inputs", "outputs", "tensors"):
            for key, entry in getattr(plan, section, {}).items():
                yield f"signatures[{name!r}].{section}[{key!r}]", entry


def _require(holds: bool, key: str, cause: str) -> None:
    if not holds:
        raise ValueError(f"{cause} - at `$.{key}`")
