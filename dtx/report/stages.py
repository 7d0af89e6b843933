"""Builds the report's account of pipeline stages: the layers, memory and work of each."""

from dtx.planning.plan import FunctionPlan, Plan
from dtx.report.document import Stage, Staging
from dtx.report.names import layer_of
from dtx.rules import Trait, has
from dtx.rules.traits import is_weight
from dtx.spmd import Compute, Step


def describe_stages(plan: Plan, signature: FunctionPlan) -> Staging:
    assert plan.spec.stages is not None
    axis = plan.spec.stages.axis
    busy_shares = plan.busy_shares(signature)
    memory = plan.memory(signature)
    devices_by_stage = zip(*plan.mesh.groups((axis,)), strict=True)
    fullest = [max(devices, key=memory.item) for devices in devices_by_stage]
    weight_bytes = plan.device_weight_bytes[fullest]
    activation_bytes = plan.beside_weights(signature)[fullest]
    flops = plan.by_stage(signature.costs.flops)
    stages = [
        Stage(
            layers=layers,
            weight_bytes=int(weight_bytes[index]),
            activation_bytes=int(activation_bytes[index]),
            flops=int(flops[index]),
            busy_share=round(float(busy_shares[index]), 4),
        )
        for index, layers in enumerate(_layers_by_stage(plan, signature, axis))
    ]
    return Staging(
        axis=axis,
        micro_batches=plan.spec.stages.micro_batches,
        stages=stages,
        idle_share=round(1 - float(busy_shares.mean()), 4),
    )


def _layers_by_stage(plan: Plan, signature: FunctionPlan, axis: str) -> list[list[str]]:
    """For each stage, the layers that have a product or a lookup there, in program order."""
    layers: list[dict[str, None]] = [{} for _ in range(plan.mesh[axis])]
    for step in signature.partitioned.program.walk():
        if _is_product_or_lookup(step):
            for stage in step.place.along(axis, plan.mesh):
                layers[stage][layer_of(step.node.name)] = None
    return [list(names) for names in layers]


def _is_product_or_lookup(step: Step) -> bool:
    if not isinstance(step, Compute):
        return False
    return bool(step.work) or (has(step.node, Trait.GATHERS) and is_weight(step.node.inputs[0]))
