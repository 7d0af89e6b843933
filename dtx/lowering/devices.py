"""Writing a Program out for every device."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from dtx.ir import dims
from dtx.ir.attrs import ShapeAttr
from dtx.ir.dims import Symbol
from dtx.ir.dtypes import HANDLES, DType
from dtx.ir.graph import Effect, Node
from dtx.lowering.control_flow import lower_branches, lower_loop
from dtx.lowering.transport import Blocks, Transport
from dtx.planning.partition import Partitioned
from dtx.sharding.mesh import Axes
from dtx.spmd.collectives import AllReduce, Collective
from dtx.spmd.device_graph import DeviceGraph, DeviceNode, Scope
from dtx.spmd.emitter import Emitter, Ref
from dtx.spmd.program import Compute, Control, Program, Sharded


def node_name(name: str) -> str:
    """`name` with only the characters that TensorFlow allows in a node's."""
    return re.sub(r"[^A-Za-z0-9_./-]", "_", name)


class ProgramLowering:
    """Lowers one signature. `blocks` must hold its inputs and the model's shared resources."""

    def __init__(self, graph: DeviceGraph, partitioned: Partitioned, prefix: str, transport: Transport) -> None:
        self.graph, self.mesh, self.prefix = graph, graph.mesh, prefix
        self.blocks: dict[Sharded, Blocks] = {}
        self.input_sizes: Mapping[Symbol, Ref] = {}
        self.unfinished: list[tuple[DeviceNode, DeviceNode]] = []  # a received tensor, and its scope's last node
        self._partitioned, self._transport = partitioned, transport
        self._effects: dict[Node, dict[int, list[DeviceNode]]] = defaultdict(lambda: defaultdict(list))
        self._names = {held: value.name for value, held in reversed(partitioned.held.items())}
        graph.read_symbol = self._read_symbol

    def emitter(self, device: int, scope: Scope, node: Node) -> Emitter:
        return Emitter(self.graph, device, scope, node_name(f"{self.prefix}/{node.name}"))

    def before(self, node: Node, device: int) -> list[DeviceNode]:
        """The nodes that an op's effect on this device must wait for: the controls' own, or else device 0's."""
        return [
            last
            for control in node.controls
            for last in (self._effects[control].get(device) or self._effects[control][0])[-1:]
        ]

    def record_effect(self, node: Node, last: DeviceNode) -> None:
        self._effects[node][last.device].append(last)

    def run(self, program: Program, scope: Scope, owner: Node) -> list[DeviceNode]:
        """Lower the steps. Returns, for each device, a node that runs after all its effects."""
        arrivals: list[DeviceNode] = []
        for step in program.steps:
            if step.outputs and step.outputs[0] in self.blocks:
                continue  # It travelled with an earlier all-reduce.
            outputs, emitter = step.outputs, self.emitter(0, scope, step.node)
            leaders = program.led.get(outputs[0], ()) if outputs else ()
            inputs = [self.blocks[value] for value in step.inputs]
            if isinstance(step, AllReduce) and len(step.batch) > 1:
                outputs = [each.outputs[0] for each in step.batch]
                results = self._transport.all_reduce(
                    step.batch, [self.blocks[s.inputs[0]] for s in step.batch], emitter
                )
            elif isinstance(step, Collective):
                results = self._transport.lower(step, inputs, emitter)
            elif isinstance(step, Control):
                results = (lower_loop if step.node.op == "While" else lower_branches)(self, step, inputs, scope)
            else:
                assert isinstance(step, Compute)
                results = self._compute(step, inputs, scope, tuple(self.mesh) if step.once else leaders)
            for value, blocks in zip(outputs, results, strict=True):
                if isinstance(step, Collective) or leaders:  # Those of these nodes that nothing uses are dropped.
                    blocks = [emitter.on(device).received(ref) for device, ref in enumerate(blocks)]
                self.blocks[value] = blocks
                self.annotate(value, blocks)
                if isinstance(step, Collective) and step.axes and not leaders:
                    arrivals += [ref.node for ref in blocks]
            arrivals += [ref.node for v in step.inputs if v in program.led and not leaders for ref in self.blocks[v]]
        writers = dict.fromkeys(step.node for step in program.steps if step.effect == Effect.WRITES)
        ends = [self.emitter(device, scope, owner).typed("NoOp") for device in range(self.mesh.devices)]
        for end in ends:
            end.controls += [last for node in writers for last in self._effects[node][end.device][-1:]]
        self.unfinished += [(node, ends[node.device]) for node in arrivals if node.scope is scope]
        return ends

    def _compute(self, step: Compute, inputs: Sequence[Blocks], scope: Scope, skipped: Axes) -> list[Blocks]:
        """Along the axes `skipped`, only the first device works."""
        workers = [self.mesh.moved(device, skipped, 0) for device in range(self.mesh.devices)]
        results = {}
        for device in dict.fromkeys(workers):
            emitter = self.emitter(device, scope, step.node)
            if step.effect != Effect.NONE:
                emitter.after = [*self.before(step.node, device), *self._effects[step.node][device][-1:]]
            results[device] = _run_block(step, emitter, [blocks[device] for blocks in inputs])
            if step.effect != Effect.NONE and not emitter.effects:  # An empty block's part still keeps the order.
                emitter.stateful(emitter.typed("NoOp"))
            self._effects[step.node][device] += emitter.effects
        return [list(blocks) for blocks in zip(*(results[worker] for worker in workers), strict=True)]

    def annotate(self, value: Sharded, blocks: Blocks) -> None:
        """Note the global shape, the layout and the local shape on the nodes that hold a tensor."""
        known = value.shape is not None
        whole = ShapeAttr(tuple(dims.static(value.dims)) if known else None)
        layout = value.tiling.describe(value.dims, self.mesh) if not value.ragged else "ragged"
        for device, (node, slot) in enumerate(blocks):
            attrs, count = node.attrs, len(node.dtypes)
            if node.device != device or attrs.get("_layout", [""] * count)[slot]:
                continue
            attrs.setdefault("_global_shape", [ShapeAttr(None)] * count)[slot] = whole
            attrs.setdefault("_layout", [""] * count)[slot] = layout
            if known and value.dtype not in HANDLES and node.op not in ("Merge", "Switch"):
                local = ShapeAttr(tuple(dims.static(value.local_shape(self.mesh, device))))
                attrs.setdefault("_output_shapes", [ShapeAttr(None)] * count)[slot] = local
            if value in self._names:
                attrs.setdefault("_tensors", [""] * count)[slot] = self._names[value]

    def _read_symbol(self, symbol: Symbol, emitter: Emitter) -> Ref:
        if symbol.kind == "input":
            return emitter.on(emitter.device, self.graph.top).received(self.input_sizes[symbol])
        anchor = symbol.anchor
        held = anchor if isinstance(anchor, Sharded) else self._partitioned.anchors[anchor, symbol.kind]
        block = self.blocks[held][max(emitter.device, 0)]
        holder = emitter.on(block.device)
        vector = (
            holder.op("Shape", block, out_type=DType.int64)
            if symbol.kind == "size"
            else holder.op("Reshape", block, [-1])
        )
        return emitter.received(holder.op("GatherV2", vector, symbol.index, 0))


def _run_block(step: Compute, emitter: Emitter, refs: list[Ref]) -> list[Ref]:
    """Emit one device's part of a step, or spare it the op where its block is empty."""
    mesh, device = emitter.mesh, emitter.device

    def run(inner: Emitter) -> list[Ref]:
        results = step.emit(inner, refs)
        return [results] if isinstance(results, Ref) else list(results)

    def skip(inner: Emitter) -> list[Ref]:
        return [inner.fill(v.local_shape(mesh, device), 0, v.dtype) for v in step.outputs]

    def split_sizes(value: Sharded) -> list[dims.Dim]:
        pairs = enumerate(zip(value.local_shape(mesh, device), value.tiling.dims, strict=True))
        return [size for dim, (size, cuts) in pairs if cuts or dim in value.ragged]

    if step.effect != Effect.NONE or any(
        v.dtype in HANDLES or v.shape is None or _is_sized_by_data(v) for v in step.outputs
    ):
        return run(emitter)
    if step.outputs and all(0 in split_sizes(value) for value in step.outputs):
        return skip(emitter)
    if not step.fragile:
        return run(emitter)
    sizes = dict.fromkeys(size for value in (*step.inputs, *step.outputs) for size in split_sizes(value))
    least = dims.product(dims.minimum(size, 1) for size in sizes if not dims.at_most(1, size))
    return emitter.if_positive(least, run, skip)


def _is_sized_by_data(value: Sharded) -> bool:
    return any(
        symbol.anchor.producer is value.producer and symbol.kind == "size" for symbol in dims.symbols(value.dims)
    )
