"""The meshes to compare when only the number of devices is given."""

import itertools
import math

from dtx.errors import InputError
from dtx.planning.timing import Rates
from dtx.sharding import Mesh
from dtx.spec import Spec

_NEW_AXES = ("x", "y")


def meshes_of(devices: int, spec: Spec, rates: Rates) -> list[Mesh]:
    """Every shape over the axes that the user names, or over two new ones. Those with fewer real axes come first."""
    if devices < 1:
        raise InputError(f"--devices is {devices}; give 1 or more")
    Mesh({"x": devices})  # It refuses too many devices.
    pins = (*spec.inputs, *spec.variables, *spec.tensors, *spec.outputs)
    pinned = [axis for pin in pins for axis in pin.layout.axes]
    named = list(spec.mesh or dict.fromkeys([*pinned, *rates.axis_bandwidths]))
    axes = [*named, *[axis for axis in _NEW_AXES if axis not in named][: max(2 - len(named), 0)]]
    divisors = [size for size in range(devices, 0, -1) if devices % size == 0]
    shapes: dict[object, Mesh] = {}
    for sizes in itertools.product(divisors, repeat=len(axes) - 1):
        if devices % math.prod(sizes) == 0:
            mesh = dict(zip(axes, (*sizes, devices // math.prod(sizes)), strict=True))
            if all(mesh[axis] > 1 for axis in pinned) or devices == 1:
                # Axes that nothing tells apart may be swapped.
                key = sorted((axis if axis in pinned else "", rates.along(axis), size) for axis, size in mesh.items())
                kept = {axis: size for axis, size in mesh.items() if size > 1 or axis in pinned} or {axes[0]: 1}
                shapes.setdefault(tuple(key), Mesh(kept))
    if not shapes:
        raise InputError(f"{devices} devices cannot be shared among the axes that the spec uses. Give --mesh instead.")
    return sorted(shapes.values(), key=len)
