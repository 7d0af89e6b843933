"""A baseline: the part of a report that a review should see, in a file that changes only when the plan does."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from pathlib import Path

from dtx.errors import InputError
from dtx.files import write_atomically
from dtx.report.names import natural
from dtx.report.stored import blaming, read_stored
from dtx.report.wording import Json, transfer_text

_MARK = "dtx_baseline"
_ONE_TO_A_LINE = ("variables", "signatures", "inputs", "outputs", "traffic", "fallbacks")


def summarize(report: Json) -> Json:
    """It holds no path, time, version or spec line, and nothing for each device."""
    return {
        _MARK: 1,
        "mesh": report["mesh"],
        "device_weight_bytes": max(report["device_weight_bytes"]),
        "signatures": {name: _signature(plan) for name, plan in sorted(report["signatures"].items())},
        "variables": _entries(report["variables"]),
    }


def _entries(entries: Json, *more: str) -> Json:
    keys = ("dtype", "shape", *more, "layout")
    return {name: {key: entries[name][key] for key in keys} for name in sorted(entries, key=natural)}


def _signature(plan: Json) -> Json:
    traffic: dict[str, Counter[str]] = defaultdict(Counter)
    for transfer in plan["collectives"]:
        traffic[transfer["layer"]][transfer_text(transfer)] += transfer["bytes"]
    return {
        "communication_bytes": plan["communication_bytes"],
        "collectives": sum(transfer["repeats"] for transfer in plan["collectives"]),
        "peak_device_bytes": plan["peak_device_bytes"],
        "device_flops": max(plan["device_flops"]),
        "inputs": _entries(plan["inputs"], "sample_shape"),
        "outputs": _entries(plan["outputs"]),
        "traffic": {layer: dict(sorted(traffic[layer].items())) for layer in sorted(traffic, key=natural)},
        "fallbacks": {each["node"]: each["op"] for each in sorted(plan["fallbacks"], key=lambda f: natural(f["node"]))},
    }


def read_summary(path: Path) -> Json:
    """From a baseline, a report.json or the folder around one."""
    document = read_stored(path)
    with blaming(path):
        return document if _MARK in document else summarize(document)


def write_baseline(path: Path, summary: Json) -> None:
    # The mark is sought as text, so that a baseline with a merge conflict can be recorded again.
    if path.is_dir() or (path.is_file() and (content := path.read_bytes().strip()) and _MARK.encode() not in content):
        raise InputError(f"{path} exists and is not a baseline, so it is not replaced. Choose another --baseline.")
    write_atomically(path, _text(summary, "", "") + "\n")


def _text(mapping: Json, parent: str, indent: str) -> str:
    """JSON with one weight, input or layer to a line, so that a diff names what changed."""

    def value(key: str) -> str:
        opens = parent == "signatures" or (parent not in _ONE_TO_A_LINE and key in _ONE_TO_A_LINE)
        child = "signature" if parent == "signatures" else key
        return _text(mapping[key], child, f"{indent} ") if opens and mapping[key] else json.dumps(mapping[key])

    return "{\n" + ",\n".join(f"{indent} {json.dumps(key)}: {value(key)}" for key in mapping) + f"\n{indent}}}"
