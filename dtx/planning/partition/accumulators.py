"""Lets a pending sum stay pending through a loop that only adds to it.

Each device then adds up its own partial results, and they are reduced once, after the loop. That is
how gradients are accumulated, and how a recurrent layer's are summed over time.

    total = While(zeros)                        %0 = While(AsPartial(zeros))
      body(total):                                body(total):
        %1 = AllReduce(MatMul(x, dy))     ->        return AddV2(total, MatMul(x, dy))
        return AddV2(total, %1)                 total = AllReduce(%0)
"""

from collections.abc import Container, Mapping

from dtx.ir import HANDLES, Node, Value
from dtx.ir.editing import Use, Users
from dtx.rules.factors import Factors
from dtx.sharding import MICRO, Reducer, Sharding


class Accumulators:
    """Finds the loop variables of one function that iterations add to and never read."""

    def __init__(
        self, users: Users, factors: Mapping[Node, Factors], *fixed: Container[Value]
    ) -> None:
        """The `fixed` tensors must be finished where they are computed, as a pinned one must."""
        self._users = users
        self._factors = factors
        self._fixed = fixed

    def of(self, loop: Node) -> dict[int, list[Use]]:
        """By position, each accumulator's uses from the start of an iteration to its end."""
        chains = {position: self._chain(loop, position) for position in range(len(loop.outputs))}
        return {position: chain for position, chain in chains.items() if chain}

    def _chain(self, loop: Node, position: int) -> list[Use]:
        condition, body = loop.regions
        value = body.args[position]
        shape = value.shape
        if self._users.count(condition.args[position]) or loop.outputs[position].shape != shape:
            return []
        chain: list[Use] = []
        while self._users.count(value) == 1 and self._may_be_pending(value):
            if value is body.results[position]:
                return chain
            if not self._users.uses(value) or value.shape != shape:
                break
            (use,) = self._users.uses(value)
            is_nested = use.node.is_loop and self._chain(use.node, use.position)
            if use.node not in body.nodes or not (is_nested or self._is_sum(use.node)):
                break
            chain.append(use)
            value = use.node.outputs[use.position if is_nested else 0]
        return []

    def _may_be_pending(self, value: Value) -> bool:
        is_fixed = value.anchored or any(value in fixed for fixed in self._fixed)
        return value.shape is not None and value.dtype not in HANDLES and not is_fixed

    def _is_sum(self, node: Node) -> bool:
        """Whether it is linear in all operands, and pairs off their elements: a sum or a copy."""
        if node not in self._factors:
            return False
        rule = self._factors[node].rule
        is_linear = rule.is_identity or (Reducer.ADD in rule.linear and rule.linear_in is None)
        has_one_shape = len({value.shape for value in (*node.inputs, *node.outputs)}) == 1
        return (
            is_linear and has_one_shape and all(each == rule.results[0] for each in rule.operands)
        )


def partial_sharding(carried: Sharding, terms: list[Sharding]) -> Sharding | None:
    """The sharding in which an accumulator can take these terms without any transfer.

    There is none if the terms are scattered as they are reduced. The accumulator would then have to
    be larger than its sharding says, and that sharding is what saves the memory.
    """
    are_sums = all(term.reducer in (Reducer.ADD, Reducer.PICK) for term in terms)
    forms = {(term.dims, term.pending) for term in terms}
    if not are_sums or len(forms) != 1:
        return None
    dims, pending = forms.pop()
    # An accumulator for each micro-batch would multiply the memory too.
    if dims != carried.dims or MICRO in pending:
        return None
    return Sharding(dims, pending, Reducer.ADD)
