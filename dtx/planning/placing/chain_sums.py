"""The `chain_sums` pass: breaks each sum of many tensors into a chain of sums of two.

One AddN runs at one index, so every term would have to be sent there. That is wasteful when a stage
has several terms, as with the outputs of its experts or the gradients of a shared weight. The
additions of a chain are placed one by one, so each stage can add its own terms to the running total
and send on only that. The terms are still added from first to last.

Before:

    %3 = AddN(a, b, c, d)

After:

    %1 = AddN(a, b)
    %2 = AddN(%1, c)
    %3 = AddN(%2, d)
"""

from dataclasses import replace

from dtx.ir import HANDLES
from dtx.rules import Trait, has
from dtx.spmd import Compute, Primitive, Program, Step


def chain_sums(program: Program) -> None:
    """Rewrites a Program in place, and its regions too."""
    steps: list[Step] = []
    for step in program.steps:
        for region in step.regions:
            chain_sums(region)
        steps += _as_chain(step) if _is_long_sum(step) else [step]
    program.steps = steps


def _is_long_sum(step: Step) -> bool:
    """Whether it adds more than two plain tensors, all held in the same way as its result."""
    if not isinstance(step, Compute) or not has(step.node, Trait.SUMS_OPERANDS):
        return False
    forms = {
        (value.sharding, value.block_dtype, bool(value.explicit_indices))
        for value in (*step.inputs, *step.outputs)
    }
    return len(step.inputs) > 2 and len(forms) == 1 and step.outputs[0].block_dtype not in HANDLES


def _as_chain(step: Step) -> list[Step]:
    total, *middle_terms, last_term = step.inputs
    result = step.outputs[0]
    chain: list[Step] = []
    for term in middle_terms:
        partial_sum = replace(result, name=f"{result.name}/part", anchored=set())
        chain.append(Compute(step.node, [total, term], [partial_sum], Primitive.SUM))
        total = partial_sum
    chain.append(Compute(step.node, [total, last_term], [result], Primitive.SUM))
    return chain
