"""Giving every tensor its global shape, and every op its factors."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.analysis.shapes.agreement import Guesses, Terms
from dtx.analysis.shapes.leads import Leads
from dtx.analysis.shapes.probing import probe_shapes, refusal
from dtx.errors import ModelError
from dtx.ir import (
    HANDLES,
    INDICES,
    DType,
    Graph,
    Node,
    Requirement,
    Value,
    dims,
    proofs,
    requirements,
)
from dtx.ir.dims import Count, Dim, Shape, Symbol
from dtx.rules import Trait, declare, has
from dtx.rules.binding import bind
from dtx.rules.declaration import CannotShard, InvalidOperands
from dtx.rules.factors import Factors
from dtx.rules.inference.folding import fold, folding_requirements, stored
from dtx.rules.inference.locality import note_localities, of_either
from dtx.rules.ops.lists import ListShapes, is_empty_list


@dataclass
class Annotations:
    factors: dict[Node, Factors] = field(default_factory=dict)
    fallbacks: dict[Node, str] = field(
        default_factory=dict
    )  # why each op without factors runs whole
    has_guessed: bool = False  # that two sizes are equal
    wanted_leads: list[tuple[Dim, Dim]] = field(
        default_factory=list
    )  # broadcasts, and the leads that ops ask for
    usually_equal: list[tuple[Dim, Dim]] = field(default_factory=list)

    def obstacles(self, graph: Graph) -> int:
        """How much in the graph, as it is annotated now, stands in the way of a split."""

        def of(node: Node) -> Iterator[int]:
            for value in node.outputs:
                yield not value.is_known
                yield (
                    1 + value.rank
                    if value.shape is None
                    else sum(not dims.from_inputs([s]) for s in value.dims)
                )
            yield node in self.fallbacks
            if factors := self.factors.get(node):
                sizes = factors.sizes
                yield sum(sizes.get(label) != 1 for label in factors.unsplit)
                # Blocks of a product of sizes that must be contiguous cannot follow its factors.
                ranged = (
                    size
                    for label in factors.ranged
                    for size in dims.broadcast_sizes(sizes.get(label, 1))
                )
                yield any(len(atoms) > 1 for size in ranged for atoms, _ in dims.terms(size))

        return sum(count for node in graph.walk() for count in of(node))


def taken_branch(node: Node) -> Graph | None:
    """The only branch that can run, if the predicate is a constant."""
    choice = node.inputs[0].constant if node.regions and not node.is_loop else None
    if choice is None or choice.ndim or choice.dtype == object:
        return None
    index = int(choice) if node.is_indexed else int(not choice)
    return node.regions[index if 0 <= index < len(node.regions) else -1]


@dataclass
class _Changes:
    """What a loop's body changes of a tensor that it carries."""

    rank: bool = False
    sizes: set[int] = field(default_factory=set)
    length: bool = False  # of a list

    def kept(self, shape: Shape | None) -> list[Dim | None] | None:
        return (
            None
            if shape is None or self.rank
            else [None if at in self.sizes else s for at, s in enumerate(shape)]
        )

    def note(self, entry: Value, result: Value) -> bool:
        """Whether this is news."""
        before = (self.kept(entry.shape), self.length)
        joined = _join(before[0], result.shape)
        self.rank |= joined is None
        self.sizes.update(at for at, size in enumerate(joined or ()) if size is None)
        self.length |= entry.list_length not in (None, result.list_length)
        return before != (joined, self.length)


class Inference:
    """One pass over a function."""

    def __init__(self, lists: ListShapes, guesses: Guesses, leads: Leads) -> None:
        self.annotations = Annotations()
        self.equalities: list[tuple[Dim, Dim, Requirement]] = []
        self.requirements: list[Requirement] = []  # that the host can check
        self._guesses, self._leads = guesses, leads
        self._lists = lists
        self._regions: list[Node] = []  # the ops around the current node
        self._changing: dict[Value, _Changes] = defaultdict(_Changes)  # by a loop's result
        self._differing: set[frozenset[Dim]] = (
            set()
        )  # a tensor's sizes in two turns or branches, where they differ
        self._is_settled = True  # no loop has given up a size in this pass over the outermost one

    def graph(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.is_loop:
                self._loop(node)
            elif branch := taken_branch(node):
                self.graph(branch)
                for value, result in zip(node.outputs, branch.results, strict=True):
                    _copy_type(value, result, result.shape)
                    value.constant = result.constant
            elif node.regions:
                self._branches(node)
            else:
                self._op(node)

    def _op(self, node: Node) -> None:
        self.annotations.factors.pop(node, None)
        self.annotations.fallbacks.pop(node, None)
        for value in node.outputs:
            value.count = value.locality = None
        terms, factors = Terms(node, self._regions, self._guesses, self._leads), None
        shapes: Sequence[Sequence[Dim | None] | None] = [None] * len(node.outputs)
        try:
            try:
                factors = self.annotations.factors[node] = self._factors(node, terms)
                shapes = factors.shapes
            except CannotShard as error:
                self.annotations.fallbacks[node], shapes = (
                    str(error),
                    error.shapes or probe_shapes(node),
                )
            self._results(node, shapes)
            self._fold(node, terms)
            if factors:
                note_localities(node, factors.rule)
        except InvalidOperands as error:
            if not self._regions:
                raise ModelError(_describe_misfit(node, str(error))) from None
            # The branch may never be taken. If it is, the op says what is wrong.
            self.annotations.factors.pop(node, None)
            self.annotations.fallbacks[node] = str(error)
            terms, factors = Terms(node, self._regions, self._guesses, self._leads), None
            self._results(node, [None] * len(node.outputs))
        is_folded = bool(node.outputs) and all(value.is_known for value in node.outputs)
        if is_folded:
            self.annotations.fallbacks.pop(node, None)
        node.may_fail = not is_folded and (
            factors is None or terms.is_open or _may_fail(node, factors)
        )
        self._keep(node, terms)
        self._lists.finish(node)

    def _results(self, node: Node, shapes: Sequence[Sequence[Dim | None] | None]) -> None:
        for value, shape in zip(node.outputs, shapes, strict=True):
            value.count = value.count if node in self.annotations.factors else None
            value.shape = _completed(value, shape)
            value.constant = value.constant if node.is_constant else None

    def _fold(self, node: Node, terms: Terms) -> None:
        for value, array in zip(node.outputs, fold(node), strict=False):
            if array is not None:
                value.constant, value.shape = _with_leads(array, value.dtype, terms), array.shape
        factors = self.annotations.factors.get(node)
        for at, elements in factors.rule.known.items() if factors else ():
            node.outputs[at].constant = stored(elements, node.outputs[at].dtype)
        for requirement in folding_requirements(node, factors):
            terms.require(requirement)

    def _keep(self, node: Node, terms: Terms) -> None:
        node.requirements = []
        # XLA checks the sizes in a loop even if it makes no turn.
        is_certain = all(each.is_loop and each.compiled for each in self._regions)
        for each in terms.requirements:
            is_for_host = is_certain and dims.from_inputs([each.slack, *each.shown])
            (self.requirements if is_for_host else node.requirements).append(each)
        self.equalities += terms.equalities
        self.annotations.wanted_leads += terms.wanted_leads
        self.annotations.has_guessed |= terms.has_guessed

    def _factors(self, node: Node, terms: Terms) -> Factors:
        """A rule may rely on operands that TensorFlow accepts. If it fails on those, that is a bug, and goes on up."""
        try:
            self._lists.prepare(node)
            rule = declare(node)
            for requirement in rule.requires:
                terms.require(requirement)
            for equality in rule.equates:
                terms.equate(*equality)
            for pair in rule.prefers_equal:
                terms.prefer_equal(*pair)
            self.annotations.usually_equal += filter(dims.from_inputs, rule.usually_equal)
            terms.is_exact = not rule.guesses
            factors = bind(rule, node, terms)
        except (LookupError, ValueError, TypeError, ArithmeticError) as error:
            if cause := refusal(node):
                raise InvalidOperands(cause) from error
            error.add_note(f"in the rule of {node.op}, at {node.name}")
            raise
        given = {None, *(size for value in node.inputs for size in value.dims)}
        for size in (size for shape in factors.shapes for size in shape or () if size not in given):
            terms.require(requirements.not_negative(size or 0, "a size of its result"))
        return factors

    def _region(self, node: Node, region: Graph) -> None:
        self._regions.append(node)
        self.graph(region)
        self._regions.pop()

    def _loop(self, node: Node) -> None:
        """Only the outermost loop goes round until nothing changes. If each did, nesting would multiply the passes."""
        if any(each.is_loop for each in self._regions):
            return self._turn(node)
        known, self._is_settled = len(self.equalities), False
        while not self._is_settled:
            # A guess that rested on a size which the body changes is void, unless the guess is what changed it.
            self.equalities[known:] = [
                each for each in self.equalities[known:] if frozenset(each[:2]) in self._differing
            ]
            self._is_settled = True
            self._turn(node)

    def _turn(self, node: Node) -> None:
        """Take the carried shapes to be those on entry, and give up the sizes that the body changes."""
        condition, body = node.regions
        changes = [self._changing[value] for value in node.outputs]

        def carry(*copies: list[Value]) -> None:
            for operand, change, *values in zip(node.inputs, changes, *copies, strict=True):
                for value in values:
                    _copy_type(value, operand, change.kept(operand.shape))
                    value.list_length = None if change.length else operand.list_length

        carry(condition.args, body.args)
        self._region(node, body)
        for pair in zip(node.inputs, body.results, strict=True):
            self._prefer_one_shape(*pair)
        news = list(map(_Changes.note, changes, node.inputs, body.results))
        self._is_settled &= not any(news)
        carry(node.outputs)
        if not any(news):
            for operand, result in zip(node.inputs, body.results, strict=True):
                self._lists.meet([operand, result])
            self._region(node, condition)

    def _branches(self, node: Node) -> None:
        for region in node.regions:
            self._region(node, region)
        inner = {v for region in node.regions for each in region.walk() for v in each.outputs}
        for at, value in enumerate(node.outputs):
            results = [region.results[at] for region in node.regions]
            shape: Sequence[Dim | None] | None = results[0].shape
            for result in results:
                shape = _join(shape, result.shape)
                self._prefer_one_shape(results[0], result)
            if shape is not None:
                shape = [
                    None if any(s.anchor in inner for s in dims.symbols([size])) else size
                    for size in shape
                ]
            _copy_type(
                value,
                next((result for result in results if not is_empty_list(result)), results[0]),
                shape,
            )
            # Where the sides differ in their rows, each device keeps as many as its side gave it.
            is_open = shape and (own := dims.as_symbol(value.dims[0])) and own.anchor is value
            value.count = Count(dims.UNSAMPLED_SIZE) if is_open and not node.compiled else None
            value.locality = of_either(value, results, inner)
            lengths = {result.list_length for result in results}
            value.list_length = (
                lengths.pop()
                if len(lengths) == 1 and dims.from_inputs(filter(None, lengths))
                else None
            )
            self._lists.meet(results)

    def _prefer_one_shape(self, first: Value, second: Value) -> None:
        """A size that differs between turns or branches is known only at run time."""
        for a, b in zip(first.dims, second.dims, strict=False):
            if a != b:
                self.annotations.wanted_leads += proofs.leads(a, b)
                self._differing.add(frozenset((a, b)))


def _with_leads(array: NDArray[Any], dtype: DType, terms: Terms) -> NDArray[Any]:
    """Shape arithmetic broadcasts sizes too, and must arrive at those that the tensors have."""
    if array.dtype != object or dtype not in INDICES:
        return array
    items = [None if item is None else terms.led(item) for item in array.flat]
    return np.array(items, object).reshape(array.shape)


def _may_fail(node: Node, factors: Factors) -> bool:
    """Unless its rule accounts for all that the kernel might object to."""
    rule = factors.rule
    if rule.fails or rule.copies or not node.outputs:
        return rule.fails
    if has(node, Trait.SHAPE_ONLY):
        return bool(node.inputs)
    for value, uses in zip(node.inputs, factors.operands, strict=True):
        if uses is None or value.is_known:
            continue
        labelled = {use.dim for use in uses}
        is_free = any(
            not isinstance(size, int) and dim not in labelled for dim, size in enumerate(value.dims)
        )
        if value.shape is None or is_free or (value.dtype in INDICES and value.rank and not uses):
            return True
    sizes = (size for value in node.inputs for size in value.dims)
    return rule.fails_on_empty and not all(proofs.is_never_negative(size - 1) for size in sizes)


def _join(first: Sequence[Dim | None] | None, second: Shape | None) -> list[Dim | None] | None:
    if first is None or second is None or len(first) != len(second):
        return None
    return [a if a == b else None for a, b in zip(first, second, strict=True)]


def _copy_type(value: Value, model: Value, shape: Sequence[Dim | None] | None) -> None:
    value.shape, value.constant, value.count = _completed(value, shape), None, None
    value.held, value.list_origin = model.held, model.list_origin
    value.list_length, value.list_limit = model.list_length, model.list_limit


def _completed(value: Value, shape: Sequence[Dim | None] | None) -> Shape | None:
    """Fill the gaps from what the export states, or else with sizes that are read at run time."""
    if value.dtype in HANDLES:
        known = tuple(size for size in shape or () if size is not None)
        return (
            known
            if shape is not None and len(known) == len(shape) and value.dtype == DType.variant
            else None
        )
    shape = value.declared if shape is None else shape
    if shape is None:
        return None
    stated = (
        value.declared
        if value.declared and len(value.declared) == len(shape)
        else [None] * len(shape)
    )
    sizes = [other if size is None else size for size, other in zip(shape, stated, strict=True)]
    return tuple(
        Symbol(value, at, "size").dim if size is None else size for at, size in enumerate(sizes)
    )


def _describe_misfit(node: Node, cause: str) -> str:
    shapes = ", ".join(str(list(value.dims)) for value in node.inputs[:4])
    return (
        f"{node.name} ({node.op}) cannot run on operands of shape {shapes}: {cause}. "
        "Check any sizes given with --shape or under `shapes`; otherwise the model itself is at fault."
    )
