"""Renders a report as tables for the terminal: layouts, costs and collectives."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from dtx.errors import InputError, nearest
from dtx.planning.cost.kinds import Cost
from dtx.report import wording
from dtx.report.baseline import figures
from dtx.report.crossings import crossings
from dtx.report.document import PlannedEntry, Report, Signature, Transfer, Variable
from dtx.report.names import fold_group, group_repeats, natural_key
from dtx.report.render.blocks import draw_blocks
from dtx.sharding import Mesh
from dtx.spec.globs import matches
from dtx.text import (
    Line,
    counted,
    flops_text,
    guess_mark,
    listed,
    shape_text,
    size_text,
    spans,
    table,
)

Entry = TypeVar("Entry", bound=PlannedEntry)
Rows = Mapping[str, tuple[str, ...]]  # The cells that follow each name.

_LONG_NAME = 40
_LAYOUTS_HINT = (
    "--match GLOB picks among all tensors, and draws a single one's blocks. "
    "--all lists them unfolded."
)


def named_table(head: Sequence[str], rows: Rows, fold: bool) -> list[Line]:
    """A table whose first column holds names.

    With `fold`, repeated layers share a row, and weights with long names are listed under a
    heading for their scope.
    """
    if not fold:
        return table(head, ([name, *cells] for name, cells in rows.items()))
    groups = [(fold_group(group), group) for group in group_repeats(rows, lambda name: rows[name])]
    use_headings = head[0] == "weight" and any(len(name) > _LONG_NAME for name, _ in groups)
    rows_by_scope: dict[str, list[Sequence[str]]] = defaultdict(list)
    for name, group in groups:
        scope = ""
        title = name
        if use_headings:
            components = name.split("/")
            scope = "/".join(components[:-2])
            title = "/".join(components[-2:])
        if scope:
            title = f"  {title}"
        if len(group) > 1:
            title += f" x{len(group)}"
        rows_by_scope[scope].append([title, *rows[group[0]]])
    body: list[Sequence[str] | Line] = []
    for scope, scope_rows in rows_by_scope.items():
        if scope:
            body.append(Line(f"{scope}/", "cyan"))
        body.extend(scope_rows)
    return table(head, body)


def per_signature(tables: Mapping[str, list[Line]]) -> Iterator[Line]:
    """Each signature's table, between a heading and a blank line. Equal tables are shown once."""
    names_by_table: dict[tuple[Line, ...], list[str]] = defaultdict(list)
    for name, lines in tables.items():
        if lines:
            names_by_table[tuple(lines)].append(name)
    for shared_lines, names in names_by_table.items():
        yield Line(f"Signature {', '.join(names)}", "bold underline")
        yield from shared_lines
        yield Line()


def _without_last_blank(lines: Iterable[Line]) -> list[Line]:
    return list(lines)[:-1]


def select(report: Report, pattern: str) -> Report:
    """The report with only the inputs, outputs, weights and tensors that a name or glob matches."""
    signatures = {
        name: replace(
            signature,
            inputs=_matching(signature.inputs, pattern),
            outputs=_matching(signature.outputs, pattern),
            tensors=_matching(signature.tensors, pattern),
        )
        for name, signature in report.signatures.items()
    }
    variables = _matching(report.variables, pattern)
    selected = replace(report, variables=variables, signatures=signatures)
    if not _all_entries(selected):
        raise no_match(pattern, (name for name, _ in _all_entries(report)))
    return selected


def _matching(entries: Mapping[str, Entry], pattern: str) -> dict[str, Entry]:
    return {
        name: entry
        for name, entry in entries.items()
        if matches(entry.names if isinstance(entry, Variable) else [name], pattern)
    }


def no_match(pattern: str, names: Iterable[str]) -> InputError:
    """The error for a pattern that matches none of these names, with a suggestion."""
    known = set(names)
    if matches(known, f"*{pattern}*"):
        return InputError(
            f"nothing is called {pattern!r}. "
            f"A glob covers the whole name: try '*{pattern.strip('*')}*'."
        )
    return InputError(
        f"nothing matches {pattern!r}.{nearest(pattern, known)} "
        "`dtx inspect names` lists all names."
    )


def _all_entries(report: Report) -> list[tuple[str, PlannedEntry]]:
    entries: list[tuple[str, PlannedEntry]] = list(report.variables.items())
    for signature in report.signatures.values():
        entries.extend(signature.inputs.items())
        entries.extend(signature.outputs.items())
        entries.extend(signature.tensors.items())
    return entries


def layouts(report: Report, pattern: str | None = None, everything: bool = False) -> list[Line]:
    """The layouts of inputs, outputs and weights; with a pattern or `everything`, of tensors too.

    Without a pattern, the costs follow. If a pattern selects one tensor, its blocks are drawn.
    """
    mesh = Mesh(report.mesh)
    selected = report if pattern is None else select(report, pattern)
    fold = not everything
    tables = {}
    for name, signature in selected.signatures.items():
        tables[name] = _layout_table("input", signature.inputs, fold)
        tables[name] += _layout_table("output", signature.outputs, fold)
        if everything or pattern is not None:
            tables[name] += _layout_table("tensor", signature.tensors, fold)
    lines = [Line(f"Mesh {mesh}: {counted(mesh.devices, 'device')}", "bold"), Line()]
    lines += per_signature(tables)
    if selected.variables:
        weights = {
            name: selected.variables[name] for name in sorted(selected.variables, key=natural_key)
        }
        lines += [*_layout_table("weight", weights, fold), Line()]

    if pattern is None:
        lines += summary(report)
        if not everything:
            lines.append(Line(_LAYOUTS_HINT, "dim"))
        return lines
    if entry := _only_entry(selected):
        return lines + draw_blocks(entry, mesh, everything)
    return _without_last_blank(lines)


def _layout_table(kind: str, entries: Mapping[str, PlannedEntry], fold: bool) -> list[Line]:
    if not entries:
        return []
    rows = {name: entry.cells() for name, entry in entries.items()}
    return named_table([kind, "global", "layout", "first block", "from"], rows, fold)


def _only_entry(report: Report) -> PlannedEntry | None:
    """A report's only entry, if it has just one. Equal entries of several signatures are one."""
    entries = _all_entries(report)
    distinct = {
        (name, shape_text(entry.sample_shape), entry.layout_text()) for name, entry in entries
    }
    return entries[0][1] if len(distinct) == 1 else None


def summary(report: Report) -> list[Line]:
    """What each signature costs on its fullest device, after its stages if it has any."""
    by_name = sorted(report.signatures.items())
    weights = max(report.device_weight_bytes)
    rows = [
        wording.cost_row(name, weights, figures(signature), signature.guessed)
        for name, signature in by_name
    ]
    return [
        *per_signature({name: _stage_table(signature) for name, signature in by_name}),
        *table(wording.COST_HEAD, rows, right_aligned=range(1, 6)),
        *wording.cost_notes(report.signatures.values()),
        *map(Line, wording.exactness_notes(report.signatures.values())),
        *map(Line, wording.compilation_notes(report.signatures)),
    ]


def _guess_mark(signature: Signature, cost: Cost) -> str:
    """The mark that goes before a signature's figures for a cost, if they depend on a guess."""
    return guess_mark(cost in signature.guessed)


def _stage_table(signature: Signature) -> list[Line]:
    staging = signature.staging
    if not staging or len(staging.stages) == 1:
        return []
    memory_mark = _guess_mark(signature, Cost.MEMORY)
    work_mark = _guess_mark(signature, Cost.WORK)
    sends: dict[int, list[str]] = defaultdict(list)
    for crossing in crossings(signature):
        amount = guess_mark(crossing.guessed) + size_text(crossing.tensors.total())
        sends[crossing.source].append(f"{amount} to {crossing.target}")
    head = ["stage", "weights", "activations", "work", "busy", "sends", "layers"]
    rows = [
        [
            str(index),
            size_text(stage.weight_bytes),
            memory_mark + size_text(stage.activation_bytes),
            work_mark + flops_text(stage.flops),
            f"{stage.busy_share:.0%}",
            listed(sends[index], 3),
            wording.layer_range(stage.layers),
        ]
        for index, stage in enumerate(staging.stages)
    ]
    return [*table(head, rows, right_aligned=range(1, 5)), Line(wording.idle_note(staging))]


def device_costs(report: Report) -> list[Line]:
    """Each device's memory, work and traffic. Devices with equal figures share a row."""
    tables = {
        name: _device_table(signature, report.device_weight_bytes)
        for name, signature in report.signatures.items()
    }
    return _without_last_blank(per_signature(tables))


def _device_table(signature: Signature, device_weight_bytes: list[int]) -> list[Line]:
    per_device = zip(
        device_weight_bytes,
        signature.device_activation_bytes,
        signature.device_flops,
        signature.device_sent_bytes,
        strict=True,
    )
    devices_by_costs: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for device, costs in enumerate(per_device):
        devices_by_costs[costs].append(device)
    memory_mark = _guess_mark(signature, Cost.MEMORY)
    work_mark = _guess_mark(signature, Cost.WORK)
    traffic_mark = _guess_mark(signature, Cost.TRAFFIC)
    head = ["devices", "weights", "peak activations", "peak memory", "work", "sent"]
    rows = [
        [
            listed(spans(devices), 6),
            size_text(weights),
            memory_mark + size_text(activations),
            memory_mark + size_text(weights + activations),
            work_mark + flops_text(work),
            traffic_mark + size_text(sent),
        ]
        for (weights, activations, work, sent), devices in devices_by_costs.items()
    ]
    largest = listed(
        f"{live.tensor} ({memory_mark}{size_text(live.bytes)})"
        for live in signature.largest_at_peak[:3]
    )
    return [
        *table(head, rows, right_aligned=range(1, 6)),
        Line(f"Largest at the peak: {largest}"),
        *_stage_table(signature),
        *wording.cost_notes([signature]),
    ]


def largest_first(transfers: Iterable[Transfer]) -> list[Transfer]:
    return sorted(transfers, key=lambda transfer: -transfer.bytes)


def collectives(report: Report, everything: bool = False) -> list[Line]:
    """Each signature's transfers. Those of repeated layers share a row, unless `everything`."""
    tables = {
        name: _transfer_table(signature, everything)
        for name, signature in report.signatures.items()
    }
    return _without_last_blank(per_signature(tables))


class _TransferCells(NamedTuple):
    """The texts in which the transfers of repeated layers must agree to share a row."""

    bytes: str
    kind: str
    axes: str
    spec_lines: str
    op: str
    layouts: tuple[str, str]


def _transfer_cells(transfer: Transfer) -> _TransferCells:
    return _TransferCells(
        bytes=transfer.bytes_text(),
        kind=transfer.kind,
        axes=", ".join(transfer.axes),
        spec_lines=", ".join(str(cause.spec_line) for cause in transfer.causes if cause.spec_line),
        op=transfer.cause_op,
        layouts=transfer.layout_texts(),
    )


def _transfer_table(signature: Signature, everything: bool) -> list[Line]:
    transfers = largest_first(signature.collectives)
    if not transfers:
        return [Line("Nothing moves between devices."), *wording.cost_notes([signature])]
    groups = [[transfer] for transfer in transfers] if everything else _group_repeats(transfers)
    head = ["bytes each", "count", "kind", "axes", "spec lines", "op", "layer"]
    rows: list[Sequence[str] | Line] = []
    for group in groups:
        cells = _transfer_cells(group[0])
        count = str(len(group))
        layers = fold_group([transfer.layer for transfer in group])
        rows.append(
            [cells.bytes, count, cells.kind, cells.axes, cells.spec_lines, cells.op, layers]
        )
        rows.append(Line(" " * 12 + _transfer_detail(group[0], with_node=everything), "dim"))
    return [
        *table(head, rows, right_aligned=(0, 1)),
        Line(_traffic_total(signature, transfers)),
        *wording.cost_notes([signature]),
        *map(Line, wording.exactness_notes([signature])),
    ]


def _group_repeats(transfers: Sequence[Transfer]) -> list[list[Transfer]]:
    # One node may have several transfers. A number keeps them apart, and grouping ignores it.
    by_key = {f"{transfer.node}/{index}": transfer for index, transfer in enumerate(transfers)}
    groups = group_repeats(by_key, lambda key: _transfer_cells(by_key[key]))
    return [[by_key[key] for key in group] for group in groups]


def _transfer_detail(transfer: Transfer, with_node: bool) -> str:
    """The second line of a row: the tensor's shape, its layouts and how often it moves."""
    before, after = transfer.layout_texts()
    text = f"{shape_text(transfer.shape)}: {before}"
    if transfer.weight:
        text = f"weight {text}"
    if after != before:
        text += f" -> {after}"
    if transfer.repeats > 1:
        iterations = guess_mark(transfer.repeats_guessed) + counted(transfer.repeats, "iteration")
        text += f", in {iterations} of a loop"
    if with_node:
        text += f" for {transfer.cause_node}"
    return text


def _traffic_total(signature: Signature, transfers: Sequence[Transfer]) -> str:
    """The bytes of one call, in all and by kind of collective."""
    bytes_by_kind: Counter[str] = Counter()
    for transfer in transfers:
        bytes_by_kind[transfer.kind] += transfer.bytes
    guessed_kinds = {transfer.kind for transfer in transfers if transfer.guessed}
    by_kind = ", ".join(
        f"{kind} {guess_mark(kind in guessed_kinds)}{size_text(amount)}"
        for kind, amount in bytes_by_kind.most_common()
    )
    total = _guess_mark(signature, Cost.TRAFFIC) + size_text(signature.communication_bytes)
    return f"In all {total} in one call: {by_kind}."
