"""What a model holds, before any mesh: its shapes, its names, and its ops that have no rule."""

from collections import Counter
from collections.abc import Iterable, Mapping

from dtx.analysis.analysis import Analysis
from dtx.ir import DType, Function, Model, Value
from dtx.report.names import matches, natural
from dtx.report.render.tables import named_table, no_match, per_signature
from dtx.rules import Trait, has, supported_ops
from dtx.text import Json, Line, counted, shape_text, table

_SHAPE_ONLY = "its rule is shape only"


def _entry(value: Value) -> Json:
    """A dynamic size is null in `shape`, and in `sizes` a formula such as tokens[0]*tokens[1]."""
    known = value.shape is not None
    return {
        "dtype": str(value.held if value.dtype == DType.resource and value.held else value.dtype),
        "shape": [size if isinstance(size, int) else None for size in value.dims]
        if known
        else None,
        "sizes": [size if isinstance(size, int) else str(size) for size in value.dims]
        if known
        else None,
    }


def inventory(
    model: Model, folded: Mapping[Function, list[Value]], pattern: str | None = None
) -> Json:
    """Every input, output, weight and tensor, or those that `pattern` matches."""
    seen: list[str] = []

    def section(entries: Iterable[tuple[str, Json]]) -> Json:
        every = dict(entries)
        seen.extend(every)
        return {
            k: e
            for k, e in every.items()
            if pattern is None or matches(e.get("names", [k]), pattern)
        }

    def signature(function: Function) -> Json:
        graph = function.graph
        made = [value for node in graph.walk() for value in node.outputs] + folded.get(function, [])
        return {
            "inputs": section((key, _entry(value)) for key, value in function.inputs.items()),
            "outputs": section(zip(function.output_keys, map(_entry, graph.results), strict=True)),
            "tensors": section(
                (value.name, _entry(value) | {"op": value.producer.op if value.producer else ""})
                for value in made
                if value.dtype != DType.resource
            ),
        }

    weights = sorted(model.weights, key=lambda weight: natural(weight.name))
    variables = section(
        (each.name, _entry(each.handle) | {"names": list(each.names)}) for each in weights
    )
    signatures = {function.name: signature(function) for function in model.functions}
    if (
        pattern is not None
        and not variables
        and not any(any(each.values()) for each in signatures.values())
    ):
        raise no_match(pattern, seen)
    return {"variables": variables, "signatures": signatures}


def _type(entry: Json) -> str:
    return f"{entry['dtype']}{shape_text(entry['sizes'])}"


def shape_lines(found: Json, fold: bool, constants: bool) -> list[Line]:
    def rows(kind: str, entries: Json) -> list[Line]:
        cells = {name: (entry.get("op", ""), _type(entry)) for name, entry in entries.items()}
        cells = {name: row for name, row in cells.items() if constants or row[0] != "Const"}
        return (
            named_table([kind, "op" * (kind == "tensor"), "global shape"], cells, fold)
            if cells
            else []
        )

    tables = {
        name: [line for key, entries in sections.items() for line in rows(key[:-1], entries)]
        for name, sections in found["signatures"].items()
    }
    return [*per_signature(tables), *rows("weight", found["variables"])]


def name_lines(found: Json) -> list[Line]:
    """Whole names, one to a line, under the section of a spec in which they may stand."""
    sections: dict[str, Json] = {
        "inputs": {},
        "variables": found["variables"],
        "outputs": {},
        "tensors": {},
    }
    for signature in found["signatures"].values():
        for key, entries in signature.items():
            sections[key] |= entries
    lines = []
    for key, entries in sections.items():
        lines += [Line(f"{key}:", "bold")] if entries else []
        for name, entry in entries.items():
            aliases = ", ".join(entry.get("names", ())[1:])
            lines.append(
                Line(
                    f"  {name}  {entry['dtype']}{shape_text(entry['shape'])}{aliases and f'  also {aliases}'}"
                )
            )
    return lines


def op_types(analysis: Analysis | None, shape_only: bool) -> list[str]:
    """All that have a rule, or those of a model that have none; with `shape_only`, those whose rule splits nothing."""
    if analysis is None:
        return [op for op in supported_ops() if has(op, Trait.SHAPE_ONLY) or not shape_only]
    wanted = {op for op, reason in _unsharded(analysis) if reason == _SHAPE_ONLY or not shape_only}
    return sorted(wanted if shape_only else wanted - {*supported_ops()})


def marked(ops: list[str]) -> list[str]:
    return [f"{op}  (shape only)" if has(op, Trait.SHAPE_ONLY) else op for op in ops]


def _unsharded(analysis: Analysis) -> Counter[tuple[str, str]]:
    """Op types, each with a reason. Constants and arithmetic on shapes are folded, so they need no rule."""
    return Counter(
        (node.op, analysis.fallbacks.get(node, _SHAPE_ONLY))
        for function in analysis.model.functions
        for node in function.graph.walk()
        if node in analysis.fallbacks
        or (has(node, Trait.SHAPE_ONLY) and not all(v.is_known for v in node.outputs))
    )


def op_lines(analysis: Analysis) -> list[Line]:
    types = {node.op for function in analysis.model.functions for node in function.graph.walk()}
    missing = len(op_types(analysis, shape_only=False))
    lines = [
        Line(
            f"The model has {counted(len(types), 'op type')}; {missing or 'none'} without a sharding rule."
        )
    ]
    if whole := _unsharded(analysis):
        rows = ([op, str(count), reason] for (op, reason), count in sorted(whole.items()))
        lines += [
            Line("These run whole, on gathered operands:"),
            *table(["op", "nodes", "because"], rows, (1,)),
        ]
    return lines
