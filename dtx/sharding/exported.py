"""Sharding annotations in a JAX export, and their translation to layouts on the user's mesh."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from dtx.sharding.layout import DimLayout, Layout
from dtx.sharding.mesh import Axes, Mesh

EXPORTED_SHARDING = "stated"  # the attribute under which an Identity node holds an annotation
Role: TypeAlias = Literal["argument", "result", "tensor"]


@dataclass(frozen=True)
class ExportedSharding:
    """A sharding that the model declares, for the mesh that it was exported with."""

    role: Role  # what the annotated tensor is in its StableHLO module
    # `blocks[device][dim]` is the block of that dimension which a device of the export holds.
    blocks: tuple[tuple[int, ...], ...]
    # The export's axes and their sizes. XLA's older annotations name no axes, and leave it empty.
    mesh: tuple[tuple[str, int], ...] = ()
    axes: tuple[Axes, ...] = ()  # for each dimension, the export's axes that split it

    @classmethod
    def by_names(
        cls, role: Role, mesh: Mapping[str, int], axes: Sequence[Sequence[str]]
    ) -> ExportedSharding:
        """From an annotation that names the axes of each dimension, as Shardy's do."""
        devices = math.prod(mesh.values())
        grid = np.indices([*mesh.values()]).reshape(len(mesh), devices)
        coordinates = dict(zip(mesh, grid, strict=True))
        blocks = np.zeros((devices, len(axes)), int)
        for dim, names in enumerate(axes):
            for name in names:
                blocks[:, dim] = blocks[:, dim] * mesh[name] + coordinates[name]
        return cls(
            role,
            blocks=tuple(map(tuple, blocks.tolist())),
            mesh=tuple(mesh.items()),
            axes=tuple(map(tuple, axes)),
        )

    @property
    def mesh_description(self) -> str:
        """The export's mesh in words, for messages."""
        named = ",".join(f"{axis}={size}" for axis, size in self.mesh)
        return f"the mesh {named}" if named else f"{len(self.blocks)} devices"

    def layout(self, mesh: Mesh, reserved: Collection[str]) -> Layout | None:
        """The matching layout on the axes of `mesh` that are not reserved, or None if none matches.

        If the two meshes share an axis name, axes are matched by name. Otherwise devices are
        matched by number, which needs equally many of them.
        """
        free = {axis: size for axis, size in mesh.items() if axis not in reserved}
        if any(axis in free for axis, _ in self.mesh):
            shared = (tuple(axis for axis in names if axis in free) for names in self.axes)
            return Layout(tuple(map(DimLayout, shared)))
        if free and len(self.blocks) == mesh.ways(free):
            return _layout_by_device_numbers(self.blocks, Mesh(free))
        return None


@functools.lru_cache(maxsize=64)
def _layout_by_device_numbers(blocks: tuple[tuple[int, ...], ...], mesh: Mesh) -> Layout | None:
    """The layout under which each device of the mesh holds these blocks, if there is one."""
    dims = []
    for block_of in zip(*blocks, strict=True):
        # One step along an axis advances the block by that axis's stride. Major axes have the
        # larger strides, and an axis that does not split this dimension has the stride 0.
        strides = {axis: block_of[mesh.peer(0, (axis,), 1)] for axis in mesh if mesh[axis] > 1}
        splitting = [axis for axis, stride in strides.items() if stride]
        axes = tuple(sorted(splitting, key=lambda axis: -strides[axis]))
        if any(block != mesh.index(device, axes) for device, block in enumerate(block_of)):
            return None
        dims.append(DimLayout(axes))
    return Layout(tuple(dims))
