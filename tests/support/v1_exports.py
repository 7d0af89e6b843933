"""Exports in the manner of TensorFlow 1, and calling them as a server does."""

import contextlib
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import control_flow_util

import dtx
from dtx.tf import protos
from dtx.tf.signatures import flattened
from tests.support import normal
from tests.support.harness import assert_close

v1 = tf.compat.v1
SERVE = "serving_default"


def weight(*shape, **options):
    return v1.Variable(normal(*shape) / shape[0] ** 0.5, use_resource=False, **options)


def dense():
    x = v1.placeholder(tf.float32, [None, 6], "x")
    return {"x": x}, {"y": tf.tanh(x @ weight(6, 4, name="w"))}


def export_v1(folder, build, is_functional=False, **others):
    """`build` returns a signature's inputs and outputs, by key. `others` build more signatures.

    With `is_functional`, loops and branches are While and If ops, as under TF2's `tf.compat.v1`.
    """
    with (
        mock.patch.object(control_flow_util, "ENABLE_CONTROL_FLOW_V2", is_functional),
        tf.Graph().as_default(),
    ):
        signatures = {}
        for name, each in {SERVE: build, **others}.items():
            sides = (
                {key: v1.saved_model.build_tensor_info(value) for key, value in side.items()}
                for side in each()
            )
            signatures[name] = v1.saved_model.build_signature_def(
                *sides, "tensorflow/serving/regress"
            )
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            builder = v1.saved_model.Builder(str(folder / "model"))
            builder.add_meta_graph_and_variables(
                session, ["serve"], signatures, v1.get_collection("asset_filepaths")
            )
            builder.save()
    return folder / "model"


def meta_graph_of(model):
    return protos.SavedModel.FromString((model / "saved_model.pb").read_bytes()).meta_graphs[0]


@contextlib.contextmanager
def edited(model):
    meta_graph = meta_graph_of(model)
    yield meta_graph
    (model / "saved_model.pb").write_bytes(
        protos.SavedModel(meta_graphs=[meta_graph]).SerializeToString()
    )


def without_noted_shapes(model):
    with edited(model) as meta_graph:
        for node in meta_graph.graph_def.node:
            node.attr.pop("_output_shapes", None)
    return model


def serve(model, feed):
    with (
        tf.Graph().as_default(),
        v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session,
    ):
        signature = v1.saved_model.loader.load(session, ["serve"], str(model)).signature_def[SERVE]
        inputs, outputs = flattened(signature.inputs), flattened(signature.outputs)
        feeds = {inputs[key].tensor: value for key, value in feed.items()}
        return session.run({key: entry.tensor for key, entry in outputs.items()}, feeds)


def expands(model, *feeds, **options):
    """Check that the model validates, and that the result answers alike. Returns the report."""
    out = model.parent / "out"
    report = dtx.expand(model, out, **{"mesh": "data=2", "force": True} | options)
    assert report["validation"]["passed"] and not report["validation"]["not_compared"]
    for feed in feeds:
        want, got = serve(model, feed), serve(out, feed)
        assert set(got) == set(want)
        for key in want:
            assert_close(np.asarray(got[key]), np.asarray(want[key]))
    return report


def write_records(path, records, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return path


def example(**features):
    kinds = {float: "float_list", int: "int64_list", bytes: "bytes_list"}
    listed = {key: {kinds[type(values[0])]: {"value": values}} for key, values in features.items()}
    return tf.train.Example(features={"feature": listed}).SerializeToString()


class Served:
    """A SavedModel in one session, as TF Serving holds it."""

    def __init__(self, session, path):
        self.session, self._path = session, path
        self._meta = v1.saved_model.loader.load(session, ["serve"], str(path))

    def feeds(self, signature, inputs):
        return {
            self._meta.signature_def[signature].inputs[key].name: value
            for key, value in inputs.items()
        }

    def output_keys(self, signature):
        return sorted(self._meta.signature_def[signature].outputs)

    def call(self, signature, inputs, only=(), timeout_ms=0):
        outputs = self._meta.signature_def[signature].outputs
        fetches = {key: outputs[key].name for key in only or outputs}
        return self.session.run(
            fetches, self.feeds(signature, inputs), v1.RunOptions(timeout_in_ms=timeout_ms)
        )

    def save(self, folder):
        saver = self._meta.saver_def
        self.session.run(
            saver.save_tensor_name, {saver.filename_tensor_name: str(folder / "saved")}
        )

    def restore(self):
        saver = self._meta.saver_def
        self.session.run(
            saver.restore_op_name,
            {saver.filename_tensor_name: str(self._path / "variables/variables")},
        )


@contextlib.contextmanager
def served(path, optimise=True):
    config = v1.ConfigProto(device_count={"CPU": 8}, operation_timeout_in_ms=60_000)
    config.graph_options.rewrite_options.disable_meta_optimizer = not optimise
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        yield Served(session, path)
