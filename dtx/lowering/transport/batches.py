"""Small collectives of one kind, packed into one."""

from collections.abc import Sequence

from dtx.emit import Emitter, Ref
from dtx.ir import Dim, dims
from dtx.lowering.transport import collectives
from dtx.lowering.transport.fetching import Blocks, blocks_at, by_tensor
from dtx.spmd import AllGather, Collective, ReduceScatter, Relayout


def lower_batch(
    steps: Sequence[Collective], inputs: Sequence[Blocks], emitter: Emitter
) -> list[Blocks]:
    """They travel as a matrix, with a run of columns for each tensor, and a row for each block that it has or gets."""
    mesh, first = emitter.mesh, steps[0]
    places = [step.even_split(mesh) if isinstance(step, Relayout) else None for step in steps]
    axes = places[0][1] if places[0] else first.axes
    rows = [
        mesh.ways(axes) if isinstance(first, kind) else 1 for kind in (ReduceScatter, AllGather)
    ]

    def extents(step: Collective, device: int, place: tuple[int, object] | None) -> list[Dim]:
        """The elements of a block before the dimension that is split, and from there on."""
        shape = (step.outputs if isinstance(step, ReduceScatter) else step.inputs)[0].local_shape(
            mesh, device
        )
        dim = place[0] if place else 0
        return [dims.product(shape[:dim]), dims.product(shape[dim:])]

    members = first.at.members(mesh)
    sizes = {
        each: [extents(step, each, place) for step, place in zip(steps, places, strict=True)]
        for each in members
    }

    def pack(device: int) -> Ref:
        each = emitter.on(device)
        parts = [
            each.op(
                "Reshape",
                _swapped(each, blocks[device], outer, rows[0], inner),
                [rows[0], outer * inner],
            )
            for blocks, (outer, inner) in zip(inputs, sizes[device], strict=True)
        ]
        return each.concat(parts, 1)

    packed = blocks_at(first.at, mesh, pack)
    moved = dict(
        enumerate(
            packed
            if isinstance(first, Relayout)
            else collectives.sum_at_leaders(first, [packed], emitter)[0]
        )
    )
    for group in mesh.groups(axes, members) if isinstance(first, Relayout) else ():
        if isinstance(first, AllGather):
            moved |= collectives.gather_new(emitter, group, packed)
        else:
            moved |= collectives.scatter_sums(first, emitter, group, packed, [1] * len(group), 0)

    def unpack(device: int) -> list[Ref]:
        each = emitter.on(device)
        parts = each.split(moved[device], [outer * inner for outer, inner in sizes[device]], 1)
        return [
            each.op(
                "Reshape",
                _swapped(each, part, rows[1], *extent),
                step.outputs[0].local_shape(mesh, device),
            )
            for step, part, extent in zip(steps, parts, sizes[device], strict=True)
        ]

    return by_tensor(first.at, mesh, {device: unpack(device) for device in members})


def _swapped(emitter: Emitter, ref: Ref, first: Dim, second: Dim, rest: Dim) -> Ref:
    """The elements, taken to have these three dimensions, in the order that swapping the first two gives."""
    if 1 in (first, second):
        return ref
    return emitter.op("Transpose", emitter.op("Reshape", ref, [first, second, rest]), [1, 0, 2])
