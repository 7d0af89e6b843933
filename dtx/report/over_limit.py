"""Why no cut into stages is within the limits on memory, and what would help."""

from collections.abc import Iterator

import numpy as np

from dtx.ir import Weight, dims
from dtx.planning.plan import Plan
from dtx.sharding import DimLayout, Layout
from dtx.spec.writing import key_text
from dtx.text import counted, listed, size

_LISTED = 3
_NEW_AXES = ("model", "weights")


def misfit(plan: Plan) -> list[str]:
    """The cause, and then the ways out. Nothing if the plan fits, or has no stages."""
    if plan.spec.stages is None or not plan.excess().any():
        return []
    limits, count = plan.spec.limits, plan.mesh[plan.spec.stages.axis]
    if (limit := limits.max_device_weights) and limit.value < plan.most_weights():
        what, least, ways_out = "weights", plan.most_weights(), "Use more stages"
    else:
        limit, what, least = limits.max_device_memory, "memory", plan.most_memory()
        ways_out = "Use more stages or micro-batches, or smaller inputs"
    assert limit is not None
    cause = (
        f"no cut into {counted(count, 'stage')} fits in {size(limit.value)} of {what} a device "
        f"({plan.spec.where(limit.line)}). The least found is {size(least)}."
    )
    if oversized := list(oversized_weights(plan)):
        return [cause, *oversized]
    device = int(plan.excess().argmax())
    held = {
        weight: amount
        for weight in plan.model.weights
        if (amount := int(plan.weight_bytes(weight)[device]))
    }
    load = f"{size(sum(held.values()))} of weights"
    if what == "memory":
        load += f" and {size(max(int(each.costs.peak[device]) for each in plan.signatures))} of activations"
    largest = [
        f"{each.name} ({size(held[each])})" for each in sorted(held, key=lambda each: -held[each])
    ]
    if lines := [
        plan.placements.lines[each.handle] for each in held if each.handle in plan.placements.lines
    ]:
        ways_out = f"Place less there ({plan.spec.where(lines[0])})"
    return [
        cause,
        f"Stage {plan.mesh.index(device, (plan.spec.stages.axis,))} has {load}{': ' * bool(held)}{listed(largest)}.",
        f"{ways_out}, raise the limit, or let dtx plan split weights too.",
    ]


def oversized_weights(plan: Plan) -> Iterator[str]:
    """Those that no stage has room for, each with a layout whose blocks would fit."""
    limits = (plan.spec.limits.max_device_weights, plan.spec.limits.max_device_memory)
    room = min((limit.value for limit in limits if limit), default=0)
    blocks = {
        weight: int(plan.weight_bytes(weight).max())
        for weight in plan.model.weights
        if weight.handle.rank
    }
    large = sorted(
        (weight for weight in blocks if blocks[weight] > room), key=lambda w: (-blocks[w], w.name)
    )
    if not (plan.spec.stages and room and large):
        return
    crowded = np.sum([plan.weight_bytes(weight) for weight in large], 0).max()
    ways, taken = -(-int(crowded) // room), {*plan.spec.placing_axes}
    taken.update(axis for weight in large for axis in plan.layout(weight.handle).axes)
    usable = [axis for axis in plan.mesh if axis not in taken and plan.mesh[axis] >= ways]
    axis = next(
        iter(usable or [each for each in _NEW_AXES if each not in plan.mesh]),
        f"{plan.spec.stages.axis}_2",
    )
    for weight in large[:_LISTED]:
        yield f"{weight.name} alone takes {size(blocks[weight])}, and a stage holds a weight whole."
    entries = ", ".join(
        f"{key_text(weight.name)}: {_split_further(plan, weight, axis)}"
        for weight in large[:_LISTED]
    )
    added = "" if usable else f"add the mesh axis {axis}={ways}, and "
    more = f", and likewise {len(large) - _LISTED:,} more" if len(large) > _LISTED else ""
    yield f"To split {'it' if len(large) == 1 else 'them'}, {added}write in the spec: variables: {{{entries}}}{more}"


def _split_further(plan: Plan, weight: Weight, axis: str) -> Layout:
    splits = list(plan.layout(weight.handle).dims)
    shape = dims.static(weight.handle.dims)
    lengths = [
        (length or 0) / plan.mesh.ways(split.axes)
        for length, split in zip(shape, splits, strict=True)
    ]
    longest = lengths.index(max(lengths))
    splits[longest] = DimLayout((*splits[longest].axes, axis), splits[longest].groups)
    return Layout(tuple(splits))
