"""Unifies the symbolic sizes that meet at one op, and collects the run-time checks on them."""

import enum
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dtx.analysis.shapes.dominant_sizes import Dominance, DominantSizes
from dtx.ir import Dim, Node, Requirement, dims, proofs, requirements
from dtx.rules.binding import Agreement
from dtx.rules.declaration import InvalidOperands


class Assume(enum.Enum):
    """What to assume about two dynamic sizes that meet in a broadcast, from least to most."""

    NOTHING = enum.auto()
    # Only what a later op asks for. That is mostly a dominant size, so the other may still be 1.
    AS_NEEDED = enum.auto()
    # That the two are equal, as they usually are.
    ALL_EQUAL = enum.auto()


class Equality(NamedTuple):
    """Two sizes that are equal in every successful call, and the check that ensures it."""

    first: Dim
    second: Dim
    requirement: Requirement


@dataclass
class SizeUnifier(Agreement):
    """Decides the size of each label of one op, where its operands have different symbolic sizes.

    `bind` calls `equal`, `broadcast` and `must_broadcast_to`. What must hold for their answers to
    be right collects in the fields.
    """

    node: Node
    enclosing: list[Node]  # the loops and branches around the op
    assume: Assume
    dominant_sizes: DominantSizes
    # Whether TensorFlow itself fails if the sizes of one label differ.
    kernel_checks_sizes: bool = True

    requirements: list[Requirement] = field(default_factory=list)
    equalities: list[Equality] = field(default_factory=list)
    # The choices of dominant sizes that would make this op's sizes match.
    wanted_dominances: list[Dominance] = field(default_factory=list)
    # Whether something was assumed that the original model does not need.
    has_assumed: bool = False
    # Whether some sizes are left for the op's kernel to check.
    has_unchecked_sizes: bool = False

    def require(self, requirement: Requirement) -> Requirement:
        """Record a requirement unless it always holds. Returns it with the op's name in its text.

        Raises InvalidOperands if it is a constant that does not hold.
        """
        if isinstance(requirement.slack, int) and requirement.slack < 0:
            numbers = " and ".join(map(str, requirement.shown))
            raise InvalidOperands(f"{requirement.text}, and it has {numbers}")
        named = self._with_op_name(requirement)
        if not proofs.is_never_negative(named.slack):
            self.requirements.append(named)
        return named

    def equate(self, a: Dim, b: Dim, text: str) -> None:
        """Require two sizes to be equal, as the op's rule demands beyond its labels."""
        requirement = self.require(requirements.equal(a, b, text))
        self.wanted_dominances += proofs.dominant_sizes(a, b)
        if a != b and not self.enclosing and dims.from_inputs((a, b)):
            self.equalities.append(Equality(a, b, requirement))

    def prefer_equal(self, a: Dim, b: Dim) -> None:
        """Note that the op can be split or folded only if two sizes are equal."""
        if a == b or not dims.from_inputs((a, b)):
            return
        if dominances := proofs.dominant_sizes(a, b):
            self.wanted_dominances += dominances
        elif self.assume == Assume.AS_NEEDED:
            self._assume_equal(a, b, self._with_op_name(requirements.equal(a, b)))

    def equal(self, a: Dim, b: Dim) -> Dim | None:
        """The size of a label that does not broadcast, or None if only the kernel can tell."""
        if not dims.from_inputs((a, b)):
            return self._equal_at_run_time(a, b)
        requirement = self._require_of_label(requirements.equal(a, b))
        self.wanted_dominances += proofs.dominant_sizes(a, b)
        if self.enclosing:
            self._assume_equal(a, b, requirement)
        else:
            self.equalities.append(Equality(a, b, requirement))
        return proofs.simplest(a, b)

    def _equal_at_run_time(self, a: Dim, b: Dim) -> Dim | None:
        """Unify two sizes of which at least one does not follow from the inputs' sizes.

        That is worth a check if either is a count or an input size. For example, a sparse input
        gives its batch size as an element, which meets the other inputs' batch size later.
        """
        is_worth_checking = any(dims.count_of(size) or dims.from_inputs([size]) for size in (a, b))
        if not self.kernel_checks_sizes or not is_worth_checking:
            self.has_unchecked_sizes = True
            return None
        if not dims.have_same_cause(a, b):
            self._require_of_label(requirements.equal(a, b))

        def inputs_first_counts_last(size: Dim) -> tuple[bool, bool]:
            return not dims.from_inputs([size]), dims.count_of(size) is not None

        return min(a, b, key=inputs_first_counts_last)

    def broadcast(self, a: Dim, b: Dim) -> Dim | None:
        """The size to which two sizes broadcast, or None if only the kernel can tell."""
        if not proofs.may_broadcast(a, b) and not proofs.may_broadcast(b, a):
            return self.equal(a, b)
        result = proofs.broadcast(a, b)
        non_units = [size for size in (a, b) if not proofs.is_unit(size)]
        neither_is_unit = len(non_units) == 2
        if neither_is_unit and not dims.from_inputs(non_units):
            self.has_unchecked_sizes = True
            return None
        self._require_of_label(requirements.broadcastable(a, b))
        if self.assume == Assume.ALL_EQUAL:
            if neither_is_unit:
                self._assume_equal(a, b, self._with_op_name(requirements.equal(a, b)))
        elif dims.from_inputs((a, b)):
            return self.dominant(result)
        candidates = non_units or [a, b]
        return self._assume_result(result, proofs.simplest(*candidates))

    def dominant(self, size: Dim) -> Dim:
        """Replace a broadcast by its dominant size, if it has one."""
        return self._assume_result(size, self.dominant_sizes.of(size))

    def must_broadcast_to(self, size: Dim, result: Dim) -> bool:
        """Require `size` to be 1 or `result` if TensorFlow does, and return whether it does."""
        if self.kernel_checks_sizes and not dims.have_same_cause(size, result):
            is_result = requirements.equal(size, result, "a size must be 1 or the result's")
            self.require(is_result.unless(-dims.distance(size, 1)))
        return self.kernel_checks_sizes

    def _require_of_label(self, requirement: Requirement) -> Requirement:
        """Require something of a label's sizes. It is an assumption unless TensorFlow checks it."""
        return self.require(replace(requirement, is_assumed=not self.kernel_checks_sizes))

    def _assume_result(self, exact: Dim, assumed: Dim) -> Dim:
        """Use `assumed` as the result of a broadcast, with a check that it equals `exact`."""
        if assumed != exact:
            self.has_assumed = True
            requirement = requirements.equal(exact, assumed, "a size that is 1 must not broadcast")
            self.require(requirement.assumed())
        return assumed

    def _assume_equal(self, a: Dim, b: Dim, requirement: Requirement) -> None:
        """Assume two sizes to be equal in every call, if assumptions are allowed here.

        A loop is assumed to run. A branch is not, since its purpose may be to handle these sizes
        being different.
        """
        if self.assume != Assume.NOTHING and all(outer.is_loop for outer in self.enclosing):
            self.equalities.append(Equality(a, b, requirement.assumed()))
            self.has_assumed = True

    def _with_op_name(self, requirement: Requirement) -> Requirement:
        return replace(requirement, text=f"{self.node.name} ({self.node.op}): {requirement.text}")
