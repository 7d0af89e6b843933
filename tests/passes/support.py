"""Before-and-after tests of passes, on the text that `dtx/ir/printer.py` writes.

The text before a pass may say more than the printer would:

    variables(w: float32[8, 4])                 the model's variables, on a first line
    y: float32 = Sum(x, a) {keep_dims=False}    attributes as Python; shapes may be left out
    u = AssignVariableOp(w, x) {effect=WRITES}  `effect` and `compiled` set the node's fields
"""

import re
import textwrap
from pathlib import Path

import numpy as np

from dtx.ir import DType, Effect, Function, Graph, Model, Node, ShapeAttr, Value, Weight
from dtx.ir.printer import graph_lines
from dtx.ir.verifier import verify_graph
from dtx.passes.context import PassContext
from dtx.passes.infer_shapes import infer_shapes
from dtx.passes.pipeline import PIPELINE

_DEFINITION = re.compile(r"([\w/:]+): (\w+)(?:\[([^\]]*)\])?")
_NODE = re.compile(
    r"(?P<results>.+?) = (?P<op>\w+)\((?P<operands>.*?)\)"
    r"(?: after (?P<controls>[^{]+?))?(?: \{(?P<attrs>.*)\})?"
)
_PASSES = [run for _, run in PIPELINE]
_AFTER_LAST_INFERENCE = _PASSES[-_PASSES[::-1].index(infer_shapes) :]
_NAMES = {**DType.__members__, **Effect.__members__, "ShapeAttr": ShapeAttr}


def rewritten(run, before, shapes=False, needed_by=None, pinned=(), **facts):
    """The text of the graph after one pass.

    With `shapes`, they are inferred before the pass, and after it if it asks for that. `pinned`
    names tensors, and `facts` are other fields of the PassContext.
    """
    parser = _Parser(before)
    graph = parser.graph()
    inputs = [arg.name for arg in graph.args]
    outputs = [value.name for value in graph.results]
    function = Function("test", graph, inputs, outputs, needed_by=needed_by or {})
    context = PassContext(
        Model(Path("test"), [function], parser.weights),
        reference_variables={weight.handle for weight in parser.weights},
        pinned={parser.values[name] for name in pinned},
        **facts,
    )
    steps = [infer_shapes, run] if shapes else [run]
    if shapes and run not in _AFTER_LAST_INFERENCE:
        steps.append(infer_shapes)
    for step in steps:
        step(function, context)
    verify_graph(graph)
    return "\n".join(graph_lines(graph))


def text(block):
    return textwrap.dedent(block).strip()


class _Parser:
    def __init__(self, block):
        self._lines = text(block).splitlines()
        self.weights = []
        self.values = {}
        self._nodes = {}
        if self._lines[0].startswith("variables("):
            for handle in self._declare(self._lines.pop(0)):
                handle.content_dtype, handle.dtype = handle.dtype, DType.resource
                handle.shape = handle.declared
                self.weights.append(Weight((handle.name,), handle, handle.name))
        # All values first, since a TF1 loop uses one before it is defined.
        for line in self._lines:
            self._declare(line.partition(" = ")[0])

    def _declare(self, definitions):
        declared = []
        for match in _DEFINITION.finditer(definitions):
            name, dtype, sizes = match.groups()
            shape = None if sizes is None else tuple(eval(f"[{sizes}]"))
            declared.append(self.values.setdefault(name, Value(name, DType[dtype], declared=shape)))
        return declared

    def _named(self, names):
        return [self.values[name] for name in re.findall(r"[\w/:]+", names)]

    def graph(self):
        graph = Graph(args=self._declare(self._lines.pop(0)))
        while not self._lines[0].strip().startswith("return"):
            graph.nodes.append(self._node())
        graph.results = self._named(self._lines.pop(0).strip().removeprefix("return"))
        return graph

    def _node(self):
        line = self._lines.pop(0)
        match = _NODE.fullmatch(line.strip())
        outputs = self._declare(match["results"])
        attrs = eval(f"dict({match['attrs'] or ''})", dict(_NAMES))
        node = Node(
            outputs[0].name if outputs else match["results"], match["op"], [], attrs, outputs
        )
        node.effect = attrs.pop("effect", Effect.NONE)
        node.compiled = attrs.pop("compiled", False)
        node.controls = [self._nodes[name] for name in re.findall(r"\w+", match["controls"] or "")]
        for value in outputs:
            value.producer = node
        if node.is_constant:
            (value,) = outputs
            value.constant = np.array(eval(match["operands"]), value.dtype.numpy)
            value.shape = value.constant.shape
            attrs |= {"value": value.constant, "dtype": value.dtype}
        else:
            node.inputs = self._named(match["operands"])
        while _indentation(self._lines[0]) > _indentation(line):
            node.regions.append(self.graph())
        self._nodes[node.name] = node
        return node


def _indentation(line):
    return len(line) - len(line.lstrip())
