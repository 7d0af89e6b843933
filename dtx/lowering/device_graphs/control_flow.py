"""Loops and branches.

A functional While has one device of its own, through which its carried tensors would travel. So both are written with
Enter, Merge, Switch and NextIteration, each on the device that holds the tensor. One that is to be compiled moves
nothing, and there each device has a While or a Case of its own.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from dtx.emit import DeviceNode, Emitter, Ref, Scope
from dtx.emit.functional import Ending, Functions
from dtx.emit.nodes import argument
from dtx.emit.routing import branch_scope, merge
from dtx.ir import DType, Node
from dtx.lowering.device_graphs.context import Context
from dtx.lowering.transport.fetching import Blocks, blocks_at
from dtx.spmd import Program, Sharded, Step

Lower = Callable[
    [Context, Program, Scope, Node, Sequence[int]], dict[int, DeviceNode]
]  # a region, on some devices
After = Mapping[
    int, Sequence[DeviceNode]
]  # the real devices that take part, and what each waits for
Lowered = tuple[
    list[Blocks], list[Ref]
]  # the results, and for each of those a token that comes when all is done there
_PARALLEL_TURNS = 10  # TensorFlow's default


def lower_loop(
    context: Context, step: Step, inputs: Sequence[Blocks], scope: Scope, after: After, lower: Lower
) -> Lowered:
    node, (condition, body), mesh = step.node, step.regions, context.mesh
    devices, outer = list(after), context.emitter(0, scope, node)
    frame = context.graph.names.unique(f"{outer.name}/frame")
    testing, running = Scope(scope), Scope(scope)

    def enter(inner: Scope, is_constant: bool, ref: Ref, device: int) -> Ref:
        attrs = {
            "frame_name": frame,
            "is_constant": is_constant,
            "parallel_iterations": _PARALLEL_TURNS,
        }
        entered = outer.on(device).op("Enter", ref, **attrs)
        entered.node.scope = inner
        return entered

    def each_of(
        rows: Sequence[Mapping[int, Ref]], make: Callable[[int, Ref], Ref]
    ) -> list[dict[int, Ref]]:
        return [{device: make(device, ref) for device, ref in row.items()} for row in rows]

    def as_blocks(rows: Sequence[Mapping[int, Ref]]) -> list[Blocks]:
        return [
            blocks_at(value.at, mesh, row.__getitem__)
            for value, row in zip(body.args, rows[1:], strict=True)
        ]

    testing.admit, running.admit = (
        functools.partial(enter, inner, True) for inner in (testing, running)
    )

    # Each device carries a token. It marks the turns there, and orders the effects of one before the next.
    tokens = {device: outer.on(device).op("Identity", 0) for device in devices}
    for device, token in tokens.items():
        token.node.controls += after[device]
    starts = [
        {d: blocks[d] for d in v.at.members(mesh)}
        for v, blocks in zip(body.args, inputs, strict=True)
    ]
    merges = each_of(
        [tokens, *starts],
        lambda d, ref: outer.on(d, testing).op("Merge", *[enter(testing, False, ref, d)] * 2),
    )
    testing.pivots = {device: ref.node for device, ref in merges[0].items()}
    context.blocks |= zip(condition.args, as_blocks(merges), strict=True)
    tested = lower(context, condition, testing, node, devices)
    leader, (holds,) = outer.on(devices[0], testing), condition.results
    verdict = leader.op("Identity", _truth(leader, context.blocks[holds][devices[0]], holds))
    go_on = leader.op(
        "LoopCond", verdict
    )  # A frame has only one; TensorFlow tells the other devices.
    switches = each_of(
        merges, lambda device, ref: outer.on(device, testing).op("Switch", ref, go_on)
    )
    for device, switch in switches[0].items():
        switch.node.controls.append(tested[device])
    for switch in (switch for row in switches for switch in row.values()):
        switch.node.scope = running

    carried = each_of(
        switches, lambda device, ref: outer.on(device, running).op("Identity", Ref(ref.node, 1))
    )
    running.pivots = {device: ref.node for device, ref in carried[0].items()}
    for value, blocks in zip(body.args, as_blocks(carried), strict=True):
        context.blocks[value] = blocks
        context.annotate(value, blocks)
    ends = lower(context, body, running, node, devices)
    turn = DeviceNode(
        frame, "NoOp", 0, [], {}, [], running
    )  # not in the graph: it stands for the end of a turn
    nexts: list[Mapping[int, Ref] | Blocks] = [
        carried[0],
        *(context.blocks[value] for value in body.results),
    ]
    for row, results in zip(merges, nexts, strict=True):
        for device, merged in row.items():
            again = outer.on(device, running).op("NextIteration", results[device])
            again.node.controls += [ends[device]] if row is merges[0] else []
            merged.node.inputs[1] = again
            turn.controls.append(again.node)

    exits = each_of(switches, lambda device, ref: outer.on(device, running).op("Exit", ref))
    for ref in (ref for row in exits for ref in row.values()):
        ref.node.scope, ref.node.follows = scope, [turn]
    return as_blocks(exits), list(exits[0].values())


def lower_branches(
    context: Context, step: Step, inputs: Sequence[Blocks], scope: Scope, after: After, lower: Lower
) -> Lowered:
    node, devices = step.node, list(after)
    outer = context.emitter(0, scope, node)
    tests = {device: _tests(outer.on(device), step, inputs[0][device]) for device in devices}
    for device in devices:
        for test in tests[device]:
            test.node.controls += after[device]
    scopes = [
        branch_scope(outer, {device: tests[device][at] for device in devices}, 1)
        for at in range(len(step.regions))
    ]
    results, tokens = [], []
    for program, inner in zip(step.regions, scopes, strict=True):
        ends = lower(context, program, inner, node, devices)
        results.append([context.blocks[value] for value in program.results])
        tokens.append(
            {
                device: outer.on(device, inner).op("Identity", Ref(inner.pivots[device]))
                for device in devices
            }
        )
        for device, token in tokens[-1].items():
            token.node.controls.append(ends[device])

    def merged(sides: Sequence[Blocks | Mapping[int, Ref]], device: int) -> Ref:
        return merge(outer.on(device), [blocks[device] for blocks in sides], scopes)

    pairs = zip(step.outputs, zip(*results, strict=True), strict=True)
    outputs = [
        blocks_at(value.at, context.mesh, functools.partial(merged, sides))
        for value, sides in pairs
    ]
    return outputs, [merged(tokens, device) for device in devices]


def lower_locally(
    context: Context, step: Step, inputs: Sequence[Blocks], scope: Scope, after: After, lower: Lower
) -> Lowered:
    node, devices, mesh = step.node, list(after), context.mesh
    outer = context.emitter(0, scope, node)
    places = [value.at for value in step.outputs]
    columns = defaultdict(
        list
    )  # for each real device, which block of which result it has, by micro-batch
    for at, member in (
        (at, member) for at, place in enumerate(places) for member in place.members(mesh)
    ):
        columns[outer.on(member).real].append((at, member))

    def column(tensors: Sequence[Blocks], device: int) -> list[Ref]:
        return [tensors[at][member] for at, member in columns[device]]

    def arguments(value: Sharded, inner: Scope) -> Blocks:
        return blocks_at(
            value.at, mesh, lambda member: argument(value.carried, outer.on(member).real, inner)
        )

    functions, args, endings = Functions(outer), [], []
    for program in step.regions:
        is_test = (
            node.is_loop and program is step.regions[0]
        )  # It can return nothing but its verdict.
        inner = functions.scope(defers_failures=not is_test)
        args.append([arguments(value, inner) for value in program.args])
        context.blocks |= zip(program.args, args[-1], strict=True)
        ends, ending = lower(context, program, inner, node, devices), {}
        results = [context.blocks[value] for value in program.results]
        for device, end in ends.items():
            inside = outer.on(device, inner)
            own = (
                [_truth(inside, results[0][device], program.results[0])]
                if is_test
                else column(results, device)
            )
            ending[device] = Ending(inner, own, [end] if end.controls else [])
        endings.append(ending)
    outputs, tokens = [dict[int, Ref]() for _ in places], []
    for device in devices:
        emitter, parts, start = (
            outer.on(device),
            [each[device] for each in endings],
            len(context.graph.nodes),
        )
        if node.is_loop:
            refs, call = functions.repeat(
                device, column(inputs, device), [column(each, device) for each in args], *parts
            )
        else:
            index = inputs[0][device]
            if not node.is_indexed:
                index = emitter.cast(
                    emitter.op("LogicalNot", _truth(emitter, index, step.inputs[0])), DType.int32
                )
            refs, call = functions.choose(device, index, parts)
        call.controls += after[device]
        context.served |= dict.fromkeys(context.graph.nodes[start:], step)
        for (position, member), ref in zip(columns[device], refs, strict=True):
            outputs[position][member] = ref
        tokens.append(emitter.op("Identity", 0))
        tokens[-1].node.controls += functions.finish(call)
    return [
        blocks_at(place, mesh, own.__getitem__) for place, own in zip(places, outputs, strict=True)
    ], tokens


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
    earlier = (
        functools.reduce(functools.partial(emitter.op, "LogicalOr"), tests) if tests else never
    )
    return [*tests, emitter.op("LogicalNot", earlier)]
