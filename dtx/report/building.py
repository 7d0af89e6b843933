"""report.json: a Plan as plain data. Everything else that shows a plan reads this."""

from __future__ import annotations

import json
from pathlib import Path

from dtx.analysis import dataflow
from dtx.files import write_atomically
from dtx.ir import dims, passes
from dtx.ir.dtypes import HANDLES
from dtx.ir.graph import Value
from dtx.ir.model import Weight
from dtx.lowering.linking import scopes
from dtx.lowering.variables import handle_names
from dtx.planning.costs import Transfer
from dtx.planning.plan import FunctionPlan, Plan
from dtx.report.advice import advise
from dtx.report.causes import Tracer
from dtx.report.names import layer_of
from dtx.report.render.html import render_html
from dtx.report.wording import Json
from dtx.rules import Trait, has
from dtx.sharding.mesh import Axes
from dtx.sharding.tiling import Tiling
from dtx.spmd.program import Sharded
from dtx.version import __version__

FORMAT = 1


def build_report(plan: Plan, device_type: str = "cpu", fetch: tuple[str, ...] = ()) -> Json:
    tracer = Tracer(plan)
    report = _Writer(plan, tracer).report(device_type, fetch)
    report["warnings"] = advise(plan, report, tracer)
    return report


def write_report(folder: Path, report: Json) -> None:
    """Write report.json and report.html, which always show the same."""
    page = render_html(report)
    write_atomically(folder / "report.json", json.dumps(report, indent=1) + "\n")
    write_atomically(folder / "report.html", page)


class _Writer:
    def __init__(self, plan: Plan, tracer: Tracer) -> None:
        self._plan, self._mesh, self._tracer = plan, plan.mesh, tracer
        self._random = dataflow.random_values(plan.analysis)
        self._limits = dataflow.index_limits(plan.analysis)
        self._weights = plan.device_weight_bytes()

    def report(self, device_type: str, fetch: tuple[str, ...]) -> Json:
        plan, model = self._plan, self._plan.model
        source = {
            "model": str(model.path.resolve()),
            "spec": None if plan.spec.path is None else str(plan.spec.path),
            "tags": model.tags,
            "fetch": list(fetch),
            "device_type": device_type,
        }
        variables = {
            weight.name: self._boundary(weight.handle, plan.signatures[0])
            | {
                "dtype": str(weight.dtype),
                "bytes": self._whole_bytes(weight),
                "device_bytes": int(plan.weight_bytes(weight).max()),
                "names": list(weight.names),
                "handle": handle,
                "checkpoint_key": weight.checkpoint_key,
                "checkpoint_offset": list(weight.checkpoint_offset),
                "source_node": weight.source_node,
                "random": weight.handle in self._random,
            }
            for weight, handle in sorted(handle_names(plan).items(), key=lambda pair: pair[0].name)
        }
        names = scopes(plan)
        return {
            "format": FORMAT,
            "dtx": __version__,
            "source": source,
            "mesh": dict(self._mesh),
            "device_weight_bytes": self._weights.tolist(),
            "variables": variables,
            "signatures": {each.function.name: self._signature(each, names) for each in plan.signatures},
            "warnings": [],
            "validation": None,
        }

    def _whole_bytes(self, weight: Weight) -> int:
        handle, meter = weight.handle, self._plan.signatures[0].meter
        return int(meter.elements(handle.dims, Tiling.whole(handle.rank))[0]) * weight.dtype.size

    def _signature(self, plan: FunctionPlan, scopes: dict[str, str]) -> Json:
        function, costs, held = plan.function, plan.costs, plan.partitioned.held
        written = passes.written_resources(function.graph)
        top = set(function.graph.nodes)
        weights = {weight.handle: weight.name for weight in self._plan.model.weights}
        named = {value.name: value for value in held if value not in weights}
        return {
            "scope": scopes[function.name],
            "inputs": {
                key: self._boundary(value, plan) | {"index_limit": self._limits.get(value)}
                for key, value in function.inputs.items()
            },
            "outputs": {
                key: self._boundary(value, plan) | {"tensor": result.name, "random": result in self._random}
                for (key, value), result in zip(plan.outputs.items(), function.graph.results, strict=True)
            },
            "tensors": {
                value.name: self._tensor(value, held[value], plan)
                | {
                    "op": node.op,
                    "operands": [weights.get(each, each.name) for each in node.inputs if not each.is_known],
                    "in_control_flow": node not in top,
                }
                for node in function.graph.walk()
                for value in node.outputs
                if value.dtype not in HANDLES and not value.is_known
            },
            "collectives": [self._transfer(transfer, named, weights) for transfer in costs.transfers],
            "fallbacks": [
                {"node": each.node.name, "op": each.node.op, "reason": each.reason, "sharded": each.sharded}
                for each in plan.partitioned.fallbacks
            ],
            "updates": [name for handle, name in weights.items() if handle in written],
            "loops_counted_once": [node.name for node in costs.unknown_loops],
            "communication_bytes": costs.communication,
            "peak_device_bytes": int((costs.peak + self._weights).max()),
            "device_activation_bytes": costs.peak.tolist(),
            "device_flops": costs.flops.tolist(),
            "device_sent_bytes": costs.sent.tolist(),
            "largest_at_peak": [
                {"tensor": value.name, "bytes": size, "causes": self._causes(named.get(value.name), value.tiling.axes)}
                for value, size in costs.largest_at_peak
            ],
        }

    def _causes(self, value: Value | None, axes: Axes, *others: Value) -> list[Json]:
        return self._tracer.causes([*filter(None, [value]), *others], axes)

    def _sizes(self, value: Value, tiling: Tiling, plan: FunctionPlan) -> Json:
        known = value.shape is not None
        pin = self._plan.pins.get(value)
        return {
            "shape": dims.static(value.dims) if known else None,
            "dtype": str(value.dtype),
            "sample_shape": [plan.meter.size(size) for size in value.dims] if known else None,
            "local_shape": dims.static(tiling.local_shape(value.dims, self._mesh, 0)) if known else None,
            "origin": pin.origin if pin else "inferred",
            "spec_line": pin.line if pin else None,
        }

    def _boundary(self, value: Value, plan: FunctionPlan) -> Json:
        return self._sizes(value, self._plan.layouts.of(value), plan) | {"layout": self._plan.layout(value).to_json()}

    def _tensor(self, value: Value, held: Sharded, plan: FunctionPlan) -> Json:
        pin = self._plan.pins.get(value)
        layout = pin.layout if pin else held.tiling.layout(held.dims, self._mesh)
        return self._sizes(value, held.tiling, plan) | {
            "layout": None if layout is None else layout.to_json(),
            "described": held.tiling.describe(held.dims, self._mesh),
            "device_bytes": int(held.local_bytes(plan.meter).max()),
            "pending": list(held.tiling.pending),
            "random": value in self._random,
        }

    def _transfer(self, transfer: Transfer, named: dict[str, Value], weights: dict[Value, str]) -> Json:
        step = transfer.step
        source, result = step.inputs[0], step.outputs[0]
        moved = named.get(source.name)
        cause = (self._tracer.reducer(moved, step.axes) if moved and source.tiling.pending else None) or step.node
        return {
            "kind": step.kind,
            "axes": list(self._mesh.ordered(step.axes)),
            "bytes": transfer.bytes,
            "repeats": transfer.repeats,
            "tensor": source.name,
            "weight": _weight_behind(source, weights),
            "shape": dims.static(source.dims),
            "from": source.tiling.describe(source.dims, self._mesh),
            "to": result.tiling.describe(result.dims, self._mesh),
            "whole": result.tiling.is_whole and not result.ragged and not source.tiling.pending,
            "causes": self._causes(moved, step.axes, *step.node.inputs, *step.node.outputs),
            "cause_node": cause.name,
            "cause_op": cause.op,
            "node": step.node.name,
            "op": step.node.op,
            "layer": layer_of(step.node.name),
        }


def _weight_behind(value: Value, weights: dict[Value, str]) -> str | None:
    """The weight that a tensor is a copy of, in whatever type or arrangement."""
    while value.producer is not None and has(value.producer, Trait.KEEPS_ELEMENTS):
        value = value.producer.inputs[0]
    return weights.get(value)
