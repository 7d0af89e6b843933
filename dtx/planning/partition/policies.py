"""Fixed policies of the partitioner. Propagation and the search apply them too, so all agree."""

from collections.abc import Container, Iterable, Mapping, Sequence

from dtx.ir import Dim, Graph, Node, Value, dims, traversal
from dtx.ir.editing import Users
from dtx.rules import Trait, has
from dtx.rules.factors import Factors
from dtx.sharding import Axes, CostModel, Mesh, Reducer, Sharding
from dtx.spmd import Assignment


def must_stay_unsplit(value: Value, size: Dim) -> bool:
    """Whether devices learn this size of a tensor by measuring their own copy of that tensor.

    A device that had only a block would measure the wrong size. A count is the exception, since
    each of its blocks has a symbol of its own.
    """
    return any(
        symbol.anchor is value and symbol.kind == "size" and not symbol.count
        for symbol in dims.symbols([size])
    )


def linear_operands(node: Node, factors: Factors, cost_model: CostModel) -> list[int]:
    """The positions of the operands whose pending reduction may be put off until after the op.

    The op must be linear in them, and its results must be no larger than they are.
    """
    rule = factors.rule
    if not node.outputs or not (rule.linear or rule.is_identity):
        return []
    if rule.linear_in is not None:
        positions = [rule.linear_in]
    else:
        positions = [
            position
            for position, entries in enumerate(rule.operands)
            if isinstance(entries, Sequence)
        ]
    before = _elements((node.inputs[position] for position in positions), cost_model)
    after = _elements(node.outputs, cost_model)
    return positions if after <= before else []


def _elements(values: Iterable[Value], cost_model: CostModel) -> int:
    return sum(cost_model.size(dims.product(value.dims)) for value in values)


def _reducer_after(factors: Factors | None, reducer: Reducer | None) -> Reducer | None:
    """What a pending reduction becomes by passing through an op; None if it cannot pass."""
    if factors is None or reducer is None:
        return None
    return reducer if factors.rule.is_identity else factors.rule.linear.get(reducer)


def pending_after(factors: Factors | None, sharding: Sharding) -> tuple[Axes, Reducer | None]:
    """The axes and the reducer that are pending after an op, if its operand has this sharding.

    The reducer is None if the operand's reduction cannot pass through the op.
    """
    return sharding.pending, _reducer_after(factors, sharding.reducer)


def passing_assignment(
    node: Node, factors: Factors, held: Mapping[int, Sharding], mesh: Mesh
) -> Assignment | None:
    """The assignment under which pending reductions pass through an op, if there is one.

    `held` has the shardings of the op's linear operands, by position. They must all have the same
    reduction pending, and the op must be able to take them without a relayout.
    """
    pending = {pending_after(factors, sharding) for sharding in held.values()}
    if len(pending) != 1:
        return None
    _, reducer = pending.pop()
    if reducer is None or factors.misaligned:
        return None
    proposals = [
        factors.to_assignment(factors.operands[position] or [], sharding, mesh)
        for position, sharding in held.items()
    ]
    assignment, _ = factors.merge(proposals, mesh)
    needed = factors.operand_shardings(node, assignment, mesh)
    needs_relayout = any(
        needed[position] != sharding.reduced for position, sharding in held.items()
    )
    splits_special_label = not assignment.keys().isdisjoint(factors.rule.expand_if_split)
    return None if needs_relayout or splits_special_label else assignment


class Usage:
    """The policies that depend on how one function uses its tensors."""

    def __init__(self, graph: Graph, pins: Container[Value]) -> None:
        self.users = Users(graph)
        self._written = traversal.written_resources(graph)
        self._pins = pins

    def is_read_once(self, node: Node) -> bool:
        """Whether the op reads a variable that the function never changes.

        All such reads of a variable share one step, and so one gather if that is needed.
        """
        return (
            has(node, Trait.READS_VARIABLE)
            and node.inputs[0] not in self._written
            and node.outputs[0].shape is not None
        )

    def is_resharded_at_once(self, value: Value, is_pending: bool) -> bool:
        """Whether a tensor gets its propagated sharding right after its op, and not at its use.

        A pinned tensor does. So does one with a pending reduction, unless it has a single user,
        which may need only a block of it, or may pass the reduction on.
        """
        return value in self._pins or (is_pending and self.users.count(value) > 1)

    def shrinkage(
        self, value: Value, factors: Mapping[Node, Factors], cost_model: CostModel
    ) -> float:
        """The share of a lookup's result that is left when its pending reduction is finished.

        It is below 1 if the reduction passes through ops that make the result smaller, as pooling
        does.
        """
        last = value
        reducer: Reducer | None = Reducer.PICK
        while self.users.uses(last) and not self.is_resharded_at_once(last, is_pending=True):
            user, position = self.users.uses(last)[-1]
            if user not in factors:
                break
            if linear_operands(user, factors[user], cost_model) != [position]:
                break
            reducer = _reducer_after(factors[user], reducer)
            if reducer is None:
                break
            last = user.outputs[0]
        before = _elements([value], cost_model)
        after = _elements([last], cost_model)
        return after / before if before else 1
