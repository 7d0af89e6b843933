"""Gives each op its options, and says how its operands and results are sharded under each.

To keep the Problem small, a cheap op that can take over an operand's layout follows that operand:
it shares the operand's decision instead of getting one of its own.
"""

from dtx.ir import HANDLES, DType, Node, Value, dims
from dtx.planning.partition.policies import linear_operands, passing_assignment, pending_after
from dtx.planning.resolve.constraints import Constraint
from dtx.rules import Trait, has
from dtx.rules.factors import Factors
from dtx.search.ilp.candidates import Candidates
from dtx.search.ilp.formulation import Formulation, OpOption, OpOptions
from dtx.search.ilp.pricing import Pricer, op_kind
from dtx.search.ilp.relayouts import Relayouts
from dtx.sharding import CostModel, Sharding

# A tensor of up to this many elements that is computed from constants stays replicated.
_SMALL_TENSOR = 2**16


class OpChooser:
    """Works out the options of one signature's ops, which it must be given in program order."""

    def __init__(
        self,
        formulation: Formulation,
        candidates: Candidates,
        pricer: Pricer,
        relayouts: Relayouts,
        cost_model: CostModel,
    ) -> None:
        self._formulation = formulation
        self._mesh = formulation.resolved.mesh
        self._candidates = candidates
        self._pricer = pricer
        self._relayouts = relayouts
        self._cost_model = cost_model

    def options(self, constraint: Constraint) -> OpOptions:
        """An op's options, under a new decision, an operand's decision or the fixed one."""
        node = constraint.node
        formulation = self._formulation
        replicated = OpOptions(formulation.fixed, [OpOption({})])
        has_constant_operands = all(value in formulation.constants for value in node.inputs)
        if has_constant_operands and all(map(self._is_small, node.outputs)):
            formulation.constants.update(node.outputs)
            return replicated
        if constraint.factors is None:
            return replicated
        linear = self._linear_operands(constraint)
        leader = self._leading_operand(constraint, constraint.factors, linear)
        if leader is not None:
            return self._follow(node, constraint.factors, leader, linear)
        return self._decide(constraint, constraint.factors, linear)

    def operand_shardings(self, constraint: Constraint, option: OpOption) -> list[Sharding | None]:
        """How an op wants each operand under an option. None means that it has no demand."""
        shardings = list(constraint.operand_shardings(option.assignment))
        passing = option.passing
        if passing is None:
            return shardings
        linear = self._linear_operands(constraint)
        for position in linear:
            sharding = shardings[position]
            if sharding is None:
                continue
            held = passing
            if position != linear[0]:
                held = self._compatible_sharding(constraint, position, passing)
            shardings[position] = Sharding(sharding.dims, passing.pending, held.reducer)
        return shardings

    def result_shardings(self, constraint: Constraint, option: OpOption) -> list[Sharding]:
        if constraint.factors is None:
            return [Sharding.replicated(value.rank) for value in constraint.node.outputs]
        return constraint.factors.result_shardings(
            constraint.node, option.assignment, self._mesh, option.passing
        )

    def _compatible_sharding(
        self, constraint: Constraint, position: int, passing: Sharding
    ) -> Sharding:
        """A sharding of an operand that can pass through the op with `passing`, or else that.

        A lookup's result and a partial sum may pass together, although their reducers differ.
        """
        operand = constraint.node.inputs[position]
        for sharding in self._formulation.options_of(operand).shardings:
            if pending_after(constraint.factors, sharding) == pending_after(
                constraint.factors, passing
            ):
                return sharding
        return passing

    def _is_small(self, value: Value) -> bool:
        return value.is_known or self._cost_model.size(dims.product(value.dims)) <= _SMALL_TENSOR

    def _linear_operands(self, constraint: Constraint) -> list[int]:
        """The operands whose reductions may wait until after the op, if all may be pending."""
        if constraint.factors is None:
            return []
        node = constraint.node
        linear = linear_operands(node, constraint.factors, self._cost_model)
        operands = (self._formulation.options_of(node.inputs[position]) for position in linear)
        return linear if all(operand.may_be_pending for operand in operands) else []

    def _leading_operand(
        self, constraint: Constraint, factors: Factors, linear: list[int]
    ) -> int | None:
        """The position of the operand that an op follows, or None if it needs its own decision.

        Of the operands that have all of the op's labels, that is a handle if there is one, and
        otherwise the one that was decided last.
        """
        node = constraint.node
        formulation = self._formulation
        if has(node, Trait.READS_VARIABLE):
            return 0
        if formulation.is_small or factors.rule.flops is not None or len(linear) > 1:
            return None
        if has(node, Trait.CONVERTS) and node.outputs[0].dtype.size > node.inputs[0].dtype.size:
            return None  # Its operand is cheaper to move than its result.
        labels = set(self._candidates.labels(constraint))
        priorities = {}
        for position, (value, uses) in enumerate(zip(node.inputs, factors.operands, strict=True)):
            if not uses or not labels <= {label for use in uses for label in use.labels}:
                continue
            is_handle = value.dtype in HANDLES
            is_loop_invariant = self._relayouts.hoisted(value, constraint.nest) != constraint.nest
            if is_loop_invariant and not is_handle:
                continue
            held = formulation.options_of(value)
            must_be_reduced_first = held.may_be_pending and not linear
            if held.decision.count > 1 and not must_be_reduced_first:
                priorities[position] = (is_handle, formulation.positions[held.decision], position)
        return max(priorities, key=lambda position: priorities[position], default=None)

    def _follow(self, node: Node, factors: Factors, leader: int, linear: list[int]) -> OpOptions:
        """For each sharding that the leading operand may have, the option that keeps it."""
        held = self._formulation.options_of(node.inputs[leader])
        options = {}
        for sharding in dict.fromkeys(held.shardings):
            option = self._passing_option(node, factors, linear, sharding)
            if option is None:
                asked = factors.to_assignment(factors.operands[leader] or [], sharding, self._mesh)
                option = OpOption(factors.merge([asked], self._mesh)[0])
            options[sharding] = option
        return OpOptions(held.decision, [options[sharding] for sharding in held.shardings])

    def _decide(self, constraint: Constraint, factors: Factors, linear: list[int]) -> OpOptions:
        """Adds a decision among all ways to split an op, and to let a reduction pass through it."""
        node = constraint.node
        options = [OpOption(assignment) for assignment in self._candidates.assignments(constraint)]
        if linear:
            held = self._formulation.options_of(node.inputs[linear[0]])
            for sharding in dict.fromkeys(held.shardings):
                if passing := self._passing_option(node, factors, linear, sharding):
                    options.append(passing)
        first_results = []
        if node.outputs:
            first_results = [self.result_shardings(constraint, option)[0] for option in options]
        result_ids = tuple(self._pricer.sharding_ids(first_results, self._cost_model))
        # An op has to follow its lookup table, so those of differently split tables are not alike.
        handles = (value for value in node.inputs if value.content_dtype is None)
        tables = tuple(
            self._formulation.options_of(value).shardings[0]
            for value in handles
            if value.dtype == DType.resource
        )
        kind = (op_kind(constraint), result_ids, *tables)
        return OpOptions(self._formulation.add_decision(node.name, kind, len(options)), options)

    def _passing_option(
        self, node: Node, factors: Factors, linear: list[int], sharding: Sharding
    ) -> OpOption | None:
        """The option in which the first linear operand stays pending in this sharding, if any."""
        if not linear:
            return None
        assignment = passing_assignment(node, factors, {linear[0]: sharding}, self._mesh)
        return None if assignment is None else OpOption(assignment, passing=sharding)
