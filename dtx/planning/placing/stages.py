"""Cutting a model into consecutive stages."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from dtx.ir import Value
from dtx.planning.placing.anchors import Layers
from dtx.planning.placing.balance import SLACK, Amount, Cutting, Loads, table_of
from dtx.planning.placing.dataflow import Part
from dtx.planning.placing.min_cut import line_up
from dtx.planning.placing.units import Units

_FOR_ORDER = 1.5  # how much fuller the fullest stage may get, so that placed layers need no detour


class _Choice(NamedTuple):
    units: Units
    fixed: dict[Part, int]
    cutting: Cutting


def cut_into_stages(
    layers: Layers, given: Mapping[Part, int], room: Sequence[float]
) -> tuple[Units, dict[Part, int]]:
    """The units, and the stages of those that the others follow. `room` is each stage's bytes for weights."""
    choices = [_cut(layers, given, room, ())]
    if untied := (layers.tied & layers.unchanged) - given.keys():
        choices.append(_cut(layers, given, room, untied))
    choices = [each for each in choices if each.cutting.fits] or choices[:1]
    fullest = min(each.cutting.fullest for each in choices)
    even = (each for each in choices if each.cutting.fullest <= fullest * SLACK)
    return min(even, key=lambda each: each.cutting.cost)[:2]


def _cut(
    layers: Layers, given: Mapping[Part, int], room: Sequence[float], untied: Collection[Value]
) -> _Choice:
    flow, anchors = layers.flow, layers.anchors(untied)
    units = Units(flow, {*given, *anchors.positions}, anchors.copied - given.keys())
    placements, anchored = units.placements(given), units.placements(anchors.positions)
    nets = units.nets()
    positions = line_up(nets, units.single, anchored, anchors.count)

    def load(amounts: Mapping[Part, float]) -> tuple[list[Amount], list[float]]:
        along, placed = [], [0.0] * len(room)
        for part, amount in amounts.items():
            if (unit := units.of.get(part, part)) in placements:
                placed[placements[unit]] += amount
            elif unit in positions:
                along.append(Amount(amount, [positions[unit]]))
        return along, placed

    work, given_work = load({step: flow.work(step) for step in flow.steps})
    weights, given_weights = load({weight: float(size) for weight, size in layers.sizes.items()})
    for weight in (weight for weight in layers.sizes if weight in units.copied):
        users = (units.of.get(step, step) for step in layers.users[weight])
        weights.append(
            Amount(layers.sizes[weight], [positions[user] for user in users if user in positions])
        )
    received = (
        Amount(net.cost, [positions[user] for user in net.users], positions[net.maker])
        for net in nets
    )
    table = functools.partial(table_of, count=anchors.count)
    loads = Loads(table(work), table(weights), table(received), given_work, given_weights)
    cutting = loads.cut(room)
    assert cutting is not None
    # Layers that the user has placed should lie among their neighbours, or data goes there and back.
    held = {(at, placements[unit]) for unit, at in anchored.items() if unit in placements}
    if held and (around := loads.cut(room, held)) and around.fits >= cutting.fits:
        cutting = around if around.fullest <= cutting.fullest * _FOR_ORDER else cutting
    return _Choice(
        units, {unit: cutting.stages[at] for unit, at in anchored.items()} | placements, cutting
    )
