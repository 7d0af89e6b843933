"""Settling the sizes that meet at an op, and keeping what must be checked of them."""

import enum
from dataclasses import dataclass, field, replace

from dtx.analysis.shapes.leads import Leads
from dtx.ir import Dim, Node, Requirement, dims, proofs, requirements
from dtx.rules.binding import Agreement
from dtx.rules.declaration import InvalidOperands


class Guesses(enum.Enum):
    """What is assumed of dynamic sizes that meet in a broadcast."""

    NONE = enum.auto()
    NEEDED = (
        enum.auto()
    )  # what a later op asks for. Mostly that is a lead, and the other size may still be 1.
    ALL = enum.auto()  # that they are equal, as they mostly are


@dataclass
class Terms(Agreement):
    """The sizes of one op."""

    node: Node
    around: list[Node]  # its loops and branches
    guesses: Guesses
    leads: Leads
    is_exact: bool = True  # TensorFlow refuses sizes of one label that differ
    requirements: list[Requirement] = field(default_factory=list)
    equalities: list[tuple[Dim, Dim, Requirement]] = field(
        default_factory=list
    )  # that hold in every call
    wanted_leads: list[tuple[Dim, Dim]] = field(default_factory=list)  # each after its broadcast
    has_guessed: bool = False
    is_open: bool = False  # some sizes are left for the op itself to check

    def require(self, requirement: Requirement) -> Requirement:
        """Returns it with the op's name in its text."""
        if isinstance(requirement.slack, int) and requirement.slack < 0:
            raise InvalidOperands(
                f"{requirement.text}, and it has {' and '.join(map(str, requirement.shown))}"
            )
        named = self._named(requirement)
        if not proofs.is_never_negative(named.slack):
            self.requirements.append(named)
        return named

    def equate(self, a: Dim, b: Dim, text: str) -> None:
        requirement = self.require(requirements.equal(a, b, text))
        self.wanted_leads += proofs.leads(a, b)
        if a != b and not self.around and dims.from_inputs((a, b)):
            self.equalities.append((a, b, requirement))

    def prefer_equal(self, a: Dim, b: Dim) -> None:
        if a == b or not dims.from_inputs((a, b)):
            return
        if leads := proofs.leads(a, b):
            self.wanted_leads += leads
        elif self.guesses == Guesses.NEEDED:
            self._guess(a, b, self._named(requirements.equal(a, b)))

    def equal(self, a: Dim, b: Dim) -> Dim | None:
        if not dims.from_inputs((a, b)):
            # A sparse input states its batch by an element, which meets the other inputs' batch further on.
            if not self.is_exact or not any(
                dims.count_of(size) or dims.from_inputs([size]) for size in (a, b)
            ):
                self.is_open = True
                return None
            if not dims.are_twins(a, b):
                self.require(requirements.equal(a, b))
            return min(
                (a, b),
                key=lambda size: (not dims.from_inputs([size]), dims.count_of(size) is not None),
            )
        requirement = self.require(replace(requirements.equal(a, b), is_assumed=not self.is_exact))
        self.wanted_leads += proofs.leads(a, b)
        if not self.around:
            self.equalities.append((a, b, requirement))
        else:
            self._guess(a, b, requirement)
        return proofs.simplest(a, b)

    def broadcast(self, a: Dim, b: Dim) -> Dim | None:
        if not proofs.may_broadcast(a, b) and not proofs.may_broadcast(b, a):
            return self.equal(a, b)
        size, wide = proofs.broadcast(a, b), [each for each in (a, b) if not proofs.is_unit(each)]
        if len(wide) == 2 and not dims.from_inputs(wide):
            self.is_open = True
            return None
        self.require(replace(requirements.broadcastable(a, b), is_assumed=not self.is_exact))
        if self.guesses == Guesses.ALL and len(wide) == 2:
            self._guess(a, b, self._named(requirements.equal(a, b)))
        if self.guesses != Guesses.ALL and dims.from_inputs((a, b)):
            return self.led(size)
        return self._taken_as(size, proofs.simplest(*wide or (a, b)))

    def led(self, size: Dim) -> Dim:
        """The lead of a broadcast, if it has one."""
        return self._taken_as(size, self.leads.of(size))

    def stretches(self, size: Dim, result: Dim) -> bool:
        if self.is_exact and not dims.are_twins(size, result):
            self.require(
                requirements.equal(size, result, "a size must be 1 or the result's").unless(
                    -dims.distance(size, 1)
                )
            )
        return self.is_exact

    def _taken_as(self, size: Dim, usual: Dim) -> Dim:
        if usual != size:
            self.has_guessed = True
            self.require(
                requirements.equal(size, usual, "a size that is 1 must not broadcast").assumed()
            )
        return usual

    def _named(self, requirement: Requirement) -> Requirement:
        return replace(requirement, text=f"{self.node.name} ({self.node.op}): {requirement.text}")

    def _guess(self, a: Dim, b: Dim, requirement: Requirement) -> None:
        """A loop is taken to run, but a branch may well be there to keep these sizes apart."""
        if self.guesses != Guesses.NONE and all(each.is_loop for each in self.around):
            self.equalities.append((a, b, requirement.assumed()))
            self.has_guessed = True
