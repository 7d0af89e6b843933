"""A model as one inlined GraphDef, with the global shape of every result in a `_global_shape` attribute."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dtx.analysis.analysis import match_sizes, raise_faults
from dtx.analysis.shapes.annotation import annotate
from dtx.ir import DType, Effect, Graph, Model, Names, Node, RawAttr, ShapeAttr, Value
from dtx.lowering.device_graphs.context import node_name
from dtx.passes.context import PassContext
from dtx.passes.semantics.order_effects import order_effects
from dtx.rules import Trait, has
from dtx.spec import Spec
from dtx.tf import protos
from dtx.tf.ops.catalog import OpCatalog
from dtx.tf.serialize import write_node, write_shape

_SHAPES = "_global_shape"


def infer_shapes(model: Model, spec: Spec) -> None:
    """Annotate a model in place. Unlike for a plan, nothing is folded or rewritten, so every op stays."""
    faults = list(spec.faults)
    fixed = match_sizes(spec.shapes, model, spec, faults)
    raise_faults(faults)
    for function in model.functions:
        annotate(
            function, {value: fixed.get(value, value.declared) for value in function.graph.args}
        )
        order_effects(function, PassContext(model))


def annotated_graph(model: Model) -> Any:
    """Inputs and outputs are named by their keys. With several signatures, each has a scope of its name."""
    graph = protos.GraphDef()
    graph.versions.producer = model.producer
    for serialized in model.library:
        graph.library.function.add().ParseFromString(serialized)
    frozen = {weight.handle for weight in model.weights if weight.array is not None}
    writer = _Writer(graph, graph.node, in_function=False, frozen=frozen)
    scopes = {each: f"{each.name}/" if len(model.functions) > 1 else "" for each in model.functions}
    keys = {
        each: [writer.unique(scope + key) for key in (*each.input_keys, *each.output_keys)]
        for each, scope in scopes.items()
    }
    for weight in model.weights:
        name, handle = writer.unique(weight.name), weight.handle
        if weight.array is None:
            attrs = {
                "dtype": weight.dtype,
                "shape": ShapeAttr(handle.static_shape),
                "shared_name": name,
            }
            writer.write(name, "VarHandleOp", [], attrs, [handle])
        else:
            writer.write(
                name, "Const", [], {"dtype": weight.dtype, "value": weight.array}, [handle]
            )
    writer.nodes(model.resources)
    for function, scope in scopes.items():
        args, results = function.graph.args, function.graph.results
        for name, value in zip(keys[function], args, strict=False):
            attrs = {"dtype": value.dtype, "shape": ShapeAttr(value.static_shape)}
            writer.write(name, "Placeholder", [], attrs, [value])
        writer.nodes(function.graph.nodes, scope)
        for name, value in zip(keys[function][len(args) :], results, strict=True):
            writer.copy(name, value)
    return graph


def _captured(node: Node) -> list[Value]:
    """The outer values that a node's regions use. A function must be handed them."""
    graphs = [graph for region in node.regions for graph in region.graphs()]
    own = {
        value
        for graph in graphs
        for value in (*graph.args, *(v for n in graph.nodes for v in n.outputs))
    }
    used = (
        value
        for graph in graphs
        for value in (*graph.results, *(v for n in graph.nodes for v in n.inputs))
    )
    return [value for value in dict.fromkeys(used) if value not in own]


class _Writer:
    """Writes the nodes of the top graph, or of one function."""

    def __init__(self, graph: Any, target: Any, in_function: bool, frozen: set[Value]) -> None:
        self._graph, self._target, self._in_function = graph, target, in_function
        self._frozen = (
            frozen  # the handles of weights that are constants, which are written as such
        )
        self._catalog = OpCatalog(protos.OpList())
        self._edges: dict[Value, str] = {}
        self._names: dict[Node, str] = {}
        self._taken = Names()

    def unique(self, wanted: str) -> str:
        return self._taken.unique(node_name(wanted).lstrip("_-/") or "node")

    def write(
        self,
        name: str,
        op: str,
        inputs: Iterable[str],
        attrs: Mapping[str, Any],
        made: Sequence[Value],
    ) -> None:
        shapes = [ShapeAttr(value.static_shape) for value in made]
        write_node(self._target.add(), name, op, inputs, "", {**attrs, _SHAPES: shapes})
        slots: Sequence[object] = range(len(made))
        if self._in_function and (info := self._catalog.get(op)):
            slots = [slot for slot, _ in info.results(dict(attrs))]
        for value, slot in zip(made, slots, strict=True):
            self._edges.setdefault(value, f"{name}:{slot}" if slot else name)

    def copy(self, name: str, value: Value) -> str:
        result = Value(name, value.dtype, value.shape)
        self.write(name, "Identity", [self._edges[value]], {"T": self._dtype(value)}, [result])
        return self._edges[result]

    def nodes(self, nodes: Iterable[Node], scope: str = "") -> None:
        for node in nodes:
            name = self._names[node] = self.unique(scope + node.name)
            op, inputs, made = node.op, node.inputs, node.outputs
            attrs = {key: value for key, value in node.attrs.items() if not key.startswith("_")}
            if node.regions:
                captured = _captured(node)
                inputs, attrs = [*inputs, *captured], self._control_attrs(node, captured)
                made = [*made, *captured] if node.is_loop else made
            elif has(node, Trait.READS_VARIABLE) and inputs[0] in self._frozen:
                op, attrs = "Identity", {"T": made[0].dtype}
            controls = [f"^{self._names[each]}" for each in node.controls]
            self.write(
                name, op, [*(self._edges[value] for value in inputs), *controls], attrs, made
            )

    def _dtype(self, value: Value) -> DType:
        return value.held if value.held and value in self._frozen else value.dtype

    def _control_attrs(self, node: Node, captured: list[Value]) -> dict[str, Any]:
        def functions(
            regions: Sequence[Graph], passed: Sequence[Value] = (), listed: bool = False
        ) -> RawAttr:
            attr = protos.AttrValue()
            for region in regions:
                name = self._function(
                    node, region.nodes, [*region.args, *captured], [*region.results, *passed]
                )
                (attr.list.func.add() if listed else attr.func).name = name
            return RawAttr(attr.SerializeToString())

        first, rest = node.regions[:1], node.regions[1:]
        if node.is_loop:
            types = [self._dtype(value) for value in (*node.inputs, *captured)]
            return {"T": types, "cond": functions(first), "body": functions(rest, captured)}
        attrs = {"Tin": [*map(self._dtype, captured)], "Tout": [*map(self._dtype, node.outputs)]}
        if node.is_indexed:
            return attrs | {"branches": functions(node.regions, listed=True)}
        return attrs | {
            "Tcond": node.inputs[0].dtype,
            "then_branch": functions(first),
            "else_branch": functions(rest),
        }

    def _function(
        self, owner: Node, nodes: list[Node], args: list[Value], results: list[Value]
    ) -> str:
        """An argument has its shape among its own attributes; the results have theirs among the function's."""
        library = self._graph.library.function
        name = f"dtx_{owner.op.lower()}_{len(library)}"
        function = library.add()
        signature = function.signature
        signature.name, signature.is_stateful = name, any(node.effect for node in nodes)
        body = _Writer(self._graph, function.node_def, True, self._frozen)
        for at, value in enumerate(args):
            body._edges[value] = body.unique(f"argument_{at}")
            signature.input_arg.add(name=body._edges[value], type=self._dtype(value).value)
            write_shape(function.arg_attr[at].attr[_SHAPES].list.shape.add(), value.static_shape)
        body.nodes(nodes)
        for at, value in enumerate(results):
            signature.output_arg.add(name=f"result_{at}", type=self._dtype(value).value)
            function.ret[f"result_{at}"] = body.copy(body.unique(f"returned_{at}"), value)
            write_shape(function.attr[_SHAPES].list.shape.add(), value.static_shape)
        for at, node in enumerate(node for node in nodes if node.effect == Effect.WRITES):
            signature.control_output.append(f"effect_{at}")
            function.control_ret[f"effect_{at}"] = body._names[node]
        return name
