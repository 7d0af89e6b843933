"""Small collectives of one kind, packed into one."""

from collections.abc import Sequence

from dtx.emit import Emitter, Ref
from dtx.ir import Dim, dims
from dtx.lowering import transport
from dtx.lowering.fetching import Blocks
from dtx.spmd import AllGather, Collective, ReduceScatter, Relayout


def lower_batch(steps: Sequence[Collective], inputs: Sequence[Blocks], emitter: Emitter) -> list[Blocks]:
    """They travel as a matrix, with a run of columns for each tensor, and a row for each block that it has or gets."""
    mesh, first, results = emitter.mesh, steps[0], []
    places = [step.even_split(mesh) if isinstance(step, Relayout) else None for step in steps]
    axes = places[0][1] if places[0] else first.axes
    rows = [mesh.ways(axes) if isinstance(first, kind) else 1 for kind in (ReduceScatter, AllGather)]

    def extents(step: Collective, device: int, place: tuple[int, object] | None) -> list[Dim]:
        """The elements of a block before the dimension that is split, and from there on."""
        shape = (step.outputs if isinstance(step, ReduceScatter) else step.inputs)[0].local_shape(mesh, device)
        dim = place[0] if place else 0
        return [dims.product(shape[:dim]), dims.product(shape[dim:])]

    devices = [emitter.on(device) for device in range(mesh.devices)]
    sizes = [[extents(step, each.device, place) for step, place in zip(steps, places, strict=True)] for each in devices]
    packed = []
    for each, own in zip(devices, sizes, strict=True):
        parts = [
            each.op("Reshape", _swapped(each, blocks[each.device], outer, rows[0], inner), [rows[0], outer * inner])
            for blocks, (outer, inner) in zip(inputs, own, strict=True)
        ]
        packed.append(each.concat(parts, 1))

    moved = dict(
        enumerate(packed if isinstance(first, Relayout) else transport.sum_at_leaders(first, [packed], emitter)[0])
    )
    for group in mesh.groups(axes) if isinstance(first, Relayout) else ():
        if isinstance(first, AllGather):
            moved |= transport.gather_new(emitter, group, packed)
        else:
            moved |= transport.scatter_sums(first, emitter, group, packed, [1] * len(group), 0)

    for each, own in zip(devices, sizes, strict=True):
        parts = each.split(moved[each.device], [outer * inner for outer, inner in own], 1)
        results.append(
            [
                each.op(
                    "Reshape", _swapped(each, part, rows[1], *extent), step.outputs[0].local_shape(mesh, each.device)
                )
                for step, part, extent in zip(steps, parts, own, strict=True)
            ]
        )
    return [list(blocks) for blocks in zip(*results, strict=True)]


def _swapped(emitter: Emitter, ref: Ref, first: Dim, second: Dim, rest: Dim) -> Ref:
    """The elements, taken to have these three dimensions, in the order that swapping the first two gives."""
    if 1 in (first, second):
        return ref
    return emitter.op("Transpose", emitter.op("Reshape", ref, [first, second, rest]), [1, 0, 2])
