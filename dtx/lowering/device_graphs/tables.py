"""Says which lookup tables are restored from the checkpoint, and under which keys."""

from collections.abc import Iterator
from typing import NamedTuple

from dtx.ir import DType, Table
from dtx.planning.plan import Plan


class StoredTable(NamedTuple):
    """A table whose keys and values are two tensors of the expanded model's checkpoint."""

    table: Table
    names: tuple[str, str]  # of those tensors
    dtypes: tuple[DType, DType]

    def block_keys(self, plan: Plan, device: int) -> list[str]:
        """The checkpoint keys of a device's block."""
        layout = plan.layout(self.table.handle)
        return [layout.block_key(name, plan.mesh, device) for name in self.names]

    def first_holders(self, plan: Plan) -> list[int]:
        """For each block, in order, the first device that holds it."""
        held = plan.tables[self.table]
        by_block = {plan.mesh.index(device, held.axes): device for device in held.holders[::-1]}
        return [by_block[block] for block in sorted(by_block)]


def stored_tables(plan: Plan) -> Iterator[StoredTable]:
    """The tables that have contents, and those that a file would fill if they were not split."""
    for table, held in plan.tables.items():
        dtypes = (table.key_dtype, table.dtype)
        if table.contents:
            yield StoredTable(table, (table.contents.keys.name, table.contents.values.name), dtypes)
        elif table.filled_from_file and plan.mesh.ways(held.axes) > 1:
            yield StoredTable(table, (f"{table.name}-keys", f"{table.name}-values"), dtypes)
