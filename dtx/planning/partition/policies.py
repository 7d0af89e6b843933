"""Choices that the planner always makes alike. The search prices by these too, so the two agree."""

from collections.abc import Container, Mapping, Sequence

from dtx.ir import Graph, Node, Value, dims, traversal
from dtx.ir.editing import Users
from dtx.rules import Trait, has
from dtx.rules.declaration import ANY_REDUCER
from dtx.rules.factors import Factors
from dtx.sharding import Axes, CostModel, Mesh, Reducer, Sharding
from dtx.spmd import Assignment


def linear_operands(node: Node, factors: Factors, cost_model: CostModel) -> list[int]:
    """The operands whose pending reductions could wait until after the op, which must make nothing larger."""
    if not node.outputs or not (factors.rule.linear or factors.rule.copies):
        return []
    linear = [
        at for at, entries in enumerate(factors.rule.operands) if isinstance(entries, Sequence)
    ]
    linear = linear if factors.rule.linear_in is None else [factors.rule.linear_in]
    sides = ([node.inputs[at] for at in linear], node.outputs)
    before, after = (
        sum(cost_model.size(dims.product(value.dims)) for value in values) for values in sides
    )
    return linear if after <= before else []


def passes_as(factors: Factors | None, sharding: Sharding) -> tuple[Axes, Reducer | None]:
    """What would be pending in an op's result, if an operand's reduction waited. No reducer means that it cannot."""
    passing = {} if factors is None else ANY_REDUCER if factors.rule.copies else factors.rule.linear
    return sharding.pending, sharding.reducer and passing.get(sharding.reducer)


def passing_assignment(
    node: Node, factors: Factors, held: Mapping[int, Sharding], mesh: Mesh
) -> Assignment | None:
    """The split under which the op takes its linear operands as they are `held`, if their reductions can wait."""
    pending = {passes_as(factors, sharding) for sharding in held.values()}
    if len(pending) != 1 or not pending.pop()[1] or factors.misaligned:
        return None
    wishes = (
        factors.read(factors.operands[at] or [], sharding, mesh) for at, sharding in held.items()
    )
    assignment = factors.merge(wishes, mesh)[0]
    needed = factors.operand_shardings(node, assignment, mesh)
    fits = all(needed[at] == sharding.reduced for at, sharding in held.items())
    return assignment if fits and assignment.keys().isdisjoint(factors.rule.special) else None


class Usage:
    """What follows from how one signature uses its tensors."""

    def __init__(self, graph: Graph, pins: Container[Value]) -> None:
        self._users, self._written, self._pins = (
            Users(graph),
            traversal.written_resources(graph),
            pins,
        )

    def shrinkage(
        self, value: Value, factors: Mapping[Node, Factors], cost_model: CostModel
    ) -> float:
        """What is left of a lookup's result where the parts that the devices have found must be put together."""
        last = value
        reducer: Reducer | None = Reducer.PICK
        while self._users.uses(last) and not self.is_relaid_at_once(last, is_pending=True):
            node, at = self._users.uses(last)[-1]
            if node not in factors or linear_operands(node, factors[node], cost_model) != [at]:
                break
            if (reducer := passes_as(factors[node], Sharding((), (), reducer))[1]) is None:
                break
            last = node.outputs[0]
        before, after = (cost_model.size(dims.product(each.dims)) for each in (value, last))
        return after / before if before else 1

    def is_read_once(self, node: Node) -> bool:
        """A variable that the call does not change is read, and gathered if need be, once for all its uses."""
        is_read = has(node, Trait.READS_VARIABLE)
        return is_read and node.inputs[0] not in self._written and node.outputs[0].shape is not None

    def is_relaid_at_once(self, value: Value, is_pending: bool) -> bool:
        """A pending reduction waits for its only user, which may need less of it, or pass it on."""
        return value in self._pins or (is_pending and self._users.count(value) > 1)
