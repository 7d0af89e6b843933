"""What changed between two plans. A change that a check must not let pass is an error; any other is a note."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TypeVar

from msgspec.structs import replace

from dtx.checking.findings import Finding, Share, largest, lines_of, merged
from dtx.checking.limits import peak_shares
from dtx.report.baseline import Baseline, Recorded
from dtx.report.document import Cause, Laid, Placed, Report, Signature
from dtx.report.names import folded, label, natural, repeats
from dtx.sharding import Mesh
from dtx.spec.globs import stem
from dtx.text import flops, listed, rough, shape_text, size

T = TypeVar("T")
_Traffic = Mapping[str, Mapping[str, int]]
_MOST_GROUPS = 12


def compare(old: Baseline, new: Baseline, report: Report | None = None) -> list[Finding]:
    """The report behind `new`, if given, adds the spec's lines."""
    found = []
    if old.mesh == new.mesh and len(new.mesh) > 1 and [] in (old.mesh_order, new.mesh_order):
        found.append(
            Finding(
                "note",
                "mesh",
                "the order of the mesh's axes is not compared: a formatter sorted it",
            )
        )
    elif Mesh(old.mesh) != Mesh(new.mesh):
        found.append(
            Finding("error", "mesh", f"the mesh was {Mesh(old.mesh)}, and is {Mesh(new.mesh)}")
        )
    weights = report.variables if report else {}
    found += _layouts("weight", old.variables, new.variables, weights)
    for finding in _cost(
        "weights", "weights on the fullest device", old.device_weight_bytes, new.device_weight_bytes
    ):
        found.append(replace(finding, details=largest(_grown_weights(old, new, weights), _more)))
    for name in sorted({*old.signatures, *new.signatures}):
        if name not in new.signatures:
            found.append(Finding("note", "signature", f"the signature {name} is gone"))
        elif name not in old.signatures:
            found.append(
                Finding(
                    "error",
                    "signature",
                    f"the signature {name} is new, so its costs are not recorded",
                )
            )
        else:
            plan = report.signatures[name] if report else None
            changes = _signature(old.signatures[name], new.signatures[name], plan)
            found += (replace(finding, signatures=[name]) for finding in changes)
    return sorted(merged(found), key=lambda finding: finding.severity != "error")


def paired(
    old: Mapping[str, T], new: Mapping[str, T], traits: Callable[[T], Hashable] = type
) -> dict[str, str]:
    """The old name of each new one that has one.

    Keras numbers its layers by a counter of the process, so dense_1 of one export may be dense_7 of the
    next. Names that differ only in their numbers are therefore paired in order, if they are as many.
    """
    groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, entries in enumerate((old, new)):
        for name in sorted(entries, key=natural):
            groups[stem(name), traits(entries[name])][side].append(name)
    even = [(after, before) for before, after in groups.values() if len(before) == len(after)]
    pairs = {name: former for names in even for name, former in zip(*names, strict=True)}
    taken = set(pairs.values())
    return {
        name: pairs.get(name, name)
        for name in new
        if name in pairs or (name in old and name not in taken)
    }


def _more(amount: int) -> str:
    return f"+{size(amount)}"


def _less(amount: int) -> str:
    return f"-{size(amount)}"


def _layouts(
    kind: str, old: Mapping[str, Laid], new: Mapping[str, Laid], pinned: Mapping[str, Placed]
) -> Iterator[Finding]:
    pairs = paired(old, new, Laid.type_text)

    def changes(describe: Callable[[Laid], str]) -> Iterator[tuple[str, int | None]]:
        traits = {
            name: (
                describe(old[former]),
                describe(new[name]),
                max(lines_of([pinned.get(name)]), default=None),
            )
            for name, former in pairs.items()
        }
        groups = repeats(
            (name for name in traits if traits[name][0] != traits[name][1]), traits.__getitem__
        )
        groups.sort(
            key=lambda group: not traits[group[0]][2]
        )  # A pinned one is the cause; the rest follow.
        for group in groups[:_MOST_GROUPS]:
            before, after, line = traits[group[0]]
            yield f"{kind} {label(group)} was {before}, and is {after}", line
        if rest := [label(group) for group in groups[_MOST_GROUPS:]]:
            yield f"more {kind}s changed: {listed(rest)}", None

    yield from (Finding("error", "layout", *change) for change in changes(Laid.layout_text))
    yield from (Finding("note", "shape", *change) for change in changes(Laid.type_text))
    kept = set(pairs.values())
    for fate, names in (
        ("new", [n for n in new if n not in pairs]),
        ("gone", [n for n in old if n not in kept]),
    ):
        if names:
            yield Finding(
                "note", f"{kind}s-{fate}", f"{kind}s that are {fate}: {listed(folded(names))}"
            )


def _cost(
    code: str,
    subject: str,
    before: int,
    after: int,
    unit: Callable[[int], str] = size,
    guarded: bool = True,
) -> Iterator[Finding]:
    if change := after - before:
        share = f", {change / before:+.1%}" if before else ""
        way = f"{'rose' if change > 0 else 'fell'} from {unit(before)} to {unit(after)}"
        message = f"{subject} {way} (by {unit(abs(change))}{share})"
        yield Finding("error" if guarded and change > 0 else "note", code, message)


def _grown_weights(old: Baseline, new: Baseline, pinned: Mapping[str, Placed]) -> Iterator[Share]:
    """On the device that is now the fullest."""

    def blocks(summary: Baseline, entry: Laid) -> Counter[int]:
        shape, mesh = [size or 0 for size in entry.shape or ()], Mesh(summary.mesh)
        largest_block = math.prod(entry.layout.local_shape(shape, mesh, 0)) * entry.dtype.size
        return Counter(dict.fromkeys(entry.holders(mesh), largest_block))

    placed = sum(
        (blocks(new, entry) for entry in new.variables.values() if entry.at), Counter[int]()
    )
    device = max(placed, key=placed.__getitem__, default=0)
    pairs = paired(old.variables, new.variables, Laid.type_text)
    for name, entry in new.variables.items():
        before = blocks(old, old.variables[pairs[name]])[device] if name in pairs else 0
        if (growth := blocks(new, entry)[device] - before) > 0:
            yield Share(name, f"weight {entry.layout_text()}", growth, lines_of([pinned.get(name)]))


def _signature(old: Recorded, new: Recorded, plan: Signature | None) -> Iterator[Finding]:
    yield from _layouts("input", old.inputs, new.inputs, plan.inputs if plan else {})
    yield from _layouts("output", old.outputs, new.outputs, plan.outputs if plan else {})
    if old.micro_batches != new.micro_batches:
        message = f"micro-batches were {old.micro_batches or 1}, and are {new.micro_batches or 1}"
        yield Finding("error", "micro-batches", message)
    for name, former in paired(old.inputs, new.inputs).items():
        before, after = (
            shape_text(old.inputs[former].sample_shape),
            shape_text(new.inputs[name].sample_shape),
        )
        if before != after:
            message = f"costs assumed {name} as {before}, and now as {after}: they do not compare"
            yield Finding("error", "sizes", message)

    def marked(cost: str, unit: Callable[[int], str] = size) -> Callable[[int], str]:
        return lambda amount: rough(plan is not None and cost in plan.guessed) + unit(amount)

    moved, peaks = (
        (old.communication_bytes, new.communication_bytes),
        (old.peak_device_bytes, new.peak_device_bytes),
    )
    for finding in _cost("traffic", "traffic in one call", *moved, marked("traffic")):
        rose = finding.severity == "error"
        shares = _moved(old.traffic, new.traffic, plan, rose)
        yield replace(finding, details=largest(shares, _more if rose else _less))
    for finding in _cost("memory", "peak memory on the fullest device", *peaks, marked("memory")):
        yield replace(
            finding,
            details=largest(peak_shares(plan)[:3]) if plan and finding.severity == "error" else [],
        )
    counts = old.collectives, new.collectives
    yield from _cost(
        "collectives",
        "collectives in one call",
        *counts,
        marked("collectives", "{:,}".format),
        guarded=False,
    )
    yield from _cost(
        "work",
        "work on the busiest device",
        old.device_flops,
        new.device_flops,
        marked("work", flops),
        guarded=False,
    )
    pairs = paired(old.fallbacks, new.fallbacks, str)
    added = (
        name
        for name, op in new.fallbacks.items()
        if name not in pairs or old.fallbacks[pairs[name]] != op
    )
    for group in repeats(added, new.fallbacks.get):
        yield Finding(
            "error", "fallback", f"{label(group)} ({new.fallbacks[group[0]]}) now runs whole"
        )
    if gone := sorted({*old.fallbacks} - {*pairs.values()}):
        yield Finding("note", "fallback", f"no longer run whole: {listed(folded(gone))}")


def _moved(old: _Traffic, new: _Traffic, plan: Signature | None, rose: bool) -> Iterator[Share]:
    """The layers whose traffic went the way that the total did."""
    pairs = paired(old, new)
    causes: dict[str, list[Cause]] = defaultdict(list)
    for transfer in plan.collectives if plan else ():
        causes[transfer.layer] += transfer.causes
    kept = set(pairs.values())
    sides = [(layer, old[pairs[layer]] if layer in pairs else {}, new[layer]) for layer in new]
    sides += [(layer, old[layer], {}) for layer in old if layer not in kept]
    for layer, before, after in sides:
        change = sum(after.values()) - sum(before.values())
        if change and (change > 0) == rose:
            kinds = [" and ".join(each) or "nothing" for each in (before, after)]
            what = f"which had {kinds[0]}, and has {kinds[1]}"
            yield Share(layer, what, abs(change), lines_of(causes[layer]))
