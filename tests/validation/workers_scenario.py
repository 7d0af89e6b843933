"""Validates models on real workers, and prints what happened as JSON.

test_on_workers.py runs this script in a network namespace.
"""

import json
import socket
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import dtx
from dtx.runtime.cluster import Workers
from dtx.tf import protos
from dtx.tf.graphs import all_nodes
from dtx.validation.spreading import large_tables
from tests.support import spreadable
from tests.support.runtime import expand, export, normal, report_of


def record_session_targets():
    targets, open_session = set(), tf.compat.v1.Session

    def recording(target="", *arguments):
        targets.add(target)
        return open_session(target, *arguments)

    tf.compat.v1.Session = recording
    return targets


def with_a_wrong_op(folder):
    def serve(m, x):
        x = tf.sigmoid(spreadable.through(x, spreadable.kernels(m)[:4]), "gate")
        return {"y": spreadable.through(x, spreadable.kernels(m)[4:])}

    model = export(folder / "model", serve, spreadable.ROWS, **spreadable.KERNELS)
    file = expand(model, folder / "out", mesh="d=3") / "saved_model.pb"
    saved = protos.SavedModel.FromString(file.read_bytes())
    for node in all_nodes(saved.meta_graphs[0].graph_def):
        if node.op == "Sigmoid":
            node.op = "Sin"
    file.write_bytes(saved.SerializeToString())
    return folder / "out"


def wide_outputs(folder):
    """Outputs of several pieces, and of each kind of element."""

    def serve(m, x):
        y = x @ m.w
        return {"y": y, "signs": y > 0, "text": tf.as_string(x), "sum": tf.reduce_sum(x)}

    return export(folder / "model", serve, spreadable.ROWS, w=normal(8, 300_000))


def cancelling(folder):
    """Its output is nothing but rounding noise, which only the jittered original can show."""

    def serve(m, x):
        y = x @ m.w * 1000
        return {"noise": tf.reduce_sum(y - tf.reduce_mean(y, 0), 0), "y": y}

    return export(folder / "model", serve, spreadable.ROWS, w=normal(8, 8))


def scenario(root):
    large_tables.PART_BYTES = 320
    builds = [*spreadable.MODELS, wide_outputs, cancelling]
    outs = {
        build.__name__: expand(
            build(root / build.__name__), root / f"{build.__name__}-out", mesh="d=3"
        )
        for build in builds
    }
    layers = root / "layers/model"
    outs["stages"] = expand(layers, root / "stages-out", stages=3, micro_batches=2)
    outs["wrong"] = with_a_wrong_op(root / "wrong")
    greedy = expand(spreadable.greedy(root / "greedy"), root / "greedy-out", mesh="d=3")
    np.savez(root / "x.npz", x=normal(2, 8))

    seen = {}
    # A timeout that no worker starts within.
    with Workers(3, None, True, timeout=0.5).connect(3) as cluster:
        file = root / "cluster.json"
        file.write_text(json.dumps({"worker": [task.address for task in cluster.tasks]}))
        where = {"cluster": file, "trust_network": True}
        targets = record_session_targets()
        for name, out in outs.items():
            try:
                seen[name] = dtx.validate(out, **where)
            except dtx.ValidationError:
                seen[name] = report_of(out)["validation"]
        seen["expand"] = dtx.expand(layers, root / "direct", mesh="d=3", **where)["validation"]
        seen["greedy"] = dtx.validate(greedy, inputs=root / "x.npz", **where)
        seen["targets"] = sorted(targets)
        seen["survivors"] = sum(
            worker.process.poll() is None for worker in cluster.processes.values()
        )
    seen["leftovers"] = [path.name for path in root.rglob(".*")]
    return seen


if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
        sys.exit("Workers listen on every interface. Run this under: unshare --map-root-user --net")
    print(json.dumps(scenario(Path(sys.argv[1]))))
