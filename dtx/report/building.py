"""A Plan as a report. Everything else that shows a plan reads this."""

from typing import Any

from msgspec import UNSET

from dtx.analysis.indices import index_limits
from dtx.analysis.random_ops import random_values
from dtx.emit import device_prefix
from dtx.ir import HANDLES, Function, Node, Value, Weight, dims, traversal
from dtx.load.tables import changed_tables, set_at_load, stored_tables
from dtx.lowering.device_graphs.variables import handle_names, resource_name, table_holders
from dtx.lowering.linking import scopes
from dtx.planning.cost import costs
from dtx.planning.cost.assumptions import in_signature
from dtx.planning.cost.estimates import Guess
from dtx.planning.guesses import Cost, Guesses
from dtx.planning.plan import FunctionPlan, Plan
from dtx.report import document
from dtx.report.advice import advise
from dtx.report.causes import Tracer
from dtx.report.names import layer_of
from dtx.report.stages import describe_stages
from dtx.rules.traits import original
from dtx.sharding import Axes, Layout, Sharding
from dtx.sharding.tensor_sharding import without_micro_batches
from dtx.spec.writing import amount_line
from dtx.spmd import Loop, Send, Sharded
from dtx.version import __version__


def build_report(plan: Plan) -> document.Report:
    tracer = Tracer(plan)
    report = _Writer(plan, tracer).report()
    report.warnings = advise(plan, report, tracer)
    return report


class _Writer:
    def __init__(self, plan: Plan, tracer: Tracer) -> None:
        self._plan, self._mesh, self._tracer = plan, plan.mesh, tracer
        self._random = random_values(plan.model)
        self._limits = index_limits(plan.analysis)
        self._weights = {weight.handle: weight.name for weight in plan.model.weights}
        self._weight_bytes = plan.device_weight_bytes()

    def report(self) -> document.Report:
        plan, model, names = self._plan, self._plan.model, scopes(self._plan)
        spec = None if plan.spec.path is None else str(plan.spec.path)
        handles = sorted(handle_names(plan).items(), key=lambda pair: pair[0].name)
        entries = [document.SpecEntry(*entry) for entry in plan.spec.quotes.items()]
        initialized = set_at_load(model)
        return document.Report(
            format=1,
            dtx=__version__,
            source=document.Source(
                str(model.path.resolve()),
                spec,
                model.tags,
                [*model.fetch],
                plan.topology.device_type,
                entries,
            ),
            mesh=dict(self._mesh),
            mesh_order=list(self._mesh),
            device_weight_bytes=self._weight_bytes.tolist(),
            variables={weight.name: self._variable(weight, handle) for weight, handle in handles},
            tables={
                table.name: self._table(table, *contents)
                for table, contents in stored_tables(model).items()
                if table.outputs[0] not in initialized
            },
            set_at_load=[weight.name for weight in model.weights if weight.handle in initialized],
            signatures={
                each.function.name: self._signature(each, names) for each in plan.signatures
            },
            warnings=[],
            validation=None,
        )

    def _variable(self, weight: Weight, handle: str) -> document.Variable:
        value, plan = weight.handle, self._plan.signatures[0]
        placed = self._boundary(value, plan.partitioned.held[value], plan)
        placed["dtype_name"] = str(weight.dtype)
        return document.Variable(
            **placed,
            bytes=int(plan.cost_model.elements(value.dims, Sharding.replicated(value.rank))[0])
            * weight.dtype.size,
            device_bytes=int(self._plan.weight_bytes(weight).max()),
            names=list(weight.names),
            handle=handle,
            checkpoint_key=weight.checkpoint_key,
            checkpoint_offset=list(weight.checkpoint_offset),
            source_node=weight.source_node,
            **self._randomness(value),
        )

    def _table(self, table: Node, keys: Weight, values: Weight) -> document.Table:
        device = device_prefix(table_holders(self._plan, table)[0])
        return document.Table(f"{device}/{resource_name(table)}", keys.name, values.name)

    def _randomness(self, value: Value) -> dict[str, Any]:
        return (
            {"random": True, "repeatable": self._random[value]}
            if value in self._random
            else {"random": False}
        )

    def _signature(self, plan: FunctionPlan, scopes: dict[str, str]) -> document.Signature:
        function, costs, guesses = plan.function, plan.costs, Guesses(plan)
        loops, program = plan.estimate.derivation.loops, plan.partitioned.program
        written, top = traversal.written_resources(function.graph), set(function.graph.nodes)
        named = {value.name: value for value in plan.partitioned.held if value not in self._weights}
        outermost_first = reversed([step for step in program.walk() if isinstance(step, Loop)])
        around = {inner: step.node.name for step in outermost_first for inner in step.walk()}
        return document.Signature(
            scope=scopes[function.name],
            inputs={
                key: document.Input(
                    **self._boundary(value, held, plan),
                    index_limit=self._limits.get(value),
                    aliases=function.keys_of(key)[1:],
                )
                for (key, value), held in zip(function.inputs.items(), program.args, strict=True)
            },
            outputs={
                key: document.Output(
                    **self._boundary(value, held, plan),
                    tensor=result.name,
                    **self._randomness(result),
                )
                for (key, value), result, held in zip(
                    plan.outputs.items(), function.graph.results, program.results, strict=True
                )
            },
            tensors={
                value.name: self._tensor(value, node, plan, node not in top)
                for node in function.graph.walk()
                for value in node.outputs
                if value.dtype not in HANDLES and not value.is_known
            },
            collectives=[
                self._transfer(each, named, guesses, around.get(each.step))
                for each in costs.transfers
            ],
            fallbacks=[
                document.WholeOp(f.node.name, f.node.op, f.reason, f.sharded, f.has_rule)
                for f in plan.partitioned.fallbacks
            ],
            updates=[name for handle, name in self._weights.items() if handle in written],
            updated_tables=[table.name for table in changed_tables(function)],
            loops_counted_once=[
                n.name
                for n, each in loops.items()
                if each.most is None and not plan.estimate.is_counted(n)
            ],
            communication_bytes=costs.communication,
            peak_device_bytes=int((costs.peak + self._weight_bytes).max()),
            device_activation_bytes=costs.peak.tolist(),
            device_flops=costs.flops.tolist(),
            device_sent_bytes=costs.sent.tolist(),
            largest_at_peak=[
                document.LiveTensor(
                    value.name, size, self._causes(named.get(value.name), value.sharding.axes)
                )
                for value, size in costs.largest_at_peak
            ],
            locked=sorted(self._weights.get(value, value.name) for value in plan.locked),
            guesses=[
                self._guess(guess, affected, function) for guess, affected in guesses.costs.items()
            ],
            loops={
                node.name: document.Loop(
                    round(plan.cost_model.runs[node][1]), each.most is not None
                )
                for node, each in loops.items()
            },
            staging=describe_stages(self._plan, plan) if self._plan.spec.stages else UNSET,
        )

    def _guess(self, guess: Guess, affected: set[Cost], function: Function) -> document.Guess:
        is_ambiguous = guess.section == "assume" and len(self._plan.signatures) > 1
        key = in_signature(function.name, guess.name) if is_ambiguous else guess.name
        line, affects = (
            amount_line(key, guess.value),
            [cost.value for cost in Cost if cost in affected],
        )
        return document.Guess(guess.name, guess.what, guess.section, line, affects)

    def _causes(self, value: Value | None, axes: Axes) -> list[document.Cause]:
        return self._tracer.causes([value] if value else [], axes)

    def _placed(
        self, value: Value, sharding: Sharding, layout: Layout | None, plan: FunctionPlan
    ) -> dict[str, Any]:
        known, pin = value.shape is not None, self._plan.pins.get(value)
        return {
            "dtype_name": str(value.dtype),
            "shape": dims.static(value.dims) if known else None,
            "splits": None if layout is None else layout.to_json(),
            "sample_shape": plan.cost_model.shape(value.dims) if known else None,
            "local_shape": dims.static(sharding.local_shape(value.dims, plan.cost_model.mesh, 0))
            if known
            else None,
            "origin": pin.origin if pin else "inferred",
            "spec_line": pin.line if pin else None,
            "place_line": self._plan.placements.lines.get(value, UNSET),
        }

    def _boundary(self, value: Value, held: Sharded, plan: FunctionPlan) -> dict[str, Any]:
        placed = self._placed(value, self._plan.layouts.of(value), self._plan.layout(value), plan)
        return {**placed, "at": held.at.to_json() or UNSET}

    def _tensor(
        self, value: Value, node: Node, plan: FunctionPlan, in_control_flow: bool
    ) -> document.Tensor:
        pin, held = self._plan.pins.get(value), plan.partitioned.held[value]
        on_devices = Sharding(tuple(map(without_micro_batches, held.sharding.dims)))
        layout = pin.layout if pin else on_devices.layout(held.dims, self._mesh)
        if any(
            splits and dims.count_of(size)
            for splits, size in zip(held.sharding.dims, held.dims, strict=True)
        ):
            layout = None  # The block rule does not say which entries a device has.
        return document.Tensor(
            **self._placed(value, held.sharding, layout, plan),
            at=held.at.to_json() or UNSET,
            described=held.sharding.describe(held.dims, plan.cost_model.mesh),
            device_bytes=int(held.local_bytes(plan.cost_model).max()),
            pending=list(held.sharding.pending),
            **self._randomness(value),
            op=node.op,
            operands=[
                self._weights.get(each, each.name) for each in node.inputs if not each.is_known
            ],
            in_control_flow=in_control_flow,
        )

    def _transfer(
        self, transfer: costs.Transfer, named: dict[str, Value], guesses: Guesses, loop: str | None
    ) -> document.Transfer:
        step, mesh = transfer.step, self._plan.micro_mesh
        source, result = step.inputs[0], step.outputs[0]
        moved, is_split = named.get(source.name), not isinstance(step, Send)
        cause = (
            self._tracer.reducer(moved, step.axes) if moved and source.sharding.pending else None
        ) or step.node
        involved = [*filter(None, [moved]), *step.node.inputs, *step.node.outputs]
        return document.Transfer(
            kind=step.kind,
            axes=list(self._mesh.ordered(step.axes)),
            bytes=transfer.bytes,
            repeats=transfer.repeats,
            tensor=source.name,
            weight=self._weights.get(original(source)),
            shape=dims.static(source.dims),
            before=source.sharding.describe(source.dims, mesh),
            after=result.sharding.describe(result.dims, mesh),
            whole=bool(source.sharding.axes)
            and result.sharding.is_replicated
            and not result.ragged
            and not source.sharding.pending,
            causes=[
                *self._tracer.placements(
                    moved or next(iter(step.node.outputs), None), source.at, result.at
                ),
                *(self._tracer.causes(involved, step.axes, with_agreeing=True) if is_split else ()),
            ],
            cause_node=cause.name,
            cause_op=cause.op,
            node=step.node.name,
            op=step.node.op,
            layer=layer_of(step.node.name),
            widened=source.carried != source.dtype,
            guessed=bool(guesses.sizes[step] or guesses.runs[step]),
            repeats_guessed=bool(guesses.runs[step]),
            size_guessed=bool(guesses.sizes[step]),
            loop=loop or UNSET,
            from_at=source.at.to_json() or UNSET,
            to_at=result.at.to_json() or UNSET,
        )
