"""Finds the steps that tiles can go through, and says why the others run in one piece."""

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

from dtx.analysis.shapes.kernel_failures import may_reject_values
from dtx.ir import HANDLES, Dim, Effect, Model, dims
from dtx.planning.partition.expander import ExpandedOp
from dtx.planning.partition.partitioner import Partitioned
from dtx.planning.resolve.resolved_spec import ResolvedFunction
from dtx.planning.tiling.extents import (
    CannotTile,
    Extents,
    LabelExtent,
    TileAxis,
    extents_on,
    on_label,
)
from dtx.planning.tiling.reach import Reach
from dtx.rules import Trait, has
from dtx.rules.factors import Factors, labels_of
from dtx.sharding import Reducer, axes_of
from dtx.spmd import Collective, Compute, Exchange, Label, Relayout, Send, Sharded, Step

NEEDS_ALL = "it needs all of a tiled dimension at once"


@dataclass(frozen=True, eq=False)
class TileableOp:
    """A step that computes an op's results by the op's rule, and has no side effect."""

    step: Compute
    expanded: ExpandedOp
    # By position, without halos, and as the step's devices have them after placing.
    operands: Mapping[int, Sharded]
    # It may reject some elements, so each loop that runs it must give it all of them.
    checks_values: bool

    @property
    def factors(self) -> Factors:
        return self.expanded.factors

    def result_index(self, value: Sharded) -> int:
        return self.expanded.results.index(value)

    def label_size(self, label: Label) -> Dim:
        """A label's size in the results. For a reduced label, it is that in the last operand."""
        for tensor in (*self.factors.results, *reversed(self.factors.operands)):
            for _, labels, sizes, _ in tensor or ():
                if label in labels:
                    return sizes[labels.index(label)]
        raise KeyError(label)

    def extent_size(self, extent: LabelExtent) -> Dim:
        return self.label_size(extent.label) // (extent.outer * extent.inner)

    def is_kept(self, label: Label) -> bool:
        return any(label in labels_of(tensor) for tensor in self.factors.results)

    def can_divide(self, label: Label) -> bool:
        """Whether the rule lets tiles divide a label: the results have it, or it is reduced."""
        rule = self.factors.rule
        if label in (*self.factors.unsplit, *rule.routed, *rule.untiled):
            return False
        return self.is_kept(label) or rule.reduce.get(label) not in (None, Reducer.PICK)

    def checked(self, extent: LabelExtent | None) -> LabelExtent:
        """The extent in the form that the rule needs. Raises CannotTile if it cannot be divided."""
        if extent is None or not self.can_divide(extent.label):
            raise CannotTile(NEEDS_ALL)
        label = extent.label
        if label not in self.factors.contiguous:
            return extent
        if self.checks_values or extent.outer != 1:
            raise CannotTile(NEEDS_ALL)
        return LabelExtent(label)

    def labels_for(self, result: Sharded, extents: Extents) -> dict[TileAxis, LabelExtent]:
        """The labels along which the op must be tiled, to give tiles of a result."""
        tensor = self.factors.results[self.result_index(result)]
        return {axis: self.checked(on_label(tensor, extent)) for axis, extent in extents.items()}

    def result_extents(self, result: Sharded, labels: Mapping[TileAxis, LabelExtent]) -> Extents:
        return extents_on(self.factors.results[self.result_index(result)], labels)


class TileableOps:
    """What the tiles of a Program's inputs reach, and which of its steps they can go through."""

    def __init__(self, model: Model, function: ResolvedFunction, partitioned: Partitioned) -> None:
        program = partitioned.program
        self.cost_model = cost_model = function.cost_model
        inputs = zip(function.function.graph.args, program.args, strict=True)
        self.reach = Reach(
            (arg, function.tiles[value]) for value, arg in inputs if value in function.tiles
        )
        changed = model.changed_by_calls
        handles = (weight.handle for weight in model.weights if weight.handle not in changed)
        self._constant_weights = {partitioned.held[handle] for handle in handles}
        self.by_step: dict[Step, TileableOp] = {}
        # The tensors from which devices read sizes at run time.
        self.anchors = set(partitioned.anchors.values())
        self.anchors.update(
            value for step in program.steps for value in step.outputs if value.anchored
        )
        self.obstacles: dict[Step, str] = {}
        self.producers = {value: step for step in program.steps for value in step.outputs}
        self.shifts = set(filter(_is_shift, program.steps))
        # The axes along which devices exchange halos. A loop must widen those, to have none inside.
        self.halo_axes: set[TileAxis] = set()
        defined = {*self.producers, *program.args}
        # Of each tensor, on the device that has the most.
        self.bytes = {value: int(value.local_bytes(cost_model).max()) for value in defined}
        for step in program.steps:
            try:
                op = self._as_op(step, partitioned.expanded.get(step), defined)
            except CannotTile as obstacle:
                self.obstacles[step] = str(obstacle)
                self.reach.follow_shapes(step.used_tensors(), step.outputs)
            else:
                self.by_step[step] = op
                self.reach.follow(op.factors, op.operands, op.expanded.results)
            for value in step.outputs:
                for axis, extent in self.reach.of(value):
                    if extent.dim in value.explicit_indices:
                        self.halo_axes.add(axis)
        # The sizes of the tensors that loops could compute, and that of one tile of the largest.
        self.result_bytes = {self.bytes[value] for step in self.by_step for value in step.outputs}
        tile_count = max(map(math.prod, function.tiles.values()))
        self.largest_tile = max(self.result_bytes, default=0) // tile_count

    def _as_op(
        self, step: Step, expanded: ExpandedOp | None, defined: Container[Sharded]
    ) -> TileableOp:
        if step.regions:
            raise CannotTile("it is a loop or a branch")
        if isinstance(step, Send):
            raise CannotTile("its result goes to other devices")
        if isinstance(step, Collective):
            raise CannotTile("it moves data between devices")
        if has(step.node, Trait.RANDOM) or has(step.node, Trait.DRAWS_FROM_SEED):
            raise CannotTile("it would draw other random numbers in tiles")
        # A lookup in a weight that never changes may be repeated and delayed like any other op.
        reads_constant = not self._constant_weights.isdisjoint(step.inputs[:1])
        is_lookup = has(step.node, Trait.GATHERS) and reads_constant
        if step.effect != Effect.NONE and not is_lookup:
            raise CannotTile("it reads or changes state")
        if expanded is None or not isinstance(step, Compute) or step.runs_once:
            raise CannotTile("it has no sharding rule for these operands")
        rule = expanded.factors.rule
        tensors = {*expanded.operands.values(), *step.outputs} - self._constant_weights
        has_plain_sizes = all(map(_has_plain_shape, tensors)) and not step.node.requirements
        if not has_plain_sizes or _takes_sizes_from_data(expanded):
            raise CannotTile("its sizes depend on data")
        if not self.anchors.isdisjoint(step.outputs):
            raise CannotTile("other ops take their sizes from it")
        if rule.ties_indices_to_blocks:
            raise CannotTile("its indices may point into other tiles")
        operands = {
            position: self._after_placing(operand, step, defined)
            for position, operand in expanded.operands.items()
        }
        checks_values = step.may_fail and may_reject_values(step.node, expanded.factors)
        return TileableOp(step, expanded, operands, checks_values)

    def _after_placing(self, operand: Sharded, step: Step, defined: Container[Sharded]) -> Sharded:
        """The copy of an operand that a step starts from. A Send or a halo may use another."""
        sources = list(dict.fromkeys(map(self._without_halo, step.inputs)))
        if operand in sources:
            return operand
        copies = [
            source
            for source in sources
            if (source.name, source.shape) == (operand.name, operand.shape)
            and not source.explicit_indices
        ]
        if len(copies) == 1:
            return copies[0]
        is_at_hand = operand in defined and operand.place.covers(step.place, self.cost_model.mesh)
        if is_at_hand and not copies:
            return operand
        raise CannotTile("it moves data between devices")

    def _without_halo(self, value: Sharded) -> Sharded:
        step = self.producers.get(value)
        while isinstance(step, Exchange) or (isinstance(step, Send) and value.explicit_indices):
            value = step.inputs[0]
            step = self.producers.get(value)
        return value


def _is_shift(step: Step) -> bool:
    """Whether a step only moves the ends of blocks, as is needed after rows have been repeated."""
    if not isinstance(step, Relayout):
        return False
    (source,), (result,) = step.inputs, step.outputs
    pairs = zip(source.sharding.dims, result.sharding.dims, strict=True)
    has_same_axes = all(axes_of(old) == axes_of(new) for old, new in pairs)
    return has_same_axes and not source.sharding.pending and source.place == result.place


def _has_plain_shape(value: Sharded) -> bool:
    """Whether it is an array that is not known to be empty, and has no count among its sizes."""
    if value.shape is None or value.dtype in HANDLES or value.explicit_indices:
        return False
    return 0 not in value.shape and not any(symbol.count for symbol in dims.symbols(value.shape))


def _takes_sizes_from_data(expanded: ExpandedOp) -> bool:
    """Whether the op is the first to use an integer as a size. It must check that as it is."""

    def symbols(values: Iterable[Sharded]) -> set[dims.Symbol]:
        return {symbol for value in values for symbol in dims.symbols(value.dims)}

    new = symbols(expanded.results) - symbols(expanded.operands.values())
    return any(symbol.kind == "element" for symbol in new)
