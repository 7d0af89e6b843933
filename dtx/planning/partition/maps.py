"""Partitions a `tf.map_fn` over its rows: each device runs the iterations for the rows that it has.

No data moves inside such a loop. There, a tensor that is marked as replicated in fact differs
between devices.
"""

from collections.abc import Callable, Container, Mapping, Sequence

from dtx.ir import HANDLES, DType, Graph, Node, Value, traversal
from dtx.planning.partition.fallback import has_single_device_resource, replicate
from dtx.planning.shardings import Shardings
from dtx.rules.inference.maps import Map
from dtx.sharding import MICRO, Axes, DimLayout, Sharding, axes_of
from dtx.sharding.tensor_sharding import splits_of
from dtx.spmd import BlockSize, Compute, Loop, Primitive, ProgramBuilder, Sharded, with_sharding


class ShardedMap:
    """A map whose rows are split over `axes`. It adds the steps for the loop and its lists."""

    def __init__(self, map_fn: Map, axes: Axes, builder: ProgramBuilder) -> None:
        self._map = map_fn
        self._axes = axes
        self._builder = builder

    @property
    def nodes(self) -> list[Node]:
        """The loop, the ops that unstack and stack its rows, and those that take its length."""
        bounded = [node for node, _ in self._map.bounds]
        return [self._map.loop, *self._map.sources, *self._map.stacks, *bounded]

    def partition(
        self,
        node: Node,
        held: dict[Value, Sharded],
        partition_op: Callable[[Node, list[Sharded]], Sequence[Sharded]],
        build_loop: Callable[[Node], Loop],
    ) -> Sequence[Sharded]:
        """Adds the steps for one of `nodes`, and returns its results.

        `held` has the partitioner's tensors so far. The two callbacks are its ordinary ways of
        handling an op and a loop.
        """
        if node.regions:
            return self._loop(node, held, build_loop)
        if node in self._map.stacks:
            return [self._stack(node, held[node.inputs[0]])]
        if node in self._map.sources:
            rows = self._map.sources[node]
            own_rows = self._builder.relayout(held[rows], self._split_by_rows(rows))
            return [self._unstack(node, own_rows)]
        operands = [held[value] for value in node.inputs]
        operands[1] = self._local_iterations(node)
        return partition_op(node, operands)

    def _loop(
        self, node: Node, held: dict[Value, Sharded], build_loop: Callable[[Node], Loop]
    ) -> Sequence[Sharded]:
        # Nothing can move during an iteration, so all that the loop reads is replicated first.
        originals = {
            value: held[value]
            for value in traversal.used_values(self._map.loop)
            if value.dtype not in HANDLES and value in held
        }
        for value, original in originals.items():
            held[value] = replicate(self._builder, original)
        loop = build_loop(node)
        held.update(originals)

        loop.map_axes = self._axes
        for step in loop.walk():
            for value in (*step.inputs, *step.outputs):
                if value.dtype == DType.variant and value.list_length == self._map.iterations:
                    value.per_device_axes = self._axes
        return self._builder.add(loop).outputs

    def _unstack(self, node: Node, rows: Sharded) -> Sharded:
        """A list of each device's own rows."""
        result = node.outputs[0]
        items = with_sharding(result, Sharding.replicated(result.rank))
        self._builder.add(Compute(node, [rows], [items], Primitive.UNSTACK))
        return items

    def _stack(self, node: Node, items: Sharded) -> Sharded:
        """Joins each device's list into its block of the result."""
        result = node.outputs[0]
        rows = with_sharding(result, self._split_by_rows(result))
        self._builder.add(Compute(node, [items], [rows], Primitive.STACK))
        return rows

    def _local_iterations(self, node: Node) -> Sharded:
        """Each device's number of iterations. The op takes it in place of the global number."""
        count = Sharded(f"{node.name}/turns", node.inputs[1].dtype, (), node)
        self._builder.add(Compute(node, [], [count], BlockSize(self._map.iterations, self._axes)))
        return count

    def _split_by_rows(self, value: Value) -> Sharding:
        splits = splits_of(DimLayout(self._axes), value.dims[0], self._builder.mesh)
        return Sharding.replicated(value.rank).with_dim(0, splits)


def find_sharded_maps(
    graph: Graph,
    maps: Mapping[Node, Map],
    shardings: Shardings,
    placed_nodes: Container[Node],
    builder: ProgramBuilder,
) -> dict[Node, ShardedMap]:
    """The maps that are split over their rows, by each of their `nodes`.

    Of nested maps, only the outermost that qualifies is split.
    """
    by_node: dict[Node, ShardedMap] = {}
    inside_sharded_map: set[Node] = set()
    for loop in reversed([node for node in graph.walk() if node in maps]):
        if loop in inside_sharded_map:
            continue
        inner_nodes = [node for region in loop.regions for node in region.walk()]
        axes = _row_axes(maps[loop], inner_nodes, shardings)
        if not axes or has_single_device_resource(traversal.used_values(loop)):
            continue
        sharded_map = ShardedMap(maps[loop], axes, builder)
        # Each device needs its own lists, so none of the ops may be restricted to some devices.
        if any(node in placed_nodes for node in (*inner_nodes, *sharded_map.nodes)):
            continue
        inside_sharded_map.update(inner_nodes)
        by_node |= dict.fromkeys(sharded_map.nodes, sharded_map)
    return by_node


def _row_axes(map_fn: Map, inner_nodes: Sequence[Node], shardings: Shardings) -> Axes:
    """The axes that split a map's rows.

    There are none if any tensor inside the loop is split: the devices run different numbers of
    iterations, and so could not take part in the same collectives.
    """
    inner_results = [value for node in inner_nodes for value in node.outputs]
    tensors = (*traversal.used_values(map_fn.loop), *inner_results)
    if any(shardings.of(value).axes for value in tensors):
        return ()
    stacked = [stack.outputs[0] for stack in map_fn.stacks]
    for value in (*map_fn.sources.values(), *stacked):
        axes = tuple(axis for axis in axes_of(shardings.of(value).dims[0]) if axis != MICRO)
        if axes:
            return axes
    return ()
