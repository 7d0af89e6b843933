"""Makes the CPU take part in each iteration of a loop in which it sends a GPU an invariant.

TensorFlow's partitioner gives a device the iterations of a loop only if it receives something in
them. A CPU that only brings a size into the loop would send that once, and the GPU would wait for
it for ever in the second iteration.
"""

from collections.abc import Sequence

from dtx.emit import DeviceNode, Ref
from dtx.ir import INDICES, Names
from dtx.lowering.tf_devices import DeviceAssigner


def with_relayed_invariants(
    nodes: Sequence[DeviceNode], assigner: DeviceAssigner, names: Names
) -> list[DeviceNode]:
    """The nodes, and a copy on the CPU between each such invariant and its users on a GPU."""
    relays: dict[Ref, Ref] = {}
    result = []
    for node in nodes:
        if not assigner.is_kept_on_cpu(node):
            for position, ref in enumerate(node.inputs):
                if ref.node.is_loop_invariant and assigner.is_kept_on_cpu(ref.node):
                    if ref not in relays:
                        relays[ref] = Ref(_relay(ref, names))
                        assigner.keep_on_cpu(relays[ref].node)
                        result.append(relays[ref].node)
                    node.inputs[position] = relays[ref]
        result.append(node)
    return result


def _relay(invariant: Ref, names: Names) -> DeviceNode:
    """A copy that waits for each iteration.

    Grappler would fold an Identity of a constant size. DeepCopy is stateful, but takes fewer types.
    """
    scope = invariant.node.scope
    op = "DeepCopy" if invariant.dtype in INDICES else "Identity"
    return DeviceNode(
        name=names.unique(f"{invariant.node.name}/{op}"),
        op=op,
        device=invariant.device,
        inputs=[invariant],
        attrs={"T": invariant.dtype},
        dtypes=[invariant.dtype],
        scope=scope,
        controls=scope.pivot(invariant.device),
    )
