"""Which pieces become calls: first those that XLA compiles, then those that devices have in common."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from dtx.emit import DeviceNode
from dtx.ir import DType, Effect
from dtx.lowering.compilable import Obstacles, Policy, is_check
from dtx.lowering.context import Context
from dtx.lowering.outlining import Outliner
from dtx.lowering.pieces import Piece, divided_lists, find_pieces
from dtx.lowering.placement import Placement
from dtx.rules import Trait, has
from dtx.spmd import Collective, Compute, Step
from dtx.tf.draws import DRAW, STAND_IN
from dtx.tf.registry import is_current

LEAST_SAVING = 24  # nodes. A function that saves fewer takes longer to load than they would.
_DIVIDED_LIST = "its list is used outside compiled code too"


class Calls:
    def __init__(self, nodes: list[DeviceNode], contexts: Sequence[Context], spare: Collection[DeviceNode]) -> None:
        self._outliner, self._spare, self._sizes = Outliner(nodes), spare, contexts[0].graph.sizes
        self._served = {node: step for context in contexts for node, step in context.served.items()}
        self._contexts = {node: context for context in contexts for node in context.served}

    @property
    def nodes(self) -> list[DeviceNode]:
        return self._outliner.nodes

    def _movable(self) -> Iterator[DeviceNode]:
        for node in filter(self._served.__contains__, self.nodes):
            is_fixed = node.steers or node.scope.pivots.get(node.device) is node or node in self._spare
            if not is_fixed and not node.is_constant and node not in self._sizes:
                yield node

    def _pieces(self, nodes: Collection[DeviceNode]) -> list[Piece]:
        heavy = {node for node in nodes if isinstance(step := self._served[node], Compute) and step.work}
        return find_pieces(self.nodes, {node: self._contexts[node] for node in nodes}, heavy) if nodes else []

    def _by_signature(self, pieces: Sequence[Piece]) -> dict[str, list[Piece]]:
        found = defaultdict(list)
        for piece in pieces:
            found[self._contexts[piece[0]].prefix].append(piece)
        return found

    def compile(self, policy: Policy) -> None:
        """Notes in each signature's context what it did."""
        served, obstacles = self._served, Obstacles(policy, self._served, self._sizes)
        wanted = [node for node in self._movable() if policy.wants(served[node]) and _computes(served[node])]
        if not any(map(self._is_work, wanted)):
            return
        reasons = {node: reason for node in wanted if (reason := obstacles.of(node))}
        pieces = self._pieces([node for node in wanted if node not in reasons])
        while divided := divided_lists(self.nodes, pieces).intersection(wanted) - reasons.keys():
            reasons |= dict.fromkeys(divided, _DIVIDED_LIST)
            pieces = self._pieces([node for node in wanted if node not in reasons])
        pieces = [piece for piece in pieces if any(map(self._is_work, piece))]

        for piece in pieces:
            record = self._contexts[piece[0]].compilation
            record.pieces[piece[0].device] += 1
            inner = (each for node in piece for each in node.walk() if each in served and self._is_work(each))
            record.compiled |= dict.fromkeys(served[node].node for node in inner)
        for node in filter(self._is_work, filter(reasons.__contains__, wanted)):
            record, origin = self._contexts[node].compilation, served[node].node
            if node.bodies or node.is_like(origin) or origin not in record.compiled:
                record.left_out.setdefault(origin, reasons[node])
        self._outliner.outline(self._by_signature(pieces), compiled=True, is_worth=lambda alike: True)

    def _is_work(self, node: DeviceNode) -> bool:
        """Cutting and joining what is sent are not worth a call of their own."""
        step = self._served[node]
        return not (node.is_copy or node.is_constant or step.node.is_constant or isinstance(step, Collective))

    def share(self, placement: Placement) -> None:
        def is_worth(alike: Sequence[Piece]) -> bool:
            return (len(alike) - 1) * sum(1 for node in alike[0] for _ in node.walk()) >= LEAST_SAVING

        nodes = [node for node in self._movable() if _suits_functions(node) and not placement.is_displaced(node)]
        self._outliner.outline(self._by_signature(self._pieces(nodes)), compiled=False, is_worth=is_worth)


def _computes(step: Step) -> bool:
    """The others read or set a variable, or check sizes. XLA would make none of that faster."""
    is_state = step.effect == Effect.WRITES or has(step.node, Trait.READS_VARIABLE)
    return bool(step.regions) or not (is_state or is_check(step))


def _suits_functions(node: DeviceNode) -> bool:
    """Validation finds the draws in the graph itself. A function has no version, and so cannot hold a retired op."""
    is_draw = DRAW in node.attrs or STAND_IN in node.attrs
    return is_current(node.op) and not is_draw and DType.resource not in node.dtypes
