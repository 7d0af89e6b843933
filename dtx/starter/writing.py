"""The starter spec that `dtx init` prints."""

import fnmatch
import glob
import json
import math
from collections.abc import Iterator, Sequence

from dtx.analysis.analysis import Analysis, raise_faults
from dtx.ir import Value, Weight
from dtx.planning.plan import make_plan
from dtx.planning.setting import NO_MESH
from dtx.report.building import build_report
from dtx.report.document import Report
from dtx.report.names import natural, repeats
from dtx.report.wording import assumptions
from dtx.sharding import Layout, Split
from dtx.spec import Spec, parse_spec
from dtx.spec.globs import NUMBER
from dtx.spec.writing import key_text, mesh_line, sizes_line
from dtx.starter.roles import Role, find_roles
from dtx.text import printable, shape_text, size

_WEIGHT_AXES = ("model", "tensor", "tp", "mp")
_HEADROOM = 1.1
_ROLE_NOTES = {"columns": "by columns", "rows": "by rows, then one all-reduce", "table": "a table, by its entries"}


def starter_spec(analysis: Analysis, given: Spec, model: str) -> str:
    """`given` holds the mesh and the sizes from the flags; `model` is the model's path as a shell takes it."""
    raise_faults([*([NO_MESH] if given.mesh is None else []), *given.faults, *analysis.faults])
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
        axes = list(self._mesh)
        named = [axis for axis in axes if axis.lower() in _WEIGHT_AXES]
        self._weight_axis = next(iter(named), axes[-1] if len(axes) > 1 else None)
        self._batch_axis = next((axis for axis in axes if axis != self._weight_axis), None)
        self._owners: dict[str, Weight] = {name: each for each in analysis.model.weights for name in each.names}

    def lines(self) -> Iterator[str]:
        yield mesh_line(self._mesh)
        for section, entries in (("shapes", self._given.shapes), ("samples", self._given.samples)):
            if entries:
                yield from ("", f"{section}:", *(f"  {sizes_line(e)}" for e in entries))
        yield from ("", "inputs:", *_aligned(list(self._inputs())))
        yield from ("", *self._variables())
        functions = self._analysis.model.functions
        outputs = {key: v for each in functions for key, v in zip(each.output_keys, each.graph.results, strict=True)}
        yield from (
            "",
            "outputs:",
            *_aligned([(f"# {key_text(key)}: replicated", _type(v)) for key, v in outputs.items()]),
        )

    def _inputs(self) -> Iterator[tuple[str, str]]:
        values: dict[str, list[Value]] = {}
        for key, value in (item for each in self._analysis.model.functions for item in each.inputs.items()):
            values.setdefault(key, []).append(value)
        for key, alike in values.items():
            ways = self._mesh[self._batch_axis] if self._batch_axis else 0
            has_batch = all(v.rank and not (isinstance(v.dims[0], int) and v.dims[0] < ways) for v in alike)
            layout = f"[{self._batch_axis}, ...]" if ways and has_batch else "replicated"
            yield f"{key_text(key)}: {layout}", _type(alike[-1])

    def _variables(self) -> Iterator[str]:
        roles = find_roles(self._analysis) if self._weight_axis else {}
        weights = {each.name: each for each in self._analysis.model.weights if each.handle.rank > 1}
        groups = repeats(sorted(weights, key=natural), lambda n: (_type(weights[n].handle), roles.get(weights[n])))
        split, whole = [], []
        for group in groups:
            first, keys = weights[group[0]], self._keys(group)
            comment = _type(first.handle) + (f" x{len(group)}" if len(keys) < len(group) else "")
            if role := roles.get(first):
                layout = self._layout(first, role)
                split += [(f"{key_text(key)}: {layout}", f"{comment}, {_ROLE_NOTES[role.kind]}") for key in keys]
            else:
                whole += [(f"# {key_text(key)}: {Layout((Split(),) * first.handle.rank)}", comment) for key in keys]
        if split:
            yield f"# Tensor parallelism over {self._weight_axis}. Biases and scales follow their kernels."
        elif not self._weight_axis:
            yield "# The weights stay whole. For tensor parallelism, run dtx init with an axis called model."
        else:
            yield f"# No weight suits the usual tensor-parallel split. dtx plan can find a use for {self._weight_axis}."
        yield from ("variables:", *_aligned([*split, *whole]))

    def _layout(self, weight: Weight, role: Role) -> Layout:
        split = Split((self._weight_axis or "",), role.groups)
        return Layout(tuple(split if dim == role.dim else Split() for dim in range(weight.handle.rank)))

    def _keys(self, group: list[str]) -> list[str]:
        """A short glob that matches just these weights, or else their names."""
        columns = zip(*(name.split("/") for name in group), strict=True)
        parts = [glob.escape(c[0]) if len({*c}) == 1 else NUMBER.sub("*", glob.escape(c[-1])) for c in columns]
        endings = [f"*/{'/'.join(parts[-count:])}" for count in (2, 3) if count < len(parts) - 1]
        for pattern in (*endings, *["/".join(parts)] * (len(group) > 1)):
            if {self._owners[name].name for name in fnmatch.filter(self._owners, pattern)} == set(group):
                return [pattern]
        return group


def _limits(report: Report) -> Iterator[str]:
    plans = list(report.signatures.values())
    sizes = {
        "max_communication": max(plan.communication_bytes for plan in plans),
        "max_device_weights": max(report.device_weight_bytes),
        "max_device_memory": max(plan.peak_device_bytes for plan in plans),
    }
    count = max(plan.collective_count for plan in plans)
    fallbacks = max(len(plan.fallbacks) for plan in plans)
    entries = [(f"# {name}: {_with_headroom(amount)}", f"now {size(amount)}") for name, amount in sizes.items()]
    entries.append((f"# max_collectives: {count}", f"now {count}"))
    entries.append(("# max_replicated_variable: 16MiB", "the largest weight that every device may hold whole"))
    entries.append((f"# allow_fallbacks: {json.dumps(bool(fallbacks))}", f"ops that run whole: now {fallbacks}"))
    yield "# Uncomment the limits that dtx check should enforce."
    yield f"# {printable(assumptions(plans))}"
    yield from ("limits:", *_aligned(entries))


def _with_headroom(amount: int) -> str:
    unit, scale = ("MiB", 2**20) if amount >= 8 * 2**20 else ("KiB", 2**10)
    return f"{math.ceil(amount * _HEADROOM / scale)}{unit}"
