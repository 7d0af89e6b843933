"""Lists the meshes that a search compares, and the axes along which it tries pipeline stages."""

import itertools
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

from dtx.errors import InputError, SpecError
from dtx.sharding import Mesh
from dtx.spec import Spec, Stages
from dtx.spec.staging import STAGE_AXIS

Bandwidths = Mapping[str, float]  # along the axes for which the user has given one

_NEW_AXIS_NAMES = ("x", "y", "z")
_LEAST_AXES = 2  # New axes are added until a mesh has this many to choose sizes for.


def arrangements(spec: Spec, devices: int | None, bandwidths: Bandwidths) -> list[Spec]:
    """Variants of the spec to compare: one for each mesh, then one for each choice of stages.

    If `devices` is None, the spec's own mesh is the only one. A spec that has stages or places of
    its own gets no other stages.
    """
    if spec.placing_axes:
        if devices is None:
            return [spec]
        return [
            replace(spec, mesh=mesh) for mesh in _meshes_around_places(spec, devices, bandwidths)
        ]

    if devices is None:
        meshes = [spec.mesh] if spec.mesh else []
    else:
        meshes = meshes_of(devices, spec, bandwidths)
    if spec.mesh or bandwidths or devices is None:
        # The user has named the axes, and a new one would assume links that they do not have.
        staged = _stages_on_existing_axes(meshes, spec, bandwidths)
    else:
        with_stages = _meshes_with_stage_axis(STAGE_AXIS, spec, devices, bandwidths)
        staged = [(mesh, STAGE_AXIS) for mesh in with_stages]
    return [
        *(replace(spec, mesh=mesh) for mesh in meshes),
        *(replace(spec, mesh=mesh, stages=Stages(axis)) for mesh, axis in staged),
    ]


def _stages_on_existing_axes(
    meshes: Sequence[Mesh], spec: Spec, bandwidths: Bandwidths
) -> list[tuple[Mesh, str]]:
    """Each mesh with each axis that could hold stages.

    Of a mesh's axes that have the same size and bandwidth, only the first is tried.
    """
    usable = [
        (mesh, axis)
        for mesh in meshes
        for axis, size in mesh.items()
        if size > 1 and axis not in spec.pinned_axes
    ]
    distinct = {
        (mesh, mesh[axis], bandwidths.get(axis, 0)): (mesh, axis) for mesh, axis in reversed(usable)
    }
    return list(reversed(distinct.values()))


def _meshes_around_places(spec: Spec, devices: int, bandwidths: Bandwidths) -> list[Mesh]:
    """The meshes in which the axes of the spec's stages and places keep their sizes.

    A spec that only asks for micro-batches leaves the number of stages open.
    """
    kept = {axis: spec.mesh.get(axis, 1) if spec.mesh else 1 for axis in spec.placing_axes}
    for placement in spec.place:
        for axis, index in placement.indices:
            if index >= kept[axis]:
                cause = f"state the size of the axis {axis} under `mesh`"
                raise SpecError([spec.fault(placement.line, cause)])
    ways = math.prod(kept.values())
    if devices % ways:
        raise InputError(f"--devices is {devices}, but {Mesh(kept)} needs a multiple of {ways}")
    meshes = _meshes_with_axes(kept, spec, devices // ways, bandwidths)
    if spec.stages and ways == 1 and not spec.place:
        meshes += _meshes_with_stage_axis(spec.stages.axis, spec, devices, bandwidths)
    return meshes


def _meshes_with_stage_axis(
    axis: str, spec: Spec, devices: int, bandwidths: Bandwidths
) -> Iterator[Mesh]:
    """The meshes with two or more stages along an axis, from the most stages down."""
    pinned = spec.pinned_axes
    if axis in pinned:
        return
    for stages in _divisors(devices)[:-1]:
        try:
            meshes = _meshes_with_axes({axis: stages}, spec, devices // stages, bandwidths)
        except InputError:
            continue  # Too few devices are left for the pins.
        for mesh in meshes:
            if all(mesh[pinned_axis] > 1 for pinned_axis in pinned):
                yield mesh


def _meshes_with_axes(
    kept: dict[str, int], spec: Spec, devices: int, bandwidths: Bandwidths
) -> list[Mesh]:
    """The meshes that start with the `kept` axes, and have `devices` devices on the others."""
    other_axes = {axis: size for axis, size in (spec.mesh or {}).items() if axis not in kept}
    inner_bandwidths = {axis: rate for axis, rate in bandwidths.items() if axis not in kept}
    inner_spec = replace(spec, mesh=Mesh(other_axes) if other_axes else None)
    meshes = []
    for inner in meshes_of(devices, inner_spec, inner_bandwidths, taken=kept):
        sizes = {axis: size for axis, size in inner.items() if size > 1 or axis in spec.pinned_axes}
        meshes.append(Mesh(kept | sizes))
    return meshes


def meshes_of(
    devices: int, spec: Spec, bandwidths: Bandwidths, taken: Container[str] = ()
) -> list[Mesh]:
    """Every mesh of this many devices over the axes that the user names, or over new ones.

    Axes of size 1 are dropped unless a pin uses them. Meshes with fewer axes come first.
    """
    if devices < 1:
        raise InputError(f"--devices is {devices}; give 1 or more")
    Mesh({"x": devices})  # This raises an InputError if there are too many devices.
    pinned = [axis for axis in spec.pinned_axes if axis not in taken]
    axes = list(spec.mesh or dict.fromkeys([*pinned, *bandwidths]))
    for name in _NEW_AXIS_NAMES:
        if len(axes) < _LEAST_AXES and name not in axes and name not in taken:
            axes.append(name)

    meshes: dict[object, Mesh] = {}
    for sizes in _factorizations(devices, axes):
        if devices > 1 and not all(sizes[axis] > 1 for axis in pinned):
            continue
        # Swapping two axes that have no pins and the same bandwidth gives an equivalent mesh.
        key = sorted(
            (axis if axis in pinned else "", bandwidths.get(axis, 0), size)
            for axis, size in sizes.items()
        )
        needed = {axis: size for axis, size in sizes.items() if size > 1 or axis in pinned}
        meshes.setdefault(tuple(key), Mesh(needed or {axes[0]: 1}))
    if not meshes:
        raise InputError(
            f"{devices} devices cannot be shared among the axes that the spec uses. "
            "Give --mesh instead."
        )
    return sorted(meshes.values(), key=len)


def _factorizations(devices: int, axes: Sequence[str]) -> Iterator[dict[str, int]]:
    """Every way to give the axes sizes whose product is `devices`, largest first axis first."""
    for leading in itertools.product(_divisors(devices), repeat=len(axes) - 1):
        last, remainder = divmod(devices, math.prod(leading))
        if remainder == 0:
            yield dict(zip(axes, (*leading, last), strict=True))


def _divisors(number: int) -> list[int]:
    """From `number` down to 1."""
    return [divisor for divisor in range(number, 0, -1) if number % divisor == 0]
