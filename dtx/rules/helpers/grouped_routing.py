"""The emit hooks with which lookups in several tables share one exchange of ids and one of rows.

Of k tables, the id i of table t travels as i * k + t. In these hooks' kernels, the label t has the
number of rows of table t, and the label 0 is split as all their rows are.
"""

import numpy as np

from dtx.emit import Ref
from dtx.ir import DType
from dtx.rules.expansion import Local
from dtx.sharding import block_range


def stacked_ids(device: Local) -> Ref:
    return device.op("Pack", *device.inputs.values(), axis=0)


def stacked_columns(device: Local) -> Ref:
    """`stacked_ids`, for ids that are columns of one tensor. It saves a slice for each table.

    The kernel's sizes are the dimension that the columns are taken from, and then their indices.
    """
    dim, *columns = device.kernel.sizes.values()
    others = [other for other in range(device.operands[0].rank) if other != dim]
    taken = device.op("GatherV2", device.inputs[0], columns, dim)
    return device.op("Transpose", taken, [dim, *others])


def tagged_ids(device: Local) -> list[Ref]:
    """Returns the stacked ids with their tables, and the member that owns each."""
    tagged_type = device.results[0].dtype
    rows = list(device.kernel.sizes.values())
    count = len(rows)
    ids = device.cast(device.op("Reshape", device.inputs[0], [count, -1]), DType.int64)

    ways = device.mesh.ways(device.axes(0))
    stops = [[block_range(size, ways, block)[1] for block in range(ways)] for size in rows]
    owners = device.op("UpperBound", device.ints(stops, DType.int64), ids, out_type=DType.int32)
    is_valid = device.op(
        "LogicalAnd",
        device.op("GreaterEqual", ids, device.ints(0, DType.int64)),
        device.op("Less", owners, ways),
    )
    message = (
        f"{device.origin.name} ({device.origin.op}), or one of {count - 1} lookups like it: "
        "an index is not in the range of its table"
    )
    ids = device.checked(ids, is_valid, message)

    scaled = device.op("Mul", ids, device.ints(count, DType.int64))
    tagged = device.op("AddV2", scaled, device.constant(np.arange(count)[:, None], DType.int64))
    results = (device.cast(tagged, tagged_type), owners)
    return [device.op("Reshape", result, device.shape()) for result in results]


def _tables_of(device: Local, tagged: Ref) -> Ref:
    count = device.ints(len(device.kernel.sizes), tagged.dtype)
    return device.cast(device.op("FloorMod", tagged, count), DType.int32)


def ids_by_table(device: Local) -> list[Ref]:
    """Of the ids that have arrived, those of each table."""
    tagged = device.inputs[0]
    count = len(device.results)
    tables = _tables_of(device, tagged)
    ids = device.op("FloorDiv", tagged, device.ints(count, tagged.dtype))
    ids = device.cast(ids, device.results[0].dtype)
    # All ids are made relative to their blocks at once. Each lookup would do that for its own, but
    # that shift cancels the one below, and neither takes a node.
    starts = [device.range(0, size).start for size in device.kernel.sizes.values()]
    own_starts = device.op("GatherV2", device.ints(starts, ids.dtype), tables, 0)
    relative = device.op("Sub", ids, own_starts)
    by_table = device.ops("DynamicPartition", relative, tables, num_partitions=count)
    return list(map(device.shifted, by_table, starts))


def rows_as_asked(device: Local) -> Ref:
    """The rows from all tables, in the order in which their ids arrived."""
    tagged, *rows = device.inputs.values()
    positions = device.op("Range", 0, device.cast(device.length(tagged), DType.int32), 1)
    by_table = device.ops(
        "DynamicPartition", positions, _tables_of(device, tagged), num_partitions=len(rows)
    )
    order = device.op("InvertPermutation", device.concat(by_table, 0))
    return device.op("GatherV2", device.concat(rows, 0), order, 0)


def rows_by_table(device: Local) -> list[Ref]:
    count = len(device.results)
    stacked = device.inputs[0]
    attrs = {"T": stacked.dtype, "num": count, "axis": 0}
    unpack = device.node("Unpack", [stacked], attrs, [stacked.dtype] * count)
    return [Ref(unpack, slot) for slot in range(count)]


HOOKS = (stacked_ids, stacked_columns, tagged_ids, ids_by_table, rows_as_asked, rows_by_table)
