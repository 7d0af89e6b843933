"""Lowers loops and branches that span devices, to TensorFlow's control-flow primitives.

A functional While runs on one device, through which all its carried tensors would have to travel.
So loops and branches are built from Enter, Merge, Switch, NextIteration and Exit, each on the
device that holds the tensor. `local_control_flow.py` has the functional form.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dtx.emit import DeviceNode, Emitter, Ref, Scope
from dtx.emit.frames import Frame
from dtx.emit.routing import branch_scope, merge
from dtx.ir import DType, Node
from dtx.lowering.device_graphs.context import Context
from dtx.lowering.transport.blocks import Blocks, blocks_at
from dtx.spmd import Program, Sharded, Step

# TensorFlow's default.
_PARALLEL_ITERATIONS = 10

# A tensor that a loop carries, on each device that holds a block of it.
_Carried = dict[int, Ref]


@dataclass(frozen=True)
class ControlFlowStep:
    """A loop or a branch, with all that is needed to lower it."""

    context: Context
    step: Step
    inputs: Sequence[Blocks]
    # An emitter in the scope around the loop or the branch.
    outer: Emitter
    # For each real device that takes part, the nodes that it must wait for before it starts.
    control_inputs: Mapping[int, Sequence[DeviceNode]]
    # This is `writer.lower_program`, whose module imports this one.
    lower_program: Callable[[Context, Program, Scope, Node, Sequence[int]], dict[int, DeviceNode]]

    @property
    def devices(self) -> list[int]:
        """The real devices that take part."""
        return list(self.control_inputs)

    def lower_region(self, region: Program, scope: Scope) -> dict[int, DeviceNode]:
        """Lowers one of the step's regions, and returns the node that ends it on each device."""
        return self.lower_program(self.context, region, scope, self.step.node, self.devices)


class LoweredControlFlow(NamedTuple):
    results: list[Blocks]
    # For each real device, a tensor that is produced once the loop or the branch has ended there.
    tokens: list[Ref]


def as_predicate(emitter: Emitter, ref: Ref, value: Sharded) -> Ref:
    """Converts a condition of any type and shape to a boolean scalar, as If and While do."""
    if value.dtype == DType.bool and value.shape == ():
        return ref
    return emitter.op("ToBool", ref)


def lower_loop(loop: ControlFlowStep) -> LoweredControlFlow:
    """Builds one frame for all devices. Each carries its own blocks of the loop's tensors.

    Each device also carries a token, ahead of the model's tensors. The token marks the iterations
    on that device, and orders the side effects of one iteration before those of the next.
    """
    writer = _LoopWriter(loop)
    merges = writer.enter()
    switches = writer.test_condition(merges)
    writer.run_body(merges, switches)
    return writer.exit(switches)


class _LoopWriter:
    """The phases of `lower_loop`. Each list of carried tensors starts with the tokens."""

    def __init__(self, loop: ControlFlowStep) -> None:
        self._loop = loop
        self._context = loop.context
        self._outer = loop.outer
        self._condition, self._body = loop.step.regions
        self._frame = Frame(loop.outer, _PARALLEL_ITERATIONS)

    def enter(self) -> list[_Carried]:
        """Brings the initial values into the loop's frame, and returns their Merges."""
        tokens = {}
        for device, control_inputs in self._loop.control_inputs.items():
            tokens[device] = self._outer.on(device).op("Identity", 0)
            tokens[device].node.controls += control_inputs
        initial = [tokens]
        for arg, blocks in zip(self._body.args, self._loop.inputs, strict=True):
            members = arg.place.members(self._context.mesh)
            initial.append({device: blocks[device] for device in members})
        return _map_carried(self._frame.merge, initial)

    def test_condition(self, merges: Sequence[_Carried]) -> list[_Carried]:
        """Lowers the condition, and returns the Switches that it controls."""
        scope = self._frame.condition
        scope.pivots = {device: token.node for device, token in merges[0].items()}
        args = self._as_blocks(_map_carried(self._frame.condition_argument, merges))
        self._context.blocks.update(zip(self._condition.args, args, strict=True))
        ends = self._loop.lower_region(self._condition, scope)

        # A frame has only one LoopCond. TensorFlow sends its value to the other devices.
        leader = self._outer.on(self._loop.devices[0], scope)
        (result,) = self._condition.results
        predicate = as_predicate(leader, self._context.blocks[result][leader.device], result)
        continues = leader.op("LoopCond", leader.op("Identity", predicate))

        switches = _map_carried(functools.partial(self._frame.switch, continues=continues), merges)
        for device, token in switches[0].items():
            token.node.controls.append(ends[device])
        return switches

    def run_body(self, merges: Sequence[_Carried], switches: Sequence[_Carried]) -> None:
        """Lowers the body, and feeds its results back into the Merges."""
        frame = self._frame
        scope = frame.body
        args = _map_carried(frame.argument, switches)
        tokens = args[0]
        scope.pivots = {device: token.node for device, token in tokens.items()}
        for arg, blocks in zip(self._body.args, self._as_blocks(args), strict=True):
            self._context.define(arg, blocks)
        ends = self._loop.lower_region(self._body, scope)

        for device, merged in merges[0].items():
            frame.feed_back(device, merged, tokens[device]).controls.append(ends[device])
        for carried, result in zip(merges[1:], self._body.results, strict=True):
            for device, merged in carried.items():
                frame.feed_back(device, merged, self._context.blocks[result][device])

    def exit(self, switches: Sequence[_Carried]) -> LoweredControlFlow:
        """Takes the final values out of the frame."""
        exits = _map_carried(self._frame.exit, switches)
        return LoweredControlFlow(self._as_blocks(exits), tokens=list(exits[0].values()))

    def _as_blocks(self, carried: Sequence[_Carried]) -> list[Blocks]:
        """The blocks of the model's carried tensors, without the tokens."""
        return [
            blocks_at(arg.place, self._context.mesh, by_device)
            for arg, by_device in zip(self._body.args, carried[1:], strict=True)
        ]


def _map_carried(
    function: Callable[[int, Ref], Ref], carried: Sequence[_Carried]
) -> list[_Carried]:
    """Applies a function to each device's block of each carried tensor."""
    return [{device: function(device, ref) for device, ref in refs.items()} for refs in carried]


def lower_branches(conditional: ControlFlowStep) -> LoweredControlFlow:
    """Lowers each branch under a predicate of its own, and merges their results on each device."""
    context, step, outer = conditional.context, conditional.step, conditional.outer
    devices = conditional.devices

    predicates = {}
    for device in devices:
        choice = conditional.inputs[0][device]
        predicates[device] = _branch_predicates(outer.on(device), step, choice)
        for predicate in predicates[device]:
            predicate.node.controls += conditional.control_inputs[device]
    scopes = [
        branch_scope(outer, {device: predicates[device][branch] for device in devices}, side=1)
        for branch in range(len(step.regions))
    ]

    results_by_branch = []
    tokens_by_branch = []
    for region, scope in zip(step.regions, scopes, strict=True):
        ends = conditional.lower_region(region, scope)
        results_by_branch.append([context.blocks[value] for value in region.results])
        tokens = {}
        for device in devices:
            tokens[device] = outer.on(device, scope).op("Identity", Ref(scope.pivots[device]))
            tokens[device].node.controls.append(ends[device])
        tokens_by_branch.append(tokens)

    def add_merge(by_branch: Sequence[Blocks | Mapping[int, Ref]], device: int) -> Ref:
        return merge(outer.on(device), [refs[device] for refs in by_branch], scopes)

    results = []
    for position, output in enumerate(step.outputs):
        by_branch = [branch_results[position] for branch_results in results_by_branch]
        results.append(
            blocks_at(output.place, context.mesh, functools.partial(add_merge, by_branch))
        )
    merged_tokens = [add_merge(tokens_by_branch, device) for device in devices]
    return LoweredControlFlow(results, merged_tokens)


def _branch_predicates(emitter: Emitter, step: Step, choice: Ref) -> list[Ref]:
    """For each branch, whether it is taken. An index that is out of range takes the last."""
    if step.node.is_indexed:
        predicates = [emitter.op("Equal", choice, index) for index in range(len(step.regions) - 1)]
    else:
        predicates = [emitter.op("Identity", as_predicate(emitter, choice, step.inputs[0]))]
    false = emitter.constant(False, DType.bool)
    takes_earlier_branch = emitter.fold("LogicalOr", predicates) if predicates else false
    return [*predicates, emitter.op("LogicalNot", takes_earlier_branch)]
