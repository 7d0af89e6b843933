"""Recovers a model's layers, and their order, from its dataflow graph.

An exported graph has no layers. Here, a layer is a step that first applies some weights to data,
or that does heavy arithmetic on the way to an output. Layers are numbered in the order in which
they run. Stage boundaries fall between these positions, and `min_cut.py` places all other steps.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from dtx.ir import Value
from dtx.ir.traversal import reachable
from dtx.planning.placing.dataflow import Dataflow, Placeable
from dtx.rules import Trait, has
from dtx.spmd import Sharded, Step

# A weight up to this size, such as a bias or a scale, is copied to wherever it is used.
SMALL_WEIGHT_BYTES = 16 * 2**10
# Balancing takes time quadratic in the positions. Beyond this many, neighbouring layers share one.
MOST_POSITIONS = 2048


@dataclass(frozen=True)
class LayerOrder:
    """The layers of a model as a sequence of `count` positions."""

    positions: dict[Placeable, int]  # of the steps and the weights that make up the layers
    count: int
    copied_weights: set[Value]  # each stage that uses one of these keeps a copy


class Layers:
    """How a model applies its weights to data."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        self.weight_bytes = flow.weight_bytes()
        self.read_only_weights = self.weight_bytes.keys() - flow.model.written
        self._applied_weights = self._find_applied_weights()
        self._heavy_steps = {step for step in flow.steps if flow.is_heavy(step)}
        # For each weight, the steps that apply it to data.
        self.applying_steps: dict[Value, list[Step]] = defaultdict(list)
        for step, weights in self._applied_weights.items():
            for weight in weights:
                self.applying_steps[weight].append(step)
        # Tied embeddings: weights that serve both a lookup and a product.
        self.tied_weights = {
            weight
            for weight, steps in self.applying_steps.items()
            if any(map(_is_lookup, steps)) and not self._heavy_steps.isdisjoint(steps)
        }
        outputs = [value for program in flow.programs for value in program.results]
        self._leading_to_outputs = reachable(outputs, flow.sources)

    def _find_applied_weights(self) -> dict[Step, list[Value]]:
        """For each step that works on data, the weights that it applies, the largest first.

        A weight may reach such a step through others that involve no data, such as a cast.
        """
        # The tensors that depend on no data, each with the weights that it is computed from.
        weights_behind: dict[Sharded, Collection[Value]] = {
            held: [weight] for held, weight in self.flow.weights.items()
        }
        applied = {}
        for step in self.flow.steps:
            if step.regions:
                continue
            weights = dict.fromkeys(
                weight for value in step.inputs for weight in weights_behind.get(value, ())
            )
            takes_data = any(value not in weights_behind for value in step.inputs)
            if takes_data or has(step.node, Trait.RANDOM):
                applied[step] = sorted(weights, key=lambda weight: -self.weight_bytes[weight])
            else:
                weights_behind |= dict.fromkeys(step.outputs, weights)
        return applied

    def order(self, untied: Collection[Value]) -> LayerOrder:
        """Numbers the layers. An `untied` weight gets one copy for lookups and one for products."""
        positions, count = self._number_layers(untied)
        small_weights = {
            weight
            for weight in self.read_only_weights
            if self.weight_bytes[weight] <= SMALL_WEIGHT_BYTES and weight not in positions
        }
        kept = min(count, MOST_POSITIONS)
        return LayerOrder(
            positions={member: position * kept // count for member, position in positions.items()},
            count=max(kept, 1),
            copied_weights={*small_weights, *untied},
        )

    def _number_layers(self, untied: Collection[Value]) -> tuple[dict[Placeable, int], int]:
        """The position of each layer's weights and steps, and the number of positions.

        A later pass over the layers, as for gradients or for the next token, adds no position. Its
        heavy steps join their weights' layers. A bias after a tied embedding likewise gets none.
        """
        # All of a map whose iterations are split among devices is one layer.
        enclosing_maps = {
            inner: step for step in self.flow.steps if step.map_axes for inner in step.walk()
        }
        # A layer is known by its keys: its weights, and its enclosing map.
        key_positions: dict[Hashable, int] = {}
        step_positions: dict[Placeable, int] = {}
        later_pass: set[Sharded] = set()  # the tensors that follow from a second use of a weight
        count = 0
        for step in self._steps_in_order():
            is_in_later_pass = not later_pass.isdisjoint(step.inputs)
            weight_keys: list[Hashable] = [
                (weight, _is_lookup(step)) if weight in untied else weight
                for weight in self._layer_weights(step)
            ]
            keys = [enclosing_maps[step], *weight_keys] if step in enclosing_maps else weight_keys
            earlier_positions = [key_positions[key] for key in keys if key in key_positions]

            if not weight_keys:
                is_layer = not is_in_later_pass and self._is_heavy_on_way_to_output(step)
            elif step in self._heavy_steps or _is_lookup(step):
                is_layer = True
            else:
                is_layer = not earlier_positions and not is_in_later_pass

            if is_layer:
                if earlier_positions:
                    step_positions[step] = earlier_positions[0]
                else:
                    step_positions[step] = count
                    count += 1
                for key in keys:
                    key_positions.setdefault(key, step_positions[step])
            if is_in_later_pass or (is_layer and earlier_positions):
                later_pass.update(step.outputs)
                for region in step.regions:
                    later_pass.update(region.args)

        weight_positions: dict[Placeable, int] = {
            weight: key_positions[weight] for weight in self.weight_bytes if weight in key_positions
        }
        return weight_positions | step_positions, count

    def _steps_in_order(self) -> list[Step]:
        """All steps. The function that applies the most weights comes first, and sets the order."""
        functions = sorted(self.flow.steps_by_function, key=self._count_weights, reverse=True)
        return [step for steps in functions for step in steps]

    def _count_weights(self, steps: Sequence[Step]) -> int:
        return len({weight for step in steps for weight in self._applied_weights.get(step, ())})

    def _layer_weights(self, step: Step) -> list[Value]:
        """Those of the weights that a step applies which can make it a layer."""
        weights = self._applied_weights.get(step, [])
        if not weights or step in self._heavy_steps:
            return weights
        if _is_lookup(step):
            return [w for w in weights if self._is_large(w) or w in self.tied_weights]
        # This leaves out an optimizer's slots, which then follow their gradients.
        if self._leading_to_outputs.isdisjoint(step.outputs):
            return []
        return [weight for weight in weights if self._is_large(weight)]

    def _is_large(self, weight: Value) -> bool:
        return self.weight_bytes[weight] > SMALL_WEIGHT_BYTES

    def _is_heavy_on_way_to_output(self, step: Step) -> bool:
        """Whether it is a heavy step on data that leads to an output, as those of attention do."""
        return (
            step in self._heavy_steps
            and step in self._applied_weights
            and not self._leading_to_outputs.isdisjoint(step.outputs)
        )


def _is_lookup(step: Step) -> bool:
    return has(step.node, Trait.GATHERS)
