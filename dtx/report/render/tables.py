"""Renders a report as tables for the terminal: layouts, costs and collectives."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from dtx.errors import InputError, nearest
from dtx.planning.cost.kinds import Cost
from dtx.report import wording
from dtx.report.baseline import figures
from dtx.report.crossings import Crossing, crossings
from dtx.report.devices import largest_at_peak_on
from dtx.report.document import PlannedEntry, Report, Signature, Transfer, Variable
from dtx.report.names import fold_group, group_repeats, natural_key
from dtx.report.render.blocks import draw_blocks
from dtx.report.render.tiles import tile_table
from dtx.sharding import Mesh
from dtx.spec.globs import matches
from dtx.text import (
    Line,
    Table,
    TextElement,
    counted,
    flops_text,
    guess_mark,
    listed,
    merge_alike,
    shape_text,
    size_text,
    spans,
)

Entry = TypeVar("Entry", bound=PlannedEntry)
Rows = Mapping[str, tuple[str, ...]]  # The cells that follow each name.

_LONG_NAME = 40
_LAYOUTS_HINT = (
    "--match GLOB picks among all tensors, and draws a single one's blocks. "
    "--all lists them unfolded."
)


def named_table(head: Sequence[str], rows: Rows, fold: bool) -> Table:
    """A table whose first column holds names.

    With `fold`, repeated layers share a row, and weights with long names are listed under a
    heading for their scope.
    """
    if not fold:
        return Table(head, [[name, *cells] for name, cells in rows.items()])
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
    return Table(head, body)


def per_signature(tables: Mapping[str, list[TextElement]]) -> Iterator[TextElement]:
    """Each signature's table, between a heading and a blank line. Equal tables are shown once."""
    for names, elements in merge_alike(tables).items():
        if elements:
            yield Line(f"Signature {names}", "bold underline")
            yield from elements
            yield Line()


def _without_last_blank(lines: Iterable[TextElement]) -> list[TextElement]:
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


def layouts(
    report: Report, pattern: str | None = None, everything: bool = False
) -> list[TextElement]:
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
    lines: list[TextElement] = [Line(f"Mesh {mesh}: {counted(mesh.devices, 'device')}", "bold")]
    lines += [*map(Line, wording.default_split_notes(report)), Line()]
    lines += per_signature(tables)
    if selected.variables:
        weights = {
            name: selected.variables[name] for name in sorted(selected.variables, key=natural_key)
        }
        lines += [*_layout_table("weight", weights, fold), Line()]

    if pattern is None:
        notes = wording.cost_notes(report.signatures.values())
        lines += [Line(wording.memory_note(report)), *cost_summary(report), *notes]
        if not everything:
            lines.append(Line(_LAYOUTS_HINT, "dim"))
        return lines
    if entry := _only_entry(selected):
        return lines + draw_blocks(entry, mesh, everything)
    return _without_last_blank(lines)


def _layout_table(kind: str, entries: Mapping[str, PlannedEntry], fold: bool) -> list[TextElement]:
    if not entries:
        return []
    rows = {name: entry.cells() for name, entry in entries.items()}
    return [named_table([kind, "global", "layout", "per device", "from"], rows, fold)]


def _only_entry(report: Report) -> PlannedEntry | None:
    """A report's only entry, if it has just one. Equal entries of several signatures are one."""
    entries = _all_entries(report)
    distinct = {
        (name, shape_text(entry.sample_shape), entry.layout_text()) for name, entry in entries
    }
    return entries[0][1] if len(distinct) == 1 else None


def cost_summary(report: Report) -> list[TextElement]:
    """What each signature costs, with its stages and its tiles if it has any."""
    signatures = dict(sorted(report.signatures.items()))
    costs = {name: (figures(each), each.guessed) for name, each in signatures.items()}
    elements: list[TextElement] = [wording.cost_table(costs)]
    elements += map(Line, wording.time_notes(signatures))
    details = merge_alike(
        {name: [*_stage_table(each), *tile_table(each)] for name, each in signatures.items()}
    )
    for names, of_signatures in details.items():
        if of_signatures:
            title = f"Signature {names}" if len(details) > 1 else ""
            elements += [Line(title, "bold underline"), *of_signatures]
    elements += map(Line, wording.exactness_notes(signatures.values()))
    elements += map(Line, wording.compilation_notes(signatures))
    return elements


def _guess_mark(signature: Signature, cost: Cost) -> str:
    """The mark that goes before a signature's figures for a cost, if they depend on a guess."""
    return guess_mark(cost in signature.guessed)


def _stage_table(signature: Signature, in_detail: bool = False) -> list[TextElement]:
    """`in_detail`, it names each stage's layers, and the stages that it sends to."""
    staging = signature.staging
    if not staging or len(staging.stages) == 1:
        return []
    memory_mark = _guess_mark(signature, Cost.MEMORY)
    work_mark = _guess_mark(signature, Cost.WORK)
    crossings_from: dict[int, list[Crossing]] = defaultdict(list)
    for crossing in crossings(signature):
        crossings_from[crossing.source].append(crossing)
    head = ["stage", "weights", "activations", "work", "busy", "sends", "layers"]
    rows = []
    for index, stage in enumerate(staging.stages):
        outgoing = crossings_from[index]
        if in_detail:
            sends = listed(f"{_sent_text([each])} to {each.target}" for each in outgoing)
            layers = wording.layer_range(stage.layers)
        else:
            sends = _sent_text(outgoing)
            layers = str(len(stage.layers))
        costs = [
            size_text(stage.weight_bytes),
            memory_mark + size_text(stage.activation_bytes),
            work_mark + flops_text(stage.flops),
            f"{wording.time_mark(signature)}{stage.busy_share:.0%}",
        ]
        rows.append([str(index), *costs, sends, layers])
    right_aligned = range(1, head.index("sends") if in_detail else len(head))
    return [Table(head, rows, right_aligned), Line(wording.idle_note(signature))]


def _sent_text(outgoing: Sequence[Crossing]) -> str:
    is_guessed = any(crossing.guessed for crossing in outgoing)
    return guess_mark(is_guessed) + size_text(sum(each.tensors.total() for each in outgoing))


def device_costs(report: Report) -> list[TextElement]:
    """Each device's memory, work and traffic, and then what fills the fullest device."""
    tables: dict[str, list[TextElement]] = {}
    for name, signature in report.signatures.items():
        tables[name] = [
            _device_table(report, signature),
            Line(wording.fullest_device_note(report, signature)),
            *_largest_at_peak(signature),
            *map(Line, wording.overhead_notes(signature)),
            *map(Line, wording.time_notes({name: signature})),
            *_stage_table(signature, in_detail=True),
            *tile_table(signature, in_detail=True),
            *wording.cost_notes([signature]),
        ]
    return _without_last_blank(per_signature(tables))


def _device_table(report: Report, signature: Signature) -> Table:
    """Devices with equal figures share a row. The last row sums up all devices."""
    columns = (
        report.device_weight_bytes,
        signature.device_activation_bytes,
        signature.device_flops,
        signature.device_sent_bytes,
    )
    devices_by_costs: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for device, costs in enumerate(zip(*columns, strict=True)):
        devices_by_costs[costs].append(device)
    memory_mark = _guess_mark(signature, Cost.MEMORY)

    def row(title: str, weights: int, activations: int, work: int, sent: int) -> list[str]:
        return [
            title,
            size_text(weights),
            memory_mark + size_text(activations),
            memory_mark + size_text(weights + activations),
            _guess_mark(signature, Cost.WORK) + flops_text(work),
            _guess_mark(signature, Cost.TRAFFIC) + size_text(sent),
        ]

    rows = [row(listed(spans(devices), 6), *costs) for costs, devices in devices_by_costs.items()]
    if len(report.device_weight_bytes) > 1:
        rows.append(row("together", *map(sum, columns)))
    head = ["device", "weights", "activations", "total", "work", "sent"]
    return Table(head, rows, right_aligned=range(1, len(head)))


def _largest_at_peak(signature: Signature) -> list[Line]:
    mark = _guess_mark(signature, Cost.MEMORY)
    largest = listed(
        f"{live.tensor} ({mark}{size_text(live.bytes)})" for live in signature.largest_at_peak[:3]
    )
    text = f"Largest at the peak of device {largest_at_peak_on(signature)}: {largest}"
    return [Line(text)] if largest else []


def largest_first(transfers: Iterable[Transfer]) -> list[Transfer]:
    return sorted(transfers, key=lambda transfer: -transfer.bytes)


def collectives(report: Report, everything: bool = False) -> list[TextElement]:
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


def _transfer_table(signature: Signature, everything: bool) -> list[TextElement]:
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
        Table(head, rows, right_aligned=(0, 1)),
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
