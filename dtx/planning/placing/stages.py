"""Assigns a model's layers to pipeline stages.

This measures the work, the weights and the traffic at each layer, and has `balance.py` divide them.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from dtx.ir import Value
from dtx.planning.placing.balance import SLACK, Division, Load, StageLoads, tabulate
from dtx.planning.placing.colocation import ColocationGroups
from dtx.planning.placing.dataflow import Placeable
from dtx.planning.placing.layers import Layers
from dtx.planning.placing.min_cut import assign_positions

# How much fuller the fullest stage may get, so that data needs no detour to layers that are placed.
_SLACK_AGAINST_DETOURS = 1.5


class Staging(NamedTuple):
    """The stages of a model's layers."""

    groups: ColocationGroups
    stages: dict[Placeable, int]  # of the groups that hold a layer, or that the spec places
    division: Division


def assign_stages(
    layers: Layers, required: Mapping[Placeable, int], weight_budgets: Sequence[float]
) -> Staging:
    """The best staging, with tied embeddings either kept on one stage or copied to two.

    `required` has the stages that are already decided. `weight_budgets` has each stage's bytes for
    weights.
    """
    candidates = [_stage(layers, required, weight_budgets, untied=())]
    copyable = (layers.tied_weights & layers.read_only_weights) - required.keys()
    if copyable:
        candidates.append(_stage(layers, required, weight_budgets, untied=copyable))
    fitting = [staging for staging in candidates if staging.division.fits]
    if not fitting:
        return candidates[0]
    fullest = min(staging.division.fullest for staging in fitting)
    balanced = [staging for staging in fitting if staging.division.fullest <= fullest * SLACK]
    return min(balanced, key=lambda staging: staging.division.cost)


def _stage(
    layers: Layers,
    required: Mapping[Placeable, int],
    weight_budgets: Sequence[float],
    untied: Collection[Value],
) -> Staging:
    order = layers.order(untied)
    groups = ColocationGroups(
        layers.flow,
        fixed={*required, *order.positions},
        copied_weights=order.copied_weights - required.keys(),
    )
    required_stages = groups.by_group(required)
    layer_positions = groups.by_group(order.positions)
    loads = _measure_loads(
        layers, groups, layer_positions, order.count, required_stages, len(weight_budgets)
    )
    placed_layers = {
        (position, required_stages[group])
        for group, position in layer_positions.items()
        if group in required_stages
    }
    division = _divide(loads, weight_budgets, placed_layers)
    stages = {group: division.stages[position] for group, position in layer_positions.items()}
    return Staging(groups, stages | required_stages, division)


def _measure_loads(
    layers: Layers,
    groups: ColocationGroups,
    layer_positions: Mapping[Placeable, int],
    position_count: int,
    required_stages: Mapping[Placeable, int],
    stage_count: int,
) -> StageLoads:
    """Puts every group at some layer's position, and totals the loads of each possible stage."""
    hyperedges = groups.hyperedges()
    positions = assign_positions(hyperedges, groups.placeable, layer_positions, position_count)

    def distribute(sizes: Mapping[Placeable, float]) -> tuple[list[Load], list[float]]:
        """The loads that go with a position, and the total that is fixed on each stage."""
        at_positions = []
        on_stages = [0.0] * stage_count
        for member, size in sizes.items():
            group = groups.group_of.get(member, member)
            if group in required_stages:
                on_stages[required_stages[group]] += size
            elif group in positions:
                at_positions.append(Load(size, [positions[group]]))
        return at_positions, on_stages

    flow = layers.flow
    work, placed_work = distribute({step: flow.flops(step) for step in flow.steps})
    weights, placed_weights = distribute(
        {weight: float(size) for weight, size in layers.weight_bytes.items()}
    )
    for weight, size in layers.weight_bytes.items():
        if weight in groups.copied_weights:
            users = [groups.group_of.get(step, step) for step in layers.applying_steps[weight]]
            weights.append(Load(size, [positions[user] for user in users if user in positions]))
    received = [
        Load(edge.cost, [positions[user] for user in edge.users], source=positions[edge.producer])
        for edge in hyperedges
    ]
    return StageLoads(
        work=tabulate(work, position_count),
        weights=tabulate(weights, position_count),
        received=tabulate(received, position_count),
        placed_work=placed_work,
        placed_weights=placed_weights,
    )


def _divide(
    loads: StageLoads, weight_budgets: Sequence[float], placed_layers: Collection[tuple[int, int]]
) -> Division:
    """The best division that keeps placed layers among their neighbours, if that costs little.

    Otherwise data goes to such a layer's stage and back. `placed_layers` has pairs of a position
    and a stage.
    """
    free = loads.divide(weight_budgets)
    assert free is not None
    if not placed_layers:
        return free
    in_order = loads.divide(weight_budgets, required=placed_layers)
    if in_order is None or (free.fits and not in_order.fits):
        return free
    return in_order if in_order.fullest <= free.fullest * _SLACK_AGAINST_DETOURS else free
