"""Splits the matrices that the integer program leaves replicated, where a real plan shows it pays.

That program knows only layouts, and so misses plans in which each device fetches what it needs. The
key and value kernels of grouped-query attention are such a case, with fewer heads than devices.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from dtx.analysis.analysis import Analysis
from dtx.ir import Shape, Weight, dims
from dtx.planning.cost import costs
from dtx.planning.plan import make_plan
from dtx.planning.resolve.default_split import split_along
from dtx.rules.traits import is_weight
from dtx.sharding import Layout
from dtx.spec import Pin, Spec

# A byte that is saved may cost this many times the traffic that the others do on average.
_MAX_RELATIVE_TRAFFIC = 3
# Matrices of one shape are tried only if they are at least this share of a device's weights.
_MIN_SHARE = 0.05


class _Trial(NamedTuple):
    traffic: int
    weight_bytes: int  # on the fullest device
    # How many transfers move a weight, which then saves no memory, or finish a reduction. With a KV
    # cache there would be one of the scores, whose size grows with the context.
    dear_transfers: int


def split_further(
    analysis: Analysis, spec: Spec, layouts: Mapping[Weight, Layout], matrices: Sequence[Weight]
) -> dict[Weight, Layout]:
    """`layouts`, and those of the other matrices that are worth splitting over the spec's axis."""
    assert spec.mesh is not None
    ((axis, devices),) = spec.mesh.items()
    chosen = dict(layouts)
    by_shape: dict[Shape, list[Weight]] = defaultdict(list)
    for weight in matrices:
        if weight not in layouts:
            by_shape[weight.handle.dims].append(weight)
    if not layouts or not by_shape:
        return chosen

    best = _try(analysis, spec, chosen)
    all_bytes = _bytes(analysis.model.weights)
    traffic_per_byte = best.traffic / max(all_bytes - best.weight_bytes, 1)
    for shape, weights in by_shape.items():
        if _bytes(weights) < _MIN_SHARE * best.weight_bytes or not isinstance(shape[-1], int):
            continue
        if shape[-1] % devices:
            continue
        columns = split_along(axis, len(shape) - 1).for_shape(dims.static(shape))
        candidate = chosen | dict.fromkeys(weights, columns)
        trial = _try(analysis, spec, candidate)
        affordable = (
            _MAX_RELATIVE_TRAFFIC * traffic_per_byte * (best.weight_bytes - trial.weight_bytes)
        )
        if (
            trial.dear_transfers <= best.dear_transfers
            and trial.traffic - best.traffic <= affordable
        ):
            chosen, best = candidate, trial
    return chosen


def _bytes(weights: Sequence[Weight]) -> int:
    sizes = (dims.product(weight.handle.dims) * weight.dtype.size for weight in weights)
    return sum(size for size in sizes if isinstance(size, int))


def _try(analysis: Analysis, spec: Spec, layouts: Mapping[Weight, Layout]) -> _Trial:
    pins = (Pin(weight.name, layout, line=0) for weight, layout in layouts.items())
    plan = make_plan(analysis, replace(spec, variables=tuple(pins)))
    traffic = 0
    dear_transfers = 0
    for signature in plan.signatures:
        traffic += costs.traffic(signature.partitioned.program, signature.decision_model)
        moved = (transfer.step.inputs[0] for transfer in signature.costs.transfers)
        dear_transfers += sum(1 for value in moved if is_weight(value) or value.sharding.pending)
    return _Trial(traffic, plan.most_weights(), dear_transfers)
