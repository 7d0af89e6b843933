"""Reading the shardings that a module states, in Shardy's form or in XLA's older one."""

from typing import Any

import numpy as np
from jaxlib.mlir.dialects import sdy
from jaxlib.xla_client import HloSharding

from dtx.load.stablehlo.reading import Module, Op, attribute
from dtx.sharding.exported import ExportedSharding, Role

CONSTRAINTS = ("sdy.sharding_constraint", "sdy.reshard", "@Sharding")


def of_border(module: Module, attrs: Any, rank: int, role: Role) -> ExportedSharding | None:
    """From the attributes of one of the module's arguments or results."""
    if "sdy.sharding" in attrs:
        return _of_shardy(module, attrs["sdy.sharding"], role)
    return (
        _of_xla(module, attrs["mhlo.sharding"].value, rank, role)
        if "mhlo.sharding" in attrs
        else None
    )


def of_constraint(module: Module, op: Op) -> ExportedSharding | None:
    if op.kind != "@Sharding":
        return _of_shardy(module, op.attr("sharding"), "tensor")
    is_open = (
        config := op.attr("backend_config")
    ) is not None and "unspecified_dims" in config.value
    return (
        None if is_open else of_border(module, op.source.attributes, op.results[0].rank, "tensor")
    )


def _devices(module: Module) -> int:
    count = attribute(module.source.operation, "mhlo.num_partitions")
    return 1 if count is None else int(count.value)


def _of_shardy(module: Module, attr: Any, role: Role) -> ExportedSharding | None:
    sharding = sdy.TensorShardingAttr(attr)
    named = getattr(sharding.mesh_or_ref, "value", None)
    mesh = sdy.MeshAttr(module.symbols[named].attributes["mesh"] if named else sharding.mesh_or_ref)
    sizes = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, mesh.axes)}
    dims = [sdy.DimensionShardingAttr(each) for each in sharding.dimension_shardings]
    axes = [[sdy.AxisRefAttr(each) for each in dim.axes] for dim in dims]
    if not all(dim.is_closed for dim in dims) or any(
        axis.sub_axis_info for each in axes for axis in each
    ):
        return None
    stated = ExportedSharding.by_names(role, sizes, [[axis.name for axis in each] for each in axes])
    return stated if len(stated.blocks) > 1 else None


def _of_xla(module: Module, text: str, rank: int, role: Role) -> ExportedSharding | None:
    sharding, devices = HloSharding.from_string(text), _devices(module)
    if devices == 1 or not (sharding.is_replicated() or sharding.is_tiled()):
        return None
    if sharding.is_replicated():
        return ExportedSharding(role, ((0,) * rank,) * devices)
    places = np.unravel_index(
        np.argsort(sharding.tile_assignment_devices()), sharding.tile_assignment_dimensions()
    )
    return ExportedSharding(role, tuple(map(tuple, np.transpose(places[:rank]).tolist())))
