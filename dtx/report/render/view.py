"""Turns a report into the JSON data that the script of report.html draws.

To keep the data small, transfers and layers are referred to by their index in a signature's lists.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath

from msgspec.structs import asdict, replace

from dtx.report import wording
from dtx.report.crossings import crossings
from dtx.report.devices import fullest_device, index_of_largest, largest_at_peak_on, weights_on
from dtx.report.document import (
    Cause,
    PlannedEntry,
    Report,
    Signature,
    Tensor,
    Transfer,
    Validation,
    Variable,
)
from dtx.report.layers import Layers
from dtx.report.names import fold_group, group_repeats, natural_key
from dtx.report.render.tables import largest_first
from dtx.report.render.tiles import tiles_view
from dtx.report.render.validation import extra_call_notes, result_rows, verdict
from dtx.sharding import Mesh
from dtx.text import Json, shape_text

# What each kind of transfer is for.
MEANINGS = {
    "AllReduce": "Each device has a partial result, and all need the total.",
    "ReduceScatter": "Each device has a partial result, and needs its own block of the total.",
    "AllGather": "The tensor is split, and is needed in larger blocks or replicated.",
    "AllToAll": "The tensor is split along one dimension, and is needed split along another.",
    "Relayout": "The tensor is needed in another layout.",
    "Halo": "A window reaches into other devices' blocks.",
    "Exchange": "The op needs indices that other devices hold.",
    "Combine": "Each device has candidates, and all need the choice among them.",
    "Carry": "A running total passes from block to block.",
    "Broadcast": "One device ran the op, and the others need its result.",
    "Send": "The tensor is produced in one place and used in another.",
    "Route": "Entries go to the devices that own what they point to.",
    "Reply": "Answers go back to the devices that asked.",
    "SharedLookup": "One device holds a table for its process, and looks up the others' keys.",
}


def view(report: Report) -> Json:
    """The page's data. With it, the page needs neither the model nor the spec."""
    return {
        "model": PurePath(report.source.model).name,
        "specName": PurePath(report.source.spec or "spec").name,
        "quotes": {entry.line: entry.text for entry in report.source.spec_entries},
        "mesh": list(report.mesh.items()),
        "meshText": str(Mesh(report.mesh)),
        "weights": report.device_weight_bytes,
        "heaviest": _device(report, index_of_largest(report.device_weight_bytes)),
        "allWeights": sum(variable.bytes for variable in report.variables.values()),
        "meanings": MEANINGS,
        "signatures": [_SignatureView(report, name).json() for name in report.signatures],
        "warnings": report.warnings,
        "validation": _validation(report.validation) if report.validation else None,
    }


class _SignatureView:
    """Builds the page's data for one signature."""

    def __init__(self, report: Report, name: str) -> None:
        self._report = report
        self._name = name
        self._signature = report.signatures[name]
        self._weights = report.variables
        self._spec_name = PurePath(report.source.spec).name if report.source.spec else None
        self._transfers = largest_first(self._signature.collectives)
        self._layers = Layers(self._signature, report.variables)
        self._layer_indices = {layer: index for index, layer in enumerate(self._layers.names)}

    def json(self) -> Json:
        signature = self._signature
        by_layer = self._group_transfers(lambda transfer: [transfer.layer])
        by_kind = self._group_transfers(lambda transfer: [str(transfer)])
        notes = [
            *wording.default_split_notes(replace(self._report, signatures={self._name: signature})),
            wording.sizes_note([signature]),
            *wording.time_notes({self._name: signature}),
            *wording.exactness_notes([signature]),
            *wording.compilation_notes({self._name: signature}),
        ]
        return {
            "name": self._name,
            "assumed": " ".join(notes),
            "traffic": signature.communication_bytes,
            "collectives": signature.collective_count,
            "fallbacks": signature.fallbacks,
            "activations": signature.device_activation_bytes,
            "flops": signature.device_flops,
            "sent": signature.device_sent_bytes,
            "guesses": signature.guesses,
            "staging": _staging(signature),
            "tiling": tiles_view(signature),
            "fullest": _device(self._report, fullest_device(self._report, signature)),
            "fullestNote": wording.fullest_device_note(self._report, signature),
            "atPeakOn": wording.device_title(self._report.mesh, largest_at_peak_on(signature)),
            "atPeak": [
                {**asdict(live), "causes": self._causes(live.causes)}
                for live in signature.largest_at_peak
            ],
            "overheadNotes": wording.overhead_notes(signature),
            "transfers": [self._transfer(transfer) for transfer in self._transfers],
            "byKind": _ranked(self._total(kind, indices) for kind, indices in by_kind.items()),
            "byLine": _ranked(self._totals_by_spec_line()),
            "byLayer": _ranked(self._totals_by_repeated_layer(by_layer)),
            "layers": [self._total(layer, by_layer.get(layer, [])) for layer in self._layers.names],
            "edges": sorted(self._indices_of(edge) for edge in self._layers.edges),
            "tensors": list(self._tensor_rows()),
        }

    def _indices_of(self, layers: Iterable[str]) -> list[int]:
        return [self._layer_indices[layer] for layer in layers]

    def _group_transfers(self, keys: Callable[[Transfer], Iterable[str]]) -> dict[str, list[int]]:
        """The indices of the transfers under each key. A transfer may have several keys."""
        groups = defaultdict(list)
        for index, transfer in enumerate(self._transfers):
            for key in dict.fromkeys(keys(transfer)):
                groups[key].append(index)
        return groups

    def _total(self, name: str, indices: list[int]) -> Json:
        """A row of a ranking, which sums up some transfers."""
        transfers = [self._transfers[index] for index in indices]
        return {
            "name": name,
            "bytes": sum(transfer.bytes for transfer in transfers),
            "guessed": any(transfer.guessed for transfer in transfers),
            "transfers": indices,
        }

    def _totals_by_spec_line(self) -> Iterator[Json]:
        def sources(transfer: Transfer) -> list[str]:
            return [self._source(cause) for cause in transfer.causes] or ["no pin"]

        causes = (cause for transfer in self._transfers for cause in transfer.causes)
        lines = {self._source(cause): cause.spec_line for cause in causes}
        for source, indices in self._group_transfers(sources).items():
            yield self._total(source, indices) | {"line": lines.get(source)}

    def _totals_by_repeated_layer(self, by_layer: dict[str, list[int]]) -> Iterator[Json]:
        """One row for each group of repeated layers.

        A row has the bytes of one of its layers, so that many small layers do not outrank the
        largest.
        """
        layer_bytes = {
            layer: self._total(layer, indices)["bytes"] for layer, indices in by_layer.items()
        }
        for group in group_repeats(
            sorted(by_layer, key=natural_key), lambda layer: layer_bytes[layer]
        ):
            indices = [index for layer in group for index in by_layer[layer]]
            total = self._total(fold_group(group), indices)
            yield total | {"bytes": layer_bytes[group[0]], "layers": len(group)}

    def _source(self, cause: Cause) -> str:
        return wording.cause_source(cause, self._spec_name)

    def _causes(self, causes: Sequence[Cause]) -> list[Json]:
        return [
            {
                "line": cause.spec_line,
                "source": self._source(cause),
                "action": wording.cause_action(cause),
            }
            for cause in causes
        ]

    def _transfer(self, transfer: Transfer) -> Json:
        before, after = transfer.layout_texts()
        return {
            "kind": transfer.kind,
            "title": str(transfer),
            "bytes": transfer.bytes,
            "guessed": transfer.guessed,
            "iterations": transfer.repeats,
            "iterationsGuessed": transfer.repeats_guessed,
            "sizeGuessed": transfer.size_guessed,
            "loop": transfer.loop or None,
            "tensor": transfer.tensor,
            "weight": transfer.weight,
            "shape": shape_text(transfer.shape),
            "before": before,
            "after": after,
            "node": transfer.cause_node,
            "op": transfer.cause_op,
            "layer": self._layer_indices[transfer.layer],
            "causes": self._causes(transfer.causes),
            "names": self._search_names(transfer),
        }

    def _search_names(self, transfer: Transfer) -> list[str]:
        """The names under which the page's search finds a transfer."""
        related = [transfer.weight, *(cause.name for cause in transfer.causes)]
        names = [transfer.tensor, transfer.node, transfer.cause_node, *related]
        for name in related:
            if name in self._weights:
                names.extend(self._weights[name].names)
        return list(dict.fromkeys(name for name in names if name))

    def _tensor_rows(self) -> Iterator[list[object]]:
        signature = self._signature
        layers = self._layers
        for key, entry in signature.inputs.items():
            yield self._tensor_row([key, *entry.aliases], "input", entry, [key])
        for key, output in signature.outputs.items():
            yield self._tensor_row([key], "output", output, layers.of_tensor[output.tensor])
        for name in sorted(self._weights, key=natural_key):
            weight = self._weights[name]
            yield self._tensor_row(weight.names, "weight", weight, layers.of_weight[name])
        for name, tensor in signature.tensors.items():
            yield self._tensor_row([name], tensor.op, tensor, layers.of_tensor[name])

    def _tensor_row(
        self, names: list[str], op: str, entry: PlannedEntry, layers: list[str]
    ) -> list[object]:
        """A list without keys, since a model may have a million. `unpackTensor` reads it."""
        block_bytes = entry.device_bytes if isinstance(entry, Variable | Tensor) else None
        return [names, op, *entry.cells(), entry.spec_lines, block_bytes, self._indices_of(layers)]


def _device(report: Report, device: int) -> Json:
    """A device, with the names and the bytes of its weights, the largest first."""
    weights = Counter(weights_on(report, device)).most_common()
    return {"index": device, "title": wording.device_title(report.mesh, device), "weights": weights}


def _ranked(totals: Iterable[Json]) -> list[Json]:
    return sorted(totals, key=lambda total: -total["bytes"])


def _staging(signature: Signature) -> Json | None:
    staging = signature.staging
    if not staging:
        return None
    idle = wording.idle_note(signature)
    if staging.micro_batches > 1:
        idle += f" {wording.MICRO_BATCH_NOTE}"
    return {
        "stages": [
            {**asdict(stage), "layers": wording.layer_range(stage.layers)}
            for stage in staging.stages
        ],
        "idle": idle,
        "timeMark": wording.time_mark(signature),
        "crossings": [
            {
                "source": crossing.source,
                "target": crossing.target,
                "tensors": crossing.tensors.most_common(),
                "guessed": crossing.guessed,
                "bytes": crossing.tensors.total(),
            }
            for crossing in crossings(signature)
        ],
    }


def _validation(result: Validation) -> Json:
    return {
        **verdict(result)._asdict(),
        "rows": [list(row) for row in result_rows(result)],
        "notes": [*extra_call_notes(result), *result.warnings],
        "leftOut": result.not_compared,
    }
