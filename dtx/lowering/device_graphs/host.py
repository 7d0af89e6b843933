"""The host's work for a signature: it checks the inputs, splits them, and joins the outputs."""

from collections.abc import Mapping, Sequence

import numpy as np

from dtx.emit import HOST, DeviceNode, Emitter, Ref
from dtx.ir import DType, Function, ShapeAttr, Value, dims
from dtx.ir.dims import Anchor, Symbol
from dtx.lowering.device_graphs.context import node_name
from dtx.lowering.transport.blocks import Blocks, blocks_at
from dtx.lowering.transport.fetching import Fetcher
from dtx.sharding import Sharding, block_indices
from dtx.spmd import Sharded, with_sharding
from dtx.text import shape_text


def placeholder(host: Emitter, value: Value) -> Ref:
    """The tensor into which a caller feeds an input."""
    attrs = {"dtype": value.dtype, "shape": ShapeAttr(value.declared)}
    name = node_name(f"{host.name}/{value.name}")
    return Ref(host.node("Placeholder", [], attrs, [value.dtype], name))


def asset_path(host: Emitter, filename: str) -> Ref:
    """The tensor into which a loader feeds an asset's path.

    It is a Const, since `tf.saved_model.load` refuses a Placeholder for an asset.
    """
    attrs = {"dtype": DType.string, "value": np.array(filename.encode(), object)}
    return Ref(host.node("Const", [], attrs, [DType.string], f"{host.name}/asset"))


def check_ranks(host: Emitter, fed: Mapping[Value, Ref]) -> list[DeviceNode]:
    """Adds assertions that fail the call unless each input has the rank that it is declared with.

    They must run before any size is read.
    """
    checks = []
    for value, ref in fed.items():
        if value.shape is None:
            continue
        actual = host.op("Shape", ref, out_type=DType.int64)
        holds = host.op("Equal", host.op("Size", actual, out_type=DType.int32), value.rank)
        stated = shape_text(value.static_shape if value.declared is None else value.declared)
        message = f"input {value.name} must have the shape {stated}; it has"
        checks.append(host.assertion(holds, message, shown=[actual]))
    return checks


def read_sizes(
    host: Emitter, function: Function, fed: Mapping[Value, Ref], rank_checks: Sequence[DeviceNode]
) -> dict[Symbol, Ref]:
    """Reads each dynamic size of a signature from the input that its symbol is named after."""
    in_shapes = [symbol for value in fed for symbol in dims.symbols(value.dims)]
    in_requirements = [
        symbol for requirement in function.requirements for symbol in requirement.symbols()
    ]
    symbols = dict.fromkeys([*in_shapes, *in_requirements])
    anchors = {symbol.anchor for symbol in symbols}

    shapes: dict[Anchor, Ref] = {}
    for value, ref in fed.items():
        if value in anchors:
            ranked = after_checks(host, ref, value.rank, rank_checks)
            shapes[value] = host.op("Shape", ranked, out_type=DType.int64)
    return {
        symbol: host.op("GatherV2", shapes[symbol.anchor], symbol.index, 0) for symbol in symbols
    }


def check_sizes(
    host: Emitter, function: Function, fed: Mapping[Value, Ref], rank_checks: Sequence[DeviceNode]
) -> list[DeviceNode]:
    """Adds assertions that fail the call unless the inputs have the sizes that the plan needs."""
    requirement_checks = host.require(function.requirements)
    shape_checks = []
    for value, ref in fed.items():
        if value.shape is not None:
            check = _check_shape(host, value, ref)
            check.controls += [*rank_checks, *requirement_checks]
            shape_checks.append(check)
    return [*requirement_checks, *shape_checks]


def _check_shape(host: Emitter, value: Value, ref: Ref) -> DeviceNode:
    actual = host.op("Shape", ref, out_type=DType.int64)
    expected = host.ints(value.dims, DType.int64)
    sizes_match = host.op("Equal", actual, expected, incompatible_shape_error=False)
    holds = host.op("All", host.op("Reshape", sizes_match, [-1]), 0)
    message = (
        f"input {value.name} must have the shape {list(value.dims)} "
        "that this model was expanded for; it has"
    )
    return host.assertion(holds, message, shown=[actual])


def after_checks(host: Emitter, ref: Ref, rank: int | None, checks: Sequence[DeviceNode]) -> Ref:
    """A copy of a tensor that waits for checks of the inputs.

    It states the tensor's rank, which Grappler might else infer wrongly from the users.
    """
    shape = None if rank is None else (None,) * rank
    checked = host.op("EnsureShape", ref, shape=ShapeAttr(shape))
    checked.node.controls += checks
    return checked


def split_input(host: Emitter, value: Sharded, ref: Ref, checks: Sequence[DeviceNode]) -> Blocks:
    """Sends each device its block of an input, once the checks have passed."""
    mesh = host.mesh
    rank = None if value.shape is None else value.rank
    checked = after_checks(host, ref, rank, checks)
    needs = {
        dim: block_indices(splits, value.dims[dim], mesh)
        for dim, splits in enumerate(value.sharding.dims)
        if splits
    }
    replicated = with_sharding(value, Sharding.replicated(value.rank))
    fetcher = Fetcher(host, replicated, [checked] * mesh.devices, needs, crossed_axes=())

    def block_of(device: int) -> Ref:
        on_host = fetcher.fetch(receiver=HOST, needed_by=device, partner=device)
        return host.on(device).received(on_host)

    return blocks_at(value.place, mesh, block_of)


def join_output(host: Emitter, value: Sharded, blocks: Blocks) -> Ref:
    """Concatenates the blocks of an output on the host."""
    needs = {
        dim: block_indices((), value.dims[dim], host.mesh)
        for dim, splits in enumerate(value.sharding.dims)
        if splits
    }
    fetcher = Fetcher(host, value, blocks, needs, crossed_axes=value.sharding.axes)
    return fetcher.fetch(receiver=HOST, needed_by=0, partner=0)
