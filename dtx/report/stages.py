"""What each stage of a signature holds and does."""

from dtx.planning.cost.timing import Rates
from dtx.planning.plan import FunctionPlan, Plan
from dtx.report.document import Stage, Staging
from dtx.report.names import layer_of
from dtx.rules import Trait, has
from dtx.rules.traits import is_weight
from dtx.spmd import Compute


def describe_stages(plan: Plan, signature: FunctionPlan) -> Staging:
    assert plan.spec.stages is not None
    axis, pipeline = plan.spec.stages.axis, plan.pipeline(Rates(), signature)
    layers = [dict[str, None]() for _ in range(plan.mesh[axis])]
    for step in signature.partitioned.program.walk():
        if isinstance(step, Compute) and (
            step.work or (has(step.node, Trait.PICKS) and is_weight(step.node.inputs[0]))
        ):
            for stage in step.at.along(axis, plan.mesh):
                layers[stage][layer_of(step.node.name)] = None
    figures = map(
        plan.by_stage, (plan.device_weight_bytes(), signature.costs.peak, signature.costs.flops)
    )
    stages = [
        Stage(
            [*names], int(weights), int(peak), int(flops), round(busy / (pipeline.seconds or 1), 4)
        )
        for names, busy, weights, peak, flops in zip(
            layers, pipeline.busy.tolist(), *figures, strict=True
        )
    ]
    return Staging(axis, plan.spec.stages.micro_batches, stages, round(pipeline.idle_share, 4))
