"""Loops and branches.

A functional While has one device of its own, through which its carried tensors would travel. So both are written with
Enter, Merge, Switch and NextIteration, each on the device that holds the tensor. One that is to be compiled moves
nothing, and there each device has a While or a Case of its own.
"""

import functools
from collections.abc import Callable, Sequence

from dtx.emit import DeviceNode, Emitter, Ref, Scope
from dtx.emit.functional import Ending, Functions
from dtx.emit.nodes import argument
from dtx.emit.routing import branch_scope, merge
from dtx.ir import DType, Node
from dtx.lowering.context import Context
from dtx.lowering.fetching import Blocks
from dtx.spmd import Program, Sharded, Step

Lower = Callable[[Context, Program, Scope, Node], list[DeviceNode]]  # a region
After = Sequence[Sequence[DeviceNode]]  # what each device waits for
Lowered = tuple[list[Blocks], Blocks]  # the results, and for each device a token that comes when all is done there
_PARALLEL_TURNS = 10  # TensorFlow's default


def lower_loop(
    context: Context, step: Step, inputs: Sequence[Blocks], scope: Scope, after: After, lower: Lower
) -> Lowered:
    node, (condition, body) = step.node, step.regions
    devices = range(context.mesh.devices)
    outer = context.emitter(0, scope, node)
    frame = context.graph.names.unique(f"{outer.name}/frame")
    testing, running = Scope(scope), Scope(scope)

    def enter(inner: Scope, is_constant: bool, ref: Ref, device: int) -> Ref:
        attrs = {"frame_name": frame, "is_constant": is_constant, "parallel_iterations": _PARALLEL_TURNS}
        entered = outer.on(device).op("Enter", ref, **attrs)
        entered.node.scope = inner
        return entered

    testing.admit, running.admit = (functools.partial(enter, inner, True) for inner in (testing, running))

    # Each device carries a token. It marks the turns there, and orders the effects of one before the next.
    tokens = [outer.on(device).op("Identity", 0) for device in devices]
    for token in tokens:
        token.node.controls += after[token.device]
    merges = [
        [
            outer.on(device, testing).op("Merge", *[enter(testing, False, blocks[device], device)] * 2)
            for device in devices
        ]
        for blocks in (tokens, *inputs)
    ]
    testing.pivots = {device: merges[0][device].node for device in devices}
    context.blocks |= zip(condition.args, merges[1:], strict=True)
    tested = lower(context, condition, testing, node)
    leader = outer.on(0, testing)
    verdict = leader.op("Identity", _truth(leader, context.blocks[condition.results[0]][0], condition.results[0]))
    go_on = leader.op("LoopCond", verdict)  # A frame has only one; TensorFlow tells the other devices.
    switches = [[outer.on(ref.device, testing).typed("Switch", ref, go_on) for ref in blocks] for blocks in merges]
    for switch, end in zip(switches[0], tested, strict=True):
        switch.controls.append(end)
    for switch in (switch for row in switches for switch in row):
        switch.scope = running

    carried = [[outer.on(each.device, running).op("Identity", Ref(each, 1)) for each in row] for row in switches]
    running.pivots = {device: carried[0][device].node for device in devices}
    context.blocks |= zip(body.args, carried[1:], strict=True)
    for value, blocks in zip(body.args, carried[1:], strict=True):
        context.annotate(value, blocks)
    ends = lower(context, body, running, node)
    turn = DeviceNode(frame, "NoOp", 0, [], {}, [], running)  # not in the graph: it stands for the end of a turn
    for row, results in zip(merges, (carried[0], *(context.blocks[value] for value in body.results)), strict=True):
        for device in devices:
            again = outer.on(device, running).op("NextIteration", results[device])
            again.node.controls += [ends[device]] if row is merges[0] else []
            row[device].node.inputs[1] = again
            turn.controls.append(again.node)

    exits = [[outer.on(each.device, running).op("Exit", Ref(each, 0)) for each in row] for row in switches]
    for ref in (ref for row in exits for ref in row):
        ref.node.scope, ref.node.follows = scope, [turn]
    return exits[1:], exits[0]


def lower_branches(
    context: Context, step: Step, inputs: Sequence[Blocks], scope: Scope, after: After, lower: Lower
) -> Lowered:
    node, devices = step.node, range(context.mesh.devices)
    outer = context.emitter(0, scope, node)
    tests = [_tests(outer.on(device), step, inputs[0][device]) for device in devices]
    for device in devices:
        for test in tests[device]:
            test.node.controls += after[device]
    scopes = [
        branch_scope(outer, {device: tests[device][at] for device in devices}, 1) for at in range(len(step.regions))
    ]
    results, tokens = [], []
    for program, inner in zip(step.regions, scopes, strict=True):
        ends = lower(context, program, inner, node)
        results.append([context.blocks[value] for value in program.results])
        tokens.append([outer.on(device, inner).op("Identity", Ref(inner.pivots[device])) for device in devices])
        for token, end in zip(tokens[-1], ends, strict=True):
            token.node.controls.append(end)

    def merged(sides: Sequence[Blocks]) -> Blocks:
        return [merge(outer.on(device), [blocks[device] for blocks in sides], scopes) for device in devices]

    return [merged(sides) for sides in zip(*results, strict=True)], merged(tokens)


def lower_locally(
    context: Context, step: Step, inputs: Sequence[Blocks], scope: Scope, after: After, lower: Lower
) -> Lowered:
    node, devices = step.node, range(context.mesh.devices)
    outer = context.emitter(0, scope, node)
    functions, args, endings = Functions(outer), [], []
    for program in step.regions:
        is_test = node.is_loop and program is step.regions[0]  # It can return nothing but its verdict.
        inner = functions.scope(defers_failures=not is_test)
        carried = inputs if node.is_loop else ()
        args.append([[argument(ref.dtype, device, inner) for device, ref in enumerate(each)] for each in carried])
        context.blocks |= zip(program.args, args[-1], strict=True)
        ends = lower(context, program, inner, node)
        results = [context.blocks[value] for value in program.results]
        if is_test:
            results = [[_truth(outer.on(d, inner), results[0][d], program.results[0]) for d in devices]]
        endings.append([Ending(inner, _column(results, d), [ends[d]] if ends[d].controls else []) for d in devices])
    outputs, tokens = [], []
    for device in devices:
        emitter, own, start = outer.on(device), [each[device] for each in endings], len(context.graph.nodes)
        if node.is_loop:
            carried_here = [_column(each, device) for each in args]
            refs, call = functions.repeat(device, _column(inputs, device), carried_here, *own)
        else:
            index = inputs[0][device]
            if not node.is_indexed:
                index = emitter.cast(emitter.op("LogicalNot", _truth(emitter, index, step.inputs[0])), DType.int32)
            refs, call = functions.choose(device, index, own)
        call.controls += after[device]
        context.served |= dict.fromkeys(context.graph.nodes[start:], step)
        outputs.append(refs)
        tokens.append(emitter.op("Identity", 0))
        tokens[-1].node.controls += functions.finish(call)
    return [list(blocks) for blocks in zip(*outputs, strict=True)], tokens


def _column(tensors: Sequence[Blocks], device: int) -> list[Ref]:
    return [blocks[device] for blocks in tensors]


def _truth(emitter: Emitter, ref: Ref, value: Sharded) -> Ref:
    if value.dtype == DType.bool and value.shape == ():
        return ref
    return emitter.op("ToBool", ref)


def _tests(emitter: Emitter, step: Step, choice: Ref) -> list[Ref]:
    """For each branch, whether it is taken. An index out of range takes the last."""
    if not step.node.is_indexed:
        tests = [emitter.op("Identity", _truth(emitter, choice, step.inputs[0]))]
    else:
        tests = [emitter.op("Equal", choice, index) for index in range(len(step.regions) - 1)]
    never = emitter.constant(False, DType.bool)
    earlier = functools.reduce(functools.partial(emitter.op, "LogicalOr"), tests) if tests else never
    return [*tests, emitter.op("LogicalNot", earlier)]
