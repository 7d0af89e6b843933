"""Finds the cheap ops behind a tensor, which could run again after a transfer and not before it."""

from collections.abc import Collection, Container, Iterable, Mapping
from typing import NamedTuple

from dtx.ir import HANDLES, DType, Effect, Node, Value, dims
from dtx.rules import Trait, has
from dtx.rules.factors import Factors
from dtx.sharding import CostModel

MAX_OPS = 24  # that run again for one tensor. Unpacking 4-bit weights takes about a dozen.
_MAX_BYPASS = 3  # ops in a row


class _Cut(NamedTuple):
    """Tensors from which another can be computed, and the ops that do that, in their order."""

    sources: frozenset[Value]
    ops: tuple[Node, ...]


class CheapOps:
    """Answers for the tensors of one model, whatever their shardings."""

    def __init__(
        self, factors: Mapping[Node, Factors], cost_model: CostModel, *fixed: Container[Value]
    ) -> None:
        """The `fixed` tensors must be used as their ops leave them, as a pinned one must."""
        self._factors = factors
        self._cost_model = cost_model
        self._fixed = fixed
        self._cuts: dict[Value, tuple[_Cut, _Cut]] = {}

    def producer(self, value: Value) -> Node | None:
        """A tensor's op, if that has no side effect and takes a few operations for each element."""
        node = value.producer
        if node is None or node not in self._factors or node.effect != Effect.NONE:
            return None
        rule = self._factors[node].rule
        is_costly = rule.flops is not None or rule.decomposes or rule.split_together
        # The ops that may fail are those of linear algebra, decoders and the like, and lookups.
        if is_costly or (node.may_fail and not has(node, Trait.GATHERS)):
            return None
        if value.is_known or any(value in fixed for fixed in self._fixed):
            return None
        is_measured = any(result.anchored for result in node.outputs)
        tensors = (*self.operands(node), *node.outputs)
        return node if all(map(_is_plain, tensors)) and not is_measured else None

    def operands(self, node: Node) -> list[Value]:
        """The operands that an op reads."""
        read = zip(node.inputs, self._factors[node].operands, strict=True)
        return [value for value, dim_factors in read if dim_factors is not None]

    def widening(self, value: Value) -> tuple[Node, ...]:
        """The ops that compute a tensor from the fewest bytes. There are none if it has those.

        For a dequantised weight they lead from its codes, and for repeated heads from the heads.
        """
        nearest, _ = self._narrowest_cuts(value, MAX_OPS)
        return nearest.ops

    def with_bypasses(self, ops: Collection[Node]) -> set[Node]:
        """These ops, and those that lead from an operand of one of them to that of another.

        Otherwise both of those operands would move, as in `x * cos + rotate(x) * sin`.
        """
        read = {value for op in ops for value in self.operands(op) if not value.is_known}

        def path_from_read(value: Value, depth: int) -> set[Node]:
            node = self.producer(value) if depth else None
            if node is None:
                return set()
            operands = self.operands(node)
            behind = {op for each in operands for op in path_from_read(each, depth - 1)}
            return {node, *behind} if behind or not read.isdisjoint(operands) else set()

        return set(ops).union(*(path_from_read(value, _MAX_BYPASS) for value in read))

    def size(self, values: Iterable[Value]) -> int:
        """The global bytes of these tensors. Every device has those that are known."""
        return sum(
            self._cost_model.size(dims.product(value.dims)) * value.dtype.size
            for value in values
            if not value.is_known
        )

    def _narrowest_cuts(self, value: Value, depth: int) -> tuple[_Cut, _Cut]:
        """Of the cuts with the fewest bytes, the nearest and the farthest.

        Only the farthest shows that two tensors have one source, as the halves of packed codes do.
        """
        if value in self._cuts:
            return self._cuts[value]
        cuts = [_Cut(frozenset([value]), ())]
        if not depth:
            return cuts[0], cuts[0]
        if node := self.producer(value):
            pairs = [self._narrowest_cuts(operand, depth - 1) for operand in self.operands(node)]
            for behind in ([near for near, _ in pairs], [far for _, far in pairs]):
                sources = frozenset(source for each in behind for source in each.sources)
                ops = (*dict.fromkeys(op for each in behind for op in each.ops), node)
                if len(ops) <= MAX_OPS:
                    cuts.append(_Cut(sources, ops))
        fewest = min(self.size(cut.sources) for cut in cuts)
        narrowest = [cut for cut in cuts if self.size(cut.sources) == fewest]
        self._cuts[value] = (narrowest[0], narrowest[-1])
        return self._cuts[value]


def _is_plain(value: Value) -> bool:
    """Whether it is an array of numbers whose blocks' sizes do not depend on data."""
    if value.shape is None or value.dtype in (*HANDLES, DType.string):
        return False
    return not any(symbol.count for symbol in dims.symbols(value.shape))
