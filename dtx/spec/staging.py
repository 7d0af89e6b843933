"""Reading `stages`, the flags that stand for it, and the entries of `place`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from dtx import bounds
from dtx.errors import InputError, nearest
from dtx.sharding import Mesh
from dtx.spec.model import Stages

STAGE_AXIS = "stage"
_KEYS = ("axis", "micro_batches")


class StageFlags(NamedTuple):
    stages: int | None = None
    micro_batches: int | None = None
    mesh_is_flag: bool = False  # A flag overrides the file, but two flags must agree.

    def over(self, mesh: Mesh | None, written: Stages | None) -> tuple[Mesh | None, Stages | None]:
        """The mesh and the stages of a spec, with these laid over them."""
        if self.stages is None and self.micro_batches is None:
            return mesh, written
        stages = written or Stages(STAGE_AXIS)
        sizes = dict(mesh or {})
        count = (
            sizes.get(stages.axis, 1) if self.stages is None else _counted("--stages", self.stages)
        )
        if self.mesh_is_flag and sizes.get(stages.axis, count) != count:
            raise InputError(
                f"--stages {count} and --mesh {stages.axis}={sizes[stages.axis]} disagree on the number of stages. "
                f"Give one of them, or another name to the axis in --mesh."
            )
        sizes = (
            {**sizes, stages.axis: count} if stages.axis in sizes else {stages.axis: count, **sizes}
        )
        if self.micro_batches is not None:
            stages = replace(
                stages, stated_batches=_micro_batches("--micro-batches", self.micro_batches)
            )
        return Mesh(sizes), stages


def parse_stages(written: Any, line: int) -> Stages:
    if not isinstance(written, dict):
        raise InputError("name a mesh axis, as in {axis: stage, micro_batches: 8}")
    for key in written:
        if key not in _KEYS:
            raise InputError(
                f"unknown key {key!r}.{nearest(key, _KEYS, 1) or ' Choose from: axis, micro_batches.'}"
            )
    if not isinstance(axis := written.get("axis", STAGE_AXIS), str):
        raise InputError(f"{axis!r} is not an axis: name one of the mesh, as in {{axis: stage}}")
    batches = written.get("micro_batches")
    return Stages(axis, None if batches is None else _micro_batches("micro_batches", batches), line)


def check_stages(stages: Stages, mesh: Mesh) -> None:
    _check_axis(stages.axis, mesh)
    Mesh(mesh, stages.micro_batches)


def parse_indices(written: Any, mesh: Mesh | None) -> tuple[tuple[str, int], ...]:
    if not isinstance(written, Mapping) or not written:
        raise InputError("write a mesh axis and an index along it, as in {stage: 0}")
    for axis, index in written.items():
        if isinstance(index, bool) or not isinstance(index, int) or index < 0:
            raise InputError(
                f"{index!r} is not an index along {axis}: write a whole number, from 0"
            )
        if mesh is not None:
            _check_axis(axis, mesh)
            if index >= mesh[axis]:
                raise InputError(
                    f"the axis {axis} has the indices 0 to {mesh[axis] - 1}, and not {index}"
                )
    return tuple(sorted(written.items()))


def _check_axis(axis: str, mesh: Mesh) -> None:
    if axis not in mesh:
        raise InputError(f"unknown axis {axis!r}: the mesh is {mesh}.{nearest(axis, mesh)}")


def _counted(name: str, count: Any) -> int:
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise InputError(f"{name} is {count!r}; give a whole number, 1 or more")
    return count


def _micro_batches(name: str, count: Any) -> int:
    if _counted(name, count) > bounds.MAX_MICRO_BATCHES:
        raise InputError(f"{name} is {count:,}; the limit is {bounds.MAX_MICRO_BATCHES}")
    return int(count)
