"""Letting each device run the turns of a `tf.map_fn` that take its own rows."""

from collections.abc import Iterable, Mapping, Sequence

from dtx.ir import DType, Node, Value, passes
from dtx.planning.propagation import Layouts
from dtx.rules.maps import Map
from dtx.sharding import Axes, Split, Tiling, axes_of
from dtx.sharding.tiling import cuts_of
from dtx.spmd import BlockSize, Builder, Compute, Primitive, Sharded, held_as


def map_axes(found: Map, layouts: Layouts) -> Axes:
    """Those that split its rows. There are none if anything in a turn is split: devices could not keep in step."""
    loop = found.loop
    made = (value for region in loop.regions for node in region.walk() for value in node.outputs)
    if any(layouts.of(value).axes for value in (*passes.used_values(loop), *made)):
        return ()
    ends = (*found.sources.values(), *(stack.outputs[0] for stack in found.stacks))
    return next(filter(None, (axes_of(layouts.of(value).dims[0]) for value in ends)), ())


class Apart:
    """The steps around a map that devices run apart. Inside it, a tensor that is called whole differs between them."""

    def __init__(self, found: Map, axes: Axes, builder: Builder) -> None:
        self.found, self.axes, self._builder = found, axes, builder

    @property
    def nodes(self) -> list[Node]:
        found = self.found
        return [found.loop, *found.sources, *found.stacks, *(node for node, _ in found.bounds)]

    def _tiling(self, value: Value) -> Tiling:
        return Tiling.whole(value.rank).with_dim(0, cuts_of(Split(self.axes), value.dims[0], self._builder.mesh))

    def _add(self, node: Node, kernel: Primitive, inputs: Sequence[Sharded], result: Sharded) -> Sharded:
        return self._builder.add(Compute(node, inputs, [result], kernel)).outputs[0]

    def unstack(self, node: Node, held: Mapping[Value, Sharded]) -> Sharded:
        rows, items = self.found.sources[node], node.outputs[0]
        own = self._builder.relayout(held[rows], self._tiling(rows))
        return self._add(node, Primitive.UNSTACK, [own], held_as(items, Tiling.whole(items.rank)))

    def stack(self, node: Node, items: Sharded) -> Sharded:
        return self._add(node, Primitive.STACK, [items], held_as(node.outputs[0], self._tiling(node.outputs[0])))

    def turns(self, node: Node, bound: Value) -> Sharded:
        """Each device's own number of them."""
        result = Sharded(f"{node.name}/turns", bound.dtype, (), node)
        kernel = BlockSize(self.found.turns, self.axes)
        return self._builder.add(Compute(node, [], [result], kernel)).outputs[0]

    def share_lists(self, values: Iterable[Sharded]) -> None:
        for value in values:
            if value.dtype == DType.variant and value.list_length == self.found.turns:
                value.spread = self.axes
