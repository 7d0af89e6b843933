"""Takes a resolved spec through propagation, partitioning and placing, to finished Programs."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from dtx.ir import Node
from dtx.planning.cost import costs
from dtx.planning.partition.partitioner import Partitioned, Partitioner
from dtx.planning.placing.experts import find_experts
from dtx.planning.placing.placer import Placer
from dtx.planning.propagate.micro_batches import with_micro_batches
from dtx.planning.propagate.propagation import propagate
from dtx.planning.resolve.placements import Placements
from dtx.planning.resolve.resolved_spec import ResolvedSpec
from dtx.planning.shardings import Shardings
from dtx.planning.tiling.reach import ops_to_decompose_for_tiles
from dtx.rules.ops.normalization import differs_on_gpu


class PlacedPrograms(NamedTuple):
    """The Programs of a model's functions, and the placements that they follow."""

    functions: list[Partitioned]
    placements: Placements


class _Attempt(NamedTuple):
    """The outcome of propagating in one of the two orders."""

    forward_first: bool
    shardings: Shardings
    functions: list[Partitioned]
    traffic: int


class ProgramFactory:
    """Propagates once, and then builds placed Programs as often as they are asked for.

    Placing changes Programs in place, so each attempt at stage boundaries needs new ones.
    """

    def __init__(self, resolved: ResolvedSpec, device_type: str) -> None:
        self._resolved = resolved
        self._decomposed = _ops_to_decompose(resolved, device_type)
        best = self._attempt(forward_first=False)
        # Where shardings conflict, the order of propagation decides where data moves.
        if best.shardings.had_conflicts and best.traffic > 0:
            other = self._attempt(forward_first=True)
            if other.traffic < best.traffic:
                best = other

        # The shardings as the caller sees them, which is without micro-batches.
        self.shardings = best.shardings
        self._internal_shardings = best.shardings
        # Programs that have been partitioned but not placed, which the first `build` can use.
        self._unplaced = best.functions
        if resolved.mesh.micro_batches > 1:
            again = functools.partial(propagate, resolved, forward_first=best.forward_first)
            self._internal_shardings = with_micro_batches(resolved, best.shardings, again)
            self._unplaced = []

    def build(self, weight_budgets: Sequence[float]) -> PlacedPrograms:
        """New Programs, placed so that each stage's weights stay within its budget of bytes.

        If the model has experts, they are placed only if that moves fewer bytes.
        """
        resolved = self._resolved
        functions = self._unplaced or self._partition_for(resolved.placements)
        self._unplaced = []
        candidates = [PlacedPrograms(functions, resolved.placements)]
        if experts := find_experts(resolved, functions):
            placements = resolved.placements.with_experts(resolved.analysis.model, experts)
            candidates.append(PlacedPrograms(self._partition_for(placements), placements))
        for candidate in candidates:
            Placer(resolved, candidate.placements, candidate.functions).run(weight_budgets)
        if len(candidates) == 1:
            return candidates[0]
        return min(candidates, key=lambda candidate: self._traffic(candidate.functions))

    def _attempt(self, forward_first: bool) -> _Attempt:
        shardings = propagate(self._resolved, self._resolved.pins, forward_first)
        functions = self._partition(shardings, shardings, self._resolved.placements)
        return _Attempt(forward_first, shardings, functions, self._traffic(functions))

    def _partition_for(self, placements: Placements) -> list[Partitioned]:
        return self._partition(self._internal_shardings, self.shardings, placements)

    def _partition(
        self, internal: Shardings, external: Shardings, placements: Placements
    ) -> list[Partitioned]:
        """`external` has the shardings of the inputs and outputs, and `internal` of all tensors."""
        resolved = self._resolved
        partitioned = []
        for function in resolved.functions:
            partitioner = Partitioner(
                resolved.analysis,
                internal,
                resolved.pins,
                placements,
                function.decision_model,
                self._decomposed,
                has_tiles=bool(function.tiles),
            )
            partitioned.append(partitioner.run(function.function, function.outputs, external))
        return partitioned

    def _traffic(self, functions: Sequence[Partitioned]) -> int:
        return sum(
            costs.traffic(function.program, resolved.decision_model)
            for function, resolved in zip(functions, self._resolved.functions, strict=True)
        )


def _ops_to_decompose(resolved: ResolvedSpec, device_type: str) -> set[Node]:
    """The ops that become simpler ones however they are split: for tiles, or for GPUs."""
    factors_of = resolved.analysis.factors
    chosen = set()
    for function in resolved.functions:
        chosen |= ops_to_decompose_for_tiles(function.function, factors_of, function.tiles)
    if device_type == "gpu":
        chosen |= {node for node in factors_of if differs_on_gpu(node.op, node.attrs)}
    return chosen
