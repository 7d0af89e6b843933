"""What the steps of one signature share while they are lowered: tensors, effects and sizes."""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from dtx.emit import DeviceGraph, DeviceNode, Emitter, Ref, Scope
from dtx.emit.nodes import LOCAL_SHAPES
from dtx.ir import HANDLES, DType, Node, ShapeAttr, dims
from dtx.ir.dims import Share, Symbol
from dtx.lowering.compilable import Compilation, Policy
from dtx.lowering.effects.interruptions import Markers
from dtx.lowering.effects.ordering import Hazard, Lock, hazards
from dtx.lowering.transport.counts import read_count
from dtx.lowering.transport.fetching import Blocks
from dtx.planning.partition.partitioner import Partitioned
from dtx.sharding import MICRO, Place
from dtx.spmd import Sharded, Step


def node_name(name: str) -> str:
    """`name` with only the characters that TensorFlow allows in a node's."""
    return re.sub(r"[^A-Za-z0-9_./-]", "_", name)


class Context:
    """At the start, `blocks` must hold the inputs and the model's shared resources."""

    def __init__(
        self,
        graph: DeviceGraph,
        partitioned: Partitioned,
        prefix: str,
        policy: Policy,
        markers: Markers,
    ) -> None:
        self.graph, self.mesh, self.prefix, self.policy = graph, graph.mesh, prefix, policy
        self.markers = markers
        self.compilation = Compilation()
        self.served: dict[DeviceNode, Step] = {}  # the nodes that do a step's work
        self.blocks: dict[Sharded, Blocks] = {}
        self.input_sizes: Mapping[Symbol, Ref] = {}
        self.unfinished: list[
            tuple[DeviceNode, DeviceNode]
        ] = []  # a received tensor, and its scope's last node
        self.fallible: list[tuple[DeviceNode, DeviceNode]] = []  # the same for an op that may fail
        self.lock: Lock | None = None
        self.is_section = False  # whether it lowers one of several parts of a signature
        self.after: Sequence[
            DeviceNode
        ] = ()  # the ends of earlier sections, which its effects wait for
        self.needs_fences = hazards(partitioned.program.steps) == Hazard.BOTH
        self._partitioned = partitioned
        self.effects: dict[Node, dict[int, list[DeviceNode]]] = defaultdict(
            lambda: defaultdict(list)
        )
        self._names = {held: value.name for value, held in reversed(partitioned.held.items())}
        graph.read_symbol = self._read_symbol

    def for_section(self) -> "Context":
        """It sees the tensors of the signature's earlier sections. It shares no node with them by chance, and no piece,
        since one may not run.
        """
        self.graph.top.shared.clear()
        section = copy.copy(self)
        section.is_section = True
        section.served, section.effects = {}, defaultdict(lambda: defaultdict(list))
        return section

    def emitter(self, device: int, scope: Scope, node: Node) -> Emitter:
        return Emitter(self.graph, device, scope, node_name(f"{self.prefix}/{node.name}"))

    def real_members(self, place: Place) -> Sequence[int]:
        return place.members(self.mesh.real)

    def micro_batch_of(self, node: DeviceNode) -> int | None:
        """None for what they share."""
        is_own = (
            MICRO in self.mesh
            and MICRO not in self.served[node].at.axes
            and node not in self.graph.sizes
        )
        return node.micro_batch if is_own else None

    def before(self, step: Step, device: int) -> list[DeviceNode]:
        """The nodes that a step's effect on a real device must wait for. Where a control runs on the same devices,
        those are its own there, for all micro-batches.
        """
        awaited, members = [], self.real_members(step.at)
        for control in step.node.controls:
            lasts = [nodes[-1] for nodes in self.effects[control].values() if nodes]
            is_alike = {node.device for node in lasts} == {*members}
            awaited += [node for node in lasts if node.device == device or not is_alike]
        return awaited

    def annotate(self, value: Sharded, blocks: Blocks) -> None:
        """Note the global shape, the layout and the local shape on the nodes that hold a tensor."""
        known, whole = value.shape is not None, ShapeAttr(value.static_shape)
        layout = value.sharding.describe(value.dims, self.mesh) if not value.ragged else "ragged"
        for device in value.at.members(self.mesh):
            node, slot = blocks[device]
            if node.device != device % self.mesh.real.devices or (
                "_layout" in node.attrs and node.attrs["_layout"][slot]
            ):
                continue
            node.note("_global_shape", slot, whole)
            node.note("_layout", slot, layout)
            if known and value.dtype not in HANDLES and not node.routes:
                node.note(
                    LOCAL_SHAPES,
                    slot,
                    ShapeAttr(tuple(dims.static(value.local_shape(self.mesh, device)))),
                )
            if value in self._names and MICRO not in value.varying:
                node.note("_tensors", slot, self._names[value])

    def knows_sizes(self, value: Sharded) -> bool:
        """Whether the tensors from which its sizes are read have been lowered."""
        if value.shape is None:
            return False
        return all(
            self._holder(each) in self.blocks
            for each in dims.symbols(value.dims)
            if each.kind == "size"
        )

    def _holder(self, symbol: Symbol) -> Sharded:
        anchor = symbol.anchor
        return (
            anchor
            if isinstance(anchor, Sharded)
            else self._partitioned.anchors[anchor, symbol.kind]
        )

    def _read_symbol(self, symbol: Symbol, emitter: Emitter) -> Ref:
        if symbol.kind == "input":
            return emitter.on(emitter.device, self.graph.top).received(self.input_sizes[symbol])
        held = self._holder(symbol)
        if symbol.count or isinstance(symbol, Share):
            return read_count(symbol, held, self.blocks[held], emitter)
        block = self.blocks[held][max(emitter.device, 0)]
        # A function can receive nothing, and another device may take no part in this loop or branch.
        holder = emitter.beside(block, None if block.device == emitter.real else block.node.scope)
        vector = (
            holder.op("Shape", block, out_type=DType.int64)
            if symbol.kind == "size"
            else holder.op("Reshape", block, [-1])
        )
        return emitter.received(holder.op("GatherV2", vector, symbol.index, 0))
