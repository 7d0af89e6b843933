"""A Problem, together with what its decisions mean for the model's ops and tensors."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dtx.ir import Node, Value
from dtx.planning.resolve.resolved_spec import ResolvedSpec
from dtx.search.ilp.candidates import AxisTargets
from dtx.search.ilp.pricing import local_bytes
from dtx.search.ilp.problem import Choices, Decision, Problem, Term
from dtx.search.ilp.repeats import representatives
from dtx.sharding import CostModel, Layout, Sharding, axes_of
from dtx.spmd import Assignment

# If no signature has more ops than this, every op gets a decision of its own.
SMALL_MODEL = 24


@dataclass(frozen=True)
class ShardingOptions:
    """A tensor's sharding under each option of a decision."""

    decision: Decision
    shardings: Sequence[Sharding]

    @property
    def may_be_pending(self) -> bool:
        return any(sharding.pending for sharding in self.shardings)

    def at(self, choices: Choices) -> Sharding:
        return self.shardings[choices[self.decision]]


class LayoutOptions(NamedTuple):
    """The layout of an input, an output or a weight under each option of a decision."""

    decision: Decision
    layouts: list[Layout]

    def at(self, choices: Choices) -> Layout:
        return self.layouts[choices[self.decision]]


class OpOption(NamedTuple):
    """One way to run an op."""

    assignment: Assignment
    # The sharding of an operand whose pending reduction passes through the op, if one does.
    passing: Sharding | None = None


class OpOptions(NamedTuple):
    """How an op runs under each option of a decision."""

    decision: Decision
    options: list[OpOption]


class Formulation:
    """The Problem for a model on one mesh. `building.formulate` fills it in."""

    def __init__(self, resolved: ResolvedSpec) -> None:
        self.resolved = resolved
        self.is_small = all(
            sum(not constraint.node.is_constant for constraint in function.constraints)
            <= SMALL_MODEL
            for function in resolved.functions
        )
        self.problem = Problem()
        self.positions: dict[Decision, int] = {}  # In `problem.decisions`.
        # The decision, with a single option, of everything that has no choice.
        self.fixed = self.add_decision("", "fixed", 1)

        self.ops: dict[Node, OpOptions] = {}
        # How each tensor is held, and how each of its users wants it.
        self.held: dict[Value, ShardingOptions] = {}
        self.wanted: dict[Value, list[ShardingOptions]] = defaultdict(list)
        # The inputs, outputs and weights that the user has not pinned.
        self.boundary: dict[Value, LayoutOptions] = {}
        # Small constants, and the small tensors computed from them. They stay replicated.
        self.constants: set[Value] = set()
        # Maps each later read of a variable to the first read, whose result it shares.
        self.first_reads: dict[Value, Value] = {}

    def add_decision(self, name: str, kind: Hashable, count: int) -> Decision:
        decision = Decision(name, (kind, count), count)
        self.positions[decision] = len(self.problem.decisions)
        self.problem.decisions.append(decision)
        return decision

    def add_seconds(self, term: Term, runs: float) -> None:
        """Adds a time that is spent `runs` times in a call."""
        seconds = term.table.astype(float)
        # What is ruled out stays so, even in code that is expected to run 0 times.
        seconds[np.isfinite(seconds)] *= runs
        if seconds.any():
            self.problem.seconds.append(Term(term.decisions, seconds).simplified())

    def canonical(self, value: Value) -> Value:
        """The value itself, or the first read if it is a later read of a variable."""
        return self.first_reads.get(value, value)

    def options_of(self, value: Value) -> ShardingOptions:
        """How a tensor is held. One that nothing has decided on is replicated."""
        value = self.canonical(value)
        return self.held.get(value) or self.replicated(value)

    def replicated(self, value: Value) -> ShardingOptions:
        return ShardingOptions(self.fixed, [Sharding.replicated(value.rank)])

    def pinned(self, value: Value) -> ShardingOptions:
        layout = self.resolved.pins[value].layout
        return ShardingOptions(self.fixed, [Sharding.of(layout, value.dims, self.resolved.mesh)])

    def size_term(self, value: Value, cost_model: CostModel) -> Term:
        """The bytes of a tensor's largest block."""
        held = self.options_of(value)
        return Term((held.decision,), local_bytes(value, held.shardings, cost_model))

    def representatives(self) -> dict[Decision, Decision]:
        """The decisions to solve as one. Repeated layers are merged, unless the model is small."""
        return representatives(self.problem, merge_layers=not self.is_small)

    def axis_targets(self, choices: Choices) -> dict[Node | Value, AxisTargets]:
        """The label of each op, and the dimension of each tensor, that each axis splits."""
        targets: dict[Node | Value, AxisTargets] = {}
        for node, (decision, options) in self.ops.items():
            by_label = options[choices[decision]].assignment.items()
            targets[node] = {axis: label for label, splits in by_label for axis in axes_of(splits)}
        for value, held in self.held.items():
            by_dim = enumerate(held.at(choices).dims)
            targets[value] = {axis: dim for dim, splits in by_dim for axis in axes_of(splits)}
        return targets
