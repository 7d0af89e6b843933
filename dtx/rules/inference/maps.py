"""Recognises `tf.map_fn`: a loop whose iterations are independent, and can be split among devices.

Such a loop has this form, with any number of input lists, output lists and counters:

    inputs = TensorListFromTensor(rows)
    outputs = TensorListReserve(n)
    while i < n:
        outputs = TensorListSetItem(outputs, i, f(TensorListGetItem(inputs, i)))
        i += 1
    result = TensorListStack(outputs)
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from dtx.ir import Dim, DType, Effect, Graph, Node, Value
from dtx.ir.editing import Use
from dtx.ir.traversal import source
from dtx.rules.helpers.operands import counts_up, is_number, made_by
from dtx.rules.inference.loops import bounding_tests, step_of
from dtx.rules.traits import Trait, has

# The uses of each value and of its copies. None stands for being a result of a graph.
_Uses = Mapping[Value, list[Use | None]]
_INDEX = 1  # the position of the index among the operands of TensorListGetItem and SetItem


@dataclass(eq=False)
class Map:
    """A loop that gives the same results if it is run on each block of rows, renumbered from 0."""

    loop: Node
    iterations: Dim
    # The ops that create its input lists, each with the tensor whose rows it lists.
    sources: dict[Node, Value] = field(default_factory=dict)
    reserves: list[Node] = field(default_factory=list)  # the ops that create its output lists
    stacks: list[Node] = field(default_factory=list)  # the ops that stack its output lists
    # The operands that give the number of iterations, as a node and a position.
    bounds: list[tuple[Node, int]] = field(default_factory=list)


def find_maps(graph: Graph) -> Iterator[Map]:
    """The maps in a graph and its regions, except those that XLA compiles."""
    uses: _Uses | None = None
    for enclosing in list(graph.graphs()):
        for loop in [node for node in enclosing.nodes if node.is_loop and not node.compiled]:
            if uses is None:  # Most graphs have no loop, and need no index.
                uses = _uses_through_copies(graph)
            found = _as_map(loop, uses)
            if found is None:
                continue
            list_ops = (*found.sources, *found.reserves, *found.stacks)
            if all(node in enclosing.nodes for node in list_ops):
                yield found


def _uses_through_copies(graph: Graph) -> _Uses:
    """Unlike `Users`, this skips Identity ops, and charges their uses to the original."""
    uses: dict[Value, list[Use | None]] = defaultdict(list)
    for region in graph.graphs():
        for value in region.results:
            uses[source(value)].append(None)
        for node in region.nodes:
            if not node.is_copy:
                for position, value in enumerate(node.inputs):
                    uses[source(value)].append(Use(node, position))
    return uses


def _as_map(loop: Node, uses: _Uses) -> Map | None:
    if not _can_reorder_iterations(loop):
        return None
    # Every loop variable must be an output list or a counter. The input lists are not among them.
    lists = [position for position, value in enumerate(loop.inputs) if value.dtype == DType.variant]
    counters = [position for position in range(len(loop.inputs)) if position not in lists]
    iterations = loop.inputs[lists[0]].list_length if lists else None
    if iterations is None:
        return None
    matcher = _Matcher(Map(loop, iterations), counters, uses)
    is_map = (
        all(matcher.match_output_list(position) for position in lists)
        and matcher.match_condition()
        and all(matcher.match_counter(position) for position in counters)
    )
    return matcher.map if is_map and matcher.map.sources else None


def _can_reorder_iterations(loop: Node) -> bool:
    """Whether no op in a loop is compiled, draws random numbers or changes state."""
    for region in loop.regions:
        for node in region.walk():
            if node.regions:
                continue  # The ops in its regions are visited themselves.
            changes_state = node.effect == Effect.WRITES and not has(node, Trait.CHECKS)
            if node.compiled or changes_state or has(node, Trait.RANDOM):
                return False
    return True


class _Matcher:
    """Checks the components of one loop against the form of a map, and notes them in `map`."""

    def __init__(self, candidate: Map, counters: Sequence[int], uses: _Uses) -> None:
        self.map = candidate
        self._loop = candidate.loop
        self._condition, self._body = candidate.loop.regions
        self._counters = counters  # their positions among the loop's variables
        self._uses = uses
        self._stores: list[Node] = []  # the TensorListSetItem of each output list
        self._tests: list[Node] = []  # the Less ops of the condition

    def match_output_list(self, position: int) -> bool:
        """Whether this list is only reserved, set at each iteration's own index, and stacked."""
        loop, uses = self._loop, self._uses
        initial, final = loop.inputs[position], loop.outputs[position]
        reserve = made_by(initial, "TensorListReserve")
        store = made_by(self._body.results[position], "TensorListSetItem")
        if reserve is None or store is None or not self._is_indexed_by_counter(store):
            return False
        if initial.list_length != self.map.iterations or final.shape is None:
            return False
        if uses[self._body.args[position]] != [Use(store, 0)]:
            return False
        if uses[self._condition.args[position]]:
            return False
        if len(uses[reserve.outputs[0]]) > 1 or len(uses[store.outputs[0]]) > 1:
            return False
        for use in uses[final]:
            if use is None or not self._stacks_all_items(use.node):
                return False
            self.map.stacks.append(use.node)
        self.map.reserves.append(reserve)
        self.map.bounds.append((reserve, 1))
        self._stores.append(store)
        return True

    def match_condition(self) -> bool:
        """Whether the condition only compares counters with the number of iterations."""
        counters = [self._condition.args[position] for position in self._counters]
        self._tests = bounding_tests(self._condition.results[0], counters, self.map.iterations)
        self.map.bounds += [(test, 1) for test in self._tests]
        return bool(self._tests)

    def match_counter(self, position: int) -> bool:
        """Whether this variable counts 0, 1, 2, ..., and is only tested and used as an index.

        Any other use would see the difference once each device counts from 0.
        """
        loop, uses = self._loop, self._uses
        increment = source(self._body.results[position]).producer
        if increment is None or step_of(self._body, position) != 1:
            return False
        if not is_number(loop.inputs[position], 0):
            return False
        if uses[loop.outputs[position]] or len(uses[increment.outputs[0]]) > 1:
            return False
        for use in uses[self._condition.args[position]]:
            if use is None or use.node not in self._tests:
                return False
        for use in uses[self._body.args[position]]:
            if use is None:
                return False
            if use.node is increment:
                continue
            if use.position != _INDEX:
                return False
            if use.node not in self._stores and not self._match_read(use.node):
                return False
        return True

    def _match_read(self, node: Node) -> bool:
        """Whether a node reads a list of rows, of which each iteration reads only its own."""
        producer = made_by(
            node.inputs[0], "TensorListFromTensor", "TensorListScatterIntoExistingList"
        )
        if node.op != "TensorListGetItem" or producer is None or producer.outputs[0].shape is None:
            return False
        if producer.op == "TensorListFromTensor":
            rows = producer.inputs[0]
        else:  # A TensorArray is filled by a scatter.
            _, rows, indices = producer.inputs
            if not counts_up(indices, self.map.iterations):
                return False
        self.map.sources[producer] = rows
        return self._has_row_per_iteration(rows) and all(
            use is not None and use.node.op == node.op and self._is_indexed_by_counter(use.node)
            for use in self._uses[producer.outputs[0]]
        )

    def _stacks_all_items(self, node: Node) -> bool:
        if node.op == "TensorListGather":
            takes_all = counts_up(node.inputs[1], self.map.iterations)
        else:
            takes_all = node.op == "TensorListStack"
        return takes_all and self._has_row_per_iteration(node.outputs[0])

    def _has_row_per_iteration(self, value: Value) -> bool:
        return value.dims[:1] == (self.map.iterations,)

    def _is_indexed_by_counter(self, access: Node) -> bool:
        index = source(access.inputs[_INDEX])
        return any(index is self._body.args[position] for position in self._counters)
