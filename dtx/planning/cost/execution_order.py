"""Models the order in which TensorFlow's executor runs the steps of a Program, for their memory.

The executor starts a node as soon as its operands are there. So a mask or a cast weight that is
needed late is computed at the start and then kept, and independent products run side by side.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from dtx.ir import DType, Effect
from dtx.sharding import Place
from dtx.spmd import Sharded, Step

# How many products or convolutions a device runs at once: the threads of a worker on one core.
CONCURRENT_OPS = 4


def waves(steps: Sequence[Step], awaited: Mapping[Step, Sharded]) -> Iterator[list[Step]]:
    """The steps in groups that run at the same time.

    A light step runs alone, as soon as it can. If there is none, the first few heavy steps that are
    ready run together. A write waits for all steps before it. `awaited` has a further tensor that
    some steps wait for.
    """
    waiting_for, successors = _dependencies(steps, awaited)
    light: list[int] = []  # Both are heaps of the positions of the steps that are ready.
    heavy: list[int] = []
    is_done = [False] * len(steps)
    first_unfinished = 0
    keeps_order = [step.effect == Effect.WRITES for step in steps]

    def release(position: int) -> None:
        step = steps[position]
        heapq.heappush(heavy if step.has_flops or step.regions else light, position)

    for position, count in enumerate(waiting_for):
        if count == 0 and not keeps_order[position]:
            release(position)
    while first_unfinished < len(steps):
        if keeps_order[first_unfinished]:
            keeps_order[first_unfinished] = False
            release(first_unfinished)
        wave = [heapq.heappop(light)] if light else _take_heavy(heavy, steps)
        yield [steps[position] for position in wave]
        for position in wave:
            is_done[position] = True
            for successor in successors[position]:
                waiting_for[successor] -= 1
                if waiting_for[successor] == 0 and not keeps_order[successor]:
                    release(successor)
        while first_unfinished < len(steps) and is_done[first_unfinished]:
            first_unfinished += 1


def _dependencies(
    steps: Sequence[Step], awaited: Mapping[Step, Sharded]
) -> tuple[list[int], dict[int, list[int]]]:
    """For each step, how many others it waits for, and which wait for it."""
    # A tensor's producer, or the latest step that has written to a resource.
    source_of: dict[Sharded, int] = {}
    waiting_for = []
    successors = defaultdict(list)
    for position, step in enumerate(steps):
        used = list(step.used_tensors())
        needed = [*used, awaited[step]] if step in awaited else used
        sources = {source_of[value] for value in needed if value in source_of}
        waiting_for.append(len(sources))
        for source in sources:
            successors[source].append(position)
        source_of.update(dict.fromkeys(step.outputs, position))
        if step.effect == Effect.WRITES:
            source_of.update((value, position) for value in used if value.dtype == DType.resource)
    return waiting_for, successors


def _take_heavy(ready: list[int], steps: Sequence[Step]) -> list[int]:
    """Takes the next wave off a heap. A loop or a branch is a wave by itself."""
    wave = [heapq.heappop(ready)]
    if steps[wave[0]].regions:
        return wave
    running: Counter[Place] = Counter([steps[wave[0]].place])
    while ready:
        step = steps[ready[0]]
        if step.regions or running[step.place] == CONCURRENT_OPS:
            break
        running[step.place] += 1
        wave.append(heapq.heappop(ready))
    return wave
