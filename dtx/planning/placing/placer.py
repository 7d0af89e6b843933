"""Placing the programs of a model along each axis that has stages or homes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dtx.errors import SpecError
from dtx.ir import HANDLES, Effect
from dtx.planning.partition.partitioner import Partitioned
from dtx.planning.placing.anchors import Layers
from dtx.planning.placing.dataflow import Dataflow, Part
from dtx.planning.placing.min_cut import followers, line_up
from dtx.planning.placing.sending import Sender
from dtx.planning.placing.stages import cut_into_stages
from dtx.planning.placing.units import Units
from dtx.planning.resolve.placements import Placements
from dtx.planning.resolve.resolved_spec import ResolvedSpec
from dtx.rules import Trait, has
from dtx.sharding import MICRO
from dtx.spmd import Check, Compute, Fetch, Primitive, Program, Sharded, Step
from dtx.spmd.instrumentation import after_program_pass


class Placer:
    def __init__(
        self, resolved: ResolvedSpec, placements: Placements, functions: Sequence[Partitioned]
    ) -> None:
        self._resolved, self._placements, self._functions = resolved, placements, functions

    def run(self, room: Sequence[float]) -> None:
        """`room` is each stage's bytes for weights."""
        mesh, stages = self._resolved.mesh, self._resolved.spec.stages
        axes = [
            axis
            for axis in mesh
            if mesh[axis] > 1 and axis in (*self._placements.axes, stages and stages.axis)
        ]
        for each in self._functions if axes else ():
            _chain_sums(each.program)
        if axes:
            self._after_pass("chain_sums")
        if MICRO in mesh:
            _share_among_micro_batches(self._flow(MICRO))
        for axis in axes:
            self._place(self._flow(axis), room if stages and axis == stages.axis else None)
        if axes or MICRO in mesh:
            self._after_pass("place")

    def _after_pass(self, name: str) -> None:
        for part, each in zip(self._resolved.functions, self._functions, strict=True):
            after_program_pass(name, part.function.name, each.program, part.cost_model)

    def _flow(self, axis: str) -> Dataflow:
        cost_models = (part.decision_model for part in self._resolved.functions)
        return Dataflow(
            self._resolved.analysis.model, [*zip(self._functions, cost_models, strict=True)], axis
        )

    def _place(self, flow: Dataflow, room: Sequence[float] | None) -> None:
        given, layers, is_shared = self._given(flow), Layers(flow), bool(flow.differing)
        outputs = list(self._outputs(only_pinned=not is_shared))
        if room is not None and not is_shared:
            units, fixed = cut_into_stages(layers, given, room)
        else:
            copied = layers.unchanged if is_shared else layers.anchors(()).copied
            units = Units(flow, given, copied - given.keys())
            fixed = units.placements(given)
        self._refuse_parted(units, given, fixed)
        if is_shared:
            # The axis splits other tensors, so all runs everywhere unless that would move more.
            placed = {units.of[weight] for weight in layers.sizes if weight in given}
            unplaced = {units.of.get(weight) for weight in layers.sizes} - placed
            fixed = {unit: at for unit, at in fixed.items() if unit not in unplaced}
            undecided = [
                unit for unit in units.single if unit not in fixed and unit not in unplaced
            ]
            joining = followers(units.nets(outputs), undecided, fixed)
            units.single = [unit for unit in units.single if unit in fixed or unit in joining]
        Sender(
            units, line_up(units.nets(), units.single, fixed, flow.mesh[flow.axis]), is_shared
        ).run({*outputs})

    def _given(self, flow: Dataflow) -> dict[Part, int]:
        """The homes that nothing may change, the most binding first."""
        placements, axis, weights = self._placements, flow.axis, {*flow.weights.values()}
        placed = {value: at[axis] for value, at in placements.values.items() if axis in at}
        steps = [
            step
            for step in flow.steps
            if isinstance(step, Compute) and not isinstance(step.kernel, Check)
        ]
        held = (
            (each.held.get(value), at) for value, at in placed.items() for each in self._functions
        )
        pairs: list[tuple[Part, int]] = [
            (step, 0) for step in steps if step.once and not _only_draws(step)
        ]
        pairs += [(weight, at) for weight, at in placed.items() if weight in weights]
        pairs += [
            (flow.makers[value], at)
            for value, at in held
            if value is not None and value in flow.makers
        ]
        pairs += [
            (step, placements.nodes[step.node][axis])
            for step in steps
            if axis in placements.nodes.get(step.node, ())
        ]
        given: dict[Part, int] = {}
        for part, at in pairs:
            given.setdefault(part, at)
        return given

    def _outputs(self, only_pinned: bool) -> Iterator[Sharded]:
        for part, each in zip(self._resolved.functions, self._functions, strict=True):
            pairs = zip(part.outputs.values(), each.program.results, strict=True)
            yield from (
                result
                for output, result in pairs
                if output in self._resolved.pins or not only_pinned
            )

    def _refuse_parted(self, units: Units, given: dict[Part, int], fixed: dict[Part, int]) -> None:
        flow, spec = units.flow, self._resolved.spec
        for weight in (each for each in flow.model.weights if each.handle in given):
            if fixed.get(unit := units.of[weight.handle]) != given[weight.handle]:
                steps = (
                    part for part, own in units.of.items() if own is unit and isinstance(part, Step)
                )
                step = max(
                    steps,
                    key=lambda each: (sum(v in flow.weights for v in each.inputs), each.node.name),
                )
                raise SpecError(
                    [
                        f"{spec.where(self._placements.lines.get(weight.handle))}: {weight.name} cannot live at {flow.axis}="
                        f"{given[weight.handle]}: {step.node.name} ({step.node.op}) works on it directly, and has to "
                        "run elsewhere. Give the variables that this op takes one place, or none."
                    ]
                )


def _share_among_micro_batches(flow: Dataflow) -> None:
    """What is the same for all micro-batches is done once, with the first."""
    handles = (value for step in flow.steps for value in step.inputs if value not in flow.makers)
    shared: list[Sharded | Step] = [
        *flow.makers,
        *handles,
        *(value for each in flow.programs for value in each.args),
    ]
    shared = [value for value in shared if value not in flow.differing]
    for step in flow.steps:
        used = () if isinstance(step, Fetch) else step.inputs
        shared += (
            [step] if step.regions or flow.differing.isdisjoint((*used, *step.outputs)) else []
        )
        if (
            step.effect == Effect.WRITES
            and not step.regions
            and all(MICRO not in v.varying for v in step.inputs)
        ):
            shared += [
                step,
                *step.outputs,
            ]  # Each micro-batch may have worked out the same operands for it.
    for each in shared:
        each.at = each.at.narrowed(MICRO, [0], flow.mesh)


def _chain_sums(program: Program) -> None:
    """Sum many tensors two at a time, so that each device can add its own before any is sent."""
    for each in (program, *(region for step in program.walk() for region in step.regions)):
        steps: list[Step] = []
        for step in each.steps:
            if (
                isinstance(step, Compute)
                and has(step.node, Trait.SUMS_OPERANDS)
                and _are_alike(step)
            ):
                result = step.outputs[0]
                sums = [
                    *(
                        replace(result, name=f"{result.name}/part", anchored=set())
                        for _ in step.inputs[2:]
                    ),
                    result,
                ]
                terms = zip([step.inputs[0], *sums], step.inputs[1:], sums, strict=False)
                steps += [
                    Compute(step.node, [total, term], [new], Primitive.SUM)
                    for total, term, new in terms
                ]
            else:
                steps.append(step)
        each.steps = steps


def _are_alike(step: Step) -> bool:
    kinds = {
        (value.sharding, value.carried, bool(value.ragged))
        for value in (*step.inputs, *step.outputs)
    }
    return len(step.inputs) > 2 and len(kinds) == 1 and step.outputs[0].carried not in HANDLES


def _only_draws(step: Step) -> bool:
    """Other steps that run once do so on device 0, which has their queues and keeps their effects in order."""
    return step.effect == Effect.READS and has(step.node, Trait.RANDOM)
