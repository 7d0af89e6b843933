"""A baseline: the part of a report that a review should see, in a file that changes only when the plan does."""

import codecs
import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType, convert, to_builtins
from msgspec.structs import asdict

from dtx.report.document import Count, Laid, MeshOrder, MeshSizes, Report, Sampled, Signature
from dtx.report.names import natural

T = TypeVar("T")
MARK = "dtx_baseline"
_HEAD_BYTES = 4096
_ONE_TO_A_LINE = ("variables", "signatures", "inputs", "outputs", "traffic", "fallbacks")


class Figures(Struct):
    """What one call of a signature costs."""

    communication_bytes: Count
    collectives: Count
    peak_device_bytes: Count
    device_flops: Annotated[Count, Meta(description="On the busiest device.")]


class Recorded(Figures):
    inputs: dict[str, Sampled]
    outputs: dict[str, Laid]
    traffic: Annotated[
        dict[str, dict[str, Count]], Meta(description="Bytes, by layer and then by collective.")
    ]
    fallbacks: Annotated[
        dict[str, str], Meta(description="The op type of each node that runs whole on any layout.")
    ]
    micro_batches: Annotated[Count, Meta(description="Only if there are several.")] | UnsetType = (
        UNSET
    )


class Baseline(Struct, kw_only=True):
    """A recorded plan. It holds no path, time, version or spec line, and nothing for each device."""

    dtx_baseline: Literal[1]
    mesh: MeshSizes
    mesh_order: MeshOrder | UnsetType = UNSET
    device_weight_bytes: Annotated[Count, Meta(description="On the fullest device.")]
    signatures: dict[str, Recorded]
    variables: dict[str, Laid]


def summarize(report: Report) -> Baseline:
    return Baseline(
        dtx_baseline=1,
        mesh=report.mesh,
        mesh_order=report.mesh_order,
        device_weight_bytes=max(report.device_weight_bytes),
        signatures={name: _recorded(plan) for name, plan in sorted(report.signatures.items())},
        variables=_entries(report.variables, Laid),
    )


def figures(plan: Signature) -> Figures:
    return Figures(
        plan.communication_bytes,
        plan.collective_count,
        plan.peak_device_bytes,
        max(plan.device_flops),
    )


def _entries(entries: Mapping[str, object], kind: type[T]) -> dict[str, T]:
    return {
        name: convert(to_builtins(entries[name]), kind) for name in sorted(entries, key=natural)
    }


def _recorded(plan: Signature) -> Recorded:
    traffic: dict[str, Counter[str]] = defaultdict(Counter)
    for transfer in plan.collectives:
        traffic[transfer.layer][str(transfer)] += transfer.bytes
    whole = (each for each in plan.fallbacks if not each.has_rule)  # The others show as traffic.
    return Recorded(
        **asdict(figures(plan)),
        inputs=_entries(plan.inputs, Sampled),
        outputs=_entries(plan.outputs, Laid),
        traffic={
            layer: dict(sorted(traffic[layer].items())) for layer in sorted(traffic, key=natural)
        },
        fallbacks={
            each.node: each.op for each in sorted(whole, key=lambda each: natural(each.node))
        },
        micro_batches=plan.staging.micro_batches
        if plan.staging and plan.staging.micro_batches > 1
        else UNSET,
    )


def baseline_text(baseline: Baseline) -> str:
    return _text(to_builtins(baseline), "", "") + "\n"


def is_baseline(path: Path) -> bool:
    """The mark is sought as text, so that a baseline with a merge conflict can be recorded again."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
        return head.startswith((b"{", b"<<<<<<<")) and f'"{MARK}"'.encode() in head + file.read()


def _text(mapping: dict[str, Any], parent: str, indent: str) -> str:
    """JSON with one weight, input or layer to a line, so that a diff names what changed."""

    def value(key: str) -> str:
        opens = parent == "signatures" or (parent not in _ONE_TO_A_LINE and key in _ONE_TO_A_LINE)
        child = "signature" if parent == "signatures" else key
        return (
            _text(mapping[key], child, f"{indent} ")
            if opens and mapping[key]
            else json.dumps(mapping[key])
        )

    return (
        "{\n"
        + ",\n".join(f"{indent} {json.dumps(key)}: {value(key)}" for key in mapping)
        + f"\n{indent}}}"
    )
