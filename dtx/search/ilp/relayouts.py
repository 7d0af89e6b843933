"""Adds the time and memory of the relayouts between a signature's ops to a Formulation."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dtx.ir import HANDLES, DType, Value
from dtx.planning.resolve.constraints import Nest, runs_of
from dtx.rules.traits import original
from dtx.search.ilp.formulation import Formulation, ShardingOptions
from dtx.search.ilp.moments import Moments
from dtx.search.ilp.pricing import Pricer, local_bytes, tensor_kind
from dtx.search.ilp.problem import Table, Term
from dtx.sharding import CostModel, Sharding


class _Demand(NamedTuple):
    """The sharding in which a user wants a tensor, and the regions in which the relayout runs."""

    wanted: ShardingOptions
    nest: Nest


class Relayouts:
    """Collects the shardings in which each tensor is wanted, and prices getting it into those.

    `moments` is None if memory has no limit. With `limits_weights`, no weight may be gathered for
    the duration of a loop.
    """

    def __init__(
        self,
        formulation: Formulation,
        pricer: Pricer,
        cost_model: CostModel,
        moments: Moments | None,
        limits_weights: bool,
    ) -> None:
        self._formulation = formulation
        self._pricer = pricer
        self._cost_model = cost_model
        self._moments = moments
        self._limits_weights = limits_weights
        handles = {weight.handle for weight in formulation.resolved.analysis.model.weights}
        self._unpinned_weights = handles & formulation.boundary.keys()
        self._demands: dict[Value, list[_Demand]] = defaultdict(list)
        # The loops and branches around the op that produces each tensor.
        self.nests: dict[Value, Nest] = defaultdict(tuple)

    def decide_sharding(
        self, value: Value, shardings: Sequence[Sharding], name_suffix: str = ""
    ) -> ShardingOptions:
        """Adds a decision on how to hold a tensor, or a copy of it that `name_suffix` identifies.

        Decisions of one name are solved as one.
        """
        distinct = list(dict.fromkeys(shardings))
        ids = self._pricer.sharding_ids(distinct, self._cost_model)
        kind = (tensor_kind(value, self._cost_model), *ids)
        decision = self._formulation.add_decision(value.name + name_suffix, kind, len(distinct))
        return ShardingOptions(decision, distinct)

    def hoisted(self, value: Value, nest: Nest) -> Nest:
        """Where the relayout for a user in `nest` runs: outside loops in which it is invariant."""
        own_depth = len(self.nests[self._formulation.canonical(value)])
        while len(nest) > own_depth and nest[-1].repeats:
            nest = nest[:-1]
        return nest

    def demand(self, value: Value, wanted: ShardingOptions, nest: Nest) -> None:
        """Records that an op in `nest` wants a tensor sharded so. `price_demands` adds the time."""
        formulation = self._formulation
        value = formulation.canonical(value)
        source = formulation.options_of(value)
        relayout_nest = self.hoisted(value, nest)
        formulation.wanted[value].append(wanted)
        if value not in formulation.constants:
            self._demands[value].append(_Demand(wanted, relayout_nest))

        # A weight that is gathered before a loop stays gathered for all of its iterations.
        loop = None
        if len(relayout_nest) < len(nest) and original(value) in self._unpinned_weights:
            loop = nest[len(relayout_nest)].owner
        if loop and self._limits_weights:
            moves_data = self._seconds(value, source.shardings, wanted.shardings) > 0
            ruled_out = np.where(moves_data, np.inf, 0.0)
            formulation.add_seconds(Term((source.decision, wanted.decision), ruled_out), 1)
        if self._moments and value.dtype != DType.resource:
            self._moments.add_temporary(self._copy_size(value, source, wanted), loop)

    def relayout_result(
        self, value: Value, produced: ShardingOptions, kept: ShardingOptions
    ) -> None:
        """Prices a relayout that directly follows the op that produces a tensor."""
        self._price(value, produced, [_Demand(kept, self.nests[value])])
        if self._moments:
            # The op's own result is the temporary one.
            self._moments.add_temporary(self._copy_size(value, kept, produced))

    def price_demands(self) -> None:
        """Adds the time of all relayouts that users have demanded."""
        for value, demands in self._demands.items():
            self._price_shared(value, self._formulation.options_of(value), demands)

    def _price_shared(
        self, value: Value, source: ShardingOptions, demands: Sequence[_Demand]
    ) -> None:
        """Prices demands on one tensor, given that users who want one layout share its relayout.

        A term cannot depend on several users' decisions. So the users get a common copy with a
        decision of its own, and those in each inner region get a further copy of that.
        """
        followers = [demand for demand in demands if self._follows(demand.wanted, source)]
        others = [demand for demand in demands if not self._follows(demand.wanted, source)]
        needs_common_copy = (
            value.dtype not in HANDLES
            and not any(demand.wanted.may_be_pending for demand in demands)
            and any(not sharding.is_replicated for sharding in source.shardings)
            and len({demand.wanted.decision for demand in others}) > 1
        )
        if not needs_common_copy:
            self._price(value, source, demands)
            return

        common_nest = _common_prefix([demand.nest for demand in others])
        depth = len(common_nest)
        every_option = (source, *(demand.wanted for demand in others))
        shardings = [sharding.reduced for options in every_option for sharding in options.shardings]
        name_suffix = f" for {others[0].wanted.decision.name} at depth {depth}"
        copy = self.decide_sharding(value, shardings, name_suffix)

        demands_by_region: dict[Nest, list[_Demand]] = defaultdict(list)
        for demand in others:
            demands_by_region[demand.nest[: depth + 1]].append(demand)
        for region, region_demands in demands_by_region.items():
            if region == common_nest:
                self._price(value, copy, region_demands)
            else:
                self._price_shared(value, copy, region_demands)
        self._price(value, source, [_Demand(copy, common_nest), *followers])

    def _follows(self, wanted: ShardingOptions, source: ShardingOptions) -> bool:
        """Whether a user takes the tensor as it is, or shares the decision on how it is held."""
        if wanted == source:
            return True
        return wanted.decision is source.decision and source.decision is not self._formulation.fixed

    def _price(self, value: Value, source: ShardingOptions, demands: Sequence[_Demand]) -> None:
        """Adds the time of a relayout from `source` for each demand."""
        for position, (wanted, nest) in enumerate(demands):
            table = self._seconds_table(value, source, wanted)
            for earlier, earlier_nest in demands[:position]:
                is_in_scope = earlier_nest == nest[: len(earlier_nest)]
                if earlier.decision is wanted.decision and is_in_scope:
                    # Under the options where both want the same, the earlier result is reused.
                    pairs = zip(earlier.shardings, wanted.shardings, strict=True)
                    table[:, [first == second for first, second in pairs]] = 0
            term = Term((source.decision, wanted.decision), table)
            self._formulation.add_seconds(term, runs_of(nest))

    def _seconds_table(
        self, value: Value, source: ShardingOptions, target: ShardingOptions
    ) -> Table:
        """The time of a relayout, by the source's option and the target's."""
        if target.decision is source.decision:
            # Only the diagonal can occur, so the other entries are not priced.
            diagonal = [
                0.0 if before == after else self._seconds(value, [before], [after])[0, 0]
                for before, after in zip(source.shardings, target.shardings, strict=True)
            ]
            table = np.diag(diagonal)
        else:
            table = self._seconds(value, source.shardings, target.shardings)
        is_variable = value.dtype == DType.resource and value.content_dtype is not None
        if is_variable and source.decision is self._formulation.fixed:
            # A handle cannot move, but an op can run on a copy of the variable: a replicated one,
            # or blocks that are then gathered.
            held = source.shardings[0]
            for column, wanted in enumerate(target.shardings):
                if wanted != held and (not wanted.axes or held.is_replicated):
                    split = held if held.axes else wanted
                    table[0, column] = self._pricer.gather_seconds(value, split, self._cost_model)
        return table

    def _seconds(
        self, value: Value, sources: Sequence[Sharding], targets: Sequence[Sharding]
    ) -> Table:
        return self._pricer.relayout_seconds(value, sources, targets, self._cost_model)

    def _copy_size(self, value: Value, held: ShardingOptions, copy: ShardingOptions) -> Term:
        """The bytes of a second copy of a tensor. They are 0 where it is sharded like the first."""
        held_ids = self._pricer.sharding_ids(held.shardings, self._cost_model)
        copy_ids = self._pricer.sharding_ids(copy.shardings, self._cost_model)
        differs = np.not_equal.outer(held_ids, copy_ids)
        sizes = local_bytes(value, copy.shardings, self._cost_model)
        return Term((held.decision, copy.decision), np.where(differs, sizes, 0.0)).simplified()


def _common_prefix(nests: Sequence[Nest]) -> Nest:
    """The loops and branches that surround all of these nests."""
    common = []
    for regions in zip(*nests, strict=False):
        if len(set(regions)) > 1:
            break
        common.append(regions[0])
    return tuple(common)
