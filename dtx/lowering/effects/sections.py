"""Cutting a Program into the parts that run when only some outputs are fetched.

TensorFlow runs only what the fetched outputs need, and so a TF1 graph skips the updates behind the others. A section
holds the steps that the same outputs need. It takes the lock by itself, and waits only for sections that run whenever
it does.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

from dtx.analysis.fetches import outputs_needing
from dtx.ir import Function
from dtx.spmd import Collective, Program, Sharded, Step


@dataclass(frozen=True)
class Section:
    outputs: frozenset[str]  # it runs if any of these is fetched
    program: Program


def sections_of(function: Function, program: Program) -> list[Section]:
    """Each comes after those that it may depend on. Most signatures are one section."""
    everything = frozenset(function.output_keys)
    if not function.needed_by:
        return [Section(everything, program)]
    wanted: dict[Sharded, frozenset[str]] = defaultdict(frozenset)
    for key, result in zip(function.output_keys, program.results, strict=True):
        wanted[result] |= {key}
    needs: dict[Step, frozenset[str]] = {}
    for step in reversed(program.steps):
        stated = (outputs_needing(inner.node, function.needed_by) for inner in step.walk())
        needs[step] = (
            frozenset().union(*stated, *(wanted[value] for value in step.outputs)) or everything
        )
        for value in step.used():
            wanted[value] |= needs[step]
    steps: dict[frozenset[str], list[Step]] = defaultdict(list)
    for step in program.steps:
        steps[needs[step]].append(_without_other_sections(step, needs))
    widest_first = sorted(steps, key=len, reverse=True)
    return [Section(outputs, replace(program, steps=steps[outputs])) for outputs in widest_first]


def _without_other_sections(step: Step, needs: dict[Step, frozenset[str]]) -> Step:
    """Small collectives travel together only within one section."""
    if isinstance(step, Collective):
        step.batch = [other for other in step.batch if needs[other] == needs[step]]
    return step
