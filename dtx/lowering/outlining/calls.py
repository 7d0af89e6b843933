"""Which pieces become calls: first those that XLA compiles, then those that devices have in common."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

from dtx.emit import DeviceNode, Ref
from dtx.ir import DType
from dtx.lowering.compilable import Obstacles, Policy, computes, holds_op, needs_xla, with_guard
from dtx.lowering.device_graphs.context import Context
from dtx.lowering.device_graphs.variables import SAVER
from dtx.lowering.outlining.outliner import Outliner
from dtx.lowering.outlining.pieces import Piece, divided_lists, find_pieces
from dtx.lowering.tf_devices import DeviceAssigner
from dtx.rules.helpers.xla_semantics import restatement_of
from dtx.spmd import Collective, Step
from dtx.tf.conventions import NO_INLINE
from dtx.tf.ops.random_ops import DRAW, STAND_IN
from dtx.tf.ops.registry import is_current
from dtx.tf.ops.xla import MUST_COMPILE
from dtx.tf.serialize import unoptimised

LEAST_NODES = 48  # that the calls of one function stand for. Fewer load sooner as they are.
_DIVIDED_LIST = "its list is used outside compiled code too"


class Calls:
    def __init__(
        self, nodes: list[DeviceNode], contexts: Sequence[Context], spare: Collection[DeviceNode]
    ) -> None:
        self._outliner, self._spare, self._sizes = Outliner(nodes), spare, contexts[0].graph.sizes
        self._mesh = contexts[0].mesh
        self._served = {node: step for context in contexts for node, step in context.served.items()}
        self._contexts = {node: context for context in contexts for node in context.served}

    @property
    def nodes(self) -> list[DeviceNode]:
        return self._outliner.nodes

    def _movable(self) -> Iterator[DeviceNode]:
        for node in filter(self._served.__contains__, self.nodes):
            is_fixed = (
                node.steers or node.scope.pivots.get(node.device) is node or node in self._spare
            )
            if not is_fixed and not node.is_constant:
                yield node

    def _pieces(
        self, nodes: Collection[DeviceNode], apart: Mapping[DeviceNode, Hashable]
    ) -> list[Piece]:
        """Nodes in `apart` share a piece only with those that have the same key there."""
        contexts = {node: self._contexts[node] for node in nodes}
        kinds = {
            node: (each, each.micro_batch_of(node), apart.get(node))
            for node, each in contexts.items()
        }
        heavy = {node for node in nodes if self._served[node].has_flops}
        return find_pieces(self.nodes, kinds, heavy) if nodes else []

    def _by_signature(self, pieces: Sequence[Piece]) -> dict[str, list[Piece]]:
        found = defaultdict(list)
        for piece in pieces:
            found[self._contexts[piece[0]].prefix].append(piece)
        return found

    def compile(self, policy: Policy) -> None:
        """Notes in each signature's context what it did."""
        served, obstacles = self._served, Obstacles(policy, self._served, self._sizes)
        movable = [node for node in self._movable() if node not in self._sizes]
        chosen = {
            step
            for step in {*served.values()}
            if needs_xla(step) or (policy.wants(step) and computes(step))
        }
        wanted = [node for node in movable if served[node] in chosen]
        if not any(map(self._is_work, wanted)):
            return
        reasons = {node: reason for node in wanted if (reason := obstacles.of(node))}
        lone = (
            node for node, reason in reasons.items() if obstacles.is_compiled_alone(node, reason)
        )
        alone = {each: node for node in lone for each in with_guard(node)}
        reasons = {node: reason for node, reason in reasons.items() if node not in alone}
        pieces = self._pieces([node for node in wanted if node not in reasons], alone)
        while divided := divided_lists(self.nodes, pieces).intersection(wanted) - reasons.keys():
            reasons |= dict.fromkeys(divided, _DIVIDED_LIST)
            pieces = self._pieces([node for node in wanted if node not in reasons], alone)
        pieces = [piece for piece in pieces if any(map(self._is_work, piece))]

        for piece in pieces:
            record = self._contexts[piece[0]].compilation
            record.pieces[piece[0].device] += 1
            inner = (
                each
                for node in piece
                for each in node.walk()
                if each in served and self._is_work(each)
            )
            record.compiled |= dict.fromkeys(served[node].node for node in inner)
        for node in filter(self._is_work, filter(reasons.__contains__, wanted)):
            record, origin = self._contexts[node].compilation, served[node].node
            if node.bodies or node.is_like(origin) or origin not in record.compiled:
                record.left_out.setdefault(origin, reasons[node])
            if origin not in policy.refused and _is_written_for_xla(node, served[node]):
                record.refused[origin] = reasons[node]
        # Without the names of their nodes, the layers of a model are alike too, and are compiled once.
        self._outliner.outline(
            self._by_signature(pieces), {MUST_COMPILE: True, NO_INLINE: True}, is_named=False
        )

    def _is_work(self, node: DeviceNode) -> bool:
        """Cutting and joining what is sent are not worth a call of their own."""
        step = self._served[node]
        return not (
            node.is_copy
            or node.is_constant
            or step.node.is_constant
            or isinstance(step, Collective)
        )

    def share(self, placement: DeviceAssigner) -> None:
        """A function pays even if it is called once: `tf.saved_model.load` copies the graph for each signature."""

        def is_worth(alike: Sequence[Piece]) -> bool:
            return len(alike) * sum(1 for node in alike[0] for _ in node.walk()) >= LEAST_NODES

        nodes = [
            node
            for node in self._movable()
            if _suits_functions(node) and not placement.is_displaced(node)
        ]
        uneven = dict.fromkeys(self._uneven(nodes), True)
        self._outliner.outline(self._by_signature(self._pieces(nodes, uneven)), is_worth=is_worth)

    def _uneven(self, nodes: Collection[DeviceNode]) -> set[DeviceNode]:
        """Those that work out sizes, or serve a step that devices do in different ways. One would spoil its piece."""
        ops: dict[Step, dict[tuple[int, int], list[str]]] = defaultdict(lambda: defaultdict(list))
        for node in (node for node in nodes if node not in self._sizes):
            ops[self._served[node]][node.device, node.micro_batch].append(node.op)
        uneven = {
            step
            for step, each in ops.items()
            if len(each) < len(step.at.members(self._mesh)) or len({*map(tuple, each.values())}) > 1
        }
        return {node for node in nodes if node in self._sizes or self._served[node] in uneven}

    def bundle_handles(
        self, weights: Collection[DeviceNode], assignments: Collection[DeviceNode]
    ) -> None:
        """Let each signature, and the restoring, find a device's weights through one call. A handle only names its
        variable, so those have copies of their own, and the graph's stay where tools look for them.
        """
        users: dict[tuple[str, int], list[DeviceNode]] = defaultdict(list)
        for node in (
            node for node in self.nodes if any(ref.node in weights for ref in node.inputs)
        ):
            if node in assignments or node in self._contexts:
                users[
                    self._contexts[node].prefix if node in self._contexts else SAVER, node.device
                ].append(node)
        pieces: dict[str, list[Piece]] = defaultdict(list)
        for (scope, _), nodes in users.items():
            copies = {
                ref.node: ref.node.bare_copy()
                for node in nodes
                for ref in node.inputs
                if ref.node in weights
            }
            if len(copies) >= LEAST_NODES:
                for node in nodes:
                    node.inputs = [
                        Ref(copies.get(ref.node, ref.node), ref.slot) for ref in node.inputs
                    ]
                self.nodes.extend(copies.values())
                pieces[scope].append([*copies.values(), *(nodes if scope == SAVER else ())])
        # Restoring runs once, and would take far longer to optimise than to run.
        as_it_is = {NO_INLINE: True, "config_proto": unoptimised()}
        self._outliner.outline({SAVER: pieces.pop(SAVER, [])}, as_it_is, is_named=False)
        self._outliner.outline(pieces, is_named=False)


def _is_written_for_xla(node: DeviceNode, step: Step) -> bool:
    """Whether it would have been written otherwise, had it been known to stay outside."""
    if step.regions:
        return bool(node.bodies) and not step.map_axes
    return restatement_of(step.node) is not None and holds_op(node, step)


def _suits_functions(node: DeviceNode) -> bool:
    """Validation finds the draws in the graph itself. A function has no version, and so cannot hold a retired op.
    What joins the parts from other devices would need a node for each of them to receive it.
    """
    if any(ref.device != node.device for ref in node.inputs):
        return False
    is_draw = DRAW in node.attrs or STAND_IN in node.attrs
    return is_current(node.op) and not is_draw and DType.resource not in node.dtypes
