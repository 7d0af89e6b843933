"""Follows the inputs' tiled dimensions forward, to find along which extents a loop could run.

This only proposes. A tensor may be reached twice by one axis, as attention scores are, and any
choice among its extents gives the right numbers.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from dtx.ir import HANDLES, Function, Node, Value, traversal
from dtx.planning.tiling.extents import Extent, LabelExtent, TileAxis, on_label, on_tensor
from dtx.rules.factors import Factors, labels_of


class Reach:
    """The extents that descend from the tiled inputs, for the tensors that have been followed."""

    def __init__(self, inputs: Iterable[tuple[Value, Sequence[int]]]) -> None:
        """A dimension with one tile gets an axis too, for the case that the mesh splits it."""
        self._extents: dict[Value, list[tuple[TileAxis, Extent]]] = {
            value: [(TileAxis(dim, count), Extent(dim)) for dim, count in enumerate(counts)]
            for value, counts in inputs
        }

    def of(self, value: Value) -> Sequence[tuple[TileAxis, Extent]]:
        return self._extents.get(value, ())

    def tiled_axes(self, value: Value) -> set[TileAxis]:
        """The axes with several tiles that reach a tensor."""
        return {axis for axis, _ in self.of(value) if axis.tiles > 1}

    def labels(
        self, factors: Factors, operands: Mapping[int, Value]
    ) -> dict[TileAxis, list[LabelExtent]]:
        """The labels of an op that each axis reaches."""
        found: dict[TileAxis, list[LabelExtent]] = {}
        for position, operand in operands.items():
            for axis, extent in self.of(operand):
                reached = on_label(factors.operands[position] or (), extent)
                if reached is not None and reached not in found.get(axis, ()):
                    found.setdefault(axis, []).append(reached)
        return found

    def follow(
        self, factors: Factors, operands: Mapping[int, Value], results: Sequence[Value]
    ) -> None:
        """Passes the operands' extents on to an op's results, by the op's labels."""
        labels = self.labels(factors, operands)
        for result, tensor in zip(results, factors.results, strict=True):
            for axis, label_extents in labels.items():
                for label_extent in label_extents:
                    self._add(result, axis, on_tensor(tensor, label_extent))
        # A sort's result has a label of its own, and yet is as long as its operand.
        known = {*factors.rule.reduce, *itertools.chain(*map(labels_of, factors.results))}
        followed = [axis for axis in labels if any(each.label in known for each in labels[axis])]
        self.follow_shapes(operands.values(), results, except_for=followed)

    def follow_shapes(
        self,
        operands: Iterable[Value],
        results: Sequence[Value],
        except_for: Iterable[TileAxis] = (),
    ) -> None:
        """Guesses from the shapes where no label says, so that tiles resume after such an op."""
        skipped = set(except_for)
        for operand in operands:
            for axis, extent in self.of(operand):
                if axis not in skipped:
                    for result in results:
                        self._add(result, axis, _likely_extent(operand, extent, result))

    def _add(self, value: Value, axis: TileAxis, extent: Extent | None) -> None:
        if extent is None or value.dtype in HANDLES or value.dims[extent.dim] == 1:
            return
        if (axis, extent) not in self.of(value):
            self._extents.setdefault(value, []).append((axis, extent))


def _likely_extent(operand: Value, extent: Extent, result: Value) -> Extent | None:
    size = operand.dims[extent.dim]
    has_same_rank = result.rank == operand.rank
    if has_same_rank and result.dims[extent.dim] == size:
        return extent
    if size in result.dims:
        return extent._replace(dim=result.dims.index(size))
    return Extent(extent.dim) if has_same_rank and extent.outer == 1 else None


def ops_to_decompose_for_tiles(
    function: Function, factors_of: Mapping[Node, Factors], tiles: Mapping[Value, Sequence[int]]
) -> set[Node]:
    """The ops that tiles can pass only as the simpler ops of their rule's `expand` hook.

    A softmax over the image is one. That over attention's keys is not, since it has the queries.
    """
    if not tiles:
        return set()
    reach = Reach(tiles.items())
    chosen = set()
    for node in function.graph.nodes:
        factors = factors_of.get(node)
        if factors is None or node.regions:
            reach.follow_shapes(traversal.used_values(node), node.outputs)
            continue
        operands = dict(enumerate(node.inputs))
        reach.follow(factors, operands, node.outputs)
        if not factors.rule.decomposes:
            continue
        for axis, extents in reach.labels(factors, operands).items():
            has_plain_label = any(
                extent.label not in factors.rule.expand_if_split for extent in extents
            )
            if axis.tiles > 1 and not has_plain_label:
                chosen.add(node)
    return chosen
