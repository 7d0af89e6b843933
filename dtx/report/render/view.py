"""What report.html shows, as data for its script. Transfers and layers are referred to by position."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath

from msgspec.structs import asdict

from dtx.report import wording
from dtx.report.crossings import crossings
from dtx.report.document import Cause, Placed, Report, Signature, Transfer, Validation
from dtx.report.layers import Layers
from dtx.report.names import label, natural, repeats
from dtx.report.render.tables import largest_first
from dtx.report.render.validation import extent, result_rows, verdict
from dtx.sharding import Mesh
from dtx.text import Json, shape_text

MEANINGS = {
    "AllReduce": "Each device has a partial result, and all need the total.",
    "ReduceScatter": "Each device has a partial result, and needs its own block of the total.",
    "AllGather": "It is split, and is needed in larger blocks or whole.",
    "AllToAll": "It is split along one dimension, and is needed split along another.",
    "Relayout": "It is needed in another layout.",
    "Halo": "A window reaches into other devices' blocks.",
    "Exchange": "The op needs indices that other devices hold.",
    "Combine": "Each device has candidates, and all need the choice among them.",
    "Carry": "A running total passes from block to block.",
    "Broadcast": "One device ran the op, and the others need its result.",
    "Send": "It is made in one place and used in another.",
    "Route": "Entries go to the devices that own what they point to.",
    "Reply": "Answers go back to the devices that asked.",
}


def view(report: Report) -> Json:
    return {
        "model": PurePath(report.source.model).name,
        "spec": report.source.spec,
        "specName": PurePath(report.source.spec or "spec").name,
        "quotes": {entry.line: entry.text for entry in report.source.spec_entries},
        "mesh": list(report.mesh.items()),
        "meshText": str(Mesh(report.mesh)),
        "weights": report.device_weight_bytes,
        "allWeights": sum(entry.bytes for entry in report.variables.values()),
        "meanings": MEANINGS,
        "signatures": [_SignatureView(report, name).json() for name in report.signatures],
        "warnings": report.warnings,
        "validation": report.validation and _validation(report.validation),
    }


class _SignatureView:
    def __init__(self, report: Report, name: str) -> None:
        self._name, self._plan, self._weights = name, report.signatures[name], report.variables
        self._spec = report.source.spec and PurePath(report.source.spec).name
        self._transfers = largest_first(self._plan.collectives)
        self._layers = Layers(self._plan, report.variables)
        self._places = {layer: at for at, layer in enumerate(self._layers.names)}

    def json(self) -> Json:
        plan, by_layer = self._plan, self._grouped(lambda each: [each.layer])
        by_author = self._grouped(
            lambda each: [wording.author(c, self._spec) for c in each.causes] or ["no pin"]
        )
        lines = {
            wording.author(c, self._spec): c.spec_line
            for each in self._transfers
            for c in each.causes
        }
        basis = [
            wording.assumptions([plan]),
            *wording.prices([plan]),
            *wording.compilation({self._name: plan}),
        ]
        return {
            "name": self._name,
            "assumed": " ".join(basis),
            "traffic": plan.communication_bytes,
            "collectives": plan.collective_count,
            "fallbacks": plan.fallbacks,
            "activations": plan.device_activation_bytes,
            "flops": plan.device_flops,
            "sent": plan.device_sent_bytes,
            "guesses": plan.guesses,
            "staging": _staging(plan),
            "atPeak": [
                {**asdict(each), "causes": self._causes(each.causes)}
                for each in plan.largest_at_peak
            ],
            "transfers": [self._transfer(each) for each in self._transfers],
            "byKind": _ranked(
                self._total(*item) for item in self._grouped(lambda each: [str(each)]).items()
            ),
            "byLine": _ranked(
                self._total(key, found) | {"line": lines.get(key)}
                for key, found in by_author.items()
            ),
            "byLayer": _ranked(self._repeated_layers(by_layer)),
            "layers": [self._total(layer, by_layer.get(layer, [])) for layer in self._places],
            "edges": sorted([self._places[end] for end in edge] for edge in self._layers.edges),
            "tensors": self._tensors(),
        }

    def _grouped(self, keys: Callable[[Transfer], Iterable[str]]) -> dict[str, list[int]]:
        found = defaultdict(list)
        for at, transfer in enumerate(self._transfers):
            for key in dict.fromkeys(keys(transfer)):
                found[key].append(at)
        return found

    def _total(self, name: str, positions: list[int]) -> Json:
        found = [self._transfers[at] for at in positions]
        moved, guessed = sum(each.bytes for each in found), any(each.guessed for each in found)
        return {"name": name, "bytes": moved, "guessed": guessed, "transfers": positions}

    def _repeated_layers(self, by_layer: dict[str, list[int]]) -> Iterable[Json]:
        """A group has the bytes of one of its layers, so that many small ones do not outrank the largest."""
        moved = {
            layer: self._total(layer, positions)["bytes"] for layer, positions in by_layer.items()
        }
        for group in repeats(sorted(by_layer, key=natural), moved.__getitem__):
            total = self._total(label(group), [at for layer in group for at in by_layer[layer]])
            yield total | {"bytes": moved[group[0]], "layers": len(group)}

    def _causes(self, causes: Sequence[Cause]) -> list[Json]:
        return [
            {"line": c.spec_line, "author": wording.author(c, self._spec), "deed": wording.deed(c)}
            for c in causes
        ]

    def _transfer(self, transfer: Transfer) -> Json:
        before, after = transfer.ends()
        behind = [transfer.weight, *(cause.name for cause in transfer.causes)]
        aliases = (
            alias for name in behind if name in self._weights for alias in self._weights[name].names
        )
        names = [transfer.tensor, transfer.node, transfer.cause_node, *behind, *aliases]
        return {
            "kind": transfer.kind,
            "title": str(transfer),
            "bytes": transfer.bytes,
            "guessed": transfer.guessed,
            "turns": transfer.repeats,
            "turnsGuessed": transfer.repeats_guessed,
            "sizeGuessed": transfer.size_guessed,
            "loop": transfer.loop or None,
            "tensor": transfer.tensor,
            "weight": transfer.weight,
            "shape": shape_text(transfer.shape),
            "before": before,
            "after": after,
            "node": transfer.cause_node,
            "op": transfer.cause_op,
            "layer": self._places[transfer.layer],
            "causes": self._causes(transfer.causes),
            "names": list(dict.fromkeys(filter(None, names))),
        }

    def _tensors(self) -> list[list[object]]:
        plan, of_tensor, of_weight = self._plan, self._layers.of_tensor, self._layers.of_weight
        weights = sorted(self._weights.items(), key=lambda item: natural(item[0]))
        return [
            *(
                self._row([key, *each.aliases], "input", each, [key])
                for key, each in plan.inputs.items()
            ),
            *(
                self._row([key], "output", each, of_tensor[each.tensor])
                for key, each in plan.outputs.items()
            ),
            *(self._row(each.names, "weight", each, of_weight[name]) for name, each in weights),
            *(
                self._row([name], each.op, each, of_tensor[name])
                for name, each in plan.tensors.items()
            ),
        ]

    def _row(self, names: list[str], op: str, entry: Placed, layers: list[str]) -> list[object]:
        """A list, since a model may have a million."""
        held = getattr(entry, "device_bytes", None)
        return [
            names,
            op,
            *entry.cells(),
            entry.spec_lines,
            held,
            [self._places[layer] for layer in layers],
        ]


def _ranked(totals: Iterable[Json]) -> list[Json]:
    return sorted(totals, key=lambda total: -total["bytes"])


def _staging(plan: Signature) -> Json | None:
    if not plan.staging:
        return None
    return {
        "stages": [
            {**asdict(stage), "layers": wording.stretch(stage.layers)}
            for stage in plan.staging.stages
        ],
        "idle": wording.idleness(plan.staging)
        + f" {wording.MICRO_MARK}" * (plan.staging.micro_batches > 1),
        "crossings": [
            {**each._asdict(), "bytes": each.tensors.total(), "tensors": each.tensors.most_common()}
            for each in crossings(plan)
        ],
    }


def _validation(result: Validation) -> Json:
    notes = [*extent(result), *result.warnings]
    return {
        **verdict(result)._asdict(),
        "rows": result_rows(result),
        "notes": notes,
        "leftOut": result.not_compared,
    }
