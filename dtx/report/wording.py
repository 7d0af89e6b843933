"""Sizes, shapes and layouts as text, and lines for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from dtx.sharding.layout import Layout
from dtx.text import listed, shape_text

Json = dict[str, Any]
COST_HEAD = ("signature", "weights/device", "peak/device", "work/device", "traffic", "collectives")


def type_text(entry: Json) -> str:
    return f"{entry['dtype']}{shape_text(entry['shape'])}"


def layout_text(entry: Json) -> str:
    return entry.get("described") or str(Layout.parse(entry["layout"]))


def mesh_text(mesh: Mapping[str, int]) -> str:
    return ",".join(f"{axis}={count}" for axis, count in mesh.items())


def transfer_text(transfer: Json) -> str:
    return f"{transfer['kind']} over {', '.join(transfer['axes'])}"


def assumptions(signatures: Iterable[Json]) -> str:
    """The sentence that goes with any cost of these signatures."""
    dynamic: dict[str, None] = {}
    fixed: dict[str, None] = {}
    loops: dict[str, None] = {}
    for plan in signatures:
        loops |= dict.fromkeys(plan.get("loops_counted_once", ()))
        for key, entry in plan["inputs"].items():
            sizes = "unknown" if entry["sample_shape"] is None else ",".join(map(str, entry["sample_shape"]))
            is_dynamic = entry["shape"] is None or None in entry["shape"]
            (dynamic if is_dynamic else fixed)[f"{key}={sizes or 'scalar'}"] = None
    if dynamic:
        sentence = f"Costs assume {' '.join(dynamic)}; set other sizes with --sample, or as the spec's samples."
    else:
        sentence = f"Costs are for the fixed sizes {' '.join(fixed)}." if fixed else "The model has no inputs."
    return sentence + (f" Loops of unknown length count as one turn: {listed(loops)}." if loops else "")
