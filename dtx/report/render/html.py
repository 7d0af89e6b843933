"""report.html: one file that holds its data, its style and its script, and asks the network for nothing."""

from __future__ import annotations

import base64
import hashlib
import json
from collections import Counter, defaultdict
from importlib import resources
from pathlib import PurePath
from string import Template

from dtx.report.names import label, layer_of, repeats
from dtx.report.wording import Json, assumptions, layout_text, mesh_text, transfer_text, type_text
from dtx.text import shape_text


def render_html(report: Json) -> str:
    page, style, script = (
        resources.files("dtx.report.render").joinpath("page", name).read_text("utf-8")
        for name in ("page.html", "page.css", "page.js")
    )
    # Names reach the page only as JSON, with no `<` that could end its element, and from there as text nodes.
    data = json.dumps(_view(report), separators=(",", ":")).replace("<", "\\u003c")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return Template(page).substitute(style=style, script=script, script_digest=digest, data=data)


def _view(report: Json) -> Json:
    return {
        "model": PurePath(report["source"]["model"]).name,
        "version": report["dtx"],
        "mesh": list(report["mesh"].items()),
        "meshText": mesh_text(report["mesh"]),
        "weights": report["device_weight_bytes"],
        "allWeights": sum(entry["bytes"] for entry in report["variables"].values()),
        "variables": [_row("weight", name, entry) for name, entry in report["variables"].items()],
        "signatures": [_signature(name, plan) for name, plan in report["signatures"].items()],
        "warnings": report["warnings"],
        "validation": report["validation"] and _validation(report["validation"]),
    }


def _row(kind: str, name: str, entry: Json) -> list[object]:
    origin = f"line {entry['spec_line']}" if entry["spec_line"] else entry["origin"]
    local = shape_text(entry["local_shape"])
    return [name, entry.get("op", kind), type_text(entry), layout_text(entry), local, origin, entry.get("device_bytes")]


def _signature(name: str, plan: Json) -> Json:
    by_kind: Counter[str] = Counter()
    by_layer: Counter[str] = Counter()
    for transfer in plan["collectives"]:
        by_kind[transfer_text(transfer)] += transfer["bytes"]
        by_layer[transfer["layer"]] += transfer["bytes"]
    groups = repeats(by_layer, by_layer.__getitem__)
    return {
        "name": name,
        "assumed": assumptions([plan]),
        "traffic": plan["communication_bytes"],
        "collectives": sum(transfer["repeats"] for transfer in plan["collectives"]),
        "fallbacks": plan["fallbacks"],
        "activations": plan["device_activation_bytes"],
        "flops": plan["device_flops"],
        "sent": plan["device_sent_bytes"],
        "byKind": by_kind.most_common(),
        "byLayer": Counter({label(group): by_layer[group[0]] * len(group) for group in groups}).most_common(),
        "graph": layer_graph(plan),
        "ends": [_row(kind, *item) for kind in ("input", "output") for item in plan[f"{kind}s"].items()],
        "tensors": [_row("tensor", *item) for item in plan["tensors"].items()],
    }


def layer_graph(plan: Json) -> Json:
    """The layers in the order in which they end, what each one moves, and which feeds which, by position."""
    home = {key: key for key in plan["inputs"]}
    home |= {name: layer_of(name) for name, entry in plan["tensors"].items() if entry["op"] != "ReadVariableOp"}
    order = list(dict.fromkeys(reversed(home.values())))[::-1]
    moves: dict[str, Counter[str]] = defaultdict(Counter)
    for transfer in plan["collectives"]:
        moves[transfer["layer"]][transfer_text(transfer)] += transfer["bytes"]
    places = {layer: at for at, layer in enumerate(dict.fromkeys([*order, *moves]))}
    edges = {
        (places[home[operand]], places[home[name]])
        for name, entry in plan["tensors"].items()
        for operand in entry["operands"]
        if name in home and operand in home and home[operand] != home[name]
    }
    layers = [{"name": layer, "bytes": moves[layer].total(), "kinds": list(moves[layer])} for layer in places]
    return {"layers": layers, "edges": sorted(edges)}


def _validation(result: Json) -> Json:
    rows = [
        [signature, name, match["passed"], _number(match.get("error")), _number(match.get("tolerance"))]
        for signature, compared in result.get("signatures", {}).items()
        for name, match in (*compared["outputs"].items(), *compared["variables"].items())
    ]
    notes = [
        *([result["first_divergence"]["message"]] if result.get("first_divergence") else []),
        *result.get("warnings", ()),
        *(f"{each['name']} was not compared: {each['reason']}" for each in result.get("not_compared", ())),
    ]
    return {"passed": result["passed"], "ranOn": result.get("ran_on"), "rows": rows, "notes": notes}


def _number(value: float | None) -> str:
    """As text, since JSON has no infinity."""
    return "" if value is None else f"{value:.2g}"
