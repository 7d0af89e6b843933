"""Rebuild TF1's dataflow control flow as `If` and `While` nodes with regions.

TF1 graphs and frozen graphs spell a conditional with `Switch` and `Merge`, and a loop with `Enter`,
`Exit`, `NextIteration` and `LoopCond` as well. Shape inference and partitioning need to know which
nodes lie in which construct, so this pass works that out from the edges, and nests them.

    f, t = Switch(x, p)                 y = If(p)
    y = Merge(Neg(f), Exp(t))     ->      then: Exp(x)
                                          else: Neg(x)
"""

import graphlib
import heapq
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple, NoReturn, TypeAlias

from dtx.errors import ModelError
from dtx.ir import Function, Graph, Node, Value
from dtx.ir.editing import Builder, replace_uses, set_results
from dtx.ir.traversal import source, used_values
from dtx.passes.context import PassContext

_PRIMITIVES = ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")


class _Level(NamedTuple):
    """One enclosing construct: a loop's frame, that loop's body, or one side of a predicate."""

    kind: str  # "loop", "body" or "branch"
    key: Hashable  # the frame's name, or the predicate
    side: int = 0  # of a branch: 1 where the predicate is true


_BODY = _Level("body", None)
_Nesting: TypeAlias = tuple[_Level, ...]  # the outermost first


def structure_control_flow(function: Function, context: PassContext) -> None:
    for graph in list(function.graph.graphs()):
        primitives = [node for node in graph.nodes if node.op.removeprefix("Ref") in _PRIMITIVES]
        if not primitives:
            continue
        for node in primitives:
            node.op = node.op.removeprefix("Ref")
        structurer = _Structurer(graph)
        graph.nodes = structurer.build(graph.nodes, depth=0)
        replace_uses(function.graph, structurer.replacements)
        _sort(graph)


def _unsupported(node: Node, why: str) -> NoReturn:
    raise ModelError(
        f"cannot follow the TF1 control flow at {node.name}: {why}. Export the model with "
        "tf.compat.v1.enable_control_flow_v2(), or freeze it with lower_control_flow=False."
    )


class _Structurer:
    """Finds the nesting of each node of one graph, and then builds the constructs."""

    def __init__(self, graph: Graph) -> None:
        self.replacements: dict[Value, Value] = {}  # for the results of the primitives
        self._of_node: dict[Node, _Nesting] = {}
        self._of_value: dict[Value, _Nesting] = {}
        self._after: dict[Node, _Nesting] = {}  # of a node that has a control edge from this one
        self._around: dict[Hashable, _Nesting] = {}  # each frame, and each predicate's branches

        # A construct may turn out to lie deeper than its first node showed. Repeat until none does.
        previous = None
        while previous != self._around:
            previous = dict(self._around)
            self._of_value.clear()
            for node in graph.nodes:
                self._find_nesting(node)
        for value in graph.results:
            if self._of_value.get(value) and value.producer:
                _unsupported(value.producer, "an output is computed in only one branch")

    def _find_nesting(self, node: Node) -> None:
        """A node lies as deep as its deepest input. A primitive's results go in or out by one."""
        by_operands = [self._of_value.get(value, ()) for value in used_values(node)]
        by_controls = [self._after.get(control, ()) for control in node.controls]
        nesting = max([*by_operands, *by_controls, ()], key=len)
        if node.op in ("Enter", "Switch"):
            # One that takes a loop's invariant does not show how deep it lies. Its peers do.
            key = node.attrs["frame_name"] if node.op == "Enter" else node.inputs[1]
            nesting = max(self._around.get(key, ()), nesting, key=len)
            self._around[key] = nesting

        of_results = [nesting] * len(node.outputs)
        if node.op == "Enter":
            nesting = (*nesting, _Level("loop", node.attrs["frame_name"]))
            of_results = [nesting]
        elif node.op == "Exit" or (node.op == "Merge" and not _is_loop_merge(node)):
            of_results = [nesting[:-1]] * len(node.outputs)
        elif _is_loop_switch(node):
            of_results = [nesting, (*nesting, _BODY)]
        elif node.op == "Switch":
            predicate = self._predicate(node.inputs[1])
            of_results = [(*nesting, _Level("branch", predicate, side)) for side in (0, 1)]
            self.replacements |= dict.fromkeys(node.outputs, node.inputs[0])

        self._of_node[node] = nesting
        self._after[node] = min([nesting, *of_results], key=len)
        self._of_value |= zip(node.outputs, of_results, strict=True)

    def _predicate(self, value: Value) -> Value:
        """The tensor behind a predicate, through copies and outer Switches."""
        value = source(value)
        while value in self.replacements:
            value = source(self.replacements[value])
        return value

    def build(self, nodes: list[Node], depth: int) -> list[Node]:
        """The nodes at one depth. Each deeper construct becomes one node, where its first stood."""
        nodes = [node for node in nodes if not _is_branch_switch(node)]
        deeper = [node for node in nodes if len(self._of_node[node]) > depth]
        constructs: dict[Node, Node] = {}  # by their first members
        for members in self._group(deeper, depth):
            first = members[0]
            if self._of_node[first][depth].kind == "loop":
                constructs[first] = self._loop(members, depth)
            else:
                constructs[first] = self._branch(members, depth)
            _move_control_edges(members, constructs[first], nodes)
        return [
            constructs.get(node, node)
            for node in nodes
            if node in constructs or len(self._of_node[node]) <= depth
        ]

    def _group(self, nodes: list[Node], depth: int) -> list[list[Node]]:
        """The members of each construct at this depth, by union-find."""
        parents: dict[Hashable, Hashable] = {}

        def root(item: Hashable) -> Hashable:
            while parents.setdefault(item, item) != item:
                parents[item] = parents[parents[item]]
                item = parents[item]
            return item

        for node in nodes:
            for link in self._links(node, depth):
                parents[root(link)] = root(node)
        groups = defaultdict(list)
        for node in nodes:
            groups[root(node)].append(node)
        return list(groups.values())

    def _links(self, node: Node, depth: int) -> list[Hashable]:
        """What must be in the same construct as this node.

        A loop is known by its frame. Two conditionals may share a predicate, so those are told
        apart by their edges.
        """
        nesting = self._of_node[node]
        if nesting[depth].kind == "loop":
            return [nesting[depth]]
        inner_keys = (level.key for level in nesting[depth + 1 :])
        values = [*used_values(node), *(key for key in inner_keys if isinstance(key, Value))]
        producers = (self._producer_inside(value, depth) for value in values)
        controls = (each for each in node.controls if len(self._after.get(each, ())) > depth)
        return [*filter(None, producers), *controls]

    def _producer_inside(self, value: Value, depth: int) -> Node | None:
        """The node in a branch at this depth that produces a value; None if it is from outside."""
        while len(self._of_value.get(value, ())) > depth:
            assert value.producer is not None
            if not _is_branch_switch(value.producer):
                return value.producer
            value = value.producer.inputs[0]
        return None

    def _branch(self, members: list[Node], depth: int) -> Node:
        merges = [node for node in self._directly_in(members, depth) if node.op == "Merge"]
        predicate = self._of_node[members[0]][depth].key
        assert isinstance(predicate, Value)
        branch = Node(f"{(merges or members)[0].name}/if", "If", [predicate])
        computing = [node for node in members if node not in merges]
        for side in (1, 0):
            on_side = [node for node in computing if self._of_node[node][depth].side == side]
            region = Graph(nodes=self.build(on_side, depth + 1))
            for merge in merges:
                self._return_side(merge, _Level("branch", predicate, side), depth, region)
            branch.regions.append(region)
        set_results(branch, [value for merge in merges for value in merge.outputs])
        return branch

    def _return_side(self, merge: Node, side: _Level, depth: int, region: Graph) -> None:
        """Have a region return a Merge's two results: its operand from this side, and its index."""
        levels = [self._of_value.get(value, ())[depth : depth + 1] for value in merge.inputs]
        if len(levels) != 2 or (side,) not in levels:
            _unsupported(merge, "this Merge does not join the two sides of one predicate")
        position = levels.index((side,))
        builder = Builder(merge)
        index = builder.constant(f"index_{side.side}", position)
        region.nodes += builder.nodes
        region.results += [merge.inputs[position], index]

    def _loop(self, members: list[Node], depth: int) -> Node:
        frame = self._directly_in(members, depth)
        enters = [node for node in frame if node.op == "Enter"]
        merges = [node for node in frame if node.op == "Merge"]
        tests = [node for node in frame if node.op == "LoopCond"]
        # Each by the value that it takes.
        switches = {node.inputs[0]: node for node in frame if _is_loop_switch(node)}
        exits = {node.inputs[0]: node for node in frame if node.op == "Exit"}
        if len(tests) != 1:
            _unsupported(members[0], "its loop has no single condition")

        overlap = max((enter.attrs["parallel_iterations"] for enter in enters), default=1)
        loop = Node(f"{tests[0].name}/while", "While", [], {"parallel_iterations": overlap})
        condition = Graph(results=tests[0].inputs)
        body = Graph()
        loop.regions = [condition, body]
        self.replacements |= {enter.outputs[0]: enter.inputs[0] for enter in enters}
        for merge in merges:
            self._carry(loop, merge, switches.get(merge.outputs[0]), exits)

        # Each Merge's operands come from an Enter and a NextIteration.
        feeders = {value.producer for merge in merges for value in merge.inputs}
        leavers = [node for node in frame if node.op == "Exit"]
        primitives = {*enters, *merges, *tests, *switches.values(), *leavers, *feeders}
        rest = [node for node in members if node not in primitives]
        in_body = {node for node in rest if self._of_node[node][depth + 1 : depth + 2] == (_BODY,)}
        body.nodes = self.build([node for node in rest if node in in_body], depth + 2)
        condition.nodes = self.build([node for node in rest if node not in in_body], depth + 1)
        return loop

    def _carry(
        self, loop: Node, merge: Node, switch: Node | None, exits: dict[Value, Node]
    ) -> None:
        """Add the loop variable that a Merge stands for."""
        condition, body = loop.regions
        value = merge.outputs[0]
        initial, updated = sorted(merge.inputs, key=_is_back_edge)
        assert updated.producer is not None
        loop.inputs.append(initial)
        condition.args.append(Value(value.name, value.dtype))
        body.args.append(Value(f"{value.name}/carried", value.dtype))
        body.results.append(updated.producer.inputs[0])
        result = loop.add_output(value.dtype)

        self.replacements[value] = condition.args[-1]
        if switch:
            leaving, staying = switch.outputs
            self.replacements[staying] = body.args[-1]
            if leaving in exits:
                self.replacements[exits[leaving].outputs[0]] = result

    def _directly_in(self, members: list[Node], depth: int) -> list[Node]:
        """The members of a construct at this depth that lie in no further one."""
        return [node for node in members if len(self._of_node[node]) == depth + 1]


def _move_control_edges(members: list[Node], construct: Node, nodes: list[Node]) -> None:
    """Edges that entered or left the members now enter or leave the construct as a whole."""
    inside = set(members)
    controls = (control for member in members for control in member.controls)
    construct.controls = [control for control in controls if control not in inside]
    for node in nodes:
        if node not in inside:
            node.controls = [construct if each in inside else each for each in node.controls]


def _is_back_edge(value: Value) -> bool:
    return value.producer is not None and value.producer.op == "NextIteration"


def _is_loop_merge(merge: Node) -> bool:
    return any(map(_is_back_edge, merge.inputs))


def _is_loop_switch(node: Node) -> bool:
    if node.op != "Switch":
        return False
    test = node.inputs[1].producer
    return test is not None and test.op == "LoopCond"


def _is_branch_switch(node: Node) -> bool:
    return node.op == "Switch" and not _is_loop_switch(node)


def _sort(graph: Graph) -> None:
    """Put every node after what it uses, and otherwise keep the order."""
    positions = {node: position for position, node in enumerate(graph.nodes)}
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for node, position in positions.items():
        awaited = [*(value.producer for value in used_values(node)), *node.controls]
        earlier = [
            positions[other] for other in awaited if other in positions and other is not node
        ]
        sorter.add(position, *earlier)
        for region in node.regions:
            _sort(region)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        _unsupported(graph.nodes[cycle[0]], "its branches depend on their own result")

    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        first = heapq.heappop(ready)
        ordered.append(graph.nodes[first])
        sorter.done(first)
    graph.nodes = ordered
