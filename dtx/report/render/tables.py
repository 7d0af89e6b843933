"""A report as tables for the terminal: layouts, collectives and costs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from dtx.errors import InputError, nearest
from dtx.report import wording
from dtx.report.baseline import figures
from dtx.report.crossings import crossings
from dtx.report.document import Placed, Report, Signature, Transfer
from dtx.report.names import label, matches, natural, repeats
from dtx.report.render.blocks import draw_blocks
from dtx.sharding import Mesh
from dtx.text import Line, counted, flops, listed, rough, shape_text, size, spans, table

_LONG_NAME = 40
_SECTIONS = ("inputs", "outputs", "tensors")
Rows = Mapping[str, tuple[str, ...]]


def named_table(head: Sequence[str], rows: Rows, fold: bool) -> list[Line]:
    """With `fold`, repeated layers share a row, and long names of weights stand under a heading for their scope."""
    if not fold:
        return table(head, ([name, *cells] for name, cells in rows.items()))
    groups = [
        (label(group), len(group), rows[group[0]]) for group in repeats(rows, rows.__getitem__)
    ]
    nested = head[0] == "weight" and any(len(name) > _LONG_NAME for name, _, _ in groups)
    scopes: dict[str, list[Sequence[str]]] = defaultdict(list)
    for name, count, cells in groups:
        parts = name.split("/")
        scope, leaf = ("/".join(parts[:-2]), "/".join(parts[-2:])) if nested else ("", name)
        scopes[scope].append([f"{'  ' * bool(scope)}{leaf}{f' x{count}' * (count > 1)}", *cells])
    lines: list[Sequence[str] | Line] = []
    for scope, members in scopes.items():
        lines += [Line(f"{scope}/", "cyan"), *members] if scope else members
    return table(head, lines)


def per_signature(tables: Mapping[str, list[Line]]) -> Iterator[Line]:
    """Signatures whose tables are the same share one."""
    alike: dict[tuple[Line, ...], list[str]] = defaultdict(list)
    for name, lines in tables.items():
        alike[tuple(lines)].append(name)
    for shared, names in alike.items():
        if shared:
            yield from (Line(f"Signature {', '.join(names)}", "bold underline"), *shared, Line())


def select(report: Report, pattern: str) -> Report:
    """The report with only the inputs, outputs, weights and tensors that a name or a glob matches."""

    def kept(entries: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: entry
            for name, entry in entries.items()
            if matches(getattr(entry, "names", [name]), pattern)
        }

    signatures = {
        name: replace(plan, **{key: kept(getattr(plan, key)) for key in _SECTIONS})
        for name, plan in report.signatures.items()
    }
    chosen = replace(report, variables=kept(report.variables), signatures=signatures)
    if not _entries(chosen):
        raise no_match(pattern, (name for name, _ in _entries(report)))
    return chosen


def no_match(pattern: str, names: Iterable[str]) -> InputError:
    known = set(names)
    if any(matches([name], f"*{pattern}*") for name in known):
        return InputError(
            f"nothing is called {pattern!r}. A glob covers the whole name: try '*{pattern.strip('*')}*'."
        )
    return InputError(
        f"nothing matches {pattern!r}.{nearest(pattern, known)} `dtx inspect names` lists all names."
    )


def _entries(report: Report) -> list[tuple[str, Placed]]:
    sections = [
        report.variables,
        *(getattr(plan, key) for plan in report.signatures.values() for key in _SECTIONS),
    ]
    return [item for section in sections for item in section.items()]


def _layout_table(kind: str, entries: Mapping[str, Placed], fold: bool) -> list[Line]:
    rows = {name: entry.cells() for name, entry in entries.items()}
    return (
        named_table([kind, "global", "layout", "first block", "from"], rows, fold) if rows else []
    )


def layouts(report: Report, pattern: str | None = None, everything: bool = False) -> list[Line]:
    """Inputs, outputs and weights; with a pattern or `everything`, the other tensors too."""
    mesh = Mesh(report.mesh)
    chosen = report if pattern is None else select(report, pattern)
    sections = _SECTIONS if everything or pattern is not None else _SECTIONS[:2]
    tables = {
        name: [
            line
            for key in sections
            for line in _layout_table(key[:-1], getattr(plan, key), not everything)
        ]
        for name, plan in chosen.signatures.items()
    }
    weights = {name: chosen.variables[name] for name in sorted(chosen.variables, key=natural)}
    lines = [
        Line(f"Mesh {mesh}: {counted(mesh.devices, 'device')}", "bold"),
        Line(),
        *per_signature(tables),
    ]
    lines += [*_layout_table("weight", weights, not everything), Line()] if weights else []
    if pattern is None:
        hint = "--match GLOB picks among all tensors, and draws a single one's blocks. --all lists them unfolded."
        return [*lines, *summary(report), *([] if everything else [Line(hint, "dim")])]
    found = _entries(chosen)
    if (
        len({(name, shape_text(entry.sample_shape), entry.layout_text()) for name, entry in found})
        == 1
    ):
        return [*lines, *draw_blocks(found[0][1], mesh, everything)]
    return lines[:-1]


def summary(report: Report) -> list[Line]:
    """What each signature costs on its fullest device."""
    plans, weights = report.signatures, max(report.device_weight_bytes)
    rows = [
        wording.cost_row(name, weights, figures(plan), plan.guessed)
        for name, plan in sorted(plans.items())
    ]
    notes = [*wording.prices(plans.values()), *wording.compilation(plans)]
    staged = per_signature({name: _stages(plan) for name, plan in sorted(plans.items())})
    return [
        *staged,
        *table(wording.COST_HEAD, rows, range(1, 6)),
        *wording.basis(plans.values()),
        *map(Line, notes),
    ]


def _stages(plan: Signature) -> list[Line]:
    if not plan.staging or len(plan.staging.stages) == 1:
        return []
    memory, working = (rough(cost in plan.guessed) for cost in ("memory", "work"))
    sent: dict[int, list[str]] = defaultdict(list)
    for each in crossings(plan):
        sent[each.source].append(
            f"{rough(each.guessed)}{size(each.tensors.total())} to {each.target}"
        )
    rows = (
        [
            str(at),
            size(stage.weight_bytes),
            memory + size(stage.activation_bytes),
            working + flops(stage.flops),
            f"{stage.busy_share:.0%}",
            listed(sent[at], 3),
            wording.stretch(stage.layers),
        ]
        for at, stage in enumerate(plan.staging.stages)
    )
    head = ["stage", "weights", "activations", "work", "busy", "sends", "layers"]
    return [*table(head, rows, range(1, 5)), Line(wording.idleness(plan.staging))]


def device_costs(report: Report) -> list[Line]:
    def rows(plan: Signature) -> list[Line]:
        alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
        columns = (plan.device_activation_bytes, plan.device_flops, plan.device_sent_bytes)
        for device, amounts in enumerate(zip(report.device_weight_bytes, *columns, strict=True)):
            alike[amounts].append(device)
        memory, working, traffic = (
            rough(cost in plan.guessed) for cost in ("memory", "work", "traffic")
        )
        cells = (
            [
                listed(spans(devices), 6),
                size(held),
                *(memory + size(each) for each in (live, held + live)),
                working + flops(work),
                traffic + size(sent),
            ]
            for (held, live, work, sent), devices in alike.items()
        )
        largest = listed(
            f"{each.tensor} ({memory}{size(each.bytes)})" for each in plan.largest_at_peak[:3]
        )
        return [
            *table(
                ["devices", "weights", "peak activations", "peak memory", "work", "sent"],
                cells,
                range(1, 6),
            ),
            Line(f"Largest at the peak: {largest}"),
            *_stages(plan),
            *wording.basis([plan]),
        ]

    return list(per_signature({name: rows(plan) for name, plan in report.signatures.items()}))[:-1]


def largest_first(transfers: Iterable[Transfer]) -> list[Transfer]:
    return sorted(transfers, key=lambda transfer: -transfer.bytes)


def collectives(report: Report, everything: bool = False) -> list[Line]:
    return list(
        per_signature(
            {name: _transfers(plan, everything) for name, plan in report.signatures.items()}
        )
    )[:-1]


def _transfers(plan: Signature, everything: bool) -> list[Line]:
    transfers = {
        f"{each.node}/{at}": each for at, each in enumerate(largest_first(plan.collectives))
    }
    if not transfers:
        return [Line("Nothing moves between devices."), *wording.basis([plan])]

    def cells(key: str) -> tuple[str, ...]:
        each = transfers[key]
        lines = ", ".join(str(cause.spec_line) for cause in each.causes if cause.spec_line)
        return (
            each.bytes_text(),
            each.kind,
            ", ".join(each.axes),
            lines,
            each.cause_op,
            *each.ends(),
        )

    rows: list[Sequence[str] | Line] = []
    for group in [[key] for key in transfers] if everything else repeats(transfers, cells):
        first, (moved, *columns, source, target) = transfers[group[0]], cells(group[0])
        rows.append(
            [moved, str(len(group)), *columns, label([transfers[key].layer for key in group])]
        )
        what = f"weight {shape_text(first.shape)}" if first.weight else shape_text(first.shape)
        count = rough(first.repeats_guessed) + counted(first.repeats, "turn")
        turns = f", in {count} of a loop" if first.repeats > 1 else ""
        node = f" for {first.cause_node}" if everything else ""
        rows.append(
            Line(
                f"{'':12}{what}: {source}{f' -> {target}' * (source != target)}{turns}{node}", "dim"
            )
        )
    kinds: Counter[str] = Counter()
    for each in transfers.values():
        kinds[each.kind] += each.bytes
    guessed = {each.kind for each in transfers.values() if each.guessed}
    totals = ", ".join(
        f"{kind} {rough(kind in guessed)}{size(moved)}" for kind, moved in kinds.most_common()
    )
    return [
        *table(["bytes each", "count", "kind", "axes", "spec lines", "op", "layer"], rows, (0, 1)),
        Line(
            f"In all {rough('traffic' in plan.guessed)}{size(plan.communication_bytes)} in one call: {totals}."
        ),
        *wording.basis([plan]),
        *map(Line, wording.prices([plan])),
    ]
