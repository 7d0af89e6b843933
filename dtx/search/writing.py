"""Writes the result of a search as the YAML text of a spec."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import TypeVar

from dtx.analysis.analysis import Analysis
from dtx.planning.resolve.pins import tensor_names
from dtx.report.names import natural_key
from dtx.search.attempts import PIN_SECTIONS, Pins
from dtx.sharding import Layout
from dtx.spec import Sizes, Spec, Tiles, match
from dtx.spec.globs import shorten
from dtx.spec.writing import (
    amount_line,
    key_text,
    mesh_line,
    place_line,
    sizes_line,
    stages_line,
    tiles_line,
)
from dtx.text import Table
from dtx.typesetting import UNLIMITED, typeset

Entry = TypeVar("Entry", Sizes, Tiles)

_HEADER = "# Layouts found by dtx plan."
_COMMENT_WIDTH = 80
_BYTE_UNITS = {"GiB": 2**30, "MiB": 2**20, "GB": 10**9, "MB": 10**6, "KiB": 2**10, "": 1}


def header_comment(elements: Sequence[str | Table]) -> str:
    """The comment that opens a spec, with each sentence on a line of its own."""
    lines = [_HEADER]
    for element in elements:
        if isinstance(element, Table):
            lines += (f"#   {line.text}".rstrip() for line in typeset([element], UNLIMITED))
        else:
            lines += textwrap.wrap(
                element, _COMMENT_WIDTH, initial_indent="# ", subsequent_indent="#   "
            )
    return "\n".join(lines) + "\n"


def spec_text(spec: Spec, pins: Pins, analysis: Analysis, use_globs: bool = True) -> str:
    """A spec with everything in `spec`, and with the pins. Globs can stand for repeated layers."""
    assert spec.mesh is not None
    sections = {
        "shapes": [sizes_line(entry) for entry in _by_own_keys(spec.shapes, spec, analysis)],
        "samples": [sizes_line(sample) for sample in spec.samples],
        "tiles": [tiles_line(entry) for entry in _by_own_keys(spec.tiles, spec, analysis)],
        "assume": [amount_line(entry.key, entry.value) for entry in spec.assume],
        "assume_at_most": [amount_line(entry.key, entry.value) for entry in spec.assume_at_most],
        **_pin_sections(spec, pins, analysis, use_globs),
        "place": [f"{place_line(placement)}  # given" for placement in spec.place],
        "limits": _limit_entries(spec),
    }
    lines = [mesh_line(spec.mesh)]
    if spec.stages:
        lines.append(stages_line(spec.stages))
    for section, entries in sections.items():
        if entries:
            lines.append(f"{section}:")
            lines.extend(f"  {entry}" for entry in entries)
    return "\n".join(lines) + "\n"


def layout_text(layout: Layout) -> str:
    return str(layout) if layout.axes else "replicated"


def _by_own_keys(entries: Sequence[Entry], spec: Spec, analysis: Analysis) -> list[Entry]:
    """An entry for each input by its own key, since a file cannot say that flags beat the spec."""
    keys = {key: [key] for function in analysis.model.functions for key in function.input_keys}
    matched = match(entries, keys, "input", spec, [])
    return [replace(entry, key=key) for key, entry in matched.items()]


def _pin_sections(
    spec: Spec, pins: Pins, analysis: Analysis, use_globs: bool
) -> dict[str, list[str]]:
    """The entries of each section of layouts: first the user's, then the search's."""
    aliases: dict[str, Mapping[str, Sequence[str]]] = {
        "variables": {weight.name: weight.names for weight in analysis.model.weights},
        "tensors": {value.name: names for value, names in tensor_names(analysis).items()},
    }
    sections = {}
    for section in PIN_SECTIONS:
        layouts = {key.name: layout for key, layout in pins.items() if key.section == section}
        if use_globs and section in aliases:
            layouts = shorten(layouts, aliases[section])
        given = [f"{_pin_entry(pin.key, pin.layout)}  # given" for pin in getattr(spec, section)]
        found = [_pin_entry(key, layouts[key]) for key in sorted(layouts, key=natural_key)]
        sections[section] = given + found
    return sections


def _pin_entry(key: str, layout: Layout) -> str:
    return f"{key_text(key)}: {layout_text(layout)}"


def _limit_entries(spec: Spec) -> list[str]:
    entries = []
    for field in fields(spec.limits):
        if limit := getattr(spec.limits, field.name):
            entries.append(f"{field.name}: {_limit_text(field.name, limit.value)}")
    return entries


def _limit_text(name: str, value: int | tuple[int, ...]) -> str:
    """A limit's exact value. Bytes take the first unit that divides them."""
    if isinstance(value, tuple):
        sizes = [_limit_text(name, size) for size in value]
        return sizes[0] if len(sizes) == 1 else f"[{', '.join(sizes)}]"
    is_bytes = not name.startswith("allow_") and name not in ("max_collectives", "max_device_flops")
    if not is_bytes or not value:
        return json.dumps(value)
    unit = next(unit for unit, scale in _BYTE_UNITS.items() if value % scale == 0)
    return f"{value // _BYTE_UNITS[unit]}{unit}"
