"""Models of several weights, in each of the forms that the original can take on a cluster."""

import keras
import numpy as np
import tensorflow as tf

from tests.support.runtime import export, normal
from tests.support.v1_exports import export_v1, v1, weight

ROWS = {"x": ([None, 8], "float32")}
KERNELS = {f"w{layer}": normal(8, 8 + layer)[:, :8] / 3 for layer in range(6)}


def kernels(module):
    return [getattr(module, name) for name in KERNELS]


def through(x, weights):
    for each in weights:
        x = tf.tanh(x @ each) + x
    return x


def layers(folder):
    return export(folder / "model", lambda m, x: {"y": through(x, kernels(m))}, ROWS, **KERNELS)


def nested_functions(folder):
    """One function, which may not be inlined, serves every layer."""
    spec = tf.TensorSpec([None, 8])

    def serve(m, x):
        for kernel in kernels(m):
            layer = tf.function(lambda x, w=kernel: through(x, [w]), [spec], autograph=False)
            x = tf.function(layer, experimental_attributes={"_noinline": True})(x)
        return {"y": x}

    return export(folder / "model", serve, ROWS, **KERNELS)


def loop_and_branch(folder):
    def serve(m, x):
        def turn(at, x, seen):
            x = through(x, kernels(m)[:4])
            x = tf.cond(at > 0, lambda: through(x, [m.w4]), lambda: through(x, [m.w5]))
            return at + 1, x, seen.write(at, x)

        start = (0, x, tf.TensorArray(tf.float32, 3))
        *_, seen = tf.while_loop(lambda at, *_: at < 3, turn, start)
        return {"y": seen.stack()}

    return export(folder / "model", serve, ROWS, **KERNELS)


def training_step(folder):
    """Each update takes a weight and its momentum, and there is seeded dropout."""
    momenta = {f"m{name}": np.zeros_like(value) for name, value in KERNELS.items()}

    def train(m, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(through(tf.nn.dropout(x, 0.2, seed=3), kernels(m))))
        for name, gradient in zip(KERNELS, tape.gradient(loss, kernels(m)), strict=True):
            handles = {"var": getattr(m, name).handle, "accum": getattr(m, f"m{name}").handle}
            tf.raw_ops.ResourceApplyMomentum(**handles, lr=0.01, grad=gradient, momentum=0.9)
        return {"loss": loss}

    return export(folder / "model", train, ROWS, **KERNELS, **momenta)


def tf1_loop_with_a_vocabulary(folder):
    def build():
        words = v1.placeholder(tf.string, [None], "words")
        pairs = tf.lookup.KeyValueTensorInitializer(["a", "b", "c"], [1, 2, 3])
        ids = tf.lookup.StaticHashTable(pairs, 0).lookup(words)
        x = tf.gather(weight(8, 8, name="table"), ids)
        held = [weight(8, 8, name=f"w{layer}") for layer in range(5)]
        v1.add_to_collection("legacy_init_op", v1.tables_initializer())
        _, y = v1.while_loop(lambda at, _: at < 2, lambda at, x: (at + 1, through(x, held)), (0, x))
        return {"words": words}, {"y": y}

    return export_v1(folder, build)


def keras_3(folder):
    """Its export has each variable twice, so that only the loader of objects can restore it."""
    dense = [keras.layers.Dense(8, "tanh") for _ in range(6)]
    model = keras.Sequential([keras.Input([8], name="x"), *dense])
    model.export(str(folder / "model"), verbose=False)
    return folder / "model"


def large_table(folder, rows=100):
    def serve(m, ids):
        found = tf.gather(m.table, ids) + tf.gather(tf.identity(m.table), ids[:, :1])
        return {"y": through(tf.reduce_sum(found, 1), [m.w0])}

    inputs = {"ids": ([None, 3], "int32")}
    return export(folder / "model", serve, inputs, table=normal(rows, 8), w0=KERNELS["w0"])


def greedy(folder):
    """On more than two rows, it asks for 400 terabytes."""

    def serve(m, x):
        size = tf.where(tf.shape(x)[0] > 2, tf.constant(10**14, tf.int64), 1)
        return {"y": x @ m.w0 + tf.reduce_sum(tf.sin(tf.fill([size], tf.reduce_sum(x))))}

    return export(folder / "model", serve, ROWS, w0=KERNELS["w0"])


MODELS = [
    layers,
    nested_functions,
    loop_and_branch,
    training_step,
    tf1_loop_with_a_vocabulary,
    keras_3,
    large_table,
]
