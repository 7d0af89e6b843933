"""Chooses the nodes that become calls: those that XLA compiles, and those that devices share."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

from dtx.emit import DeviceNode, Ref
from dtx.ir import DType
from dtx.lowering.compilable import LIST_ESCAPES, CompilePolicy, is_computation, needs_xla
from dtx.lowering.device_graphs.context import Context
from dtx.lowering.device_graphs.saver import SAVER
from dtx.lowering.outlining.obstacles import Obstacles, holds_op, is_tracked_draw
from dtx.lowering.outlining.outliner import Outliner
from dtx.lowering.outlining.pieces import Piece, find_pieces, nodes_of_escaping_lists
from dtx.lowering.tf_devices import DeviceAssigner
from dtx.rules.helpers.xla_semantics import restatement_of
from dtx.spmd import Collective, Step
from dtx.tf.conventions import NO_INLINE
from dtx.tf.ops.registry import is_current
from dtx.tf.ops.xla import MUST_COMPILE
from dtx.tf.serialize import config_without_grappler

# A shared function must replace at least this many nodes, over all its calls. Fewer nodes load
# faster if they stay in the graph.
LEAST_NODES = 48


class OutliningRounds:
    """Outlines a linked graph in three rounds: `compile`, `bundle_handles` and `share`."""

    def __init__(
        self,
        nodes: list[DeviceNode],
        contexts: Sequence[Context],
        for_validation: Collection[DeviceNode],
    ) -> None:
        self._outliner = Outliner(nodes)
        self._for_validation = for_validation
        self._mesh = contexts[0].mesh
        self._input_size_nodes = contexts[0].graph.input_size_nodes
        self._step_of: dict[DeviceNode, Step] = {}
        self._context_of: dict[DeviceNode, Context] = {}
        for context in contexts:
            self._step_of |= context.step_of
            self._context_of |= dict.fromkeys(context.step_of, context)

    @property
    def nodes(self) -> list[DeviceNode]:
        """The graph after the rounds that have run so far."""
        return self._outliner.nodes

    # Round 1

    def compile(self, policy: CompilePolicy) -> None:
        """Outlines the pieces that XLA compiles, and records them in each `Context.compilation`."""
        wanted_steps = {
            step
            for step in set(self._step_of.values())
            if needs_xla(step) or (policy.wants(step) and is_computation(step))
        }
        wanted = [
            node
            for node in self._movable_nodes()
            if node not in self._input_size_nodes and self._step_of[node] in wanted_steps
        ]
        if not any(self._is_worth_compiling(node) for node in wanted):
            return

        pieces, reasons = self._compilable_pieces(wanted, policy)
        for piece in pieces:
            self._record_compiled(piece)
        for node in wanted:
            if node in reasons and self._is_worth_compiling(node):
                self._record_left_out(node, reasons[node], policy)
        # Without the names of their nodes, a model's layers are alike too, and are compiled once.
        attrs = {MUST_COMPILE: True, NO_INLINE: True}
        self._outliner.outline(self._by_signature(pieces), attrs, keeps_names=False)

    def _compilable_pieces(
        self, wanted: Sequence[DeviceNode], policy: CompilePolicy
    ) -> tuple[list[Piece], dict[DeviceNode, str]]:
        """Returns the pieces to compile, and the reason for each node that has an obstacle."""
        obstacles = Obstacles(policy, self._step_of, self._input_size_nodes)
        reasons = {}
        for node in wanted:
            if reason := obstacles.of(node):
                reasons[node] = reason

        # Each node that gets a call of its own is the key of that call.
        isolated: dict[DeviceNode, Hashable] = {}
        for node, reason in reasons.items():
            if obstacles.must_compile_alone(node, reason):
                isolated[node] = node
                if node.bodies:
                    # XLA must see the index of a guard, or it compiles both branches.
                    isolated[node.inputs[0].node] = node
        for node in isolated:
            reasons.pop(node, None)

        # A list cannot cross the boundary of compiled code. Leaving its nodes out changes the
        # pieces, after which other lists may cross.
        while True:
            candidates = [node for node in wanted if node not in reasons]
            pieces = self._find_pieces(candidates, isolated)
            escaping = nodes_of_escaping_lists(self.nodes, pieces).intersection(candidates)
            if not escaping:
                break
            reasons |= dict.fromkeys(escaping, LIST_ESCAPES)
        return [piece for piece in pieces if any(map(self._is_worth_compiling, piece))], reasons

    def _is_worth_compiling(self, node: DeviceNode) -> bool:
        """Whether a node justifies a compiled call. Slicing and joining for transfers does not."""
        step = self._step_of[node]
        is_trivial = node.is_copy or node.is_constant or step.node.is_constant
        return not is_trivial and not isinstance(step, Collective)

    def _record_compiled(self, piece: Piece) -> None:
        compilation = self._context_of[piece[0]].compilation
        compilation.pieces[piece[0].device] += 1
        for node in piece:
            for inner in node.walk():
                if inner in self._step_of and self._is_worth_compiling(inner):
                    compilation.compiled[self._step_of[inner].node] = None

    def _record_left_out(self, node: DeviceNode, reason: str, policy: CompilePolicy) -> None:
        compilation = self._context_of[node].compilation
        step = self._step_of[node]
        origin = step.node
        # An op that is compiled is not reported for a helper node around it that is not.
        is_helper = not node.bodies and not node.is_op_of(origin)
        if not (is_helper and origin in compilation.compiled):
            compilation.left_out.setdefault(origin, reason)
        if origin not in policy.refused and _is_written_for_xla(node, step):
            compilation.refused[origin] = reason

    # Round 2

    def bundle_handles(
        self, handles: Collection[DeviceNode], assignments: Collection[DeviceNode]
    ) -> None:
        """Lets each signature, and the restore op, get a device's weight handles from one call.

        A handle only names its variable. So each call holds copies of the handles, and the
        originals stay in the graph, where tools look for them. The restore op's call holds its
        `assignments` too.
        """
        pieces: dict[str, list[Piece]] = defaultdict(list)
        for (prefix, _), users in self._users_by_caller(handles, assignments).items():
            used = dict.fromkeys(ref.node for user in users for ref in user.inputs)
            copies = {node: node.without_annotations() for node in used if node in handles}
            if len(copies) < LEAST_NODES:
                continue
            for user in users:
                user.inputs = [Ref(copies.get(ref.node, ref.node), ref.slot) for ref in user.inputs]
            self.nodes.extend(copies.values())
            piece = list(copies.values())
            if prefix == SAVER:
                piece += users
            pieces[prefix].append(piece)

        # Restoring runs once, and would take far longer to optimise than to run.
        attrs = {NO_INLINE: True, "config_proto": config_without_grappler()}
        self._outliner.outline({SAVER: pieces.pop(SAVER, [])}, attrs, keeps_names=False)
        self._outliner.outline(pieces, keeps_names=False)

    def _users_by_caller(
        self, handles: Collection[DeviceNode], assignments: Collection[DeviceNode]
    ) -> dict[tuple[str, int], list[DeviceNode]]:
        """The nodes that take any of these handles, by name scope and device."""
        users = defaultdict(list)
        for node in self.nodes:
            if not any(ref.node in handles for ref in node.inputs):
                continue
            if node in self._context_of:
                users[self._context_of[node].prefix, node.device].append(node)
            elif node in assignments:
                users[SAVER, node.device].append(node)
        return users

    # Round 3

    def share(self, assigner: DeviceAssigner) -> None:
        """Outlines the remaining pieces, so that devices which do the same call one function.

        A function pays even if it is called only once, since `tf.saved_model.load` copies the graph
        for each signature.
        """
        nodes = [
            node
            for node in self._movable_nodes()
            if _can_be_in_function(node) and not assigner.is_kept_on_cpu(node)
        ]
        pieces = self._find_pieces(nodes, dict.fromkeys(self._device_specific(nodes), True))
        self._outliner.outline(self._by_signature(pieces), least_nodes=LEAST_NODES)

    def _device_specific(self, nodes: Collection[DeviceNode]) -> list[DeviceNode]:
        """The nodes that compute sizes, or serve a step that devices do in different ways.

        One of these would keep its piece from matching those of the other devices.
        """
        # For each step, the ops that each pair of a real device and a micro-batch runs.
        ops: dict[Step, dict[tuple[int, int], list[str]]] = defaultdict(lambda: defaultdict(list))
        for node in nodes:
            if node not in self._input_size_nodes:
                ops[self._step_of[node]][node.device, node.micro_batch].append(node.op)

        uneven_steps = set()
        for step, ops_by_member in ops.items():
            has_idle_member = len(ops_by_member) < len(step.place.members(self._mesh))
            variants = {tuple(member_ops) for member_ops in ops_by_member.values()}
            if has_idle_member or len(variants) > 1:
                uneven_steps.add(step)
        return [
            node
            for node in nodes
            if node in self._input_size_nodes or self._step_of[node] in uneven_steps
        ]

    # Shared by the rounds

    def _movable_nodes(self) -> Iterator[DeviceNode]:
        """The nodes that may go into a piece. Constants do not; they are copied into functions."""
        for node in self.nodes:
            if node not in self._step_of or node in self._for_validation:
                continue
            is_pivot = node.scope.pivots.get(node.device) is node
            if not (is_pivot or node.is_control_primitive or node.is_constant):
                yield node

    def _find_pieces(
        self, nodes: Collection[DeviceNode], keys: Mapping[DeviceNode, Hashable]
    ) -> list[Piece]:
        """Groups nodes into pieces, each of one section and one micro-batch.

        A node that has one of the `keys` shares a piece only with nodes that have the same.
        """
        if not nodes:
            return []
        kinds = {}
        for node in nodes:
            context = self._context_of[node]
            kinds[node] = (context, context.micro_batch_of(node), keys.get(node))
        heavy = {node for node in nodes if self._step_of[node].has_flops}
        return find_pieces(self.nodes, kinds, heavy)

    def _by_signature(self, pieces: Sequence[Piece]) -> dict[str, list[Piece]]:
        by_prefix = defaultdict(list)
        for piece in pieces:
            by_prefix[self._context_of[piece[0]].prefix].append(piece)
        return by_prefix


def _is_written_for_xla(node: DeviceNode, step: Step) -> bool:
    """Whether a node would have been written differently, had it been known to run without XLA."""
    if step.regions:
        return bool(node.bodies) and not step.map_axes
    return restatement_of(step.node) is not None and holds_op(node, step)


def _can_be_in_function(node: DeviceNode) -> bool:
    """Whether a node may go into a function that devices share."""
    # Each operand from another device would need one more node, to receive it before the call.
    if any(ref.device != node.device for ref in node.inputs):
        return False
    # A function has no GraphDef version, and so cannot hold a deprecated op.
    if not is_current(node.op):
        return False
    return not is_tracked_draw(node) and DType.resource not in node.dtypes
