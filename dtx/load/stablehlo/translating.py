"""A whole module as a graph: its arguments, loops, branches and assertions, and each op by its writer or by itself."""

import contextlib
import re
from collections.abc import Sequence

from dtx.ir import DType, Graph, Value
from dtx.load.stablehlo import isolating, shardings
from dtx.load.stablehlo.building import Builder, Held, LazyBroadcast, NotCovered
from dtx.load.stablehlo.messages import CALLBACK, Call, Opened, Unopened
from dtx.load.stablehlo.ops import movement, patterns, reductions  # noqa: F401
from dtx.load.stablehlo.ops.elementwise import KINDS, elementwise
from dtx.load.stablehlo.ops.table import WRITERS
from dtx.load.stablehlo.ops.uncovered import by_itself
from dtx.load.stablehlo.reading import (
    CALLS_BACK,
    CONTROL_FLOW,
    Block,
    Inliner,
    Module,
    Op,
    Tensor,
    attribute,
    body_of,
    is_token,
    parsed,
)
from dtx.sharding.exported import EXPORTED_SHARDING, ExportedSharding, Role
from dtx.tf.ops.xla import SIZE_CHECK

_SIZES = "sizes/"
_UNUSED_CONSTANT = (
    "constant"  # It has no location, and so is named after the first layer that uses it.
)
_COPIES = (
    *(
        "optimization_barrier",
        "@LayoutConstraint",
        "@annotate_device_placement",
        "@xla.sdy.FuncResultSharding",
    ),
    "sdy.propagation_barrier",
)
_PER_DEVICE = re.compile(
    r"sdy\.manual_computation|@SPMDFullToShardShape|@xla\.sdy\.GlobalToLocalShape"
)
_STATED_CAUSE = re.compile(
    r"(?:Input shapes do not match[^.]*\. )?(.*?)(?:\. Using the following.*|\.)?", re.DOTALL
)


def translate(call: Call) -> Opened:
    with parsed(call.module) as module:
        return _Translator(module, call).main(Inliner(module).main())


class _Translator:
    def __init__(self, module: Module, call: Call) -> None:
        self._builder, self._call = Builder(module, self._region), call
        self._held = self._builder.held

    def main(self, block: Block) -> Opened:
        builder, body, args = self._builder, body_of(self._builder.module.main), block.args
        stated = self._borders("arg_attrs", body.arguments, args, "argument")
        if self._call.platform is not None:
            self._held[args[0]] = builder.constant(self._call.platform, args[0].dtype)
            args, stated = args[1:], stated[1:]
        for tensors, dtypes in ((args, self._call.operands), (block.results, self._call.results)):
            fits = (
                each.dtype == dtype or each.is_narrow
                for each, dtype in zip(tensors, dtypes, strict=False)
            )
            if len(tensors) != len(dtypes) or not all(fits):
                raise Unopened("its operands or results are not those of its module")
        for arg, dtype, sharding in zip(args, self._call.operands, stated, strict=True):
            builder.graph.args.append(value := Value("argument", dtype, declared=arg.shape))
            self._held[arg] = builder.cast(self._pinned(value, sharding), arg.dtype)
        results = list(map(builder.cast, self._ops(block), self._call.results))
        stated = self._borders(
            "res_attrs", list(body.operations)[-1].operands, block.results, "result"
        )
        builder.graph.results = list(map(self._pinned, results, stated))
        return Opened(builder.graph, list(builder.functions.values()))

    def _borders(
        self, key: str, values: Sequence[object], tensors: Sequence[Tensor], role: Role
    ) -> list[ExportedSharding | None]:
        module = self._builder.module
        listed = attribute(module.main, key) or [{}] * len(values)
        kept = (attrs for attrs, value in zip(listed, values, strict=True) if not is_token(value))
        return [
            shardings.of_border(module, attrs, each.rank, role)
            for attrs, each in zip(kept, tensors, strict=True)
        ]

    def _pinned(self, value: Value, stated: ExportedSharding | None) -> Value:
        attrs = {"T": value.dtype, EXPORTED_SHARDING: stated}
        return (
            self._builder.add("Identity", [value], attrs, [value.dtype]).outputs[0]
            if stated
            else value
        )

    def _ops(self, block: Block) -> list[Value]:
        for op in block.ops:
            self._write(op)
        return [self._builder.full(tensor) for tensor in block.results]

    def _write(self, op: Op) -> None:
        """The node that gives the op's result takes its name, and others join its layer. Sizes belong to no layer."""
        builder, count = self._builder, len(self._builder.graph.nodes)
        is_size = bool(op.results) and all(tensor.is_size for tensor in op.results)
        builder.scope = _SIZES if is_size else op.name[: op.name.rfind("/") + 1]
        for held in (self._held[tensor] for tensor in op.operands):
            if isinstance(held, Value) and held.producer and held.producer.name == _UNUSED_CONSTANT:
                held.producer.name = f"{builder.scope}constant"
        written = self._op(op)
        last = builder.graph.nodes[-1] if len(builder.graph.nodes) > count and not is_size else None
        for tensor, held in zip(
            op.results, [written] if isinstance(written, Held) else written, strict=True
        ):
            self._held[tensor] = held
            if last and (held.base if isinstance(held, LazyBroadcast) else held) in last.outputs:
                last.name = _UNUSED_CONSTANT if last.is_constant else op.name
            if isinstance(held, Value) and held.declared is None:
                held.declared = tensor.shape

    def _op(self, op: Op) -> Held | Sequence[Held]:
        builder = self._builder
        if op.kind == "constant":
            return self._constant(op)
        if op.kind in CONTROL_FLOW:
            return self._control_flow(op)
        if op.kind in KINDS:
            return elementwise(builder, op)
        if op.kind in _COPIES:
            return [self._held[tensor] for tensor in op.operands]
        if op.kind in shardings.CONSTRAINTS:
            stated = shardings.of_constraint(builder.module, op)
            return (
                self._pinned(builder.full(op.operands[0]), stated)
                if stated
                else self._held[op.operands[0]]
            )
        if op.kind == "@shape_assertion":
            return self._assertion(op) if self._call.checks_shapes else []
        if op.kind == CALLS_BACK:
            attrs = {"index": op.attr("tf.backend_config")["called_index"].value}
            return builder.add(
                CALLBACK, builder.operands(op), attrs, [each.dtype for each in op.results]
            ).outputs
        if _PER_DEVICE.fullmatch(op.kind):
            raise Unopened(
                "it holds code for one device's block (shard_map). Export the model without that"
            )
        if op.kind in WRITERS:
            with contextlib.suppress(NotCovered):
                return WRITERS[op.kind](builder, op)
        form = "this form of " if op.kind in WRITERS else ""
        return by_itself(builder, op, f"dtx has no rule for {form}the {op.kind.lstrip('@')} in it")

    def _constant(self, op: Op) -> Held:
        builder, result = self._builder, op.results[0]
        array = patterns.elements_of(op)
        if array is None:
            return builder.call(op, isolating.of_op(builder.module, op, [], ()), [], {})[0]
        value = builder.constant(array, result.dtype)
        return (
            value
            if array.ndim == result.rank
            else LazyBroadcast(value, (), result.rank, movement.result_sizes(builder, op))
        )

    def _control_flow(self, op: Op) -> list[Value]:
        builder, operands = self._builder, self._builder.operands(op)
        regions = [self._region(op, block) for block in op.blocks]
        node = builder.add(op.kind.capitalize(), operands, {}, [each.dtype for each in op.results])
        node.regions = regions
        return node.outputs

    def _region(self, op: Op, block: Block) -> Graph:
        with self._builder.region() as graph:
            graph.args = [
                Value(f"{op.name}/carried", arg.dtype, declared=arg.shape) for arg in block.args
            ]
            self._held.update(zip(block.args, graph.args, strict=True))
            graph.results = self._ops(block)
        return graph

    def _assertion(self, op: Op) -> list[Value]:
        """It becomes a requirement, by which sizes that must be equal also get one name."""
        builder, test = self._builder, op.operands[0].maker
        if test and test.kind == "compare" and patterns.direction(test) in ("EQ", "GE"):
            relation, sides = patterns.direction(test), builder.indices(*test.operands)
        else:
            relation, sides = (
                "EQ",
                [*builder.indices(op.operands[0]), builder.constant(1, DType.int32)],
            )
        cause = _STATED_CAUSE.fullmatch(
            re.sub(r" \(= \{\d+\}\)", "", op.attr("error_message").value)
        )
        attrs = {"is_equality": relation == "EQ", "text": cause[1] if cause else ""}
        node = builder.add(SIZE_CHECK, sides, attrs, [])
        node.name, node.may_fail = op.name, True
        return []
