"""Parses a spec's pipeline `stages` and `place` entries, and the flags that override `stages`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from dtx import bounds
from dtx.errors import InputError, nearest
from dtx.sharding import Mesh
from dtx.spec.model import Stages

STAGE_AXIS = "stage"
_STAGES_KEYS = ("axis", "micro_batches")


class StageFlags(NamedTuple):
    """The values of --stages and --micro-batches."""

    stages: int | None = None
    micro_batches: int | None = None

    def override(
        self, mesh: Mesh | None, stages: Stages | None, *, mesh_is_flag: bool = False
    ) -> tuple[Mesh | None, Stages | None]:
        """Return a spec's mesh and stages with these flags applied.

        A mesh without the stage axis gets it as its first axis. --stages overrides the size of that
        axis in a spec, but must agree with a mesh that comes from --mesh.
        """
        if self.stages is None and self.micro_batches is None:
            return mesh, stages
        if stages is None:
            stages = Stages(STAGE_AXIS)
        axis = stages.axis
        sizes = dict(mesh or {})
        if self.stages is None:
            count = sizes.get(axis, 1)
        else:
            count = _parse_positive("--stages", self.stages)

        if axis not in sizes:
            sizes = {axis: count, **sizes}
        elif mesh_is_flag and sizes[axis] != count:
            raise InputError(
                f"--stages {count} and --mesh {axis}={sizes[axis]} disagree on the number of "
                "stages. Give one of them, or another name to the axis in --mesh."
            )
        else:
            sizes[axis] = count

        if self.micro_batches is not None:
            micro_batches = _parse_micro_batches("--micro-batches", self.micro_batches)
            stages = replace(stages, given_micro_batches=micro_batches)
        return Mesh(sizes), stages


def parse_stages(value: Any, line: int) -> Stages:
    """Parse the `stages` section, as in {axis: stage, micro_batches: 8}."""
    if not isinstance(value, dict):
        raise InputError("name a mesh axis, as in {axis: stage, micro_batches: 8}")
    for key in value:
        if key not in _STAGES_KEYS:
            advice = nearest(key, _STAGES_KEYS, 1) or " Choose from: axis, micro_batches."
            raise InputError(f"unknown key {key!r}.{advice}")
    axis = value.get("axis", STAGE_AXIS)
    if not isinstance(axis, str):
        raise InputError(f"{axis!r} is not an axis: name one of the mesh, as in {{axis: stage}}")
    micro_batches = value.get("micro_batches")
    if micro_batches is not None:
        micro_batches = _parse_micro_batches("micro_batches", micro_batches)
    return Stages(axis, micro_batches, line)


def check_stages(stages: Stages, mesh: Mesh) -> None:
    """Raise InputError unless the stages suit the mesh."""
    _check_axis(stages.axis, mesh)
    # Micro-batches act as one more axis, and the constructor checks the enlarged mesh's limits.
    Mesh(mesh, stages.micro_batches)


def parse_indices(value: Any, mesh: Mesh | None) -> tuple[tuple[str, int], ...]:
    """Parse the value of a `place` entry, as in {stage: 0}, into sorted (axis, index) pairs."""
    if not isinstance(value, Mapping) or not value:
        raise InputError("write a mesh axis and an index along it, as in {stage: 0}")
    for axis, index in value.items():
        if not _is_integer(index) or index < 0:
            raise InputError(
                f"{index!r} is not an index along {axis}: write a whole number, from 0"
            )
        if mesh is None:
            continue
        _check_axis(axis, mesh)
        if index >= mesh[axis]:
            raise InputError(
                f"the axis {axis} has the indices 0 to {mesh[axis] - 1}, and not {index}"
            )
    return tuple(sorted(value.items()))


def _check_axis(axis: str, mesh: Mesh) -> None:
    if axis not in mesh:
        raise InputError(f"unknown axis {axis!r}: the mesh is {mesh}.{nearest(axis, mesh)}")


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _parse_positive(name: str, value: Any) -> int:
    if not _is_integer(value) or value < 1:
        raise InputError(f"{name} is {value!r}; give a whole number, 1 or more")
    return int(value)


def _parse_micro_batches(name: str, value: Any) -> int:
    count = _parse_positive(name, value)
    if count > bounds.MAX_MICRO_BATCHES:
        raise InputError(f"{name} is {count:,}; the limit is {bounds.MAX_MICRO_BATCHES}")
    return count
