"""A sharding that an export states for its own mesh, and the layout that it is on another."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from dtx.sharding.layout import DimLayout, Layout
from dtx.sharding.mesh import Axes, Mesh

EXPORTED_SHARDING = "stated"  # the attribute of a copy that holds one
Role: TypeAlias = Literal["argument", "result", "tensor"]


@dataclass(frozen=True)
class ExportedSharding:
    role: Role  # in its module
    blocks: tuple[
        tuple[int, ...], ...
    ]  # for each of the export's devices, its block of each dimension
    mesh: tuple[tuple[str, int], ...] = ()  # XLA's older form names no axes
    axes: tuple[Axes, ...] = ()  # of each dimension

    @classmethod
    def by_names(
        cls, role: Role, mesh: Mapping[str, int], axes: Sequence[Sequence[str]]
    ) -> ExportedSharding:
        blocks = np.zeros((math.prod(mesh.values()), len(axes)), int)
        places = dict(
            zip(mesh, np.indices([*mesh.values()]).reshape(len(mesh), len(blocks)), strict=True)
        )
        for dim, names in enumerate(axes):
            for name in names:
                blocks[:, dim] = blocks[:, dim] * mesh[name] + places[name]
        return cls(
            role, tuple(map(tuple, blocks.tolist())), tuple(mesh.items()), tuple(map(tuple, axes))
        )

    @property
    def made_for(self) -> str:
        named = ",".join(f"{axis}={size}" for axis, size in self.mesh)
        return f"the mesh {named}" if named else f"{len(self.blocks)} devices"

    def layout(self, mesh: Mesh, reserved: Collection[str]) -> Layout | None:
        """By the axes' names if the two meshes share one, and else by the devices' numbers. None if neither fits."""
        free = {axis: size for axis, size in mesh.items() if axis not in reserved}
        if any(axis in free for axis, _ in self.mesh):
            return Layout(
                tuple(DimLayout(tuple(filter(free.__contains__, names))) for names in self.axes)
            )
        return (
            _by_numbers(self.blocks, Mesh(free))
            if free and len(self.blocks) == mesh.ways(free)
            else None
        )


@functools.lru_cache(maxsize=64)
def _by_numbers(blocks: tuple[tuple[int, ...], ...], mesh: Mesh) -> Layout | None:
    splits = []
    for column in zip(*blocks, strict=True):
        steps = {axis: column[mesh.moved(0, (axis,), 1)] for axis in mesh if mesh[axis] > 1}
        axes = tuple(sorted(filter(steps.__getitem__, steps), key=lambda axis: -steps[axis]))
        if any(block != mesh.index(device, axes) for device, block in enumerate(column)):
            return None
        splits.append(DimLayout(axes))
    return Layout(tuple(splits))
