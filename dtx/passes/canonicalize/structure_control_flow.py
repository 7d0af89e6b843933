"""TF1's Switch, Merge, Enter and Exit, rebuilt as If and While nodes with regions."""

import graphlib
import heapq
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple, NoReturn

import numpy as np

from dtx.errors import ModelError
from dtx.ir import DType, Function, Graph, Node, Value, constant_node
from dtx.ir.editing import replace_uses
from dtx.ir.traversal import source, used_values
from dtx.passes.context import PassContext

_PRIMITIVES = ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")


class _Level(NamedTuple):
    """One enclosing construct: a loop's frame, its body, or one side of a predicate."""

    kind: str
    key: Hashable
    side: int = 0


Context = tuple[_Level, ...]


def structure_control_flow(function: Function, context: PassContext) -> None:
    graph = function.graph
    for each in list(graph.graphs()):
        for node in each.nodes:
            if node.op.removeprefix("Ref") in _PRIMITIVES:
                node.op = node.op.removeprefix("Ref")
        if any(node.op in _PRIMITIVES for node in each.nodes):
            builder = _Structurer(each)
            each.nodes = builder.build(each.nodes, 0)
            replace_uses(graph, builder.replacements)
            _sort(each)


def _unsupported(node: Node, why: str) -> NoReturn:
    raise ModelError(
        f"cannot follow the TF1 control flow at {node.name}: {why}. Export the model with "
        "tf.compat.v1.enable_control_flow_v2(), or freeze it with lower_control_flow=False."
    )


class _Structurer:
    def __init__(self, graph: Graph) -> None:
        self.replacements: dict[Value, Value] = {}
        self._of_node: dict[Node, Context] = {}
        self._of_value: dict[Value, Context] = {}
        self._after: dict[Node, Context] = {}  # of what has a control edge from the node
        self._outside: dict[Hashable, Context] = {}  # of each frame and each predicate
        settled = None
        while settled != self._outside:
            settled = dict(self._outside)
            self._of_value.clear()
            for node in graph.nodes:
                self._place(node)
        for value in graph.results:
            if self._of_value.get(value) and value.producer:
                _unsupported(value.producer, "an output is computed in only one branch")

    def _place(self, node: Node) -> None:
        """Find the loops and branches around a node from those around its inputs."""
        around = [self._of_value.get(value, ()) for value in used_values(node)]
        context = max(
            [*around, *(self._after.get(control, ()) for control in node.controls), ()], key=len
        )
        if node.op in (
            "Enter",
            "Switch",
        ):  # One that takes a loop's invariant does not show how deep it lies.
            key = node.attrs["frame_name"] if node.op == "Enter" else node.inputs[1]
            context = self._outside[key] = max(self._outside.get(key, ()), context, key=len)
        results = [context] * len(node.outputs)
        if node.op == "Enter":
            context = (*context, _Level("loop", node.attrs["frame_name"]))
            results = [context]
        elif node.op == "Exit" or (node.op == "Merge" and not _is_loop_merge(node)):
            results = [context[:-1]] * len(node.outputs)
        elif node.op == "Switch" and _is_loop_switch(node):
            results = [context, (*context, _Level("body", None))]
        elif node.op == "Switch":
            results = [
                (*context, _Level("branch", self._predicate(node.inputs[1]), side))
                for side in (0, 1)
            ]
            self.replacements |= dict.fromkeys(node.outputs, node.inputs[0])
        self._of_node[node], self._after[node] = context, min([context, *results], key=len)
        self._of_value |= zip(node.outputs, results, strict=True)

    def _predicate(self, value: Value) -> Value:
        while (value := source(value)) in self.replacements:
            value = self.replacements[value]
        return value

    def build(self, nodes: list[Node], depth: int) -> list[Node]:
        """The nodes of one level; each deeper group becomes one node, in the place of its first member."""
        nodes = [node for node in nodes if node.op != "Switch" or _is_loop_switch(node)]
        groups = self._group([node for node in nodes if len(self._of_node[node]) > depth], depth)
        built = {}
        for members in groups:
            make = self._loop if self._of_node[members[0]][depth].kind == "loop" else self._branch
            built[members[0]] = whole = make(members, depth)
            inside = set(members)
            whole.controls = [
                control
                for member in members
                for control in member.controls
                if control not in inside
            ]
            for node in nodes:
                if node not in inside:
                    node.controls = [
                        whole if control in inside else control for control in node.controls
                    ]
        return [
            built.get(node, node)
            for node in nodes
            if node in built or len(self._of_node[node]) <= depth
        ]

    def _group(self, nodes: list[Node], depth: int) -> list[list[Node]]:
        """Loops go by their frame. Conditionals that share a predicate are told apart by their edges."""
        leaders: dict[Hashable, Hashable] = {node: node for node in nodes}

        def leader(item: Hashable) -> Hashable:
            while (above := leaders.setdefault(item, item)) != item:
                leaders[item] = item = leaders[above]
            return item

        for node in nodes:
            context = self._of_node[node]
            predicates = [
                level.key for level in context[depth + 1 :] if isinstance(level.key, Value)
            ]
            links: list[Hashable] = [
                self._maker(value, depth) for value in (*used_values(node), *predicates)
            ]
            links += [
                control for control in node.controls if len(self._after.get(control, ())) > depth
            ]
            for link in filter(None, [context[depth]] if context[depth].kind == "loop" else links):
                leaders[leader(link)] = leader(node)
        groups = defaultdict(list)
        for node in nodes:
            groups[leader(node)].append(node)
        return list(groups.values())

    def _maker(self, value: Value, depth: int) -> Node | None:
        """The node inside a branch at this depth that makes a value; None if the value comes from outside."""
        while len(self._of_value.get(value, ())) > depth:
            assert value.producer is not None
            if value.producer.op != "Switch" or _is_loop_switch(value.producer):
                return value.producer
            value = value.producer.inputs[0]
        return None

    def _branch(self, members: list[Node], depth: int) -> Node:
        merges = [
            node for node in members if node.op == "Merge" and len(self._of_node[node]) == depth + 1
        ]
        predicate = self._of_node[members[0]][depth].key
        assert isinstance(predicate, Value)
        node = Node(f"{(merges or members)[0].name}/if", "If", [predicate])
        for side in (1, 0):
            own = [m for m in members if m not in merges and self._of_node[m][depth].side == side]
            region = Graph(nodes=self.build(own, depth + 1))
            for merge in merges:
                sides = [
                    (*self._of_value.get(value, ()), None)[depth:][0] for value in merge.inputs
                ]
                if (level := _Level("branch", predicate, side)) not in sides or len(sides) != 2:
                    _unsupported(merge, "this Merge does not join the two sides of one predicate")
                index = constant_node(
                    f"{merge.name}/index_{side}",
                    np.array(sides.index(level), np.int32),
                    DType.int32,
                )
                region.nodes.append(index)
                region.results += [merge.inputs[sides.index(level)], index.outputs[0]]
            node.regions.append(region)
        node.outputs = [value for merge in merges for value in merge.outputs]
        for value in node.outputs:
            value.producer = node
        return node

    def _loop(self, members: list[Node], depth: int) -> Node:
        own = [node for node in members if len(self._of_node[node]) == depth + 1]
        merges = [node for node in own if node.op == "Merge"]
        tests = [node for node in own if node.op == "LoopCond"]
        if len(tests) != 1:
            _unsupported(members[0], "its loop has no single condition")
        enters = [each for each in own if each.op == "Enter"]
        overlap = max((each.attrs["parallel_iterations"] for each in enters), default=1)
        node = Node(f"{tests[0].name}/while", "While", [], {"parallel_iterations": overlap})
        condition, body = Graph(results=tests[0].inputs), Graph()
        exits = {each.inputs[0]: each.outputs[0] for each in own if each.op == "Exit"}
        switches = {
            each.inputs[0]: each for each in own if each.op == "Switch" and _is_loop_switch(each)
        }
        self.replacements |= {each.outputs[0]: each.inputs[0] for each in enters}
        for merge in merges:
            value = merge.outputs[0]
            first, again = sorted(
                merge.inputs, key=lambda v: bool(v.producer and v.producer.op == "NextIteration")
            )
            assert again.producer is not None
            node.inputs.append(first)
            condition.args.append(Value(value.name, value.dtype))
            body.args.append(Value(f"{value.name}/carried", value.dtype))
            body.results.append(again.producer.inputs[0])
            self.replacements[value] = condition.args[-1]
            result = node.add_output(value.dtype)
            if switch := switches.get(value):
                self.replacements[switch.outputs[1]] = body.args[-1]
                self.replacements |= (
                    {exits[switch.outputs[0]]: result} if switch.outputs[0] in exits else {}
                )
        frame = {
            *merges,
            *switches.values(),
            *(each for each in own if each.op in ("Enter", "Exit", "LoopCond")),
        }
        rest = [each for each in members if each not in frame]
        inside = [
            each for each in rest if self._of_node[each][depth + 1 :][:1] == (_Level("body", None),)
        ]
        steps = {value.producer for merge in merges for value in merge.inputs}
        body.nodes = self.build([each for each in inside if each not in steps], depth + 2)
        condition.nodes = self.build(
            [each for each in rest if each not in set(inside) | steps], depth + 1
        )
        node.regions = [condition, body]
        return node


def _is_loop_merge(node: Node) -> bool:
    return any(
        value.producer is not None and value.producer.op == "NextIteration" for value in node.inputs
    )


def _is_loop_switch(node: Node) -> bool:
    return node.inputs[1].producer is not None and node.inputs[1].producer.op == "LoopCond"


def _sort(graph: Graph) -> None:
    """Put every node after what it uses, changing the order no more than that takes."""
    places = {node: at for at, node in enumerate(graph.nodes)}
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for node, at in places.items():
        before = [*(value.producer for value in used_values(node)), *node.controls]
        sorter.add(
            at, *(places[other] for other in before if other in places and other is not node)
        )
        for region in node.regions:
            _sort(region)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        _unsupported(graph.nodes[error.args[1][0]], "its branches depend on their own result")
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for at in sorter.get_ready():
            heapq.heappush(ready, at)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    graph.nodes = [graph.nodes[at] for at in order]
