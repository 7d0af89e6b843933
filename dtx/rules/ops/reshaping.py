"""Reshape. A split stays where it is if both shapes have the factor that it cuts."""

import functools
from collections.abc import Sequence

from dtx.ir import Dim, Node, Requirement, Shape, dims, proofs, requirements
from dtx.rules.declaration import ANY_REDUCER, UNSPLIT, Entry, Resized, Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, reshaped, with_own_shape
from dtx.rules.helpers.operands import elements, labels, rebuilt, replaced
from dtx.rules.traits import Trait
from dtx.sharding import Run, Sharding
from dtx.sharding.tensor_sharding import compose
from dtx.spmd import Compute, Label, Primitive, Sharded

_BATCH = "batch"
_PROBE = 1009  # a stand-in for dynamic sizes, to tell which of two products is the smaller


@functools.lru_cache(maxsize=1024)
def _target_shape(asked: Shape, source: Shape) -> tuple[Shape, Sequence[Requirement]]:
    """Resolve the -1 of a Reshape, which may be known only at run time."""
    count = dims.product(source)
    free = [
        int(size == -1) if dims.at_most(0, size) or size == -1 else _is_negative(size)
        for size in asked
    ]
    stated = [
        dims.maximum(size, -size) if flag else size for size, flag in zip(asked, free, strict=True)
    ]
    others = dims.product(stated)
    # Where a stated size is 0, TensorFlow finds the free one from those that are not.
    of_nonzero = dims.product(dims.maximum(s, 1) for s in source) // dims.product(
        dims.maximum(s, 1) for s in stated
    )
    rest = dims.quotient(
        count, others
    )  # Such a plain size is worth assuming, since later ops can be split by it.
    is_plain = rest is not None
    rest = (
        count // dims.maximum(others, 1) + of_nonzero * (1 - dims.minimum(others, 1))
        if rest is None
        else rest
    )
    sizes = (size + flag * (rest + 1) for size, flag in zip(asked, free, strict=True))
    target = tuple(
        size if isinstance(flag, int) else dims.maximum(size, 0)
        for size, flag in zip(sizes, free, strict=True)
    )
    negatives = dims.total(
        dims.minimum(size, 0) for size, flag in zip(asked, free, strict=True) if flag
    )
    agrees = requirements.equal(
        rest, of_nonzero, "in an empty tensor, -1 must stand for the size that it has in others"
    )
    return target, [
        requirements.at_most(-1, negatives, "one size at most may be -1"),
        requirements.equal(
            count, dims.product(target), "its result must have as many elements as its operand"
        ),
        *([agrees.unless(others - 1).unless(-dims.total(free)).assumed()] if is_plain else []),
    ]


def _is_negative(size: Dim) -> Dim:
    is_read = any(symbol.kind == "element" for symbol in dims.symbols([size]))
    return dims.clamp(-size, 0, 1) if is_read else 0


class _Factoring:
    """Finds the factors that two shapes share, from the major end. What does not line up stays whole."""

    def __init__(self, source: Shape, target: Shape) -> None:
        self.sizes: dict[Label, Dim] = {}
        self.whole: list[Label] = []
        self.parts: list[list[list[Label]]] = [[[] for _ in shape] for shape in (source, target)]
        self._minor: list[
            tuple[Label, int, int]
        ] = []  # factors found from the minor end, and their two dimensions
        self._left = [
            list(enumerate(source)),
            list(enumerate(target)),
        ]  # each dimension, and what remains of it
        a, b = self._left
        while a and b and a[-1][1] == b[-1][1] != 1:
            self._label(a[-1][1], {0: a.pop()[0], 1: b.pop()[0]})
        while a and b:
            self._step()
        for side in (0, 1):
            while self._left[side]:
                self._keep_whole(side)
        for label, *places in reversed(self._minor):
            for side, dim in enumerate(places):
                self.parts[side][dim].append(label)

    def entries(self, side: int) -> list[Entry]:
        return [parts[0] if len(parts) == 1 else tuple(parts) for parts in self.parts[side]]

    def _label(self, size: Dim, places: dict[int, int]) -> None:
        label = len(self.sizes)
        self.sizes[label] = size
        self.whole += [label] if len(places) == 1 else []
        for side, dim in places.items():
            self.parts[side][dim].append(label)

    def _keep_whole(self, side: int) -> Dim:
        dim, size = self._left[side].pop(0)
        self._label(size, {side: dim})
        return size

    def _step(self) -> None:
        (i, a), (j, b) = self._left[0][0], self._left[1][0]
        shared = dims.common_divisor(a, b)
        if shared != 1 or a == b:
            self._label(shared, {0: i, 1: j})
            for side, dim, size in ((0, i, a), (1, j, b)):
                self._left[side][:1] = [] if size == shared else [(dim, size // shared)]
        elif 1 in (a, b):
            self._keep_whole(int(b == 1))
        elif (isinstance(a, int) and isinstance(b, int)) or not self._step_from_minor_end():
            spans = [self._keep_whole(0), self._keep_whole(1)]
            while spans[0] != spans[1] and any(self._left):
                probed = [dims.substitute(span, lambda _: _PROBE) for span in spans]
                side = int(
                    not self._left[0] or bool(self._left[1] and dims.at_most(probed[1], probed[0]))
                )
                spans[side] *= self._keep_whole(side)

    def _step_from_minor_end(self) -> bool:
        """Dynamic sizes that differ may never line up again, while a width still becomes heads behind them."""
        (i, a), (j, b) = self._left[0][-1], self._left[1][-1]
        if (
            not isinstance(a, int)
            or not isinstance(b, int)
            or max(a, b) % (shared := min(a, b))
            or shared == 1
        ):
            return False
        self._minor.append((label := len(self.sizes), i, j))
        self.sizes[label] = shared
        for side, dim, size in ((0, i, a), (1, j, b)):
            self._left[side][-1:] = [] if size == shared else [(dim, size // shared)]
        return True


class _Rebatching:
    """Keeps dimension 0 split where it changes from one input's batch to another's, as cross-attention's keys do.

    Each block fetches its range of the elements. If the batches are equal, as they mostly are, it has that already.
    """

    def __init__(self, factoring: _Factoring, source: Shape, target: Shape) -> None:
        self._batches, self._sizes = (source[0], target[0]), factoring.sizes
        sides = [[label for parts in side for label in parts] for side in factoring.parts]
        self._shared = [label for label in sides[0] if label not in factoring.whole]
        self._rows = [
            dims.product(self._sizes[each] for each in side[1:] if each in factoring.whole)
            for side in sides
        ]
        is_first = all(
            side[len(side) - len(self._shared) :] == self._shared != side for side in sides
        )
        symbols = [dims.as_symbol(size) for size in self._batches]
        is_plain = all(len(side[0]) == 1 for side in factoring.parts)
        self.applies = (
            is_first and is_plain and all(each and each.kind == "input" for each in symbols)
        )

    def expand(self, op: Expansion) -> Sequence[Sharded]:
        value, (before, after) = op.given[0], self._rows
        splits = compose([value.sharding.dims[0], ()], [self._batches[0], before])
        shape = (self._batches[0] * before, *(self._sizes[label] for label in self._shared))
        flat = op.tensor(
            value.dtype,
            shape,
            Sharding((splits, *(op.assignment.get(label, ()) for label in self._shared))),
        )
        op.builder.add(Compute(op.node, [value], [flat], Primitive.RESHAPE, view=True))
        runs = [
            [Run(block.start * after, block.count * after)]
            for block in op.blocks(_BATCH, self._batches[1])
        ]
        return op.local(reshaped, [op.fetch(flat, {0: (_BATCH, runs)})])


def _namesakes(source: Shape, target: Shape) -> dict[int, int]:
    """Pairs the dimensions where one input takes the sizes of another, as a mask takes those of its tokens."""
    before, after = (
        [(dim, size) for dim, size in enumerate(shape) if size != 1] for shape in (source, target)
    )
    differing = [
        tuple(map(dims.as_symbol, (a, b)))
        for (_, a), (_, b) in zip(before, after, strict=False)
        if a != b
    ]
    alike = all(
        a and b and a.kind == b.kind == "input" and a.index == b.index for a, b in differing
    )
    return (
        {new: old for (old, _), (new, _) in zip(before, after, strict=False)}
        if differing and alike and len(before) == len(after)
        else {}
    )


@rule("Reshape", Trait.ANY_RANK | Trait.KEEPS_ELEMENTS)
def reshape(node: Node) -> Rule:
    value, asked = node.inputs[0], elements(node.inputs[1])
    if value.shape is None:
        return Rule([], [[Unsplit(size if dims.at_most(0, size) else None) for size in asked]])
    target, requires = _target_shape(tuple(asked), value.shape)
    if 0 in value.shape or 0 in target:
        return Rule([], [[Unsplit(size) for size in target]], requires=requires)
    declared = Rule(
        [], [], emit=with_own_shape(1), linear=ANY_REDUCER, view=True, requires=requires
    )
    differing = [dim for dim, (a, b) in enumerate(zip(value.shape, target, strict=False)) if a != b]
    if len(target) == value.rank and len(differing) == 1:  # Two names for one size.
        dim = differing[0]
        is_counted = dims.count_of(value.dims[dim]) or dims.count_of(
            target[dim]
        )  # Then their blocks may differ.
        source = result = replaced(
            labels(value), {} if is_counted else {dim: Resized(dim, target[dim])}
        )
        declared.sizes = {dim: target[dim]} if is_counted else {}
    elif pairs := _namesakes(value.shape, target):
        source = [dim if dim in pairs.values() else UNSPLIT for dim in range(value.rank)]
        result = [pairs.get(dim, Unsplit(1)) for dim in range(len(target))]
        declared.sizes, declared.guesses = (
            {label: target[dim] for dim, label in pairs.items()},
            True,
        )
    else:
        factoring = _Factoring(value.shape, target)
        source, result = factoring.entries(0), factoring.entries(1)
        declared.prefers_equal = proofs.leads(dims.product(value.shape), dims.product(asked))
        declared.sizes, declared.unsplit = factoring.sizes, factoring.whole
        if (
            source
            and result
            and (rebatching := _Rebatching(factoring, value.shape, target)).applies
        ):
            source[0], result[0] = Resized(_BATCH), Resized(_BATCH, target[0])
            declared.special, declared.expand, declared.emit_hooks = (
                [_BATCH],
                rebatching.expand,
                [reshaped],
            )
    declared.operands, declared.results = [source, rebuilt(node.inputs[1])], [result]
    return declared
