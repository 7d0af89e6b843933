"""Turns a graph with functions into one flat graph, whose ops can then be placed one by one."""

from collections.abc import Sequence
from typing import Any

from dtx.emit.nodes import LOCAL_SHAPES
from dtx.errors import ModelError
from dtx.ir import DType
from dtx.rules import Trait, has
from dtx.runtime.quiet import tf, tf_module
from dtx.runtime.recipe import Recipe
from dtx.runtime.tf_errors import root_cause
from dtx.tf import protos
from dtx.tf.conventions import (
    HANDLE_OP,
    MAY_LOWER,
    NO_INLINE,
    VARIABLE_OPS,
    data_edges,
    split_edge,
    variable_bytes,
)
from dtx.tf.graphs import (
    Dependencies,
    all_nodes,
    called_functions,
    constant_value,
    functions_by_name,
)
from dtx.tf.ops.xla import MUST_COMPILE
from dtx.validation.spreading.awaited_operands import (
    CONTROL_FLOW_OPS,
    add_control_inputs,
    drop_grapplers_control_inputs,
)

# XLA needs all weights of a function on one device. A model with more than this runs without it,
# and then fails on an index out of range, which XLA would have clamped.
MOST_COMPILED_BYTES = 256 << 20

_ONE_CPU = "/job:localhost/replica:0/task:0/device:CPU:0"


def flatten(recipe: Recipe, roots: Sequence[str]) -> Any:
    """A new GraphDef in which the roots and the variables keep their names.

    Some functions remain: what XLA compiles, and those that forbid inlining and use no variables.
    """
    variables = [node.name for node in recipe.graph.node if node.op in VARIABLE_OPS]
    kept = [*(split_edge(root)[0] for root in roots), *variables]
    graph = _inlined(recipe, kept)
    _split_restores(graph)
    for node in graph.node:
        node.attr.pop(LOCAL_SHAPES, None)  # A restore op's no longer fit it.
    return Dependencies(graph, recipe.origin).pruned(kept)


def _inlined(recipe: Recipe, kept: list[str]) -> Any:
    """Run Grappler's inliner and no other pass. Every TensorFlow 2 function goes through that."""
    meta_graph = tf.compat.v1.MetaGraphDef()
    meta_graph.graph_def.MergeFromString(recipe.graph.SerializeToString())
    meta_graph.collection_def["train_op"].node_list.value.extend(kept)  # Grappler keeps these.
    _allow_inlining(meta_graph.graph_def)
    if sum(map(variable_bytes, recipe.graph.node)) > MOST_COMPILED_BYTES:
        _run_without_xla(meta_graph.graph_def)
    add_control_inputs(meta_graph.graph_def)

    config = tf.compat.v1.ConfigProto()
    options = config.graph_options.rewrite_options
    options.optimizers.append("function")
    options.meta_optimizer_iterations = options.ONE
    options.min_graph_nodes = -1
    options.fail_on_optimizer_errors = True
    # Without a stated device, Grappler would look for this machine's GPUs.
    cpu = tf_module("core.protobuf.device_properties_pb2").NamedDevice(name=_ONE_CPU)
    cpu.properties.type = "CPU"
    cluster = tf_module("python.grappler.cluster").Cluster(devices=[cpu])
    try:
        optimizer = tf_module("python.grappler.tf_optimizer")
        inlined = optimizer.OptimizeGraph(config, meta_graph, verbose=False, cluster=cluster)
    except (ValueError, tf.errors.OpError) as error:
        cause = root_cause(error)
        raise ModelError(
            f"TensorFlow cannot inline the functions of {recipe.origin}: {cause}"
        ) from error
    finally:
        cluster.Shutdown()
    graph = protos.GraphDef.FromString(inlined.SerializeToString())
    drop_grapplers_control_inputs(graph)
    # The functions that remain must be as they were, since XLA refuses a loop that is lowered.
    library = functions_by_name(graph) | functions_by_name(recipe.graph)
    flat = protos.GraphDef(node=graph.node, versions=graph.versions)
    flat.library.function.extend(library.values())
    flat.library.gradient.extend(recipe.graph.library.gradient)
    return flat


def _allow_inlining(graph: Any) -> None:
    """Open up what uses variables, since an op that stays whole needs them all on one worker."""
    for node in all_nodes(graph):
        node.device = ""
        if node.op in CONTROL_FLOW_OPS:
            types = node.attr["T" if "While" in node.op else "Tin"].list.type
            if DType.resource.value in types:
                node.attr[MAY_LOWER].b = True
    for function in graph.library.function:
        if _uses_variables(function):
            function.attr.pop(NO_INLINE, None)
    _await_side_effects(graph)


def _await_side_effects(graph: Any) -> None:
    """Grappler inlines a call only if control edges wait for its stateful ops, handles included."""
    for function in graph.library.function:
        for node in function.node_def:
            if node.op == HANDLE_OP and node.name not in function.control_ret:
                function.control_ret[node.name] = node.name
                function.signature.control_output.append(node.name)
    calls = {node.name for node in graph.node if node.op == "StatefulPartitionedCall"}
    for node in graph.node:
        if not node.op.endswith("Merge"):  # It takes operands from calls that never run.
            producers = dict.fromkeys(split_edge(edge)[0] for edge in data_edges(node))
            node.input.extend(f"^{name}" for name in producers if name in calls)


def _run_without_xla(graph: Any) -> None:
    """Have TensorFlow's own kernels run the compiled functions that use variables.

    Those that draw random numbers stay compiled, since XLA gives others from the same seed.
    """
    library = functions_by_name(graph)

    def draws_numbers(name: str) -> bool:
        called = called_functions(library, [name])
        ops = {node.op for callee in called for node in library[callee].node_def}
        return any(has(op, Trait.RANDOM) or has(op, Trait.DRAWS_FROM_SEED) for op in ops)

    for node in all_nodes(graph):
        name = node.attr["f"].func.name if "f" in node.attr else node.op
        if name not in library or not _uses_variables(library[name]):
            continue
        marked = [attrs for attrs in (node.attr, library[name].attr) if MUST_COMPILE in attrs]
        if marked and not draws_numbers(name):
            for attrs in marked:
                del attrs[MUST_COMPILE]


def _uses_variables(function: Any) -> bool:
    takes_handle = any(arg.type == DType.resource.value for arg in function.signature.input_arg)
    return takes_handle or any(node.op == HANDLE_OP for node in function.node_def)


def _split_restores(graph: Any) -> None:
    """Replace each RestoreV2 by one for each tensor, so that a worker reads only its own."""
    nodes = {node.name: node for node in graph.node}
    split = set()
    for node in nodes.values():
        if node.op == "RestoreV2" and len(node.attr["dtypes"].list.type) > 1:
            keys, slices = (_strings(nodes[split_edge(edge)[0]]) for edge in node.input[1:3])
            if len(keys) == len(slices) == len(node.attr["dtypes"].list.type):
                _split_restore(graph, node, keys, slices)
                split.add(node.name)
    for node in graph.node:
        for position, edge in enumerate(node.input):
            name, slot = split_edge(edge)
            if name in split and not edge.startswith("^"):
                node.input[position] = _part_name(name, int(slot or 0))


def _split_restore(graph: Any, node: Any, keys: Sequence[bytes], slices: Sequence[bytes]) -> None:
    """Add the parts of a restore op, which itself becomes a NoOp for the sake of control edges."""
    prefix, _, _, *controls = node.input
    for slot, dtype in enumerate(node.attr["dtypes"].list.type):
        name = _part_name(node.name, slot)
        key = _add_string_vector(graph, f"{name}/key", keys[slot])
        tensor_slice = _add_string_vector(graph, f"{name}/slice", slices[slot])
        part = graph.node.add(name=name, op=node.op, input=[prefix, key, tensor_slice, *controls])
        part.attr["dtypes"].list.type.append(dtype)
    node.op = "NoOp"
    node.input[:] = controls
    node.attr.clear()
    node.ClearField("experimental_type")


def _part_name(restore: str, slot: int) -> str:
    return f"{restore}/tensor_{slot}"


def _strings(node: Any) -> Sequence[bytes]:
    """The elements of a constant vector of strings, or none for any other node."""
    strings = constant_value(node)
    return [] if strings is None else list(strings.flat)


def _add_string_vector(graph: Any, name: str, string: bytes) -> str:
    node = graph.node.add(name=name, op="Const")
    node.attr["dtype"].type = DType.string.value
    tensor = node.attr["value"].tensor
    tensor.dtype = DType.string.value
    tensor.tensor_shape.dim.add(size=1)
    tensor.string_val.append(string)
    return name
