"""report.html: one file that holds its data, its style and its script, and asks the network for nothing."""

import base64
import hashlib
import json
from collections import Counter, defaultdict
from importlib import resources
from pathlib import PurePath
from string import Template

from msgspec import to_builtins
from msgspec.structs import asdict

from dtx.report.crossings import crossings
from dtx.report.document import Placed, Report, Signature, Validation
from dtx.report.names import label, layer_of, repeats
from dtx.report.wording import assumptions, compilation, idleness, prices, stretch
from dtx.rules import Trait, has
from dtx.sharding import Mesh
from dtx.text import Json


def render_html(report: Report) -> str:
    page, style, script = (
        resources.files("dtx.report.render").joinpath("page", name).read_text("utf-8")
        for name in ("page.html", "page.css", "page.js")
    )
    # Names reach the page only as JSON, with no `<` that could end its element, and from there as text nodes.
    data = json.dumps(to_builtins(_view(report)), separators=(",", ":")).replace("<", "\\u003c")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return Template(page).substitute(style=style, script=script, script_digest=digest, data=data)


def _view(report: Report) -> Json:
    return {
        "model": PurePath(report.source.model).name,
        "version": report.dtx,
        "mesh": list(report.mesh.items()),
        "meshText": str(Mesh(report.mesh)),
        "weights": report.device_weight_bytes,
        "allWeights": sum(entry.bytes for entry in report.variables.values()),
        "variables": [_row("weight", name, entry) for name, entry in report.variables.items()],
        "signatures": [_signature(name, plan) for name, plan in report.signatures.items()],
        "warnings": report.warnings,
        "validation": report.validation and _validation(report.validation),
    }


def _row(kind: str, name: str, entry: Placed) -> list[object]:
    return [name, getattr(entry, "op", kind), *entry.cells(), getattr(entry, "device_bytes", None)]


def _signature(name: str, plan: Signature) -> Json:
    by_kind: Counter[str] = Counter()
    by_layer: Counter[str] = Counter()
    for transfer in plan.collectives:
        by_kind[str(transfer)] += transfer.bytes
        by_layer[transfer.layer] += transfer.bytes
    guessed = {key for each in plan.collectives if each.guessed for key in (str(each), each.layer)}
    groups = repeats(by_layer, by_layer.__getitem__)
    layers = [(label(group), by_layer[group[0]] * len(group), not guessed.isdisjoint(group)) for group in groups]
    return {
        "name": name,
        "assumed": " ".join([assumptions([plan]), *prices([plan]), *compilation({name: plan})]),
        "traffic": plan.communication_bytes,
        "collectives": plan.collective_count,
        "fallbacks": plan.fallbacks,
        "activations": plan.device_activation_bytes,
        "flops": plan.device_flops,
        "sent": plan.device_sent_bytes,
        "guesses": plan.guesses,
        "byKind": [(kind, moved, kind in guessed) for kind, moved in by_kind.most_common()],
        "byLayer": sorted(layers, key=lambda row: -row[1]),
        "graph": layer_graph(plan),
        "staging": _staging(plan),
        "ends": [_row(kind, *item) for kind in ("input", "output") for item in getattr(plan, f"{kind}s").items()],
        "tensors": [_row("tensor", *item) for item in plan.tensors.items()],
    }


def _staging(plan: Signature) -> Json | None:
    if not plan.staging:
        return None
    return {
        "stages": [{**asdict(stage), "layers": stretch(stage.layers)} for stage in plan.staging.stages],
        "idle": idleness(plan.staging),
        "crossings": [
            {**each._asdict(), "bytes": each.tensors.total(), "tensors": each.tensors.most_common()}
            for each in crossings(plan)
        ],
    }


def layer_graph(plan: Signature) -> Json:
    """The layers in the order in which they end, what each one moves, and which feeds which, by position."""
    home = {key: key for key in plan.inputs}
    home |= {name: layer_of(name) for name, entry in plan.tensors.items() if not has(entry.op, Trait.READS_VARIABLE)}
    order = list(dict.fromkeys(reversed(home.values())))[::-1]
    moves: dict[str, Counter[str]] = defaultdict(Counter)
    for transfer in plan.collectives:
        moves[transfer.layer][str(transfer)] += transfer.bytes
    places = {layer: at for at, layer in enumerate(dict.fromkeys([*order, *moves]))}
    edges = {
        (places[home[operand]], places[home[name]])
        for name, entry in plan.tensors.items()
        for operand in entry.operands
        if name in home and operand in home and home[operand] != home[name]
    }
    guessed = {transfer.layer for transfer in plan.collectives if transfer.guessed}
    layers = [
        {"name": layer, "bytes": moves[layer].total(), "guessed": layer in guessed, "kinds": list(moves[layer])}
        for layer in places
    ]
    return {"layers": layers, "edges": sorted(edges)}


def _validation(result: Validation) -> Json:
    rows = [
        [signature, name, match.passed, "" if match.error is None else f"{match.error:.2g}", f"{match.tolerance:.2g}"]
        for signature, compared in result.signatures.items()
        for name, match in (*compared.outputs.items(), *compared.variables.items())
    ]
    notes = [result.first_divergence.message] if result.first_divergence else []
    notes += [*result.warnings, *(f"{each.name} was not compared: {each.reason}" for each in result.not_compared)]
    return {"passed": result.passed, "ranOn": result.ran_on, "rows": rows, "notes": notes}
