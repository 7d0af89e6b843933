"""Spares a loop the tile of a concatenation that a product only sums over.

In a U-Net that is the largest tile, and a copy of two that exist already:

    %0 = Concat(a, b)               %0 = Conv2D(a, w[:, :, :32])
    %1 = Conv2D(%0, w)       ->     %1 = Conv2D(b, w[:, :, 32:])
                                    %2 = AddN(%0, %1)

Each part is one more tile of the op, along a label that it sums over.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from dtx.ir import DType, dims
from dtx.planning.tiling.ops import TileableOp
from dtx.planning.tiling.tile_expansion import TiledOp
from dtx.rules import Trait, has
from dtx.sharding import CostModel, IndexRun, Reducer
from dtx.spmd import ByRule, Compute, Label, Primitive, Program, Sharded, Slice, Step

# Partial sums of 16-bit floats would have to be float32, and so would save nothing.
_SUMMED_TYPES = (DType.float32, DType.float64)


def distribute_over_concatenations(
    body: Program, ops: Sequence[TiledOp], cost_model: CostModel
) -> None:
    """Rewrites a loop's body in place. `ops` are those of its steps that run the model's ops."""
    uses = Counter([*body.results, *(value for step in body.steps for value in step.inputs)])
    concatenations = {
        op.step.outputs[0]: op
        for op in ops
        if has(op.step.node, Trait.CONCATENATES) and not op.step.may_fail
    }
    replacements: dict[Step, Sequence[Step]] = {}
    for op in ops:
        for value in op.step.inputs:
            if value not in concatenations or uses[value] > 1:
                continue
            product = _match(op, concatenations[value])
            if product and product.saves_memory(cost_model):
                replacements[concatenations[value].step] = ()
                replacements[op.step] = list(product.steps())
                break
    body.steps = [new for step in body.steps for new in replacements.get(step, [step])]


@dataclass(frozen=True)
class _Product:
    """A step that sums over the label along which one of its operands is concatenated."""

    step: Compute
    joined: Sharded
    parts: Sequence[Sharded]
    label: Label
    label_dims: Sequence[Sequence[int]]  # of each operand, the dimensions that have the label
    lengths: Sequence[int]  # of each part, along the label

    def saves_memory(self, cost_model: CostModel) -> bool:
        """TensorFlow may compute all parts at once, so all their results count."""
        sliced = [
            value
            for value, label_dims in zip(self.step.inputs, self.label_dims, strict=True)
            if label_dims and value is not self.joined
        ]

        def size(values: Iterable[Sharded]) -> int:
            return sum(int(value.local_bytes(cost_model).max()) for value in values)

        return max(len(self.parts) * size(self.step.outputs), size(sliced)) <= size([self.joined])

    def steps(self) -> Iterator[Step]:
        step = self.step
        assert isinstance(step.kernel, ByRule) and step.work
        partial_results = []
        start = 0
        for part, length in zip(self.parts, self.lengths, strict=True):
            run = IndexRun(start, length)
            start += length
            operands = []
            for value, label_dims in zip(step.inputs, self.label_dims, strict=True):
                if value is self.joined:
                    operands.append(part)
                elif label_dims:
                    yield (slicing := self._slice(value, label_dims, run))
                    operands += slicing.outputs
                else:
                    operands.append(value)
            partial_results.append(replace(step.outputs[0], anchored=set()))
            yield replace(
                step,
                inputs=operands,
                outputs=partial_results[-1:],
                kernel=replace(step.kernel, tiles={**step.kernel.tiles, self.label: run}),
                work=replace(step.work, flops=step.work.flops * length // sum(self.lengths)),
            )
        yield Compute(step.node, partial_results, step.outputs, Primitive.SUM, place=step.place)

    def _slice(self, value: Sharded, label_dims: Sequence[int], run: IndexRun) -> Step:
        shape = tuple(run.count if dim in label_dims else n for dim, n in enumerate(value.dims))
        place = self.step.place
        sliced = Sharded(
            value.name, value.dtype, shape, value.producer, sharding=value.sharding, place=place
        )
        kernel = Slice(dict.fromkeys(label_dims, (run,)))
        return Compute(self.step.node, [value], [sliced], kernel, place=place)


def _match(op: TiledOp, concatenation: TiledOp) -> _Product | None:
    """The op as a product over the parts of a concatenation that it reads, if it is one."""
    step = op.step
    (joined,) = concatenation.step.outputs
    # The axis is an operand too, and has no labels.
    parts = list(itertools.compress(concatenation.step.inputs, concatenation.input_factors))
    is_plain = not any(value.sharding.pending for value in (*step.inputs, *step.outputs))
    if not (step.work and is_plain and step.outputs[0].dtype in _SUMMED_TYPES):
        return None
    own = step.inputs.index(joined)
    for dim, (label, *_), _, _ in op.input_factors[own]:
        total = joined.dims[dim]
        lengths = [length or 0 for length in dims.static([part.dims[dim] for part in parts])]
        if 0 in lengths or sum(lengths) != total or not _is_summed(op.op, label):
            continue
        found = [[each for each in tensor if label in each.labels] for tensor in op.input_factors]
        fills_its_dims = all(each.sizes == (total,) for each in itertools.chain(*found))
        if fills_its_dims and len(found[own]) == 1:
            label_dims = [[each.dim for each in tensor] for tensor in found]
            return _Product(step, joined, parts, label, label_dims, lengths)
    return None


def _is_summed(op: TileableOp, label: Label) -> bool:
    """Whether each device has all of a label, and any range of it would give a partial sum."""
    rule = op.factors.rule
    if op.expanded.assignment.get(label) or label in rule.expand_if_split or op.is_kept(label):
        return False
    return op.can_divide(label) and rule.reduce[label] == Reducer.ADD
