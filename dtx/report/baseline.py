"""The baseline: the summary of a report that `dtx check` records and compares later plans with.

It holds what a code review should see, and its file changes only when the plan does. The structs
here are a stored format, so a field that is added needs a default.
"""

import codecs
import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType, convert, to_builtins
from msgspec.structs import asdict

from dtx.report.document import (
    Count,
    LayoutEntry,
    MeshOrder,
    MeshSizes,
    Report,
    SampledEntry,
    Signature,
)
from dtx.report.names import natural_key

T = TypeVar("T")

FORMAT_KEY = "dtx_baseline"  # Holds the format's number, and marks a JSON file as a baseline.
_HEAD_BYTES = 4096
_MULTILINE_SECTIONS = ("variables", "inputs", "outputs", "traffic", "fallbacks")


class Figures(Struct):
    """What one call of a signature costs."""

    communication_bytes: Count
    collectives: Count
    peak_device_bytes: Count
    device_flops: Annotated[Count, Meta(description="The work of the busiest device.")]


class RecordedSignature(Figures):
    """What a baseline records of one signature."""

    inputs: dict[str, SampledEntry]
    outputs: dict[str, LayoutEntry]
    traffic: Annotated[
        dict[str, dict[str, Count]], Meta(description="Bytes, by layer and then by collective.")
    ]
    fallbacks: Annotated[
        dict[str, str],
        Meta(description="The op type of each node that runs replicated, whatever the layouts."),
    ]
    micro_batches: (
        Annotated[Count, Meta(description="Present only if there are several.")] | UnsetType
    ) = UNSET
    tiles: (
        Annotated[dict[str, list[Count]], Meta(description="The counts of each tiled input.")]
        | UnsetType
    ) = UNSET


class Baseline(Struct, kw_only=True):
    """A recorded plan. It holds no path, time, version, spec line or per-device figure."""

    dtx_baseline: Literal[1]
    mesh: MeshSizes
    mesh_order: MeshOrder | UnsetType = UNSET
    device_weight_bytes: Annotated[Count, Meta(description="The weights on the fullest device.")]
    signatures: dict[str, RecordedSignature]
    variables: dict[str, LayoutEntry]


def summarize(report: Report) -> Baseline:
    """The baseline that records a report's plan."""
    signatures = sorted(report.signatures.items())
    return Baseline(
        dtx_baseline=1,
        mesh=report.mesh,
        mesh_order=report.mesh_order,
        device_weight_bytes=max(report.device_weight_bytes),
        signatures={name: _record_signature(signature) for name, signature in signatures},
        variables=_narrow_entries(report.variables, LayoutEntry),
    )


def figures(signature: Signature) -> Figures:
    return Figures(
        communication_bytes=signature.communication_bytes,
        collectives=signature.collective_count,
        peak_device_bytes=signature.peak_device_bytes,
        device_flops=max(signature.device_flops),
    )


def _narrow_entries(entries: Mapping[str, object], base: type[T]) -> dict[str, T]:
    """Sorts entries by name, and keeps only the fields that they have from a base class."""
    names = sorted(entries, key=natural_key)
    return {name: convert(to_builtins(entries[name]), base) for name in names}


def _record_signature(signature: Signature) -> RecordedSignature:
    traffic: dict[str, Counter[str]] = defaultdict(Counter)
    for transfer in signature.collectives:
        traffic[transfer.layer][str(transfer)] += transfer.bytes
    layers = sorted(traffic, key=natural_key)

    # A fallback that only its operands' layouts cause shows up as traffic instead.
    fallbacks = [fallback for fallback in signature.fallbacks if not fallback.has_rule]
    fallbacks.sort(key=lambda fallback: natural_key(fallback.node))

    micro_batches = signature.staging.micro_batches if signature.staging else 1
    return RecordedSignature(
        **asdict(figures(signature)),
        inputs=_narrow_entries(signature.inputs, SampledEntry),
        outputs=_narrow_entries(signature.outputs, LayoutEntry),
        traffic={layer: dict(sorted(traffic[layer].items())) for layer in layers},
        fallbacks={fallback.node: fallback.op for fallback in fallbacks},
        micro_batches=micro_batches if micro_batches > 1 else UNSET,
        tiles=dict(sorted(signature.tiling.counts.items())) if signature.tiling else UNSET,
    )


def is_baseline(path: Path) -> bool:
    """Whether a file looks like a baseline.

    The file is not parsed, so that a baseline with a merge conflict can be recorded again.
    """
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
        if not head.startswith((b"{", b"<<<<<<<")):
            return False
        return f'"{FORMAT_KEY}"'.encode() in head + file.read()


def baseline_text(baseline: Baseline) -> str:
    """JSON with one weight, input or layer on each line, so that a diff names what changed."""
    return _format_struct(to_builtins(baseline)) + "\n"


def _format_struct(struct: dict[str, Any]) -> str:
    """Formats the baseline itself, or one of its signatures."""
    members = {}
    for key, value in struct.items():
        if key == "signatures":
            texts = {name: _format_struct(signature) for name, signature in value.items()}
            members[key] = _format_object(texts)
        elif key in _MULTILINE_SECTIONS:
            texts = {name: json.dumps(entry) for name, entry in value.items()}
            members[key] = _format_object(texts)
        else:
            members[key] = json.dumps(value)
    return _format_object(members)


def _format_object(members: Mapping[str, str]) -> str:
    """A JSON object whose values are already text. Each member starts a line, indented by one."""
    if not members:
        return "{}"
    body = ",\n".join(f"{json.dumps(key)}: {text}" for key, text in members.items())
    return "{\n " + body.replace("\n", "\n ") + "\n}"
