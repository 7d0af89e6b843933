"""Divides a Program into sections, each of which runs only if certain outputs are fetched.

TensorFlow runs only what the fetched outputs need, and so a TF1 graph skips the updates behind its
other outputs. A section holds the steps that the same set of outputs needs. It takes the lock by
itself, and waits only for the sections that run whenever it does.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

from dtx.ir import Function
from dtx.planning.users import outputs_needing_steps
from dtx.spmd import Collective, Program, Step


@dataclass(frozen=True)
class Section:
    """Some steps of a Program, which run if any of these outputs is fetched."""

    outputs: frozenset[str]
    program: Program


def sections_of(function: Function, program: Program) -> list[Section]:
    """The sections, each after those that it may depend on. Most signatures have only one."""
    if not function.needed_by:
        return [Section(frozenset(function.output_keys), program)]

    outputs_of = outputs_needing_steps(function, program)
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
