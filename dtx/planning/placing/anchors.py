"""The order of a model's layers: that in which data first meets each weight."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

from dtx.ir import Value
from dtx.ir.traversal import reachable
from dtx.planning.placing.dataflow import Dataflow, Part
from dtx.rules import Trait, has
from dtx.spmd import Sharded, Step

SMALL_WEIGHT = 16 * 2**10  # bytes. Up to this, a bias or a scale is copied to wherever it is used.
MOST_POSITIONS = 2048  # Balancing takes time in their square. Beyond this, neighbours share one.


@dataclass(frozen=True)
class Anchors:
    positions: dict[Part, int]  # of the steps and weights that the others follow
    count: int
    copied: set[Value]  # weights


def _looks_up(step: Step) -> bool:
    return has(step.node, Trait.PICKS)


class Layers:
    def __init__(self, flow: Dataflow) -> None:
        self.flow, self.sizes = flow, flow.block_bytes()
        self._met, self._heavy = self._meetings(), set(filter(flow.is_heavy, flow.steps))
        self.users: dict[Value, list[Step]] = defaultdict(
            list
        )  # the steps in which data meets each weight
        for step, weights in self._met.items():
            for weight in weights:
                self.users[weight].append(step)
        self.unchanged = self.sizes.keys() - flow.model.written
        self.tied = {
            w
            for w, steps in self.users.items()
            if any(map(_looks_up, steps)) and not self._heavy.isdisjoint(steps)
        }
        self._useful = reachable(
            (value for each in flow.programs for value in each.results), flow.sources
        )

    def _meetings(self) -> dict[Step, list[Value]]:
        """For each step on data, the weights that reach it without having met any, the largest first."""
        behind: dict[Sharded, Collection[Value]] = {
            held: [weight] for held, weight in self.flow.weights.items()
        }
        found = {}
        for step in (step for step in self.flow.steps if not step.regions):
            weights = dict.fromkeys(
                weight for value in step.inputs for weight in behind.get(value, ())
            )
            if all(value in behind for value in step.inputs) and not has(step.node, Trait.RANDOM):
                behind |= dict.fromkeys(step.outputs, weights)
            else:
                found[step] = sorted(weights, key=lambda weight: -self.sizes[weight])
        return found

    def _anchoring(self, step: Step) -> list[Value]:
        """An optimizer's slots are left out, since they reach no output. They follow their gradients."""
        if step in self._heavy:
            return self._met[step]
        if _looks_up(step):
            return [w for w in self._met[step] if self.sizes[w] > SMALL_WEIGHT or w in self.tied]
        is_useful = not self._useful.isdisjoint(step.outputs)
        return [
            weight for weight in self._met[step] if is_useful and self.sizes[weight] > SMALL_WEIGHT
        ]

    def anchors(self, untied: Collection[Value]) -> Anchors:
        """Each of the `untied` weights is copied, for its lookups and for its products.

        A later pass over the layers, as for gradients or for the next token, adds no position. Its heavy steps go to
        their weights, and a bias after a tied embedding follows that.
        """
        flow, numbers = self.flow, dict[Hashable, int]()
        positions: dict[Part, int] = {}
        whole: Mapping[Step, Step] = {
            inner: step for step in flow.steps if step.map_axes for inner in step.walk()
        }
        later: set[Sharded] = set()  # what follows from a second use of a weight
        count = 0
        for step in (
            step for order in sorted(flow.orders, key=self._breadth, reverse=True) for step in order
        ):
            is_later = not later.isdisjoint(step.inputs)
            weights = self._anchoring(step) if step in self._met else []
            keys: list[Hashable] = [(w, _looks_up(step)) if w in untied else w for w in weights]
            known = [numbers[key] for key in (whole.get(step), *keys) if key in numbers]
            is_own = (
                step in self._heavy
                and step in self._met
                and not is_later
                and not self._useful.isdisjoint(step.outputs)
            )
            if (keys or is_own) and (
                step in self._heavy or _looks_up(step) or not (known or is_later)
            ):
                positions[step], count = (known[0], count) if known else (count, count + 1)
                for key in (*keys, *filter(None, [whole.get(step)])):
                    numbers.setdefault(key, positions[step])
            if is_later or (known and step in positions):
                later.update(step.outputs, *(region.args for region in step.regions))
        positions = {w: numbers[w] for w in self.sizes if w in numbers} | positions
        small = {w for w in self.unchanged if self.sizes[w] <= SMALL_WEIGHT and w not in positions}
        kept = min(count, MOST_POSITIONS)
        return Anchors(
            {part: at * kept // count for part, at in positions.items()},
            max(kept, 1),
            {*small, *untied},
        )

    def _breadth(self, steps: Collection[Step]) -> int:
        """The function that uses most weights gives the order."""
        return len({weight for step in steps for weight in self._met.get(step, ())})
