"""Taking entries to the devices that data names, and bringing the answers back."""

from collections.abc import Sequence

from dtx.emit import Emitter, Ref
from dtx.ir import DType, dims
from dtx.lowering.transport.fetching import Blocks, blocks_at, by_tensor
from dtx.spmd import Reply, Route


def lower_route(step: Route, inputs: Sequence[Blocks], emitter: Emitter) -> list[Blocks]:
    (*payloads, targets), results = inputs, {}
    for group in step.groups(emitter.mesh):
        parts = [
            [_sorted(emitter.on(d), each[d], targets[d], len(group)) for d in group]
            for each in payloads
        ]
        for at, member in enumerate(map(emitter.on, group)):
            arrived = [[member.received(sender[at]) for sender in each] for each in parts]
            tally = member.op("Pack", *map(member.length, arrived[0]))
            results[member.device] = [*(member.concat(each, 0) for each in arrived), tally]
    return by_tensor(step.at, emitter.mesh, results)


def lower_reply(step: Reply, inputs: Sequence[Blocks], emitter: Emitter) -> Blocks:
    (answers, targets, tallies), result, results = inputs, step.outputs[0], {}
    for group in step.groups(emitter.mesh):
        parts = [
            emitter.on(d).ops("SplitV", answers[d], tallies[d], 0, num_split=len(group))
            for d in group
        ]
        for at, member in enumerate(map(emitter.on, group)):
            shape, rank = result.local_shape(member.mesh, member.device), step.inputs[1].rank
            count = dims.product(shape[:rank])
            flat = member.op("Reshape", targets[member.device], [count])
            places = _sorted(member, member.op("Range", 0, count, 1), flat, len(group))
            rows = [owner[at] for owner in parts]
            if (
                result.sharding.pending
            ):  # A device of another group answers those that went to none.
                unsent = member.op(
                    "Pack",
                    member.length(places[-1]),
                    *(member.ints(s, DType.int64) for s in shape[rank:]),
                )
                rows.append(
                    member.op("Fill", unsent, member.constant(result.nothing, result.dtype))
                )
            order = member.op("InvertPermutation", member.concat(places, 0))
            ordered = member.op("GatherV2", member.concat(rows, 0), order, 0)
            results[member.device] = member.op("Reshape", ordered, shape)
    return blocks_at(step.at, emitter.mesh, results.__getitem__)


def _sorted(device: Emitter, entries: Ref, targets: Ref, members: int) -> list[Ref]:
    """The entries for each member, and then those for none."""
    return device.ops("DynamicPartition", entries, targets, num_partitions=members + 1)
