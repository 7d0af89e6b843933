"""Letting each device run the turns of a `tf.map_fn` that take its own rows."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from dtx.ir import HANDLES, DType, Node, Value, traversal
from dtx.planning.layouts import Shardings
from dtx.rules.inference.maps import Map
from dtx.sharding import MICRO, Axes, DimLayout, Sharding, axes_of
from dtx.sharding.tensor_sharding import splits_of
from dtx.spmd import BlockSize, Builder, Compute, Loop, Primitive, Sharded, held_as


def map_axes(found: Map, layouts: Shardings) -> Axes:
    """Those that split its rows. There are none if anything in a turn is split: devices could not keep in step."""
    loop = found.loop
    made = (value for region in loop.regions for node in region.walk() for value in node.outputs)
    if any(layouts.of(value).axes for value in (*traversal.used_values(loop), *made)):
        return ()
    ends = (*found.sources.values(), *(stack.outputs[0] for stack in found.stacks))
    splits = (
        tuple(axis for axis in axes_of(layouts.of(value).dims[0]) if axis != MICRO)
        for value in ends
    )
    return next(filter(None, splits), ())


class ShardedMap:
    """The steps around a map that devices run apart. Inside it, a tensor that is called whole differs between them."""

    def __init__(self, found: Map, axes: Axes, builder: Builder) -> None:
        self.found, self.axes, self._builder = found, axes, builder

    @property
    def nodes(self) -> list[Node]:
        found = self.found
        return [found.loop, *found.sources, *found.stacks, *(node for node, _ in found.bounds)]

    def _sharding(self, value: Value) -> Sharding:
        return Sharding.replicated(value.rank).with_dim(
            0, splits_of(DimLayout(self.axes), value.dims[0], self._builder.mesh)
        )

    def _add(
        self, node: Node, kernel: Primitive, inputs: Sequence[Sharded], result: Sharded
    ) -> Sharded:
        return self._builder.add(Compute(node, inputs, [result], kernel)).outputs[0]

    def at_border(self, node: Node, held: Mapping[Value, Sharded]) -> Sharded | None:
        """The result of an op that makes a list of the rows or joins one; None for any other."""
        result = node.outputs[0]
        if node in self.found.stacks:
            return self._add(
                node,
                Primitive.STACK,
                [held[node.inputs[0]]],
                held_as(result, self._sharding(result)),
            )
        if (rows := self.found.sources.get(node)) is None:
            return None
        own = self._builder.relayout(held[rows], self._sharding(rows))
        return self._add(
            node, Primitive.UNSTACK, [own], held_as(result, Sharding.replicated(result.rank))
        )

    def iterations(self, node: Node) -> Sharded:
        """Each device's own number of them, for the operand of this op that states how many there are."""
        result = Sharded(f"{node.name}/turns", node.inputs[1].dtype, (), node)
        kernel = BlockSize(self.found.iterations, self.axes)
        return self._builder.add(Compute(node, [], [result], kernel)).outputs[0]

    @contextlib.contextmanager
    def inside(self, held: dict[Value, Sharded]) -> Iterator[None]:
        """Nothing can move in a turn, so what the turns read is made whole before the first."""
        used = (
            value for value in traversal.used_values(self.found.loop) if value.dtype not in HANDLES
        )
        outside = {value: held[value] for value in used if value in held}
        held |= {
            value: self._builder.relayout(each, Sharding.replicated(each.rank))
            for value, each in outside.items()
        }
        yield
        held |= outside

    def share_out(self, loop: Loop) -> Loop:
        loop.map_axes = self.axes
        for value in (value for step in loop.walk() for value in (*step.inputs, *step.outputs)):
            if value.dtype == DType.variant and value.list_length == self.found.iterations:
                value.per_device_axes = self.axes
        return loop
