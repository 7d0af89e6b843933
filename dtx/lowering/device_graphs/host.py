"""The host's part of a signature: checking the inputs, cutting them into blocks, and joining the outputs."""

from collections.abc import Mapping, Sequence

import numpy as np

from dtx.emit import HOST, DeviceNode, Emitter, Ref
from dtx.ir import DType, Function, ShapeAttr, Value, dims
from dtx.ir.dims import Anchor, Symbol
from dtx.lowering.device_graphs.context import node_name
from dtx.lowering.transport.fetching import Blocks, Fetcher, blocks_at
from dtx.sharding import Sharding, need_of
from dtx.spmd import Sharded, held_as


def placeholder(host: Emitter, value: Value) -> Ref:
    attrs = {"dtype": value.dtype, "shape": ShapeAttr(value.declared)}
    return Ref(
        host.node("Placeholder", [], attrs, [value.dtype], node_name(f"{host.name}/{value.name}"))
    )


def asset(host: Emitter, filename: str) -> Ref:
    attrs = {"dtype": DType.string, "value": np.array(filename.encode(), object)}
    return Ref(host.node("Const", [], attrs, [DType.string], f"{host.name}/asset"))


def read_sizes(host: Emitter, function: Function, fed: Mapping[Value, Ref]) -> dict[Symbol, Ref]:
    """The dynamic sizes, each read from the input that it is named after."""
    symbols = dict.fromkeys(symbol for value in fed for symbol in dims.symbols(value.dims))
    symbols |= dict.fromkeys(symbol for each in function.requirements for symbol in each.symbols())
    anchors = {symbol.anchor for symbol in symbols}
    shapes: dict[Anchor, Ref] = {
        value: _ranked_shape(host, value, ref) for value, ref in fed.items() if value in anchors
    }
    return {
        symbol: host.op("GatherV2", shapes[symbol.anchor], symbol.index, 0) for symbol in symbols
    }


def _ranked_shape(host: Emitter, value: Value, ref: Ref) -> Ref:
    ranked = host.op("EnsureShape", ref, shape=ShapeAttr((None,) * value.rank))
    return host.op("Shape", ranked, out_type=DType.int64)


def check_inputs(host: Emitter, function: Function, fed: Mapping[Value, Ref]) -> list[DeviceNode]:
    """Fail the call unless the inputs have the sizes that the plan relies on."""
    checks = host.require(function.requirements)
    after = list(checks)
    for value, ref in fed.items():
        if value.shape is not None:
            actual, expected = (
                host.op("Shape", ref, out_type=DType.int64),
                host.ints(value.shape, DType.int64),
            )
            same = host.op("Equal", actual, expected, incompatible_shape_error=False)
            ranks = host.op("Equal", host.op("Size", actual, out_type=DType.int32), value.rank)
            holds = host.op("LogicalAnd", host.op("All", host.op("Reshape", same, [-1]), 0), ranks)
            message = f"input {value.name} must have the shape {list(value.shape)} that this model was expanded for; it has"
            checks.append(host.assertion(holds, message, [actual]))
            checks[-1].controls += after
    return checks


def once_checked(host: Emitter, ref: Ref, rank: int | None, checks: Sequence[DeviceNode]) -> Ref:
    """Grappler knows not even the rank of what is fed, and may take a wrong one from the ops that use it."""
    checked = host.op("EnsureShape", ref, shape=ShapeAttr(None if rank is None else (None,) * rank))
    checked.node.controls += checks
    return checked


def cut(host: Emitter, value: Sharded, ref: Ref, checks: Sequence[DeviceNode]) -> Blocks:
    """Give each device its own block of an input, once the checks have passed."""
    mesh, checked = (
        host.mesh,
        once_checked(host, ref, None if value.shape is None else value.rank, checks),
    )
    needs = {
        dim: need_of(cuts, value.dims[dim], mesh)
        for dim, cuts in enumerate(value.sharding.dims)
        if cuts
    }
    fetcher = Fetcher(
        host, held_as(value, Sharding.replicated(value.rank)), [checked] * mesh.devices, needs, ()
    )
    return blocks_at(
        value.at, mesh, lambda device: host.on(device).received(fetcher.fetch(HOST, device, device))
    )


def join(host: Emitter, value: Sharded, blocks: Blocks) -> Ref:
    needs = {
        dim: need_of((), value.dims[dim], host.mesh)
        for dim, cuts in enumerate(value.sharding.dims)
        if cuts
    }
    return Fetcher(host, value, blocks, needs, value.sharding.axes).fetch(HOST, 0, 0)
