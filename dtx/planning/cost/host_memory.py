"""Counts what CPU devices on workers hold beside their tensors: graphs, inputs and outputs."""

import numpy as np

from dtx.planning.cost.costs import global_bytes
from dtx.planning.cost.scratch import with_allocator_slack
from dtx.planning.topology import Topology
from dtx.sharding import CostModel, PerDevice
from dtx.spmd import Program

# What TensorFlow keeps for an op that it runs: its node, its kernel and its place in an executor.
# The worker that a session talks to keeps as much again for the ops of all devices. This is from a
# chain of 5,000 small ops.
_GRAPH_BYTES_PER_STEP = 8 << 10


def peak_with_host(
    peak: PerDevice, program: Program, cost_model: CostModel, topology: Topology
) -> PerDevice:
    """Each device's peak activations, with its graph, and with those of the host on device 0."""
    if not _runs_on_cpu_workers(cost_model, topology):
        return peak
    at_return = with_allocator_slack(_bytes_at_return(program, cost_model, topology))
    total: PerDevice = np.maximum(peak, at_return) + held_throughout(program, cost_model, topology)
    return total


def held_throughout(program: Program, cost_model: CostModel, topology: Topology) -> PerDevice:
    """The graphs, and the host's copies of the inputs."""
    if not _runs_on_cpu_workers(cost_model, topology):
        return np.zeros(cost_model.mesh.physical.devices, np.int64)
    step_counts = cost_model.zeros()
    for step in program.walk():
        step_counts += cost_model.member_mask(step.place)
    held: PerDevice = cost_model.sum_micro_batches(step_counts) * _GRAPH_BYTES_PER_STEP
    held[0] += held.sum()
    # The first worker has each input in the client's request, and as a tensor.
    held[0] += 2 * sum(global_bytes(value, cost_model) for value in program.args)
    return held


def _runs_on_cpu_workers(cost_model: CostModel, topology: Topology) -> bool:
    """The host then runs in the first worker.

    A GPU has memory of its own, and in one process the inputs and the outputs are the caller's.
    """
    return topology.device_type == "cpu" and topology.process_count(cost_model.mesh.physical) > 1


def _bytes_at_return(program: Program, cost_model: CostModel, topology: Topology) -> PerDevice:
    """What each device holds while the host joins the outputs."""
    mesh = cost_model.mesh.physical
    in_first_worker = np.array(
        [topology.process_of(device, mesh) == 0 for device in range(mesh.devices)]
    )
    at_return = np.zeros(mesh.devices, np.int64)
    for value in program.results:
        blocks = value.local_bytes(cost_model) * cost_model.member_mask(value.place)
        held = cost_model.sum_micro_batches(blocks)
        total = global_bytes(value, cost_model)
        remote = max(total - int(held[in_first_worker].sum()), 0)
        at_return += held
        # What is sent lies in the network's buffers too, at both ends.
        at_return[~in_first_worker] += np.minimum(held[~in_first_worker], remote)
        at_return[0] += 2 * remote
        if value.sharding.axes:
            at_return[0] += total
    return at_return
