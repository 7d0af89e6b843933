"""Turning NodeDefs into IR nodes, with every call inlined."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dtx import bounds
from dtx.errors import ModelError
from dtx.ir import FLOATS, DType, Effect, Graph, Names, Node, RawAttr, Value, Weight, constant_node
from dtx.ir.editing import read_node
from dtx.ir.traversal import source
from dtx.load.ordering import SIGNATURE, CannotRun, missing_edge, needed_in_order
from dtx.load.pruning import Site, lowered_functions, sites_behind
from dtx.load.stablehlo.messages import CALLBACK, Unopened
from dtx.load.stablehlo.opening import open_module, splice
from dtx.rules import Trait, has
from dtx.tf import protos
from dtx.tf.attributes import noted_shapes, read_attr, read_dtype, read_shape, read_tensor
from dtx.tf.conventions import DRAWS_INSIDE, NO_INLINE, VARIABLE_OPS, split_edge
from dtx.tf.graphs import called_functions
from dtx.tf.ops import custom_ops
from dtx.tf.ops.catalog import OpCatalog, OpInfo
from dtx.tf.ops.random_ops import DRAW, DRAWN_BY_XLA, PER_FETCH, STREAM, draw_key, is_seeded
from dtx.tf.ops.xla import UNOPENED, WHY_WHOLE, must_compile

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_WITH_BODIES = ("PartitionedCall", "While", "If", "Case")
_CALL_NAME = re.compile(r"(^|(?<=/))(Stateful)?PartitionedCall(_\d+)?/")
_COPIES = (
    *("PlaceholderWithDefault", "RefIdentity", "CopyToMesh", "Snapshot", "DebugIdentityV2"),
    *(
        "PreventGradient",
        "XlaSharding",
    ),  # jax2tf puts these around a module, which states its own shardings
)
_COPIES_OF_SEVERAL = ("IdentityN", "XlaOptimizationBarrier")
# These hold a table or a queue by a reference to its name. Their V2 forms do the same through a handle.
_V1_STATE_OPS = re.compile(
    r"HashTable|Mutable(Dense)?HashTable(OfTensors)?|InitializeTable(FromTextFile)?"
    r"|LookupTable(Find|Insert|Size|Import|Export)"
    r"|(FIFO|PaddingFIFO|Priority|RandomShuffle)Queue|Queue(Enqueue(Many)?|Dequeue(Many|UpTo)?|Close|Size)"
)
WEIGHT_BYTES = 16_384  # in a SavedModel, a constant of this size is sharded as a weight


@dataclass
class _Body:
    """One graph or function body, while it is being read."""

    graph: Graph
    prefix: str = ""
    functions: tuple[str, ...] = ()  # the calls that lead here
    pivots: Sequence[Node] = ()  # the call's control inputs
    compiled: bool = False
    site: Site = ()  # the calls and functions that tell its kernels from others in the original
    is_pruned: bool = False  # whether a session runs only those of its nodes that a fetch needs
    is_inlined: bool = (
        True  # whether a session's graph has its nodes in place of the call, the loop or the branch
    )
    values: dict[str, Value] = field(default_factory=dict)
    nodes: dict[str, list[Node]] = field(default_factory=dict)

    def value(self, edge: str, user: str) -> Value:
        found = self.values.get(edge) or self.values.get(f"{edge}:0")
        if found is None:
            raise missing_edge(user, edge)
        return found


class Importer:
    """Reads the parts of one export. Weights and tables are made once and shared by all parts."""

    def __init__(self, meta_graph: Any, is_bare_graph: bool, device_type: str) -> None:
        self._definitions = {node.name: node for node in meta_graph.graph_def.node}
        self._library = {
            function.signature.name: function for function in meta_graph.graph_def.library.function
        }
        self._catalog = OpCatalog(meta_graph.meta_info_def.stripped_op_list)
        self._is_bare_graph, self._device_type = is_bare_graph, device_type
        self._names = Names()
        self._sizes: dict[str, int] = {}
        self._fetches: Sequence[str] = ()  # of the last read
        self._made: dict[
            Site, list[Node]
        ] = {}  # in the last read: what each node that may be pruned became
        self.weights: dict[tuple[str, ...], Weight] = {}
        self.resources: dict[str, Node] = {}
        self.references: set[Value] = set()  # handles of TF1 variables, which ops use as values

    def read(
        self, feeds: Mapping[str, Value], fetches: Sequence[str], targets: Sequence[str] = ()
    ) -> Graph:
        """The part of the export that computes `fetches` and runs `targets`, given the tensors in `feeds`."""
        self._names, self._made, self._fetches = (
            Names(value.name for value in feeds.values()),
            {},
            fetches,
        )
        body, roots = (
            _Body(Graph(list(feeds.values())), is_pruned=True),
            [*fetches, *(f"^{name}" for name in targets)],
        )
        body.values = {_with_slot(edge): value for edge, value in feeds.items()}
        self._read_nodes(self._definitions, roots, body)
        body.graph.results = [body.value(edge, SIGNATURE) for edge in fetches]
        has_lowered_functions = any(len(site) > 1 for site in self._made)
        if (
            has_lowered_functions
        ):  # They were read whole. What a session would prune of them becomes dead code.
            needed = self.nodes_behind(roots, feeds)
            for node in (node for node in body.graph.walk() if node not in needed):
                node.effect, node.may_fail = Effect.NONE, False
        return body.graph

    def nodes_behind(self, roots: Sequence[str], feeds: Iterable[str]) -> set[Node]:
        """Those nodes of the last read that a session runs for some of its fetches."""
        sites = sites_behind(self._definitions, self._library, roots, {*map(_with_slot, feeds)})
        return {node for site in sites for node in self._made[site]}

    def functions_named_by(self, nodes: Iterable[Node]) -> list[bytes]:
        """The serialized functions that these nodes need at run time."""
        return [
            self._library[name].SerializeToString(deterministic=True)
            for name in sorted(self._called_by(nodes))
        ]

    def _called_by(self, nodes: Iterable[Node]) -> set[str]:
        raw = (attr for node in nodes for attr in node.attrs.values() if isinstance(attr, RawAttr))
        return called_functions(self._library, (name for attr in raw for name in attr.functions))

    def _inlined_size(self, definition: Any, depth: int = 0) -> int:
        """How many nodes this one becomes. Calls that multiply are thus refused before any is inlined."""
        called = [
            definition.op,
            *(f.name for attr in definition.attr.values() for f in (attr.func, *attr.list.func)),
        ]
        for name in called if depth <= bounds.MAX_CALL_DEPTH else ():
            if name in self._library and name not in self._sizes:
                self._sizes[name] = 0  # A function that calls itself is refused when it is inlined.
                nodes = self._library[name].node_def
                calls = (
                    node
                    for node in nodes
                    if node.op in self._library or node.op.endswith(_WITH_BODIES)
                )
                self._sizes[name] = len(nodes) + sum(
                    self._inlined_size(node, depth + 1) for node in calls
                )
        return 1 + sum(self._sizes.get(name, 0) for name in called)

    def _read_nodes(
        self, definitions: Mapping[str, Any], roots: Sequence[str], body: _Body
    ) -> None:
        ordered = needed_in_order(definitions, roots, body.values)
        if not body.functions and sum(map(self._inlined_size, ordered)) > bounds.MAX_NODES:
            raise ModelError(
                f"the model has over {bounds.MAX_NODES:,} nodes once its calls are inlined: the limit"
            )
        for definition in ordered:
            start = len(body.graph.nodes)
            try:
                results = self._read_node(definition, body)
            except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
                cause = f"{type(error).__name__}: {error}"
                raise ModelError(
                    f"node {definition.name} is damaged ({cause}). Export the model again."
                ) from error
            for node in body.graph.nodes[start:] if body.compiled else ():
                node.compiled = True
            if body.is_pruned:
                made = Graph(nodes=body.graph.nodes[start:])
                whole = made.nodes if lowered_functions(definition, self._library) else made.walk()
                self._made.setdefault((*body.site, definition.name), []).extend(whole)
            body.nodes[definition.name] = [node for node in body.graph.nodes[start:] if node.effect]
            body.nodes[definition.name] += body.graph.nodes[start:][-1:]
            for slot, (label, value) in enumerate(results):
                body.values.setdefault(
                    f"{definition.name}:{label if body.functions else slot}", value
                )
        edges = (*roots, *(edge for definition in ordered for edge in definition.input))
        awaited = {edge[1:] for edge in edges if edge.startswith("^")}
        ops = (
            each.name for each in ordered if each.op not in _CALLS and each.op not in self._library
        )
        for node in (node for name in ops if name in awaited for node in body.nodes[name]):
            # What only a control edge needs still runs. Analysis finds out whether that can matter.
            node.may_fail = bool(node.inputs) and not has(node, Trait.READS_VARIABLE)
        for definition in ordered:
            if definition.op in ("Merge", "RefMerge"):  # A loop's back edge exists only now.
                given = [edge for edge in definition.input if not edge.startswith("^")]
                body.nodes[definition.name][-1].inputs = [
                    body.value(edge, definition.name) for edge in given
                ]

    def _read_node(self, definition: Any, body: _Body) -> list[tuple[str, Value]]:
        op, name = definition.op, _CALL_NAME.sub("", body.prefix + definition.name)
        op += "V2" if _V1_STATE_OPS.fullmatch(op) else ""
        if op == "Const":
            return [("output:0", self._read_constant(definition, name, body))]
        if op in VARIABLE_OPS:
            return [
                ("resource:0" if op == "VarHandleOp" else "ref:0", self._variable(definition, body))
            ]
        edges = [edge for edge in definition.input if not edge.startswith("^")]
        inputs = (
            []
            if op in ("Merge", "RefMerge")
            else [body.value(edge, definition.name) for edge in edges]
        )
        controls = self._controls(definition, body)
        if op == "Assert" and body.compiled:  # XLA ignores it.
            return []
        site = (*body.site, definition.name)
        caller = replace(
            body, compiled=body.compiled or must_compile(definition), site=site, is_pruned=False
        )
        if op in self._library:
            labels = [f"{arg.name}:0" for arg in self._library[op].signature.output_arg]
            return list(
                zip(
                    labels,
                    self._inline(op, inputs, body.graph, f"{name}/", caller, controls),
                    strict=True,
                )
            )
        if op in _CALLS or op in _COPIES_OF_SEVERAL:
            function = definition.attr["f"].func.name if op in _CALLS else None
            results = (
                self._inline(function, inputs, body.graph, f"{name}/", caller, controls)
                if function
                else inputs
            )
            if not function:
                results = [self._copy(name, value, body, controls) for value in results]
            return [(f"output:{at}", value) for at, value in enumerate(results)]
        if op == "Placeholder":
            raise CannotRun(
                f"the outputs need the placeholder {name}, which is not an input of the signature"
            )
        info = self._op_info(op, name)
        attrs = info.attrs_of(definition)
        results_types = info.results(attrs)
        info.check(attrs, len(edges))
        is_fixed = all(
            source(value).constant is not None for value in inputs
        )  # as a dense table's empty key is
        if (
            is_fixed
            and not op.startswith("Anonymous")
            and [dtype for _, dtype in results_types] == [DType.resource]
            and info.stateful
        ):
            return [(results_types[0][0], self._resource(op, name, [*map(source, inputs)], attrs))]
        node = Node(self._names.unique(name), op, inputs, attrs, controls=controls)
        for _, dtype in results_types:
            node.add_output(dtype)
        for value, shape in zip(node.outputs, noted_shapes(definition), strict=False):
            value.declared = shape
        if has(node, Trait.REPEATABLE):
            node.attrs[DRAW] = draw_key(
                body.functions[-1] if body.functions else "", definition.name
            )
            node.attrs |= {DRAWN_BY_XLA: True} if body.compiled else {}
        if info.stateful and is_seeded(attrs) and has(node, Trait.RANDOM):
            node.attrs |= {STREAM: "/".join(site), PER_FETCH: self._has_kernels_per_fetch(body)}
        is_lowered = bool(lowered_functions(definition, self._library))
        inner = replace(
            body, is_pruned=body.is_pruned and is_lowered, is_inlined=body.is_inlined and is_lowered
        )
        self._classify(node, info, replace(inner, site=site))
        if op == "XlaCallModule":
            results = self._module(node, definition, body)
        else:
            body.graph.nodes.append(node)
            results = node.outputs
        return [(label, value) for (label, _), value in zip(results_types, results, strict=True)]

    def _has_kernels_per_fetch(self, body: _Body) -> bool:
        """A session prunes and optimises its graph for each choice of fetches, and they share a kernel by its name.

        A function that stays one gets new kernels. Whether Grappler inlines a call, and under which names, depends on
        the pruned graph. That is always the same if all fetches are results of one node, as in a TF2 export.
        """
        if not body.is_inlined:
            return len({*self._fetches}) > 1
        return not body.is_pruned and len({split_edge(edge)[0] for edge in self._fetches}) > 1

    def _module(self, call: Node, definition: Any, body: _Body) -> list[Value]:
        """Inline the StableHLO module of this op, or else add the op itself."""
        callbacks = [function.name for function in definition.attr["function_list"].list.func]
        try:
            opened = open_module(call, self._device_type)
        except Unopened as reason:
            call.attrs |= {WHY_WHOLE: str(reason), UNOPENED: True}
            call.effect = (
                Effect.WRITES if callbacks else Effect.READS
            )  # It may draw random numbers, and so runs once.
            body.graph.nodes.append(call)
            return call.outputs
        self._library |= {
            each.signature.name: each
            for each in map(protos.FunctionDef.FromString, opened.functions)
        }
        prefix, numbers = _CALL_NAME.sub("", body.prefix), itertools.count()

        def rename(name: str) -> str:
            return self._names.unique(prefix + name)

        def substitute(node: Node, graph: Graph) -> Sequence[Value] | None:
            if node.op == CALLBACK:
                function, caller = (
                    callbacks[node.attrs["index"]],
                    replace(body, compiled=True, is_pruned=False),
                )
                return self._inline(
                    function, node.inputs, graph, f"{rename(node.name)}/", caller, node.controls
                )
            if node.is_constant and self._is_weight(
                array := node.attrs["value"], dtype := node.attrs["dtype"]
            ):
                owner = (*body.functions[-1:], f"{definition.name}/constant_{next(numbers)}")
                graph.nodes.append(
                    read := self._constant_weight(owner, rename(node.name), array, dtype)
                )
                return read.outputs
            return None

        return splice(opened.graph, call, body.graph, rename, substitute)

    def _controls(self, definition: Any, body: _Body) -> list[Node]:
        names = [split_edge(edge)[0] for edge in definition.input if edge.startswith("^")]
        return [*body.pivots, *(node for name in names for node in body.nodes.get(name, ()))]

    def _op_info(self, op: str, name: str) -> OpInfo:
        if (info := self._catalog.get(op)) is None:
            raise ModelError(
                f"{name} is a {op} op, which this TensorFlow does not have. {custom_ops.WAY_OUT}; "
                "if it is newer, upgrade TensorFlow."
            )
        return info

    def _classify(self, node: Node, info: OpInfo, body: _Body) -> None:
        kind = node.op.removeprefix("Stateless")
        if kind == "While":
            node.op = "While"
            node.regions = [
                self._region(node, node.attrs[key].functions[0], body) for key in ("cond", "body")
            ]
            node.attrs = {"parallel_iterations": node.attrs["parallel_iterations"]}
        elif kind in ("If", "Case"):
            listed = [
                node.attrs[key]
                for key in (("branches",) if kind == "Case" else ("then_branch", "else_branch"))
            ]
            node.op, node.attrs = kind, {}
            node.regions = [
                self._region(node, function, body) for attr in listed for function in attr.functions
            ]
            node.inputs = node.inputs[:1]
        elif node.op in _COPIES:
            node.op, node.attrs = "Identity", {"T": node.outputs[0].dtype}
        elif has(node, Trait.PICKS_SEEDS) and not is_seeded(node.attrs):
            node.effect = Effect.READS
        elif (
            (info.stateful or info.references)
            and not node.op.startswith("Ref")
            and not has(node, Trait.ONLY_HINTS)
        ):
            node.effect = Effect.READS if has(node, Trait.ONLY_READS) else Effect.WRITES
        else:
            self._inherit_effects(node)
        if info.references and not node.op.startswith("Ref") and node.op != "Identity":
            node.attrs["_references"] = info.references

    def _inherit_effects(self, node: Node) -> None:
        """An op such as BatchFunction is declared stateless, whatever the function that it calls does."""
        for name in self._called_by([node]):
            for inner in self._library[name].node_def:
                is_call = inner.op in self._library or inner.op.endswith(_WITH_BODIES)
                if is_call or not self._op_info(inner.op, inner.name).stateful:
                    continue
                if has(inner.op, Trait.RANDOM):
                    node.attrs[DRAWS_INSIDE] = True
                keeps_state = (Trait.ONLY_READS, Trait.ONLY_HINTS, Trait.CHECKS)
                only_reads = any(has(inner.op, trait) for trait in keeps_state)
                node.effect = max(node.effect, Effect.READS if only_reads else Effect.WRITES)

    def _region(self, node: Node, function: str, body: _Body) -> Graph:
        region = Graph()
        if node.op == "While":
            region.args = [
                Value(self._names.unique(f"{node.name}/carried"), value.dtype)
                for value in node.outputs
            ]
        operands = region.args if node.op == "While" else node.inputs[1:]
        region.results = self._inline(function, operands, region, body.prefix, body, ())
        return region

    def _inline(
        self,
        name: str,
        operands: Sequence[Value],
        graph: Graph,
        prefix: str,
        caller: _Body,
        pivots: Sequence[Node],
    ) -> list[Value]:
        if name not in self._library:
            raise ModelError(
                f"the model calls the function {name}, which it does not hold. Export it again."
            )
        if name in caller.functions:
            raise ModelError(
                f"the function {name} calls itself. dtx inlines every call; write it as a loop."
            )
        if len(caller.functions) >= bounds.MAX_CALL_DEPTH:
            raise ModelError(
                f"calls are nested more than {bounds.MAX_CALL_DEPTH} deep at {name}: the limit"
            )
        function = self._library[name]
        # A signature has one kernel for each op of a function that TensorFlow does not inline, whatever calls it.
        is_kept = NO_INLINE in function.attr and function.attr[NO_INLINE].b
        site = (*(caller.site[:1] if is_kept else caller.site), name)
        body = _Body(
            graph,
            prefix,
            (*caller.functions, name),
            pivots,
            caller.compiled,
            site,
            caller.is_pruned,
        )
        body.is_inlined = caller.is_inlined and not is_kept
        body.values = {
            arg.name: value
            for arg, value in zip(function.signature.input_arg, operands, strict=True)
        }
        results = [function.ret[arg.name] for arg in function.signature.output_arg]
        targets = [f"^{node}" for _, node in sorted(function.control_ret.items())]
        self._read_nodes(
            {node.name: node for node in function.node_def}, [*results, *targets], body
        )
        return [body.value(edge, name) for edge in results]

    def _copy(self, name: str, value: Value, body: _Body, controls: list[Node]) -> Value:
        node = Node(
            self._names.unique(name), "Identity", [value], {"T": value.dtype}, controls=controls
        )
        body.graph.nodes.append(node)
        return node.add_output(value.dtype)

    def _read_constant(self, definition: Any, name: str, body: _Body) -> Value:
        name, dtype = self._names.unique(name), read_dtype(definition.attr["dtype"].type)
        array = read_tensor(definition.attr["value"].tensor)
        if array is None:
            node = Node(
                name, "Const", [], {"dtype": dtype, "value": read_attr(definition.attr["value"])}
            )
            node.add_output(dtype).declared = read_shape(
                definition.attr["value"].tensor.tensor_shape
            )
        elif array.size > bounds.MAX_FOLDED_ELEMENTS and not any(array.strides):
            parts = [
                constant_node(
                    self._names.unique(f"{name}/shape"),
                    np.array(array.shape, np.int64),
                    DType.int64,
                ),
                constant_node(
                    self._names.unique(f"{name}/value"), np.array(array.flat[0], dtype.numpy), dtype
                ),
            ]
            body.graph.nodes += parts
            node = Node(
                name,
                "Fill",
                [part.outputs[0] for part in parts],
                {"T": dtype, "index_type": DType.int64},
            )
            node.add_output(dtype)
        elif self._is_weight(array, dtype):
            node = self._constant_weight(
                (*body.functions[-1:], definition.name), name, array, dtype
            )
        else:
            node = constant_node(name, array, dtype)
        node.controls = self._controls(definition, body)
        body.graph.nodes.append(node)
        return node.outputs[0]

    def _constant_weight(self, key: tuple[str, ...], name: str, array: Any, dtype: DType) -> Node:
        """Returns a read of it."""
        if key not in self.weights:
            self.weights[key] = Weight(
                (name,), Value(name, DType.resource, array.shape, held=dtype), key[-1], array=array
            )
        return read_node(name, self.weights[key].handle)

    def _is_weight(self, array: Any, dtype: DType) -> bool:
        if dtype == DType.string:
            return False
        return bool(
            array.nbytes >= WEIGHT_BYTES
            or (self._is_bare_graph and dtype in FLOATS and array.size > 2)
        )

    def _variable(self, definition: Any, body: _Body) -> Value:
        shared_name = definition.attr["shared_name"].s.decode(errors="replace")
        key = (definition.name,) if not body.functions else (shared_name or definition.name,)
        if key not in self.weights:
            declared = read_shape(definition.attr["shape"].shape)
            if (
                definition.op == "Variable" and not declared
            ):  # This oldest form cannot tell a scalar from the unknown.
                declared = next(iter(noted_shapes(definition)), None)
            sizes = tuple(size for size in declared or () if size is not None)
            shape = sizes if sizes == declared else None
            held = read_dtype(definition.attr["dtype"].type)
            handle = Value(key[0], DType.resource, shape, held=held, declared=declared)
            self.weights[key] = Weight(key, handle, definition.name)
            if definition.op != "VarHandleOp":
                self.references.add(handle)
        return self.weights[key].handle

    def _resource(self, op: str, name: str, constants: list[Value], attrs: dict[str, Any]) -> Value:
        key = attrs.get("shared_name") or name
        if key not in self.resources:
            self.resources[key] = Node(name, op, constants, attrs)
            self.resources[key].add_output(DType.resource)
        return self.resources[key].outputs[0]


def _with_slot(edge: str) -> str:
    return edge if ":" in edge else f"{edge}:0"
