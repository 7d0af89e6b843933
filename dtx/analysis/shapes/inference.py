"""One forward pass of shape inference and constant folding over a function.

It gives every tensor its global shape, and every op its factors: its sharding rule, bound to those
shapes. `annotation.py` repeats the pass until it learns nothing new.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.analysis.shapes.dominant_sizes import Dominance, DominantSizes
from dtx.analysis.shapes.kernel_failures import kernel_may_fail
from dtx.analysis.shapes.partial_shapes import InferredShape, complete_shape, copy_type, join_shapes
from dtx.analysis.shapes.probing import probe_shapes, rejection_reason
from dtx.analysis.shapes.unification import Assume, Equality, SizeUnifier
from dtx.errors import ModelError
from dtx.ir import INDICES, DType, Graph, Node, Requirement, Value, dims, proofs, requirements
from dtx.ir.dims import Count, Dim, Shape
from dtx.rules import declare
from dtx.rules.binding import bind
from dtx.rules.declaration import CannotShard, InvalidOperands
from dtx.rules.factors import Factors
from dtx.rules.inference.folding import as_constant, fold, folding_requirements
from dtx.rules.inference.locality import branch_locality, note_localities
from dtx.rules.ops.lists import ListShapes, is_empty_list


@dataclass
class Annotations:
    """What shape inference finds, apart from the shapes and constants that it writes on values."""

    factors: dict[Node, Factors] = field(default_factory=dict)
    # For each op that has no factors, the reason why it runs replicated.
    fallbacks: dict[Node, str] = field(default_factory=dict)
    # Whether two sizes were assumed to be equal, though the original model does not need that.
    has_assumed: bool = False
    # The choices of dominant sizes that ops ask for.
    wanted_dominances: list[Dominance] = field(default_factory=list)
    # Input sizes that need not be equal, but are in a typical call.
    usually_equal: list[tuple[Dim, Dim]] = field(default_factory=list)


def taken_branch(node: Node) -> Graph | None:
    """The only region of an `If` or `Case` that can run, if its predicate is a constant."""
    if not node.regions or node.is_loop:
        return None
    predicate = node.inputs[0].constant
    if predicate is None or predicate.ndim or predicate.dtype == object:
        return None
    if not node.is_indexed:
        return node.regions[0] if predicate else node.regions[1]
    index = int(predicate)
    return node.regions[index] if 0 <= index < len(node.regions) else node.regions[-1]


@dataclass
class _LoopVariance:
    """The properties of one loop variable that the loop's body is known to change."""

    rank: bool = False
    dims: set[int] = field(default_factory=set)
    list_length: bool = False

    def invariant_shape(self, shape: Shape | None) -> list[Dim | None] | None:
        """The shape on entry to the loop, with gaps for what varies."""
        if shape is None or self.rank:
            return None
        return [None if dim in self.dims else size for dim, size in enumerate(shape)]

    def update(self, initial: Value, result: Value) -> bool:
        """Record how the body's result differs from the initial value. True if that is new."""
        old_shape = self.invariant_shape(initial.shape)
        length_varied = self.list_length
        new_shape = join_shapes(old_shape, result.shape)
        if new_shape is None:
            self.rank = True
        else:
            self.dims.update(dim for dim, size in enumerate(new_shape) if size is None)
        if initial.list_length not in (None, result.list_length):
            self.list_length = True
        return new_shape != old_shape or self.list_length != length_varied


class InferencePass:
    """Visits each node of a function, and writes shapes and folded constants on its results."""

    def __init__(self, lists: ListShapes, assume: Assume, dominant_sizes: DominantSizes) -> None:
        self.annotations = Annotations()
        self.equalities: list[Equality] = []
        self.host_requirements: list[Requirement] = []  # checked once, before the call starts
        self._lists = lists
        self._assume = assume
        self._dominant_sizes = dominant_sizes
        self._enclosing: list[Node] = []  # the loops and branches around the current node
        # The variance of each loop variable, by the loop's result.
        self._variances: dict[Value, _LoopVariance] = defaultdict(_LoopVariance)
        # Pairs of different sizes that one dimension has in two iterations, or in two branches.
        self._differing_sizes: set[frozenset[Dim]] = set()
        # Whether this visit of the outermost loop has found nothing new that a loop changes.
        self._loops_are_stable = True

    def visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.is_loop:
                self._visit_loop(node)
            elif branch := taken_branch(node):
                self._visit_taken_branch(node, branch)
            elif node.regions:
                self._visit_branches(node)
            else:
                self._visit_op(node)

    def _visit_region(self, node: Node, region: Graph) -> None:
        self._enclosing.append(node)
        self.visit(region)
        self._enclosing.pop()

    # Ops without regions

    def _visit_op(self, node: Node) -> None:
        self.annotations.factors.pop(node, None)
        self.annotations.fallbacks.pop(node, None)
        for value in node.outputs:
            value.count = None
            value.locality = None

        unifier = self._new_unifier(node)
        try:
            self._infer_results(node, unifier)
        except InvalidOperands as error:
            if not self._enclosing:
                raise ModelError(_describe_invalid_operands(node, str(error))) from None
            # The region may never run. If it does, the op's kernel reports the error.
            self.annotations.factors.pop(node, None)
            self.annotations.fallbacks[node] = str(error)
            unifier = self._new_unifier(node)
            self._set_shapes(node, [None] * len(node.outputs))

        is_folded = node.is_folded
        if is_folded:
            self.annotations.fallbacks.pop(node, None)
            node.may_fail = False
        else:
            factors = self.annotations.factors.get(node)
            node.may_fail = (
                factors is None or unifier.has_unchecked_sizes or kernel_may_fail(node, factors)
            )
        self._collect(node, unifier)
        self._lists.after_rule(node)

    def _new_unifier(self, node: Node) -> SizeUnifier:
        return SizeUnifier(node, self._enclosing, self._assume, self._dominant_sizes)

    def _infer_results(self, node: Node, unifier: SizeUnifier) -> None:
        """Take the shapes from the op's rule, or else from TensorFlow, and fold the op."""
        factors = None
        shapes: Sequence[InferredShape]
        try:
            factors = self._bind_rule(node, unifier)
        except CannotShard as error:
            if error.requires_equal:
                unifier.equate(*error.requires_equal)
            shapes = error.shapes or probe_shapes(node)
            self.annotations.fallbacks[node] = str(error)
        else:
            shapes = factors.shapes
            self.annotations.factors[node] = factors
        self._set_shapes(node, shapes)
        _fold(node, factors, unifier)
        if factors:
            note_localities(node, factors.rule)

    def _bind_rule(self, node: Node, unifier: SizeUnifier) -> Factors:
        """Bind the op's rule to the shapes of its operands.

        A rule may rely on operands that TensorFlow accepts. So if the rule crashes, TensorFlow is
        asked: either the operands are invalid, or the rule has a bug and its error is raised.
        """
        try:
            self._lists.before_rule(node)
            rule = declare(node)
            for requirement in rule.requires:
                unifier.require(requirement)
            for equality in rule.requires_equal:
                unifier.equate(*equality)
            for pair in rule.prefers_equal:
                unifier.prefer_equal(*pair)
            self.annotations.usually_equal += filter(dims.from_inputs, rule.usually_equal)
            unifier.kernel_checks_sizes = not rule.sizes_may_differ
            factors = bind(rule, node, unifier)
        except (LookupError, ValueError, TypeError, ArithmeticError) as error:
            if cause := rejection_reason(node):
                raise InvalidOperands(cause) from error
            error.add_note(f"in the rule of {node.op}, at {node.name}")
            raise
        operand_sizes = {size for value in node.inputs for size in value.dims}
        for shape in factors.shapes:
            for size in shape or ():
                if size is not None and size not in operand_sizes:
                    unifier.require(requirements.not_negative(size, "a size of its result"))
        return factors

    def _set_shapes(self, node: Node, shapes: Sequence[InferredShape]) -> None:
        for value, shape in zip(node.outputs, shapes, strict=True):
            if node not in self.annotations.factors:
                value.count = None
            value.shape = complete_shape(value, shape)
            if not node.is_constant:
                value.constant = None

    def _collect(self, node: Node, unifier: SizeUnifier) -> None:
        """Keep what unification found. Each requirement goes to the host, or stays on the op."""
        node.requirements = []
        # XLA checks the sizes in a loop even if the loop makes no iteration.
        is_always_checked = all(outer.is_loop and outer.compiled for outer in self._enclosing)
        for requirement in unifier.requirements:
            if is_always_checked and dims.from_inputs([requirement.slack, *requirement.shown]):
                self.host_requirements.append(requirement)
            else:
                node.requirements.append(requirement)
        self.equalities += unifier.equalities
        self.annotations.wanted_dominances += unifier.wanted_dominances
        self.annotations.has_assumed |= unifier.has_assumed

    # Loops

    def _visit_loop(self, loop: Node) -> None:
        """Visit a loop until the shapes of its variables are stable.

        Only the outermost loop repeats. If each did, nesting would multiply the visits.
        """
        if any(outer.is_loop for outer in self._enclosing):
            self._visit_loop_once(loop)
            return
        start = len(self.equalities)
        self._loops_are_stable = False
        while not self._loops_are_stable:
            # The last visit's equalities may rest on a size that the body turned out to change.
            # Keep only those that would undo such a change.
            self.equalities[start:] = [
                equality
                for equality in self.equalities[start:]
                if frozenset((equality.first, equality.second)) in self._differing_sizes
            ]
            self._loops_are_stable = True
            self._visit_loop_once(loop)

    def _visit_loop_once(self, loop: Node) -> None:
        """Give the variables their initial shapes, and give up the sizes that the body changes."""
        condition, body = loop.regions
        variances = [self._variances[value] for value in loop.outputs]

        def set_invariant_types(values: list[Value]) -> None:
            for value, initial, variance in zip(values, loop.inputs, variances, strict=True):
                copy_type(value, initial, variance.invariant_shape(initial.shape))
                if variance.list_length:
                    value.list_length = None

        set_invariant_types(condition.args)
        set_invariant_types(body.args)
        self._visit_region(loop, body)
        is_stable = True
        for variance, initial, result in zip(variances, loop.inputs, body.results, strict=True):
            self._note_differing_sizes(initial, result)
            if variance.update(initial, result):
                is_stable = False
        set_invariant_types(loop.outputs)
        if not is_stable:
            self._loops_are_stable = False
            return
        for initial, result in zip(loop.inputs, body.results, strict=True):
            self._lists.unify([initial, result])
        self._visit_region(loop, condition)

    # Branches

    def _visit_taken_branch(self, node: Node, branch: Graph) -> None:
        self.visit(branch)
        for value, result in zip(node.outputs, branch.results, strict=True):
            copy_type(value, result, result.shape)
            value.constant = result.constant

    def _visit_branches(self, node: Node) -> None:
        inner_values = set()
        for region in node.regions:
            self._visit_region(node, region)
            inner_values |= {value for inner in region.walk() for value in inner.outputs}
        for position, value in enumerate(node.outputs):
            results = [region.results[position] for region in node.regions]
            typical = next((result for result in results if not is_empty_list(result)), results[0])
            shape = self._common_shape(results, inner_values)
            copy_type(value, typical, shape)
            # Where the branches differ in their rows, each device keeps as many as it was given.
            if shape and not node.compiled and _has_own_first_size(value):
                value.count = Count(dims.UNSAMPLED_SIZE)
            value.locality = branch_locality(value, results, inner_values)
            value.list_length = _common_list_length(results)
            self._lists.unify(results)

    def _common_shape(self, results: list[Value], inner_values: Container[object]) -> InferredShape:
        """The sizes that all branches agree on, except those that are read inside a branch."""
        shape: InferredShape = results[0].shape
        for result in results:
            shape = join_shapes(shape, result.shape)
            self._note_differing_sizes(results[0], result)
        if shape is None:
            return None

        def is_read_inside(size: Dim | None) -> bool:
            return any(symbol.anchor in inner_values for symbol in dims.symbols([size]))

        return [None if is_read_inside(size) else size for size in shape]

    def _note_differing_sizes(self, first: Value, second: Value) -> None:
        """Ask for dominant sizes that would make two iterations or branches agree on a shape.

        Otherwise a size in which they differ is known only at run time.
        """
        for a, b in zip(first.dims, second.dims, strict=False):
            if a != b:
                self.annotations.wanted_dominances += proofs.dominant_sizes(a, b)
                self._differing_sizes.add(frozenset((a, b)))


def _fold(node: Node, factors: Factors | None, unifier: SizeUnifier) -> None:
    """Set the elements of the op's results, as far as they follow from constants and sizes."""
    for value, array in zip(node.outputs, fold(node), strict=False):
        if array is not None:
            value.constant = _with_dominant_sizes(array, value.dtype, unifier)
            value.shape = array.shape
    if factors:
        for position, elements in factors.rule.known_elements.items():
            value = node.outputs[position]
            value.constant = as_constant(elements, value.dtype)
    for requirement in folding_requirements(node, factors):
        unifier.require(requirement)


def _with_dominant_sizes(array: NDArray[Any], dtype: DType, unifier: SizeUnifier) -> NDArray[Any]:
    """Apply dominant sizes to folded shape arithmetic, so that it agrees with tensors' shapes."""
    if array.dtype != object or dtype not in INDICES:
        return array
    sizes = [None if size is None else unifier.dominant(size) for size in array.flat]
    return np.array(sizes, object).reshape(array.shape)


def _has_own_first_size(value: Value) -> bool:
    """Whether the size of the first dimension must be read from the tensor itself."""
    symbol = dims.as_symbol(value.dims[0]) if value.dims else None
    return symbol is not None and symbol.anchor is value


def _common_list_length(lists: list[Value]) -> Dim | None:
    """The length that all these lists have, if it follows from the inputs' sizes."""
    lengths = {value.list_length for value in lists}
    if len(lengths) > 1:
        return None
    (length,) = lengths
    return length if length is not None and dims.from_inputs([length]) else None


def _describe_invalid_operands(node: Node, cause: str) -> str:
    shapes = ", ".join(str(list(value.dims)) for value in node.inputs[:4])
    return (
        f"{node.name} ({node.op}) cannot run on operands of shape {shapes}: {cause}. "
        "Check any sizes given with --shape or under `shapes`; "
        "otherwise the model itself is at fault."
    )
