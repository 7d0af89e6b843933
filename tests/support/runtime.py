"""Small models, and ways to damage an expanded one, for tests of the runtime and commands."""

import json

import numpy as np
import tensorflow as tf

from dtx import api
from dtx.output.folder import OutputFolder
from dtx.runtime import running
from dtx.tf import protos
from dtx.tf.checkpoint import Checkpoint, CheckpointWriter

MLP_SPEC = {
    "mesh": {"data": 2, "model": 2},
    "inputs": {"x": ["data", None]},
    "variables": {"up": [None, "model"], "down": ["model", None]},
    "outputs": {"y": ["data", None]},
}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def export(path, function, inputs, **weights):
    """Save `function(module, *inputs)`, whose module has `weights` as its variables."""
    module = tf.Module()
    for name, value in weights.items():
        setattr(module, name, tf.Variable(value, name=name))
    specs = [tf.TensorSpec(shape, dtype, name) for name, (shape, dtype) in inputs.items()]
    module.serve = tf.function(lambda *values: function(module, *values), specs, autograph=False)
    tf.saved_model.save(module, str(path), signatures=module.serve)
    return path


def export_mlp(path):
    def mlp(m, x):
        return {
            "y": tf.tanh(
                tf.matmul(tf.nn.relu(x @ m.up), m.down, name="down_product"), name="squash"
            )
        }

    return export(
        path, mlp, {"x": ([None, 5], "float32")}, up=normal(5, 7) / 2, down=normal(7, 3) / 2
    )


def export_trainer(path, rate=0.1, dropout=0.0, seed=None):
    def train(m, x):
        with tf.GradientTape() as tape:
            hidden = tf.nn.dropout(x, dropout, seed=seed) if dropout else x
            loss = tf.reduce_mean(tf.square(hidden @ m.w - 1))
        m.w.assign_sub(rate * tape.gradient(loss, m.w))
        m.count.assign_add(1)
        return {"loss": loss}

    return export(
        path, train, {"x": ([None, 5], "float32")}, w=normal(5, 6), count=0, unused=normal(2)
    )


def expand(model, out, spec=None, **arguments):
    api.expand(model, out, spec=spec, validate=False, **arguments)
    return out


def report_of(out):
    return json.loads((out / "report.json").read_text())


def edit_linked(out, edit):
    """Call `edit` on every node of saved_model.pb."""
    saved = protos.SavedModel.FromString((out / "saved_model.pb").read_bytes())
    for node in saved.meta_graphs[0].graph_def.node:
        edit(node)
    (out / "saved_model.pb").write_bytes(saved.SerializeToString())


def edit_weight(out, key, edit):
    """Rewrite one block, with valid checksums."""
    stored = Checkpoint(out / "variables/variables")
    tensors = {name: (stored.entry(name).dtype, stored.read(name)) for name in stored}
    edit(tensors[key][1])
    with CheckpointWriter(out / "variables/variables") as writer:
        for name, (dtype, value) in tensors.items():
            writer.add(name, dtype, value.shape, [value])


def run(out, *arguments, **options):
    """What `dtx run` does, without its printing."""
    return running.run(OutputFolder(out), *arguments, **options)
