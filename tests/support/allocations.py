"""The peak of memory in TensorFlow's own record of allocations, with no graph optimiser."""

import itertools
import json
from pathlib import Path

import numpy as np
import tensorflow as tf

import dtx

v1 = tf.compat.v1


def traced_peaks(out: Path, signature: str) -> list[int]:
    """For each device, the most bytes that its ops and its blocks of the inputs took at once."""
    report = json.loads((out / "report.json").read_text())
    devices, inputs = len(report["device_weight_bytes"]), report["signatures"][signature]["inputs"]
    config = v1.ConfigProto(
        device_count={"CPU": devices}, inter_op_parallelism_threads=-1
    )  # one op at a time
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    trace = v1.RunMetadata()
    with v1.Session(graph=tf.Graph(), config=config) as session:
        definition = v1.saved_model.load(session, ["serve"], str(out)).signature_def[
            f"{signature}_shards"
        ]
        feeds = {definition.inputs[key].name: _sample(entry) for key, entry in inputs.items()}
        fetches = [info.name for info in definition.outputs.values()]
        session.run(fetches, feeds, v1.RunOptions(trace_level=v1.RunOptions.SOFTWARE_TRACE), trace)
    mesh = dtx.Mesh(report["mesh"])
    blocks = [(dtx.Layout.parse(entry["layout"]), _sample(entry)) for entry in inputs.values()]
    peaks = [
        sum(layout.block(array, mesh, device).nbytes for layout, array in blocks)
        for device in range(devices)
    ]
    for device in trace.step_stats.dev_stats:
        nodes = (node for node in device.node_stats if not node.node_name.startswith("host/"))
        records = [
            each for node in nodes for memory in node.memory for each in memory.allocation_records
        ]
        changes = (each.alloc_bytes for each in sorted(records, key=lambda each: each.alloc_micros))
        peaks[int(device.device.rpartition(":")[2])] += max(
            itertools.accumulate(changes), default=0
        )
    return peaks


def _sample(entry: dict) -> np.ndarray:
    if entry["dtype"] == "string":
        return np.full(entry["sample_shape"], b"a", object)
    return np.ones(entry["sample_shape"], entry["dtype"])
