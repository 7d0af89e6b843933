"""The starter spec that `dtx init` prints."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from dtx.analysis.analysis import Analysis
from dtx.ir import Value
from dtx.planning.guesses import Cost
from dtx.planning.plan import make_plan
from dtx.report.building import build_report
from dtx.report.document import Report
from dtx.report.names import natural
from dtx.report.wording import basis
from dtx.sharding import DimLayout, Layout, Mesh
from dtx.spec import Pin, Spec, match, parse_spec
from dtx.spec.globs import shorten
from dtx.spec.writing import amount_line, key_text, mesh_line, sizes_line, stages_line
from dtx.starter.choosing import is_matrix, split_matrices, split_tables
from dtx.text import printable, rough, shape_text, size

_WEIGHT_AXES = ("model", "tensor", "tp", "mp")
_HEADROOM = 1.1


def starter_spec(analysis: Analysis, given: Spec, model: str) -> str:
    """`given` holds the mesh and the sizes to price; `model` is the model's path as a shell takes it."""
    layouts = "\n".join(_Starter(analysis, given).lines())
    report = build_report(make_plan(analysis, parse_spec(layouts, "the starter spec")))
    head = [
        "# A starter spec, valid as it stands. Save it as spec.yaml and edit it. A layout has one entry for each",
        "# dimension: a mesh axis, or null for whole. dtx infers every layout that is not given here.",
        "#",
        *(
            f"#   dtx {command.format(printable(model))}"
            for command in (
                "inspect layouts {} --spec spec.yaml       # what was inferred",
                "inspect collectives {} --spec spec.yaml   # what moves, and why",
                "check {} --spec spec.yaml --baseline plan.json --update   # record it, to guard it in CI",
                "expand {} --spec spec.yaml                # write the sharded model",
            )
        ),
    ]
    return "\n".join([*head, "", layouts, "", *_limits(report)])


def _type(value: Value) -> str:
    return f"{value.held or value.dtype}{shape_text(value.static_shape)}"


def _aligned(entries: Sequence[tuple[str, str]]) -> Iterator[str]:
    width = min(max((len(entry) for entry, _ in entries), default=0), 64)
    return (f"  {entry:{width}}  # {comment}" for entry, comment in entries)


class _Starter:
    def __init__(self, analysis: Analysis, given: Spec) -> None:
        assert given.mesh is not None
        self._analysis, self._given, self._mesh = analysis, given, given.mesh
        axes = [axis for axis in self._mesh if axis not in given.placing_axes]
        named = [axis for axis in axes if axis.lower() in _WEIGHT_AXES]
        self._weight_axis = next(iter(named), axes[-1] if len(axes) > 1 else None)
        self._batch_axis = next((axis for axis in axes if axis != self._weight_axis), None)
        self._ways = self._mesh[self._batch_axis] if self._batch_axis else 1

    def lines(self) -> Iterator[str]:
        yield mesh_line(self._mesh)
        yield from [stages_line(self._given.stages)] if self._given.stages else []
        for section, entries in (("shapes", self._given.shapes), ("samples", self._given.samples)):
            if entries:
                yield from ("", f"{section}:", *(f"  {sizes_line(e)}" for e in entries))
        if assumed := [f"  {amount_line(entry.key, entry.value)}" for entry in self._given.assume]:
            yield from (
                "",
                "# As in one real call. They count for costs, and never change a result.",
                "assume:",
                *assumed,
            )
        yield from ("", "inputs:", *_aligned(list(self._inputs())))
        yield from ("", *self._variables())
        functions = self._analysis.model.functions
        outputs = {
            key: v
            for each in functions
            for key, v in zip(each.output_keys, each.graph.results, strict=True)
        }
        yield from (
            "",
            "outputs:",
            *_aligned([(f"# {key_text(key)}: replicated", _type(v)) for key, v in outputs.items()]),
        )

    def _inputs(self) -> Iterator[tuple[str, str]]:
        model = self._analysis.model
        types = {
            key: _type(value) for each in model.functions for key, value in each.inputs.items()
        }
        return self._entries(
            self._input_layouts(), {keys[0]: keys for keys in model.input_names.values()}, types
        )

    def _input_layouts(self) -> dict[str, Layout]:
        functions, values = self._analysis.model.functions, defaultdict(list)
        for key, value in (item for each in functions for item in each.inputs.items()):
            values[key].append(value)
        parts = {value for each in functions for value in each.composite_inputs}

        def has_batch(value: Value) -> bool:
            is_short = value.rank and isinstance(value.dims[0], int) and value.dims[0] < self._ways
            return bool(self._batch_axis and value.rank and not is_short and value not in parts)

        batch = Layout((DimLayout((self._batch_axis or "",)),), rest=1)
        return {
            key: batch if all(map(has_batch, alike)) else Layout(rest=0)
            for key, alike in values.items()
        }

    def _variables(self) -> Iterator[str]:
        axis, weights = (
            self._weight_axis,
            sorted(self._analysis.model.weights, key=lambda each: natural(each.name)),
        )
        unstaged = replace(
            self._given, mesh=Mesh({self._batch_axis or "whole": self._ways}), stages=None
        )
        if axis:
            chosen = split_matrices(self._analysis, unstaged, axis, self._mesh[axis])
        else:
            inputs = [Pin(key, layout, 0) for key, layout in self._input_layouts().items()]
            chosen = split_tables(self._analysis, unstaged, inputs)
        split = {each.name: chosen[each] for each in weights if each in chosen}
        whole = {
            w.name: Layout((DimLayout(),) * w.handle.rank)
            for w in weights
            if is_matrix(w) and w not in chosen
        }
        names, types = (
            {each.name: each.names for each in weights},
            {each.name: _type(each.handle) for each in weights},
        )
        if split and not axis:
            yield "# Tables that are large, or cheaper to update so, are split by what their lookups cost."
        elif split:
            yield f"# Tensor parallelism over {axis}, by the traffic that it costs. Biases and scales follow."
        elif not axis:
            yield "# The weights stay whole. For tensor parallelism, run dtx init with an axis called model."
        else:
            yield f"# No op can use a weight that is split. dtx plan can find a use for {axis}."
        others = [(f"# {entry}", comment) for entry, comment in self._entries(whole, names, types)]
        yield from ("variables:", *_aligned([*self._entries(split, names, types), *others]))

    def _entries(
        self,
        layouts: Mapping[str, Layout],
        names: Mapping[str, Sequence[str]],
        types: Mapping[str, str],
    ) -> Iterator[tuple[str, str]]:
        """Repeated layers share a line. Its comment says what it stands for."""
        pins = [Pin(key, layout, 0) for key, layout in shorten(layouts, names).items()]
        matched = defaultdict(list)
        for name, pin in match(pins, names, "name", self._given, []).items():
            matched[pin.key].append(types[name])
        for pin in (pin for pin in pins if matched[pin.key]):
            first, *others = matched[pin.key]
            more = (
                f" x{len(others) + 1}"
                if {*others} == {first}
                else f" and {len(others)} more"
                if others
                else ""
            )
            yield (
                f"{key_text(pin.key)}: {pin.layout if pin.layout.dims else 'replicated'}",
                first + more,
            )


def _limits(report: Report) -> Iterator[str]:
    plans = list(report.signatures.values())
    marks = {cost: rough(any(cost in plan.guessed for plan in plans)) for cost in Cost}
    sizes = {
        "max_communication": (max(plan.communication_bytes for plan in plans), marks[Cost.TRAFFIC]),
        "max_device_weights": (max(report.device_weight_bytes), ""),
        "max_device_memory": (max(plan.peak_device_bytes for plan in plans), marks[Cost.MEMORY]),
    }
    count = max(plan.collective_count for plan in plans)
    fallbacks, guesses = (
        max(len(getattr(plan, key)) for plan in plans) for key in ("fallbacks", "guesses")
    )
    entries = [
        (f"# {name}: {_with_headroom(now)}", f"now {mark}{size(now)}")
        for name, (now, mark) in sizes.items()
    ]
    entries.append((f"# max_collectives: {count}", f"now {marks[Cost.COLLECTIVES]}{count}"))
    entries.append(
        ("# max_replicated_variable: 16MiB", "the largest weight that every device may hold whole")
    )
    entries.append(
        (
            f"# allow_fallbacks: {json.dumps(bool(fallbacks))}",
            f"ops that run whole: now {fallbacks}",
        )
    )
    entries.append(
        (
            f"# allow_guesses: {json.dumps(bool(guesses))}",
            f"sizes and counts not stated: now {guesses}",
        )
    )
    yield "# Uncomment the limits that dtx check should enforce."
    yield from (f"# {printable(line.text)}" for line in basis(plans))
    yield from ("limits:", *_aligned(entries))


def _with_headroom(amount: int) -> str:
    unit, scale = ("MiB", 2**20) if amount >= 8 * 2**20 else ("KiB", 2**10)
    return f"{math.ceil(amount * _HEADROOM / scale)}{unit}"
