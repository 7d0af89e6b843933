"""Lowers a loop or a branch in which no data moves, to a functional While or Case on each device.

XLA can compile that form. It also lets devices run different numbers of iterations.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dtx.emit import DeviceNode, Ref, Scope
from dtx.emit.functional import DeviceRegion, FunctionalBuilder
from dtx.emit.nodes import argument
from dtx.ir import DType
from dtx.lowering.device_graphs.control_flow import (
    ControlFlowStep,
    LoweredControlFlow,
    as_predicate,
)
from dtx.lowering.transport.blocks import Blocks, blocks_at
from dtx.spmd import Program, Sharded


def lower_on_each_device(control_flow: ControlFlowStep) -> LoweredControlFlow:
    """Gives each real device one While or Case, for all its micro-batches together."""
    return _LocalWriter(control_flow).lower()


class _Slot(NamedTuple):
    """Says which block one result of a real device's While or Case is."""

    # The position of the tensor among the step's outputs.
    position: int
    # The device whose block it is, on the mesh with micro-batches.
    member: int


class _LocalWriter:
    def __init__(self, control_flow: ControlFlowStep) -> None:
        self._control_flow = control_flow
        self._context = control_flow.context
        self._step = control_flow.step
        self._outer = control_flow.outer
        self._builder = FunctionalBuilder(control_flow.outer)
        # The results of each real device's op. For a While, they are its operands too.
        self._slots: dict[int, list[_Slot]] = defaultdict(list)
        for position, output in enumerate(self._step.outputs):
            for member in output.place.members(self._context.mesh):
                self._slots[self._outer.on(member).real_device].append(_Slot(position, member))

    def lower(self) -> LoweredControlFlow:
        context, step = self._context, self._step
        regions = [self._lower_region(region) for region in step.regions]

        outputs: list[dict[int, Ref]] = [{} for _ in step.outputs]
        tokens = []
        for device, control_inputs in self._control_flow.control_inputs.items():
            start = len(context.graph.nodes)
            refs, node = self._add_op(device, [by_device[device] for by_device in regions])
            node.controls += control_inputs
            context.attribute_nodes(start, step)
            for slot, ref in zip(self._slots[device], refs, strict=True):
                outputs[slot.position][slot.member] = ref

            token = self._outer.on(device).op("Identity", 0)
            token.node.controls.append(self._builder.completion(node))
            tokens.append(token)

        results = [
            blocks_at(output.place, context.mesh, by_member)
            for output, by_member in zip(step.outputs, outputs, strict=True)
        ]
        return LoweredControlFlow(results, tokens)

    def _lower_region(self, region: Program) -> dict[int, DeviceRegion]:
        """Lowers a region into a function scope, and returns each real device's view of it."""
        is_loop = self._step.node.is_loop
        is_condition = is_loop and region is self._step.regions[0]
        # A loop's condition returns only its predicate, and so cannot return a failure code.
        scope = self._builder.new_scope(defers_failures=not is_condition)
        args = [self._arguments(arg, scope) for arg in region.args]
        self._context.blocks.update(zip(region.args, args, strict=True))
        ends = self._control_flow.lower_region(region, scope)
        results = [self._context.blocks[value] for value in region.results]

        by_device = {}
        for device, end in ends.items():
            if is_condition:
                inner = self._outer.on(device, scope)
                returned = [as_predicate(inner, results[0][device], region.results[0])]
            else:
                returned = self._blocks_on(device, results)
            by_device[device] = DeviceRegion(
                scope,
                returned,
                control_results=[end] if end.controls else [],
                args=self._blocks_on(device, args) if is_loop else [],
            )
        return by_device

    def _add_op(self, device: int, regions: Sequence[DeviceRegion]) -> tuple[list[Ref], DeviceNode]:
        """Adds one real device's While or Case, and returns its results and its node."""
        step, inputs = self._step, self._control_flow.inputs
        if step.node.is_loop:
            condition, body = regions
            return self._builder.add_while(device, self._blocks_on(device, inputs), condition, body)
        index = inputs[0][device]
        if not step.node.is_indexed:
            # An If takes its first branch if the condition is true.
            emitter = self._outer.on(device)
            is_false = emitter.op("LogicalNot", as_predicate(emitter, index, step.inputs[0]))
            index = emitter.cast(is_false, DType.int32)
        return self._builder.add_case(device, index, regions)

    def _arguments(self, value: Sharded, scope: Scope) -> Blocks:
        """A function argument for each block of a tensor."""

        def argument_of(member: int) -> Ref:
            return argument(value.block_dtype, self._outer.on(member).real_device, scope)

        return blocks_at(value.place, self._context.mesh, argument_of)

    def _blocks_on(self, device: int, tensors: Sequence[Blocks]) -> list[Ref]:
        """A real device's blocks of tensors that match the step's outputs, one for each slot."""
        return [tensors[slot.position][slot.member] for slot in self._slots[device]]
