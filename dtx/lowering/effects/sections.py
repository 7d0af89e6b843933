"""Divides a Program into sections, each of which runs only if certain outputs are fetched.

TensorFlow runs only what the fetched outputs need, and so a TF1 graph skips the updates behind its
other outputs. A section holds the steps that the same set of outputs needs. It takes the lock by
itself, and waits only for the sections that run whenever it does.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

from dtx.analysis.fetches import outputs_needing
from dtx.ir import Function
from dtx.spmd import Collective, Program, Sharded, Step


@dataclass(frozen=True)
class Section:
    """Some steps of a Program, which run if any of these outputs is fetched."""

    outputs: frozenset[str]
    program: Program


def sections_of(function: Function, program: Program) -> list[Section]:
    """The sections, each after those that it may depend on. Most signatures have only one."""
    if not function.needed_by:
        return [Section(frozenset(function.output_keys), program)]

    outputs_of = _outputs_needing_steps(function, program)
    steps: dict[frozenset[str], list[Step]] = defaultdict(list)
    for step in program.steps:
        outputs = outputs_of[step]
        if isinstance(step, Collective):
            # Small collectives travel as a batch only within one section.
            step.batch = [member for member in step.batch if outputs_of[member] == outputs]
        steps[outputs].append(step)
    most_needed_first = sorted(steps, key=len, reverse=True)
    return [
        Section(outputs, replace(program, steps=steps[outputs])) for outputs in most_needed_first
    ]


def _outputs_needing_steps(function: Function, program: Program) -> dict[Step, frozenset[str]]:
    """The keys of the outputs that need each step. A step that none needs runs for all of them."""
    outputs_of_value: dict[Sharded, set[str]] = defaultdict(set)
    for key, result in zip(function.output_keys, program.results, strict=True):
        outputs_of_value[result].add(key)

    outputs_of_step = {}
    for step in reversed(program.steps):
        outputs: set[str] = set()
        for inner in step.walk():
            outputs.update(outputs_needing(inner.node, function.needed_by))
        for value in step.outputs:
            outputs.update(outputs_of_value[value])
        if not outputs:
            outputs.update(function.output_keys)
        outputs_of_step[step] = frozenset(outputs)
        for value in step.used_tensors():
            outputs_of_value[value].update(outputs)
    return outputs_of_step
