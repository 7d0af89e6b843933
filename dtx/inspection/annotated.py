"""`dtx inspect shapes --annotate`: a model as one inlined GraphDef, with its global shapes.

Each node has the shapes of its results in the attribute `_global_shape`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dtx.analysis.shapes.annotation import annotate
from dtx.emit.nodes import GLOBAL_SHAPES
from dtx.ir import DType, Effect, Graph, Model, Names, Node, RawAttr, ShapeAttr, Value, Weight
from dtx.lowering.device_graphs.context import node_name
from dtx.passes.context import PassContext
from dtx.passes.semantics.order_effects import order_effects
from dtx.rules import Trait, has
from dtx.spec import Spec
from dtx.spec.matching import match_sizes, raise_faults
from dtx.tf import protos
from dtx.tf.ops.catalog import OpCatalog
from dtx.tf.serialize import write_node, write_shape


def infer_shapes(model: Model, spec: Spec) -> None:
    """Annotate a model in place. Nothing is folded or fused, so every op stays."""
    faults = list(spec.faults)
    fixed = match_sizes(spec.shapes, model, spec, faults)
    raise_faults(faults)
    for function in model.functions:
        annotate(function, {arg: fixed.get(arg, arg.declared) for arg in function.graph.args})
        order_effects(function, PassContext(model))


def annotated_graph(model: Model) -> Any:
    """The GraphDef. With several signatures, each one's nodes are under its name."""
    graph_def = protos.GraphDef()
    graph_def.versions.producer = model.producer
    for serialized in model.library:
        graph_def.library.function.add().ParseFromString(serialized)
    constants = {weight.handle for weight in model.weights if weight.array is not None}
    writer = _NodeWriter(graph_def, graph_def.node, constants, in_function=False)

    # Inputs and outputs are named by their keys, so they claim their names before any other node.
    scopes = {each: f"{each.name}/" if len(model.functions) > 1 else "" for each in model.functions}
    input_names = {}
    output_names = {}
    for function, scope in scopes.items():
        input_names[function] = [writer.unique(scope + key) for key in function.input_keys]
        output_names[function] = [writer.unique(scope + key) for key in function.output_keys]

    for weight in model.weights:
        writer.weight(weight)
    writer.nodes(model.resources)
    for function, scope in scopes.items():
        for name, value in zip(input_names[function], function.graph.args, strict=True):
            attrs = {"dtype": value.dtype, "shape": ShapeAttr(value.static_shape)}
            writer.write(name, "Placeholder", [], attrs, [value])
        writer.nodes(function.graph.nodes, scope)
        for name, value in zip(output_names[function], function.graph.results, strict=True):
            writer.copy(name, value)
    return graph_def


def _captured(node: Node) -> list[Value]:
    """The outer values that a node's regions use. A FunctionDef must take them as arguments."""
    defined: set[Value] = set()
    used: list[Value] = []
    for region in node.regions:
        for graph in region.graphs():
            defined.update(graph.args, *(inner.outputs for inner in graph.nodes))
            used += graph.results
            used += (value for inner in graph.nodes for value in inner.inputs)
    return [value for value in dict.fromkeys(used) if value not in defined]


class _NodeWriter:
    """Writes the NodeDefs of the top-level graph, or of one function."""

    def __init__(
        self, graph_def: Any, node_defs: Any, constants: set[Value], in_function: bool
    ) -> None:
        self._graph_def = graph_def
        self._node_defs = node_defs
        # The handles of the weights that were constants, and are written as constants again.
        self._constants = constants
        self._in_function = in_function
        self._catalog = OpCatalog(protos.OpList())
        self._edges: dict[Value, str] = {}  # each value, as a NodeDef's input names it
        self._node_names: dict[Node, str] = {}
        self._names = Names()

    def unique(self, wanted: str) -> str:
        """A free name that is valid for a node."""
        return self._names.unique(node_name(wanted).lstrip("_-/") or "node")

    def write(
        self,
        name: str,
        op: str,
        inputs: Iterable[str],
        attrs: Mapping[str, Any],
        results: Sequence[Value],
    ) -> None:
        shapes = [ShapeAttr(value.static_shape) for value in results]
        write_node(self._node_defs.add(), name, op, inputs, "", {**attrs, GLOBAL_SHAPES: shapes})
        # A graph refers to a result by its number, and a function by its name in the OpDef.
        slots: Sequence[object] = range(len(results))
        if self._in_function and (info := self._catalog.get(op)):
            slots = [slot for slot, _ in info.results(dict(attrs))]
        for value, slot in zip(results, slots, strict=True):
            self._edges.setdefault(value, f"{name}:{slot}" if slot else name)

    def weight(self, weight: Weight) -> None:
        name = self.unique(weight.name)
        if weight.array is None:
            shape = ShapeAttr(weight.handle.static_shape)
            attrs = {"dtype": weight.dtype, "shape": shape, "shared_name": name}
            self.write(name, "VarHandleOp", [], attrs, [weight.handle])
        else:
            attrs = {"dtype": weight.dtype, "value": weight.array}
            self.write(name, "Const", [], attrs, [weight.handle])

    def copy(self, name: str, value: Value) -> str:
        """Write an Identity of a value, and return the edge of its result."""
        result = Value(name, value.dtype, value.shape)
        self.write(name, "Identity", [self._edges[value]], {"T": self._dtype(value)}, [result])
        return self._edges[result]

    def nodes(self, nodes: Iterable[Node], scope: str = "") -> None:
        for node in nodes:
            self._node(node, self.unique(scope + node.name))

    def _node(self, node: Node, name: str) -> None:
        self._node_names[node] = name
        op = node.op
        operands = list(node.inputs)
        results = list(node.outputs)
        attrs = {key: value for key, value in node.attrs.items() if not key.startswith("_")}
        if node.regions:
            captured = _captured(node)
            operands += captured
            if node.is_loop:  # A While passes what it captures through as loop variables.
                results += captured
                attrs = self._loop_attrs(node, captured)
            else:
                attrs = self._branch_attrs(node, captured)
        elif has(node, Trait.READS_VARIABLE) and operands[0] in self._constants:
            op = "Identity"
            attrs = {"T": results[0].dtype}
        inputs = [self._edges[value] for value in operands]
        inputs += [f"^{self._node_names[control]}" for control in node.controls]
        self.write(name, op, inputs, attrs, results)

    def _dtype(self, value: Value) -> DType:
        return (
            value.content_dtype if value.content_dtype and value in self._constants else value.dtype
        )

    def _loop_attrs(self, loop: Node, captured: list[Value]) -> dict[str, Any]:
        condition, body = loop.regions
        return {
            "T": [self._dtype(value) for value in (*loop.inputs, *captured)],
            "cond": _function_attr(self._function(loop, condition, captured)),
            "body": _function_attr(self._function(loop, body, captured, also_returned=captured)),
        }

    def _branch_attrs(self, branch: Node, captured: list[Value]) -> dict[str, Any]:
        names = [self._function(branch, region, captured) for region in branch.regions]
        attrs: dict[str, Any] = {
            "Tin": [self._dtype(value) for value in captured],
            "Tout": [self._dtype(value) for value in branch.outputs],
        }
        if branch.is_indexed:
            functions = protos.AttrValue(list={"func": [{"name": name} for name in names]})
            return attrs | {"branches": RawAttr(functions.SerializeToString())}
        then_name, else_name = names
        return attrs | {
            "Tcond": branch.inputs[0].dtype,
            "then_branch": _function_attr(then_name),
            "else_branch": _function_attr(else_name),
        }

    def _function(
        self, owner: Node, region: Graph, captured: list[Value], also_returned: Sequence[Value] = ()
    ) -> str:
        """Add a region to the library as a FunctionDef, and return its name.

        An argument's shape is in its own attributes, and the results' are in the function's.
        """
        library = self._graph_def.library.function
        name = f"dtx_{owner.op.lower()}_{len(library)}"
        function = library.add()
        signature = function.signature
        signature.name = name
        signature.is_stateful = any(node.effect for node in region.nodes)

        body = _NodeWriter(self._graph_def, function.node_def, self._constants, in_function=True)
        for position, value in enumerate([*region.args, *captured]):
            body._edges[value] = body.unique(f"argument_{position}")
            signature.input_arg.add(name=body._edges[value], type=self._dtype(value).value)
            shapes = function.arg_attr[position].attr[GLOBAL_SHAPES].list.shape
            write_shape(shapes.add(), value.static_shape)
        body.nodes(region.nodes)
        for position, value in enumerate([*region.results, *also_returned]):
            result_name = f"result_{position}"
            signature.output_arg.add(name=result_name, type=self._dtype(value).value)
            function.ret[result_name] = body.copy(body.unique(f"returned_{position}"), value)
            write_shape(function.attr[GLOBAL_SHAPES].list.shape.add(), value.static_shape)
        writers = [node for node in region.nodes if node.effect == Effect.WRITES]
        for position, node in enumerate(writers):
            signature.control_output.append(f"effect_{position}")
            function.control_ret[f"effect_{position}"] = body._node_names[node]
        return name


def _function_attr(name: str) -> RawAttr:
    return RawAttr(protos.AttrValue(func={"name": name}).SerializeToString())
