"""GraphDefs as validation prepares them: pruned, checked for unsafe ops, and fit for a CPU."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from dtx.errors import InputError, ModelError
from dtx.runtime.recipe import Endpoints, Recipe
from dtx.runtime.session import Session, session_config
from dtx.tf import protos
from dtx.tf.channels_first import transpose_channels_first
from dtx.tf.graphs import Dependencies, all_nodes, refuse_unsafe_ops

HERE = Path("here")


def graph_of(build):
    with tf.Graph().as_default() as graph:
        tf.identity(build(), name="result")
    return protos.GraphDef.FromString(graph.as_graph_def().SerializeToString())


@pytest.mark.parametrize(
    ("effect", "cause"),
    [
        (lambda: tf.io.write_file("never", "x"), r"\(WriteFile\) writes files"),
        (lambda: tf.print("x", output_stream="file://never"), r"\(PrintV2\) writes files"),
        (lambda: tf.py_function(print, [], []), r"\(EagerPyFunc\) calls Python"),
    ],
)
def test_unsafe_ops_are_found_in_nested_functions(effect, cause):
    @tf.function(autograph=False)
    def branch():
        tf.print("harmless")
        return tf.cond(tf.random.uniform([]) > 1, lambda: (effect(), 1.0)[1], lambda: 0.0)

    dependencies = Dependencies(graph_of(lambda: tf.constant(1.0, name="safe") + branch()), HERE)
    with pytest.raises(InputError, match=f"(?s)--allow-unsafe-ops.*{cause}"):
        refuse_unsafe_ops(dependencies.pruned(["result:0"]), HERE)
    safe = dependencies.pruned(["safe:0"])
    assert [node.name for node in all_nodes(safe)] == ["safe"]


@pytest.mark.parametrize("name", ["../other", "/other"])
def test_assets_cannot_lead_outside_the_model(name):
    with pytest.raises(ModelError, match="lies outside"):
        Recipe.of_saved_model(protos.MetaGraphDef(asset_file_def=[{"filename": name}]), HERE, [])


def windows(first):
    """Window ops and their gradients, flattened in channels-last order."""
    rng, results = np.random.default_rng(0), []
    for rank in (2, 3):
        form = f"NC{'DHW'[-rank:]}" if first else f"N{'DHW'[-rank:]}C"
        image = tf.constant(rng.standard_normal((2, *(6, 7, 8)[:rank], 4)), tf.float32)
        kernel = tf.constant(rng.standard_normal((*(3, 2, 2)[:rank], 4, 3)), tf.float32)
        x, strides = (
            tf.experimental.numpy.moveaxis(image, -1, 1) if first else image,
            [1, 2, 1][:rank],
        )
        ys = [
            tf.nn.convolution(x, kernel, strides, "SAME", form),
            tf.nn.max_pool(x, [3, 2, 2][:rank], strides, "SAME", form),
            tf.nn.avg_pool(x, [3, 2, 2][:rank], strides, "VALID", form),
        ]
        if rank == 2:
            padding = (
                [[0, 0], [0, 0], [2, 1], [0, 3]] if first else [[0, 0], [2, 1], [0, 3], [0, 0]]
            )
            ys += [tf.nn.conv2d(x, kernel, 1, padding, form), tf.nn.depth_to_space(x, 2, form)]
            ys.append(tf.nn.depthwise_conv2d(x, kernel, [1] * 4, "SAME", form))
        for y in ys:
            gradients = tf.gradients(y * y, [image, kernel], unconnected_gradients="zero")
            results += [tf.experimental.numpy.moveaxis(y, 1, -1) if first else y, *gradients]
    return tf.concat([tf.reshape(result, [-1]) for result in results], 0)


def result_of(graph):
    with Session(session_config()) as program:
        program.load(Recipe(HERE, graph, {"s": Endpoints({}, {"y": "result:0"})}))
        return program.call(["s"], {})[0]["y"]


@pytest.mark.parametrize(
    "wrap", [lambda build: build, lambda build: tf.function(build, autograph=False)]
)
def test_channels_first_ops_run_through_transposes(wrap):
    graph = graph_of(wrap(lambda: windows(first=True)))
    assert transpose_channels_first(graph)
    assert not any(
        "data_format" in n.attr and n.attr["data_format"].s.startswith(b"NC")
        for n in all_nodes(graph)
    )
    np.testing.assert_allclose(
        result_of(graph), result_of(graph_of(lambda: windows(first=False))), atol=1e-2, rtol=1e-4
    )
