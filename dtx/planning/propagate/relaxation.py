"""Removes the splits that only flowed backward, unless every user of the tensor wants them.

Such a tensor can be had replicated at no cost. Slicing it for the users that want it split is
free, whereas gathering it for the others is not.

A reduction has no say about a large tensor that is spread out from a few elements, such as one-hot
labels or a gather's gradient. To finish its small result costs less than to hold that in full.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from dtx.ir import Dim, DType, Value, dims
from dtx.planning.resolve.constraints import Constraint
from dtx.planning.shardings import Shardings
from dtx.rules import Trait, has
from dtx.rules.factors import DimFactors
from dtx.sharding import MAX_RUNS, Mesh, Sharding, Split, Splits
from dtx.sharding.tensor_sharding import dim_layout_of

# The `tensors()` of each constraint, in program order.
TensorsByConstraint = Mapping[Constraint, Sequence[tuple[Value, list[DimFactors]]]]
_LARGE = 1 << 18  # elements
_FAR_FEWER = 64  # times


def fits_a_layout(splits: Splits, size: Dim, mesh: Mesh) -> bool:
    """Whether a spec could express these splits, as it must for inputs, outputs and weights."""
    dim_layout = dim_layout_of(splits, size, mesh)
    return dim_layout is not None and dim_layout.groups <= MAX_RUNS


def relax(
    shardings: Shardings,
    tensors: TensorsByConstraint,
    fixed: Iterable[Value],
    inputs_and_weights: Collection[Value],
    mesh: Mesh,
) -> None:
    """Changes `shardings` in place. The `fixed` tensors keep theirs."""
    relaxation = _Relaxation(shardings, tensors, fixed, mesh)
    # Users come before producers, so that one removal can lead to the next.
    for constraint in reversed(list(tensors)):
        for value in constraint.node.outputs:
            relaxation.relax(value, needs_layout=value in inputs_and_weights)
    for value in inputs_and_weights:
        relaxation.relax(value, needs_layout=True)


class _Relaxation:
    def __init__(
        self, shardings: Shardings, tensors: TensorsByConstraint, fixed: Iterable[Value], mesh: Mesh
    ) -> None:
        self._shardings = shardings
        self._tensors = tensors
        self._mesh = mesh
        self._forced_axes = self._find_forced_axes(fixed)
        self._users: dict[Value, list[Constraint]] = defaultdict(list)
        for constraint in tensors:
            for value in constraint.node.inputs:
                self._users[value].append(constraint)
        self._ops = {each.node: each for each in tensors}

    def _find_forced_axes(self, fixed: Iterable[Value]) -> dict[Value, set[str]]:
        """The axes that each tensor keeps: it is fixed, a link's result, or has split operands."""
        forced = {value: set(self._shardings.of(value).axes) for value in fixed}
        for constraint in self._tensors:
            from_operands: set[str] = set()
            if constraint.factors:
                for value in constraint.node.inputs:
                    from_operands.update(forced.get(value, ()))
            for value in constraint.node.outputs:
                axes = set(self._shardings.of(value).axes)
                forced.setdefault(value, axes if constraint.is_link else axes & from_operands)
        return forced

    def relax(self, value: Value, needs_layout: bool) -> None:
        sharding = self._shardings.of(value)
        forced_axes = self._forced_axes.get(value, set())
        if forced_axes.issuperset(sharding.axes):
            return
        users = [user for user in self._users[value] if not self._has_no_say(user, value)]
        preferences = [self._preferred_sharding(user, value) for user in users]

        def is_kept(dim: int, split: Split) -> bool:
            if not forced_axes.isdisjoint(split.axes):
                return True
            return all(wanted is None or split in wanted.dims[dim] for wanted in preferences)

        kept = [
            tuple(split for split in splits if is_kept(dim, split))
            for dim, splits in enumerate(sharding.dims)
        ]
        if needs_layout:
            kept = [
                splits if fits_a_layout(splits, size, self._mesh) else ()
                for splits, size in zip(kept, value.dims, strict=True)
            ]
        self._shardings.by_value[value] = Sharding(tuple(kept))

    def _has_no_say(self, user: Constraint, value: Value) -> bool:
        """Whether the user is a reduction that had better take the tensor split."""
        if not has(user.node, Trait.REDUCES):
            return False

        def elements(tensor: Value) -> int:
            return user.cost_model.size(dims.product(tensor.dims))

        few = elements(value) // _FAR_FEWER
        if elements(value) < _LARGE or elements(user.node.outputs[0]) > few:
            return False
        # Follow the tensor back for as long as it comes from just one that is not small.
        while value.producer in self._ops and not value.producer.effect:
            factors = self._ops[value.producer].factors
            large = [operand for operand in value.producer.inputs if elements(operand) > few]
            if factors is None or factors.rule.flops is not None or len(large) > 1:
                return False
            if not large:
                return True
            value = large[0]
        return False

    def _preferred_sharding(self, user: Constraint, operand: Value) -> Sharding | None:
        """The sharding in which an op would take an operand, given a free choice.

        None means that the op does not read the operand.
        """
        node = user.node
        factors = user.factors
        if factors is None:
            return Sharding.replicated(operand.rank)
        operand_factors = factors.operands[node.inputs.index(operand)]
        if operand_factors is None or not (node.outputs or node.effect):
            return None
        # The op's results decide first, and then those of its operands that must be split.
        proposals = [
            factors.to_assignment(dim_factors, self._shardings.of(value), self._mesh)
            for value, dim_factors in reversed(self._tensors[user])
            if value in node.outputs or self._forced_axes.get(value)
        ]
        assignment, _ = factors.merge(proposals, self._mesh)
        if operand.dtype == DType.resource or has(operand.producer, Trait.READS_VARIABLE):
            # Splitting a variable along a special label would make the op communicate.
            special = factors.rule.expand_if_split
            assignment = {label: s for label, s in assignment.items() if label not in special}
        return factors.to_sharding(operand_factors, operand.rank, assignment, self._mesh)
