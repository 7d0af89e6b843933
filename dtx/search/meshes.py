"""The meshes to compare, and the axes along which to try stages."""

import contextlib
import itertools
import math
from collections.abc import Container, Iterator
from dataclasses import replace

from dtx.errors import InputError, SpecError
from dtx.planning.cost.timing import Rates
from dtx.sharding import Mesh
from dtx.spec import Spec, Stages
from dtx.spec.staging import STAGE_AXIS

_NEW_AXES = ("x", "y", "z")


def arrangements(spec: Spec, devices: int | None, rates: Rates) -> list[Spec]:
    """The spec with each mesh, and after those with each choice of stages, unless it places anything itself."""
    if spec.placing_axes:
        return [spec] if devices is None else _around_places(spec, devices, rates)
    meshes = [*filter(None, [spec.mesh])] if devices is None else meshes_of(devices, spec, rates)
    if (
        spec.mesh or rates.axis_bandwidths or devices is None
    ):  # A new axis would have links that the user has not.
        pairs = (
            (mesh, axis)
            for mesh in meshes
            for axis in mesh
            if mesh[axis] > 1 and axis not in spec.pinned_axes
        )
        staged = {
            (mesh, mesh[axis], rates.along(axis)): (mesh, axis) for mesh, axis in reversed([*pairs])
        }
        choices = list(staged.values())[::-1]
    else:
        choices = [(mesh, STAGE_AXIS) for mesh in _with_stages(STAGE_AXIS, spec, devices, rates)]
    plain = [replace(spec, mesh=mesh) for mesh in meshes]
    return plain + [replace(spec, mesh=mesh, stages=Stages(axis)) for mesh, axis in choices]


def _around_places(spec: Spec, devices: int, rates: Rates) -> list[Spec]:
    """The axes that place keep their sizes. Micro-batches alone leave the number of stages open."""
    kept = {axis: spec.mesh.get(axis, 1) if spec.mesh else 1 for axis in spec.placing_axes}
    for home in spec.place:
        if missing := [axis for axis, index in home.at if index >= kept[axis]]:
            raise SpecError(
                [f"{spec.where(home.line)}: state the size of the axis {missing[0]} under `mesh`"]
            )
    if devices % (parts := math.prod(kept.values())):
        raise InputError(f"--devices is {devices}, but {Mesh(kept)} needs a multiple of {parts}")
    meshes = list(_beside(kept, spec, devices // parts, rates))
    if spec.stages and parts == 1 and not spec.place:
        meshes += _with_stages(spec.stages.axis, spec, devices, rates)
    return [replace(spec, mesh=mesh) for mesh in meshes]


def _with_stages(axis: str, spec: Spec, devices: int, rates: Rates) -> Iterator[Mesh]:
    pinned = spec.pinned_axes
    for count in (
        count for count in range(devices, 1, -1) if devices % count == 0 and axis not in pinned
    ):
        with contextlib.suppress(InputError):  # Too few devices are left for the pins.
            meshes = _beside({axis: count}, spec, devices // count, rates)
            yield from (mesh for mesh in meshes if all(mesh[each] > 1 for each in pinned))


def _beside(kept: dict[str, int], spec: Spec, devices: int, rates: Rates) -> Iterator[Mesh]:
    others = {axis: size for axis, size in (spec.mesh or {}).items() if axis not in kept}
    links = {axis: rate for axis, rate in rates.axis_bandwidths.items() if axis not in kept}
    named = replace(spec, mesh=Mesh(others) if others else None)
    for mesh in meshes_of(devices, named, replace(rates, axis_bandwidths=links), kept):
        yield Mesh(
            kept
            | {axis: size for axis, size in mesh.items() if size > 1 or axis in spec.pinned_axes}
        )


def meshes_of(devices: int, spec: Spec, rates: Rates, taken: Container[str] = ()) -> list[Mesh]:
    """Every shape over the axes that the user names, or over two new ones. Those with fewer real axes come first."""
    if devices < 1:
        raise InputError(f"--devices is {devices}; give 1 or more")
    Mesh({"x": devices})  # It refuses too many devices.
    pinned = [axis for axis in spec.pinned_axes if axis not in taken]
    named = list(spec.mesh or dict.fromkeys([*pinned, *rates.axis_bandwidths]))
    axes = [
        *named,
        *[axis for axis in _NEW_AXES if axis not in named and axis not in taken][
            : max(2 - len(named), 0)
        ],
    ]
    divisors = [size for size in range(devices, 0, -1) if devices % size == 0]
    shapes: dict[object, Mesh] = {}
    for sizes in itertools.product(divisors, repeat=len(axes) - 1):
        if devices % math.prod(sizes) == 0:
            mesh = dict(zip(axes, (*sizes, devices // math.prod(sizes)), strict=True))
            if all(mesh[axis] > 1 for axis in pinned) or devices == 1:
                # Axes that nothing tells apart may be swapped.
                key = sorted(
                    (axis if axis in pinned else "", rates.along(axis), size)
                    for axis, size in mesh.items()
                )
                kept = {
                    axis: size for axis, size in mesh.items() if size > 1 or axis in pinned
                } or {axes[0]: 1}
                shapes.setdefault(tuple(key), Mesh(kept))
    if not shapes:
        raise InputError(
            f"{devices} devices cannot be shared among the axes that the spec uses. Give --mesh instead."
        )
    return sorted(shapes.values(), key=len)
