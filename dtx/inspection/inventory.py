"""`dtx inspect shapes`, `names` and `ops`: what a model contains, whatever the mesh."""

from collections import Counter
from collections.abc import Iterable, Mapping

from dtx.analysis.analysis import Analysis
from dtx.ir import DType, Function, Model, Value, Weight, dims
from dtx.ir import Table as LookupTable
from dtx.report.names import natural_key
from dtx.report.render.tables import named_table, no_match, per_signature
from dtx.rules import Trait, has, supported_ops
from dtx.spec.globs import matches
from dtx.text import Json, Line, Table, TextElement, counted, shape_text

_SHAPE_ONLY = "its rule is shape only"


def inventory(
    model: Model, folded: Mapping[Function, list[Value]], pattern: str | None = None
) -> Json:
    """Every input, output, weight and tensor, or those that `pattern` matches, as JSON.

    `folded` are the tensors that are no longer in each graph, but that a spec may still name.
    """
    all_names: list[str] = []

    def section(entries: Iterable[tuple[str, Json]]) -> Json:
        by_name = dict(entries)
        all_names.extend(by_name)
        return {
            name: entry
            for name, entry in by_name.items()
            if pattern is None or matches(entry.get("names", [name]), pattern)
        }

    def signature(function: Function) -> Json:
        graph = function.graph
        results = [value for node in graph.walk() for value in node.outputs]
        results += folded.get(function, [])
        tensors = [value for value in results if value.dtype != DType.resource]
        return {
            "inputs": section((key, _entry(value)) for key, value in function.inputs.items()),
            "outputs": section(zip(function.output_keys, map(_entry, graph.results), strict=True)),
            "tensors": section((value.name, _tensor_entry(value)) for value in tensors),
        }

    weights = sorted(model.variables, key=lambda weight: natural_key(weight.name))
    variables = section((weight.name, _variable_entry(weight)) for weight in weights)
    signatures = {function.name: signature(function) for function in model.functions}
    has_entries = bool(variables) or any(any(each.values()) for each in signatures.values())
    if pattern is not None and not has_entries:
        raise no_match(pattern, all_names)
    return {"variables": variables, "signatures": signatures}


def _entry(value: Value) -> Json:
    """A dynamic size is null in `shape`, and in `sizes` a formula such as tokens[0]*tokens[1]."""
    is_variable = value.dtype == DType.resource and value.content_dtype is not None
    dtype = str(value.content_dtype if is_variable else value.dtype)
    if value.shape is None:
        return {"dtype": dtype, "shape": None, "sizes": None}
    sizes = [size if isinstance(size, int) else str(size) for size in value.shape]
    return {"dtype": dtype, "shape": dims.static(value.shape), "sizes": sizes}


def _variable_entry(weight: Weight) -> Json:
    entry = _entry(weight.handle)
    if isinstance(weight, LookupTable):
        size = None if weight.is_guess else weight.entries
        dtype = f"table {weight.key_dtype}->{weight.dtype}"
        entry = {"dtype": dtype, "shape": [size], "sizes": [size]}
    return entry | {"names": list(weight.names)}


def _tensor_entry(value: Value) -> Json:
    return _entry(value) | {"op": value.producer.op if value.producer else ""}


def shape_lines(found: Json, fold: bool, constants: bool) -> list[TextElement]:
    """An inventory as tables. `fold` merges repeated layers, and `constants` includes those."""

    def rows(kind: str, entries: Json) -> list[TextElement]:
        cells = {
            name: (entry.get("op", ""), f"{entry['dtype']}{shape_text(entry['sizes'])}")
            for name, entry in entries.items()
            if constants or entry.get("op") != "Const"
        }
        return [named_table([kind, "op", "global shape"], cells, fold)] if cells else []

    tables: dict[str, list[TextElement]] = {}
    for signature, sections in found["signatures"].items():
        tables[signature] = []
        for section, entries in sections.items():
            tables[signature] += rows(section.removesuffix("s"), entries)
    return [*per_signature(tables), *rows("weight", found["variables"])]


def name_lines(found: Json) -> list[TextElement]:
    """An inventory's full names, one to a line, under the section of a spec that takes them."""
    sections: dict[str, Json] = {
        "inputs": {},
        "variables": found["variables"],
        "outputs": {},
        "tensors": {},
    }
    for signature in found["signatures"].values():
        for section, entries in signature.items():
            sections[section] |= entries

    lines: list[TextElement] = []
    for section, entries in sections.items():
        if entries:
            lines.append(Line(f"{section}:", "bold"))
        for name, entry in entries.items():
            text = f"  {name}  {entry['dtype']}{shape_text(entry['shape'])}"
            if aliases := entry.get("names", ())[1:]:
                text += f"  also {', '.join(aliases)}"
            lines.append(Line(text))
    return lines


def op_types(analysis: Analysis | None, shape_only: bool) -> list[str]:
    """Without a model, the op types that have a rule. With one, its op types that have none.

    With `shape_only`, it lists instead those whose rule gives only a shape, and splits nothing.
    """
    if analysis is None:
        return [op for op in supported_ops() if has(op, Trait.SHAPE_ONLY) or not shape_only]
    unsharded = _unsharded(analysis)
    if shape_only:
        return sorted(op for op, reason in unsharded if reason == _SHAPE_ONLY)
    return sorted({op for op, _ in unsharded} - set(supported_ops()))


def marked(ops: list[str]) -> list[str]:
    """The op types, with a note on those whose rule is shape only."""
    return [f"{op}  (shape only)" if has(op, Trait.SHAPE_ONLY) else op for op in ops]


def _unsharded(analysis: Analysis) -> Counter[tuple[str, str]]:
    """The number of nodes that can never be split, by op type and reason."""
    counts: Counter[tuple[str, str]] = Counter()
    for node in analysis.model.nodes:
        if node in analysis.fallbacks:
            counts[node.op, analysis.fallbacks[node]] += 1
        # Constants and arithmetic on shapes are folded, so they need no splitting.
        elif has(node, Trait.SHAPE_ONLY) and not all(value.is_known for value in node.outputs):
            counts[node.op, _SHAPE_ONLY] += 1
    return counts


def op_lines(analysis: Analysis) -> list[TextElement]:
    """A summary of a model's op types, and a table of those that run replicated."""
    types = counted(len({node.op for node in analysis.model.nodes}), "op type")
    without_rule = len(op_types(analysis, shape_only=False)) or "none"
    lines: list[TextElement] = [
        Line(f"The model has {types}; {without_rule} without a sharding rule.")
    ]
    if unsharded := _unsharded(analysis):
        rows = [[op, str(count), reason] for (op, reason), count in sorted(unsharded.items())]
        lines.append(Line("These run replicated, on gathered operands:"))
        lines.append(Table(["op", "nodes", "because"], rows, (1,)))
    return lines
