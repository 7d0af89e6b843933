"""Explains why a model's stages do not fit in the limits on memory, and what would help."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from dtx.ir import Weight, dims
from dtx.planning.plan import Plan
from dtx.sharding import DimLayout, Layout
from dtx.spec.writing import key_text
from dtx.text import counted, listed, size_text

_MAX_LISTED_WEIGHTS = 3
_NEW_AXIS_NAMES = ("model", "weights")


def explain_over_limit(plan: Plan) -> list[str]:
    """Sentences that give the cause, and then the ways out. Empty if the stages fit or are none."""
    stages = plan.spec.stages
    if stages is None or not plan.excess().any():
        return []
    if plan.over_limit("max_device_weights").any():
        resource = "weights"
        way_out = "Use more stages"
    else:
        resource = "memory"
        way_out = "Use more stages or micro-batches, or smaller inputs"
    name = f"max_device_{resource}"
    limit = plan.spec.limits.capacities[name]
    cause = (
        f"no division into {counted(plan.mesh[stages.axis], 'stage')} fits in "
        f"{sizes_text(limit.value)} of {resource} a device ({plan.spec.location(limit.line)}). "
        f"The least found is {sizes_text(least_limit(plan, name))}."
    )
    if oversized := list(oversized_weights(plan)):
        return [cause, *oversized]

    device = int(plan.excess().argmax())
    stage = plan.mesh.index(device, (stages.axis,))
    load = _describe_load(plan, device, with_activations=resource == "memory")
    for weight in weights_on_device(plan, device):
        if weight.handle in plan.placements.lines:
            way_out = (
                f"Place less there ({plan.spec.location(plan.placements.lines[weight.handle])})"
            )
            break
    return [
        cause,
        f"Stage {stage} has {load}.",
        f"{way_out}, raise the limit, or let dtx plan split weights too.",
    ]


def least_limit(plan: Plan, name: str) -> list[int]:
    """The lowest value of one of the spec's capacities that a plan meets, with as many sizes."""
    amounts = plan.limited_bytes(name)
    if len(plan.spec.limits.capacities[name].value) == 1:
        return [int(amounts.max())]
    return list(map(int, plan.by_stage(amounts)))


def sizes_text(sizes: Sequence[int]) -> str:
    return ", ".join(map(size_text, sizes))


def weights_on_device(plan: Plan, device: int) -> dict[Weight, int]:
    """The bytes that each weight takes on a device, leaving out those that take none."""
    sizes = {weight: int(plan.weight_bytes(weight)[device]) for weight in plan.model.variables}
    return {weight: amount for weight, amount in sizes.items() if amount}


def _describe_load(plan: Plan, device: int, with_activations: bool) -> str:
    """How many bytes a device holds, followed by its largest weights."""
    sizes = weights_on_device(plan, device)
    text = f"{size_text(sum(sizes.values()))} of weights"
    if with_activations:
        peak = int(plan.beside_weights()[device])
        text += f" and {size_text(peak)} of activations"
    if sizes:
        largest_first = sorted(sizes, key=lambda weight: -sizes[weight])
        text += ": " + listed(
            f"{weight.name} ({size_text(sizes[weight])})" for weight in largest_first
        )
    return text


def oversized_weights(plan: Plan) -> Iterator[str]:
    """Sentences on the weights too large for any stage, and on layouts whose blocks would fit."""
    limits = plan.spec.limits.capacities.values()
    capacity = min((max(limit.value) for limit in limits), default=0)
    if not plan.spec.stages or not capacity:
        return
    block_bytes = {
        weight: int(plan.weight_bytes(weight).max())
        for weight in plan.model.weights
        if weight.handle.rank
    }
    oversized = [weight for weight, amount in block_bytes.items() if amount > capacity]
    if not oversized:
        return
    oversized.sort(key=lambda weight: (-block_bytes[weight], weight.name))
    for weight in oversized[:_MAX_LISTED_WEIGHTS]:
        yield (
            f"{weight.name} alone takes {size_text(block_bytes[weight])}, "
            "and a weight cannot span stages."
        )
    yield _how_to_split(plan, oversized, capacity)


def _how_to_split(plan: Plan, weights: Sequence[Weight], capacity: int) -> str:
    """The spec entries, and a new mesh axis if need be, that make these weights fit."""
    fullest_bytes = int(np.sum([plan.weight_bytes(weight) for weight in weights], 0).max())
    ways = -(-fullest_bytes // capacity)
    axis = _free_axis(plan, weights, ways)
    new_axis = ""
    if axis is None:
        axis = _new_axis_name(plan)
        new_axis = f"add the mesh axis {axis}={ways}, and "
    entries = ", ".join(
        f"{key_text(weight.name)}: {_split_further(plan, weight, axis)}"
        for weight in weights[:_MAX_LISTED_WEIGHTS]
    )
    pronoun = "it" if len(weights) == 1 else "them"
    unlisted = len(weights) - _MAX_LISTED_WEIGHTS
    more = f", and likewise {unlisted:,} more" if unlisted > 0 else ""
    return f"To split {pronoun}, {new_axis}write in the spec: variables: {{{entries}}}{more}"


def _free_axis(plan: Plan, weights: Sequence[Weight], ways: int) -> str | None:
    """A mesh axis of at least `ways` devices that neither places nor splits these weights."""
    split_axes = (plan.layout(weight.handle).axes for weight in weights)
    taken = set(itertools.chain(plan.spec.placing_axes, *split_axes))
    return next((axis for axis in plan.mesh if axis not in taken and plan.mesh[axis] >= ways), None)


def _new_axis_name(plan: Plan) -> str:
    assert plan.spec.stages is not None
    unused = (name for name in _NEW_AXIS_NAMES if name not in plan.mesh)
    return next(unused, f"{plan.spec.stages.axis}_2")


def _split_further(plan: Plan, weight: Weight, axis: str) -> Layout:
    """A weight's layout, with the longest dimension of its blocks also split over `axis`."""
    splits = list(plan.layout(weight.handle).dims)
    block_lengths = [
        (length or 0) / plan.mesh.ways(split.axes)
        for length, split in zip(dims.static(weight.handle.dims), splits, strict=True)
    ]
    longest = block_lengths.index(max(block_lengths))
    splits[longest] = DimLayout((*splits[longest].axes, axis), splits[longest].groups)
    return Layout(tuple(splits))
