"""The rule of a gather whose indices are affine in their position, as `tf.signal.frame`'s are.

Index [i, j] is then `offset + i * step + j`, or the like. So a range of i reads one range of the
table, and each device takes that as its block with a halo, as it would for a convolution.
"""

from collections.abc import Sequence

from dtx.emit import Ref
from dtx.ir import Node, dims
from dtx.rules.declaration import Dims, Resized, Rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.affine import affine_form
from dtx.rules.helpers.operands import labels, replaced
from dtx.rules.traits import is_weight
from dtx.sharding import IndexRun
from dtx.spmd import Sharded


def sliding_windows(node: Node, axis: int, result_labels: Dims) -> Rule | None:
    """The rule of a gather along `axis`, if it takes windows of a computed tensor.

    The windows lie along the first dimension of the indices, and that shares the axis's label.
    """
    table, indices = node.inputs[:2]
    if indices.rank < 2 or is_weight(table) or node.attrs.get("bad_indices_policy"):
        return None
    form = affine_form(indices)
    has_counts = any(symbol.count for symbol in dims.symbols([*table.dims, *indices.dims]))
    if form is None or form.steps[0] <= 0 or indices.dims[0] == 1 or has_counts:
        return None
    size, count = table.dims[axis], indices.dims[0]
    spans = [(each - 1) * step for each, step in zip(indices.dims, form.steps, strict=True)]
    rising = [step > 0 for step in form.steps]
    lowest = form.offset + dims.total(s for s, up in zip(spans, rising, strict=True) if not up)
    width = dims.total(s if up else -s for s, up in zip(spans[1:], rising[1:], strict=True))

    def rows_under(windows: IndexRun) -> IndexRun:
        """An index that is out of range stays so in these rows, and is clamped to the same row."""
        first = lowest + windows.start * form.steps[0]
        last = first + (windows.count - 1) * form.steps[0] + width
        start = dims.maximum(dims.minimum(first, size - 1), 0)
        stop = dims.minimum(dims.maximum(last + 1, start + 1), size)
        return IndexRun(start, (stop - start) * dims.minimum(windows.count, 1))

    def within_halo(device: Local) -> list[Ref]:
        start = rows_under(device.range(axis, count)).start
        return device.with_operands({1: device.shifted(device.inputs[1], -start)})

    def expand(op: Expansion) -> Sequence[Sharded]:
        wanted = [[rows_under(windows)] for windows in op.blocks(axis, count)]
        rows = op.fetch(op.operands[0], {axis: (axis, wanted)}, "Halo")
        return op.local(within_halo, {**op.operands, 0: rows}, fails_on_empty=False)

    results = replaced(result_labels, {axis: Resized(axis, count)})
    return Rule(
        [replaced(labels(table), {axis: Resized(axis)}), results[axis : axis + indices.rank]],
        [results],
        expand_if_split=[axis],
        expand=expand,
        emit_hooks=[within_halo],
        may_fail=True,
    )
