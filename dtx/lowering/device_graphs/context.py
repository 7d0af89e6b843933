"""The state that the steps of one signature share while they are lowered."""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dtx.emit import DeviceGraph, DeviceNode, Emitter, Ref, Scope
from dtx.emit.nodes import GLOBAL_SHAPES, LAYOUTS, LOCAL_SHAPES, TENSOR_NAMES
from dtx.ir import HANDLES, DType, Node, ShapeAttr, dims
from dtx.ir.dims import Share, Symbol
from dtx.ir.tile_sizes import TileIndex, TileSize, tile_sizes_in
from dtx.ir.traversal import in_order
from dtx.lowering.compilable import Compilation, CompilePolicy
from dtx.lowering.effects.interruptions import WriteMarkers
from dtx.lowering.effects.ordering import Hazard, Hazards, Lock
from dtx.lowering.transport.blocks import Blocks
from dtx.lowering.transport.counts import read_count
from dtx.planning.partition.partitioner import Partitioned
from dtx.sharding import MICRO, Place
from dtx.spmd import Sharded, Step


def node_name(name: str) -> str:
    """Replaces each character that TensorFlow does not allow in a node's name."""
    return re.sub(r"[^A-Za-z0-9_./-]", "_", name)


class NodeInRegion(NamedTuple):
    """A node, and the NoOp that ends its region, or the top level, on the same device."""

    node: DeviceNode
    region_end: DeviceNode


class Context:
    """The tensors, side effects and sizes of one signature, as far as it has been lowered.

    Before the first step, the caller sets `input_sizes`, and puts the signature's inputs and the
    model's resources into `blocks`.
    """

    def __init__(
        self,
        graph: DeviceGraph,
        partitioned: Partitioned,
        prefix: str,
        policy: CompilePolicy,
        markers: WriteMarkers,
    ) -> None:
        self.graph = graph
        self.mesh = graph.mesh
        # The name scope of the signature's nodes.
        self.prefix = prefix
        self.policy = policy
        self.compilation = Compilation()
        self._partitioned = partitioned
        # The model's name for each tensor. If several share their blocks, the first one's is used.
        self._tensor_names = {
            sharded: value.name for value, sharded in reversed(partitioned.held.items())
        }

        self.blocks: dict[Sharded, Blocks] = {}
        # The host's tensor for each dynamic size of the inputs.
        self.input_sizes: Mapping[Symbol, Ref] = {}
        graph.read_symbol = self._read_symbol
        # The step whose work each node does. Nodes that only keep the order have none.
        self.step_of: dict[DeviceNode, Step] = {}
        # The tensors that devices receive, and the ops that may fail. Linking keeps both running
        # even if nothing uses their results.
        self.arrivals: list[NodeInRegion] = []
        self.fallible: list[NodeInRegion] = []

        # The current tile's indices, in the loop over tiles that is being lowered.
        self.tile_indices: Mapping[Symbol, Ref] = {}
        # For each real device, the results of its latest loop over tiles.
        self.last_tile_loop: dict[int, list[DeviceNode]] = defaultdict(list)

        self.markers = markers
        self.lock: Lock | None = None
        self.hazards = Hazards()
        self.needs_fences = self.hazards.of_all(partitioned.program.steps) == Hazard.BOTH
        # The nodes with side effects, for each op of the model and each device.
        self.effects: dict[Node, dict[int, list[DeviceNode]]] = _no_effects()
        # Whether it lowers one of several sections of the signature.
        self.is_section = False
        # The ends of the earlier sections that this one's side effects wait for.
        self.earlier_ends: Sequence[DeviceNode] = ()

    def for_section(self) -> "Context":
        """A context for the next section of this signature, which sees the earlier ones' tensors.

        A call may run one section and not another. So sections share no cached nodes, and their
        nodes are never outlined into the same piece.
        """
        self.graph.top.cache.clear()
        section = copy.copy(self)
        self.graph.read_symbol = section._read_symbol
        section.is_section = True
        section.step_of = {}
        section.last_tile_loop = defaultdict(list)
        section.effects = _no_effects()
        return section

    def emitter(self, device: int, scope: Scope, node: Node) -> Emitter:
        """An emitter whose nodes are named after this signature and an op of the model."""
        return Emitter(self.graph, device, scope, node_name(f"{self.prefix}/{node.name}"))

    def real_members(self, place: Place) -> Sequence[int]:
        return place.members(self.mesh.physical)

    def attribute_nodes(self, start: int, step: Step) -> None:
        """Records that the graph's nodes from position `start` on do this step's work."""
        self.step_of |= dict.fromkeys(self.graph.nodes[start:], step)

    def micro_batch_of(self, node: DeviceNode) -> int | None:
        """The micro-batch that a node works for, or None if it works for all of them."""
        is_shared = (
            MICRO not in self.mesh
            or MICRO in self.step_of[node].place.axes
            or node in self.graph.input_size_nodes
        )
        return None if is_shared else node.micro_batch

    def control_inputs(self, step: Step, device: int) -> list[DeviceNode]:
        """The nodes that a step's side effect on a real device must wait for.

        If an earlier op has its effects on the same devices as the step, the device waits only for
        its own, of all micro-batches. Otherwise it waits for those of every device.
        """
        members = set(self.real_members(step.place))
        awaited = []
        for control in step.node.controls:
            last_effects = [nodes[-1] for nodes in self.effects[control].values() if nodes]
            if {node.device for node in last_effects} == members:
                last_effects = [node for node in last_effects if node.device == device]
            awaited += last_effects
        return awaited

    def define(self, value: Sharded, blocks: Blocks) -> None:
        """Records a tensor's blocks, and annotates their producers with its shapes and layout."""
        self.blocks[value] = blocks
        global_shape = ShapeAttr(value.static_shape)
        layout = (
            "ragged" if value.explicit_indices else value.sharding.describe(value.dims, self.mesh)
        )
        has_local_shape = value.shape is not None and value.dtype not in HANDLES
        has_name = value in self._tensor_names and MICRO not in value.varying_axes

        for device in value.place.members(self.mesh):
            node, slot = blocks[device]
            is_remote = node.device != self.mesh.physical_device(device)
            is_annotated = LAYOUTS in node.attrs and node.attrs[LAYOUTS][slot]
            if is_remote or is_annotated:
                continue
            node.annotate(GLOBAL_SHAPES, slot, global_shape)
            node.annotate(LAYOUTS, slot, layout)
            if has_local_shape and not node.is_switch_or_merge:
                local_shape = dims.static(value.local_shape(self.mesh, device))
                node.annotate(LOCAL_SHAPES, slot, ShapeAttr(tuple(local_shape)))
            if has_name:
                node.annotate(TENSOR_NAMES, slot, self._tensor_names[value])

    def knows_sizes(self, value: Sharded) -> bool:
        """Whether every tensor from whose shape this one's sizes are read has been lowered."""
        if value.shape is None:
            return False
        symbols = (symbol for symbol in dims.symbols(value.dims) if symbol.kind == "size")
        return all(self._anchor_of(symbol) in self.blocks for symbol in symbols)

    def _anchor_of(self, symbol: Symbol) -> Sharded:
        """The tensor from which a symbol's value is read."""
        if isinstance(symbol.anchor, Sharded):
            return symbol.anchor
        return self._partitioned.anchors[symbol.anchor, symbol.kind]

    def _read_symbol(self, symbol: Symbol, emitter: Emitter) -> Ref:
        """Emits the nodes that bring a symbol's run-time value to the emitter's device."""
        if isinstance(symbol, TileSize):
            return self._compute_tile_size(symbol, emitter)
        if isinstance(symbol, TileIndex):
            return self.tile_indices[symbol]
        if symbol.kind == "input":
            return emitter.on(emitter.device, self.graph.top).received(self.input_sizes[symbol])
        anchor = self._anchor_of(symbol)
        if symbol.count or isinstance(symbol, Share):
            return read_count(symbol, anchor, self.blocks[anchor], emitter)

        # The host reads from the block of device 0.
        block = self.blocks[anchor][max(emitter.device, 0)]
        # Another device reads in the scope that produced the block. It may take no part in the
        # present loop or branch, and a function cannot receive from it.
        scope = emitter.scope if block.device == emitter.real_device else block.node.scope
        holder = emitter.at_producer_of(block, scope)
        if symbol.kind == "size":
            vector = holder.op("Shape", block, out_type=DType.int64)
        else:
            vector = holder.op("Reshape", block, [-1])
        return emitter.received(holder.op("GatherV2", vector, symbol.index, 0))

    def _compute_tile_size(self, symbol: TileSize, emitter: Emitter) -> Ref:
        """Emits a named size's formula, once for each iteration or outside all loops."""
        loop_scope = self.graph.tile_scope if symbol.kind == "tile" else None
        emitter = emitter.on(emitter.device, loop_scope or self.graph.top)

        def formula_of(size: TileSize) -> dims.Dim:
            return size.formulas[self.mesh.index(emitter.device, size.axes)]

        def missing(size: TileSize) -> list[TileSize]:
            operands = tile_sizes_in([formula_of(size)])
            return [each for each in operands if not emitter.has_computed(each)]

        # The chain is as long as the network is deep, which is too long for recursion.
        for earlier in in_order(missing(symbol), missing):
            emitter.ints(earlier.dim, DType.int64)
        return emitter.ints(formula_of(symbol), DType.int64)


def _no_effects() -> dict[Node, dict[int, list[DeviceNode]]]:
    return defaultdict(lambda: defaultdict(list))
