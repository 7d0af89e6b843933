"""Lowers Route and Reply: an all-to-all whose destinations depend on data, and its way back."""

from collections.abc import Sequence

from dtx.emit import Emitter, Ref
from dtx.ir import DType, dims
from dtx.lowering.transport.blocks import Blocks, blocks_at, blocks_by_tensor
from dtx.spmd import Reply, Route


def lower_route(step: Route, inputs: Sequence[Blocks], emitter: Emitter) -> list[Blocks]:
    """Sends each entry of the payloads to the member of its group that the last input names.

    The results are the payloads as they arrive, and then the number of entries from each sender.
    """
    *payloads, targets = inputs
    results = {}
    for group in step.groups(emitter.mesh):
        # Indexed by payload, then by sender, then by receiver.
        outgoing = []
        for payload in payloads:
            outgoing.append(
                [
                    _by_target(emitter.on(sender), payload[sender], targets[sender], len(group))
                    for sender in group
                ]
            )
        for position, device in enumerate(group):
            receiver = emitter.on(device)
            # Indexed by payload, then by sender.
            incoming = [
                [receiver.received(by_receiver[position]) for by_receiver in by_sender]
                for by_sender in outgoing
            ]
            counts = receiver.op("Pack", *(receiver.length(entries) for entries in incoming[0]))
            results[device] = [*(receiver.concat(by_sender, 0) for by_sender in incoming), counts]
    return blocks_by_tensor(step.place, emitter.mesh, results)


def lower_reply(step: Reply, inputs: Sequence[Blocks], emitter: Emitter) -> Blocks:
    """Returns the answer to each routed entry to the device that sent the entry."""
    answers, targets, counts = inputs
    results = {}
    for group in step.groups(emitter.mesh):
        # Indexed by the device that answers, then by the one that asked.
        outgoing = [
            emitter.on(owner).ops("SplitV", answers[owner], counts[owner], 0, num_split=len(group))
            for owner in group
        ]
        for position, device in enumerate(group):
            incoming = [by_asker[position] for by_asker in outgoing]
            results[device] = _in_asked_order(step, emitter.on(device), incoming, targets[device])
    return blocks_at(step.place, emitter.mesh, results)


def _in_asked_order(step: Reply, asker: Emitter, incoming: Sequence[Ref], targets: Ref) -> Ref:
    """Arranges the answers from each member of a group in the order of the asker's entries."""
    result = step.outputs[0]
    shape = result.local_shape(asker.mesh, asker.device)
    targets_rank = step.inputs[1].rank
    entries = dims.product(shape[:targets_rank])
    flat_targets = asker.op("Reshape", targets, [entries])
    positions = _by_target(asker, asker.op("Range", 0, entries, 1), flat_targets, len(incoming))

    answers = list(incoming)
    if result.sharding.pending:
        # A device of another group answers the entries that went to no member of this one. They
        # are filled with the neutral element of the pending reduction.
        unsent = asker.length(positions[-1])
        answer_shape = [asker.ints(size, DType.int64) for size in shape[targets_rank:]]
        filler_shape = asker.op("Pack", unsent, *answer_shape)
        answers.append(
            asker.op("Fill", filler_shape, asker.constant(result.neutral_element, result.dtype))
        )

    order = asker.op("InvertPermutation", asker.concat(positions, 0))
    ordered = asker.op("GatherV2", asker.concat(answers, 0), order, 0)
    return asker.op("Reshape", ordered, shape)


def _by_target(emitter: Emitter, entries: Ref, targets: Ref, members: int) -> list[Ref]:
    """Partitions entries into those for each member of a group, and last those for none."""
    return emitter.ops("DynamicPartition", entries, targets, num_partitions=members + 1)
