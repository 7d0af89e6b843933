"""Ops that change a tensor's shape but not its elements."""

import functools
from collections.abc import Sequence

from dtx.emit import Ref
from dtx.ir import Dim, Node, Requirement, Shape, dims, requirements
from dtx.rules.declaration import ANY_REDUCER, WHOLE, Entry, Misfit, Resized, Rule, RunsWhole, Whole, rule
from dtx.rules.expansion import Local, with_own_shape
from dtx.rules.operands import axis_in, axis_of, elements, integers, labels, rebuilt, replaced
from dtx.rules.traits import Trait, mark
from dtx.sharding import Reducer
from dtx.spmd import Label

_PROBE = 1009  # a stand-in for dynamic sizes, to tell which of two products is the smaller

mark("Reshape Transpose", Trait.KEEPS_ELEMENTS)


@functools.lru_cache(maxsize=1024)
def _target_shape(asked: Shape, source: Shape) -> tuple[Shape, Sequence[Requirement]]:
    """Resolve the -1 of a Reshape, which may be known only at run time."""
    count = dims.product(source)
    free = [int(size == -1) if dims.at_most(0, size) or size == -1 else _is_negative(size) for size in asked]
    stated = [dims.maximum(size, -size) if flag else size for size, flag in zip(asked, free, strict=True)]
    others = dims.product(stated)
    # Where a stated size is 0, TensorFlow finds the free one from those that are not.
    of_nonzero = dims.product(dims.maximum(s, 1) for s in source) // dims.product(dims.maximum(s, 1) for s in stated)
    rest = dims.quotient(count, others)  # Such a plain size is worth assuming, since later ops can be split by it.
    is_plain = rest is not None
    rest = count // dims.maximum(others, 1) + of_nonzero * (1 - dims.minimum(others, 1)) if rest is None else rest
    sizes = (size + flag * (rest + 1) for size, flag in zip(asked, free, strict=True))
    target = tuple(
        size if isinstance(flag, int) else dims.maximum(size, 0) for size, flag in zip(sizes, free, strict=True)
    )
    negatives = dims.total(dims.minimum(size, 0) for size, flag in zip(asked, free, strict=True) if flag)
    agrees = requirements.equal(
        rest, of_nonzero, "in an empty tensor, -1 must stand for the size that it has in others"
    )
    return target, [
        requirements.at_most(-1, negatives, "one size at most may be -1"),
        requirements.equal(count, dims.product(target), "its result must have as many elements as its operand"),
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
        self._parts: list[list[list[Label]]] = [[[] for _ in shape] for shape in (source, target)]
        self._left = [list(enumerate(source)), list(enumerate(target))]  # each dimension, and what remains of it
        a, b = self._left
        while a and b and a[-1][1] == b[-1][1] != 1:
            self._label(a[-1][1], {0: a.pop()[0], 1: b.pop()[0]})
        while a and b:
            self._step()
        for side in (0, 1):
            while self._left[side]:
                self._keep_whole(side)

    def entries(self, side: int) -> list[Entry]:
        return [parts[0] if len(parts) == 1 else tuple(parts) for parts in self._parts[side]]

    def _label(self, size: Dim, places: dict[int, int]) -> None:
        label = len(self.sizes)
        self.sizes[label] = size
        self.whole += [label] if len(places) == 1 else []
        for side, dim in places.items():
            self._parts[side][dim].append(label)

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
        else:
            spans = [self._keep_whole(0), self._keep_whole(1)]
            while spans[0] != spans[1] and any(self._left):
                probed = [dims.substitute(span, lambda _: _PROBE) for span in spans]
                side = int(not self._left[0] or bool(self._left[1] and dims.at_most(probed[1], probed[0])))
                spans[side] *= self._keep_whole(side)


def _namesakes(source: Shape, target: Shape) -> dict[int, int]:
    """Pairs the dimensions where one input takes the sizes of another, as a mask takes those of its tokens."""
    before, after = ([(dim, size) for dim, size in enumerate(shape) if size != 1] for shape in (source, target))
    differing = [tuple(map(dims.as_symbol, (a, b))) for (_, a), (_, b) in zip(before, after, strict=False) if a != b]
    alike = all(a and b and a.kind == b.kind == "input" and a.index == b.index for a, b in differing)
    return (
        {new: old for (old, _), (new, _) in zip(before, after, strict=False)}
        if differing and alike and len(before) == len(after)
        else {}
    )


@rule("Reshape", Trait.ANY_RANK)
def reshape(node: Node) -> Rule:
    value, asked = node.inputs[0], elements(node.inputs[1])
    if value.shape is None:
        return Rule([], [[Whole(size if dims.at_most(0, size) else None) for size in asked]])
    target, requires = _target_shape(tuple(asked), value.shape)
    if 0 in value.shape or 0 in target:
        return Rule([], [[Whole(size) for size in target]], requires=requires)
    declared = Rule([], [], emit=with_own_shape(1), linear=ANY_REDUCER, view=True, requires=requires)
    differing = [dim for dim, (a, b) in enumerate(zip(value.shape, target, strict=False)) if a != b]
    if len(target) == value.rank and len(differing) == 1:  # Two names for one size.
        source = result = replaced(labels(value), {differing[0]: Resized(differing[0], target[differing[0]])})
    elif pairs := _namesakes(value.shape, target):
        source = [dim if dim in pairs.values() else WHOLE for dim in range(value.rank)]
        result = [pairs.get(dim, Whole(1)) for dim in range(len(target))]
        declared.sizes, declared.guesses = {label: target[dim] for dim, label in pairs.items()}, True
    else:
        factoring = _Factoring(value.shape, target)
        source, result = factoring.entries(0), factoring.entries(1)
        declared.sizes, declared.whole = factoring.sizes, factoring.whole
    declared.operands, declared.results = [source, rebuilt(node.inputs[1])], [result]
    return declared


@rule("Transpose ConjugateTranspose")
def transpose(node: Node) -> Rule:
    rank = node.inputs[0].rank
    order = [axis_in(axis, rank) for axis in integers(node.inputs[1])]
    if sorted(order) != list(range(rank)):
        raise Misfit(f"{order} is not an order of its {rank} dimensions")
    # A conjugate would turn the -0.0 of a lookup's other parts into 0.0.
    return Rule([labels(rank)], [order], linear=ANY_REDUCER if node.op == "Transpose" else {Reducer.ADD: Reducer.ADD})


@rule("ExpandDims")
def expand_dims(node: Node) -> Rule:
    result = labels(node.inputs[0])
    result.insert(axis_of(node.inputs[1], len(result) + 1), Whole(1))
    return Rule([labels(node.inputs[0])], [result], linear=ANY_REDUCER, view=True)


@rule("Squeeze")
def squeeze(node: Node) -> Rule:
    value = node.inputs[0]
    axes = [axis_in(axis, value.rank) for axis in node.attrs["squeeze_dims"]]
    if not axes and not all(isinstance(size, int) for size in value.dims):
        raise RunsWhole("it names no axis, so its result's rank depends on dynamic sizes")
    axes = axes or [dim for dim, size in enumerate(value.dims) if size == 1]

    def emit(device: Local) -> Sequence[Ref] | Ref:
        return device.changed({}, squeeze_dims=axes) if axes else device.inputs[0]  # A block may have more 1s.

    result = [dim for dim in range(value.rank) if dim not in axes]
    ones = [requirements.equal(value.dims[axis], 1, "a size that it drops must be 1") for axis in axes]
    return Rule([labels(value)], [result], emit=emit, linear=ANY_REDUCER, view=True, requires=ones)


@rule("Pack")
def pack(node: Node) -> Rule:
    result = labels(node.inputs[0])
    result.insert(axis_in(node.attrs["axis"], len(result) + 1), Whole(len(node.inputs)))
    return Rule([labels(node.inputs[0])] * len(node.inputs), [result], linear=ANY_REDUCER, view=len(node.inputs) == 1)


@rule("Unpack")
def unpack(node: Node) -> Rule:
    rank = node.inputs[0].rank
    axis = axis_in(node.attrs["axis"], rank)
    count = requirements.equal(node.inputs[0].dims[axis], len(node.outputs), "it must have a result for each row")
    return Rule([labels(rank)], [[dim for dim in range(rank) if dim != axis]] * len(node.outputs), requires=[count])


@rule("DepthToSpace SpaceToDepth")
def pixel_shuffle(node: Node) -> Rule:
    form, block = node.attrs["data_format"], node.attrs["block_size"]
    if len(form) != 4:
        raise RunsWhole(f"it uses the format {form}")
    size = dict(zip(form, node.inputs[0].dims, strict=True))
    deep: dict[str, Entry] = {"N": "n", "H": "h", "W": "w", "C": ("i", "j", "c")}
    wide: dict[str, Entry] = {"N": "n", "H": ("h", "i"), "W": ("w", "j"), "C": "c"}
    sizes: dict[Label, Dim] = {"i": block, "j": block}
    sizes |= (
        {"c": size["C"] // block**2}
        if node.op == "DepthToSpace"
        else {"h": size["H"] // block, "w": size["W"] // block}
    )
    source, result = (deep, wide) if node.op == "DepthToSpace" else (wide, deep)
    return Rule([[source[dim] for dim in form]], [[result[dim] for dim in form]], sizes, whole="ij", fragile=True)


@rule("ReverseSequence")
def reverse_sequence(node: Node) -> Rule:
    value, along = node.inputs[0], node.attrs["seq_dim"]
    result = replaced(labels(value), {along: Whole(value.dims[along])})
    return Rule([replaced(result, {along: WHOLE}), [node.attrs["batch_dim"]]], [result], fragile=True, fails=True)
