"""Reshape. Both shapes are written as products of factors, and a split stays where it is if both
have the factor that it divides.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from dtx.ir import Dim, Node, Requirement, Shape, dims, proofs, requirements
from dtx.rules.declaration import ANY_REDUCER, UNSPLIT, Entry, Resized, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, reshaped, with_own_shape
from dtx.rules.helpers.operands import elements, labels, rebuilt, replaced
from dtx.rules.traits import Trait
from dtx.sharding import IndexRun, Sharding
from dtx.sharding.tensor_sharding import flatten_splits
from dtx.spmd import Compute, Label, Primitive, Sharded

_BATCH = "batch"
# Substituted for every dynamic size, to guess which of two products is the smaller.
_TYPICAL_SIZE = 1009
# The ends of a list of dimensions.
_MAJOR, _MINOR = 0, -1


def _wildcard_flag(size: Dim) -> Dim:
    """1 if a requested size is the wildcard -1, and else 0. Only the run may be able to tell."""
    if size == -1:
        return 1
    if dims.at_most(0, size):
        return 0
    is_read_from_tensor = any(symbol.kind == "element" for symbol in dims.symbols([size]))
    return dims.clamp(-size, 0, 1) if is_read_from_tensor else 0


def _product_of_nonzero(sizes: Sequence[Dim]) -> Dim:
    return dims.product(dims.maximum(size, 1) for size in sizes)


@functools.lru_cache(maxsize=1024)
def _target_shape(asked: Shape, source: Shape) -> tuple[Shape, Sequence[Requirement]]:
    """The shape of a Reshape's result, with its -1 resolved, and what must hold of the sizes."""
    element_count = dims.product(source)
    flags = [_wildcard_flag(size) for size in asked]
    flagged = list(zip(asked, flags, strict=True))
    # The requested sizes, with 1 in the place of the wildcard.
    explicit = [dims.maximum(size, -size) if flag else size for size, flag in flagged]
    explicit_count = dims.product(explicit)
    # If an explicit size is 0, TensorFlow infers the wildcard from the sizes that are not.
    inferred_if_empty = _product_of_nonzero(source) // _product_of_nonzero(explicit)

    # An exact quotient is worth assuming even for empty tensors: later ops can be split by it.
    quotient = dims.quotient(element_count, explicit_count)
    if quotient is None:
        is_empty = 1 - dims.minimum(explicit_count, 1)
        inferred = element_count // dims.maximum(explicit_count, 1) + inferred_if_empty * is_empty
    else:
        inferred = quotient

    target = []
    for size, flag in flagged:
        resolved = size + flag * (inferred + 1)
        target.append(resolved if isinstance(flag, int) else dims.maximum(resolved, 0))

    sum_of_negatives = dims.total(dims.minimum(size, 0) for size, flag in flagged if flag)
    requires = [
        requirements.at_most(-1, sum_of_negatives, "one size at most may be -1"),
        requirements.equal(
            element_count,
            dims.product(target),
            "its result must have as many elements as its operand",
        ),
    ]
    if quotient is not None:
        text = "in an empty tensor, -1 must stand for the size that it has in others"
        agrees = requirements.equal(quotient, inferred_if_empty, text)
        # It is waived if no explicit size is 0, or if there is no wildcard.
        requires.append(agrees.unless(explicit_count - 1).unless(-dims.total(flags)).assumed())
    return tuple(target), requires


class _Remainder(NamedTuple):
    """What is left of a dimension after the factors that already have labels."""

    dim: int
    size: Dim


class _FactoredShape:
    """One of the two shapes of a Reshape, while it is being factored."""

    def __init__(self, shape: Shape) -> None:
        # For each dimension, the labels of its factors, major first.
        self.factors: list[list[Label]] = [[] for _ in shape]
        self.remaining = [_Remainder(dim, size) for dim, size in enumerate(shape)]

    def divide(self, end: int, factor: Dim) -> int:
        """Takes a factor off the remaining dimension at one end, and returns that dimension."""
        dim, size = self.remaining[end]
        if size == factor:
            del self.remaining[end]
        else:
            self.remaining[end] = _Remainder(dim, size // factor)
        return dim

    def entries(self) -> list[Entry]:
        return [factors[0] if len(factors) == 1 else tuple(factors) for factors in self.factors]

    def all_factors(self) -> list[Label]:
        return [label for factors in self.factors for label in factors]


class _Factoring:
    """Finds the factors that two shapes share. Factors that do not line up are never split."""

    def __init__(self, source: Shape, target: Shape) -> None:
        self.sizes: dict[Label, Dim] = {}
        self.unsplit: list[Label] = []
        self.source = _FactoredShape(source)
        self.target = _FactoredShape(target)
        self._shapes = (self.source, self.target)
        # The factors found from the minor end, each with the list that it must be added to last.
        self._minor_factors: list[tuple[list[Label], Label]] = []

        self._match_trailing_dims()
        while self.source.remaining and self.target.remaining:
            self._step()
        for shape in self._shapes:
            while shape.remaining:
                self._leave_unsplit(shape)
        for factors, label in reversed(self._minor_factors):
            factors.append(label)

    def _sizes_at(self, end: int) -> tuple[Dim, Dim]:
        return self.source.remaining[end].size, self.target.remaining[end].size

    def _new_label(self, size: Dim) -> Label:
        label = len(self.sizes)
        self.sizes[label] = size
        return label

    def _share(self, end: int, factor: Dim) -> None:
        """Takes a factor off one end of both shapes, under one label."""
        label = self._new_label(factor)
        for shape in self._shapes:
            factors = shape.factors[shape.divide(end, factor)]
            if end == _MAJOR:
                factors.append(label)
            else:
                self._minor_factors.append((factors, label))

    def _leave_unsplit(self, shape: _FactoredShape) -> Dim:
        """Makes the first remaining dimension of a shape an unsplit factor. Returns its size."""
        dim, size = shape.remaining.pop(0)
        label = self._new_label(size)
        shape.factors[dim].append(label)
        self.unsplit.append(label)
        return size

    def _match_trailing_dims(self) -> None:
        while self.source.remaining and self.target.remaining:
            old, new = self._sizes_at(_MINOR)
            if old != new or new == 1:
                break
            self._share(_MINOR, old)

    def _step(self) -> None:
        old, new = self._sizes_at(_MAJOR)
        divisor = dims.common_divisor(old, new)
        if divisor != 1 or old == new:
            self._share(_MAJOR, divisor)
        elif new == 1:
            self._leave_unsplit(self.target)
        elif old == 1:
            self._leave_unsplit(self.source)
        elif isinstance(old, int) and isinstance(new, int):
            self._skip_until_aligned()
        elif factor := self._static_minor_factor():
            # Dynamic sizes that differ may never line up again. Behind them, a width may still be
            # divided into heads.
            self._share(_MINOR, factor)
        else:
            self._skip_until_aligned()

    def _static_minor_factor(self) -> int | None:
        """The smaller of the last remaining sizes, if both are static and it divides the other."""
        old, new = self._sizes_at(_MINOR)
        if not isinstance(old, int) or not isinstance(new, int):
            return None
        smaller, larger = sorted((old, new))
        return smaller if smaller != 1 and larger % smaller == 0 else None

    def _skip_until_aligned(self) -> None:
        """Leaves dimensions unsplit until equally many elements are skipped in both shapes."""
        in_source = self._leave_unsplit(self.source)
        in_target = self._leave_unsplit(self.target)
        while in_source != in_target and (self.source.remaining or self.target.remaining):
            if self.source.remaining and self.target.remaining:
                is_target_next = dims.at_most(_typical(in_target), _typical(in_source))
            else:
                is_target_next = bool(self.target.remaining)
            if is_target_next:
                in_target *= self._leave_unsplit(self.target)
            else:
                in_source *= self._leave_unsplit(self.source)


def _typical(size: Dim) -> Dim:
    return dims.substitute(size, lambda _: _TYPICAL_SIZE)


def _is_input_size(size: Dim) -> bool:
    symbol = dims.as_symbol(size)
    return symbol is not None and symbol.kind == "input"


class _Rebatching:
    """Keeps dimension 0 split where it changes from one input's batch size to another's.

    The keys of cross-attention are reshaped so. Each block fetches its range of the elements. If
    the batch sizes are equal, as they mostly are, it has that range already.
    """

    def __init__(self, factoring: _Factoring, source: Shape, target: Shape) -> None:
        self._factoring = factoring
        self._old_batch = source[0]
        self._new_batch = target[0]
        self._shared = [
            label for label in factoring.source.all_factors() if label not in factoring.unsplit
        ]

    def applies(self) -> bool:
        """Whether both shapes begin with an input's size, and end with all the shared factors."""
        for shape in (self._factoring.source, self._factoring.target):
            factors = shape.all_factors()
            unshared = len(factors) - len(self._shared)
            if len(shape.factors[0]) != 1 or not unshared or factors[unshared:] != self._shared:
                return False
        return _is_input_size(self._old_batch) and _is_input_size(self._new_batch)

    def _rows_per_example(self, shape: _FactoredShape) -> Dim:
        """The product of the factors between the batch and the shared ones."""
        between = [label for label in shape.all_factors()[1:] if label not in self._shared]
        return dims.product(self._factoring.sizes[label] for label in between)

    def expand(self, op: Expansion) -> Sequence[Sharded]:
        value = op.operands[0]
        old_rows = self._rows_per_example(self._factoring.source)
        new_rows = self._rows_per_example(self._factoring.target)
        row_splits = flatten_splits([value.sharding.dims[0], ()], [self._old_batch, old_rows])
        flat = op.tensor(
            value.dtype,
            (self._old_batch * old_rows, *(self._factoring.sizes[label] for label in self._shared)),
            Sharding((row_splits, *(op.assignment.get(label, ()) for label in self._shared))),
        )
        op.builder.add(Compute(op.node, [value], [flat], Primitive.RESHAPE, is_view=True))
        runs = [
            [IndexRun(block.start * new_rows, block.count * new_rows)]
            for block in op.blocks(_BATCH, self._new_batch)
        ]
        return op.local(reshaped, [op.fetch(flat, {0: (_BATCH, runs)})])


def _are_same_dim_of_inputs(old: Dim, new: Dim) -> bool:
    """Whether both are sizes of the model's inputs, and along the same dimension of each."""
    old_symbol = dims.as_symbol(old)
    new_symbol = dims.as_symbol(new)
    if old_symbol is None or new_symbol is None:
        return False
    return old_symbol.kind == new_symbol.kind == "input" and old_symbol.index == new_symbol.index


def _borrowed_dims(source: Shape, target: Shape) -> dict[int, int]:
    """Maps the target's dimensions to the source's, if one input takes on the sizes of another.

    A mask that is reshaped to the sizes of its tokens does so. Sizes of 1 are left out. The map is
    empty for any other Reshape.
    """
    old_dims = [dim for dim, size in enumerate(source) if size != 1]
    new_dims = [dim for dim, size in enumerate(target) if size != 1]
    if len(old_dims) != len(new_dims):
        return {}
    pairs = dict(zip(new_dims, old_dims, strict=True))
    changes = [
        (source[old], target[new]) for new, old in pairs.items() if source[old] != target[new]
    ]
    return pairs if changes and all(_are_same_dim_of_inputs(*pair) for pair in changes) else {}


@rule("Reshape", Trait.ANY_RANK | Trait.KEEPS_ELEMENTS)
def reshape(node: Node) -> Rule:
    value = node.inputs[0]
    asked = elements(node.inputs[1])
    source = value.shape
    if source is None:
        return Rule([], [[Unsplit(size if dims.at_most(0, size) else None) for size in asked]])
    target, requires = _target_shape(tuple(asked), source)
    if 0 in source or 0 in target:
        return Rule([], [[Unsplit(size) for size in target]], requires=requires)

    declared = Rule(
        [], [], emit=with_own_shape(1), linear=ANY_REDUCER, is_view=True, requires=requires
    )
    differing = [dim for dim, (a, b) in enumerate(zip(source, target, strict=False)) if a != b]
    if len(target) == len(source) and len(differing) == 1:
        # The two sizes that differ must be two names for one number.
        (dim,) = differing
        if dims.count_of(source[dim]) or dims.count_of(target[dim]):
            # Equal counts may still have different blocks, so the label is left to be realigned.
            operand = result = labels(value)
            declared.sizes = {dim: target[dim]}
        else:
            operand = result = replaced(labels(value), {dim: Resized(dim, target[dim])})
    elif source_dims := _borrowed_dims(source, target):
        operand = [dim if dim in source_dims.values() else UNSPLIT for dim in range(len(source))]
        result = [source_dims.get(dim, Unsplit(1)) for dim in range(len(target))]
        declared.sizes = {label: target[dim] for dim, label in source_dims.items()}
        declared.sizes_may_differ = True
    else:
        factoring = _Factoring(source, target)
        operand = factoring.source.entries()
        result = factoring.target.entries()
        declared.prefers_equal = proofs.dominant_sizes(dims.product(source), dims.product(asked))
        declared.sizes = factoring.sizes
        declared.unsplit = factoring.unsplit
        rebatching = _Rebatching(factoring, source, target) if source and target else None
        if rebatching and rebatching.applies():
            operand[0] = Resized(_BATCH)
            result[0] = Resized(_BATCH, target[0])
            declared.expand_if_split = [_BATCH]
            declared.expand = rebatching.expand
            declared.emit_hooks = [reshaped]
    declared.operands = [operand, rebuilt(node.inputs[1])]
    declared.results = [result]
    return declared
