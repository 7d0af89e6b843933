"""Queries that need the full import of TensorFlow: all ops, kernels and shape functions."""

import functools

import tensorflow as tf
from tensorflow.python.client import pywrap_tf_session as c_api

from dtx.tf.ops.custom_ops import CustomOps


@functools.cache
def _register(custom: CustomOps) -> None:
    custom.register(tf)


def op_list(custom: CustomOps) -> bytes:
    """The serialized OpList of all ops, these custom ones included."""
    _register(custom)
    return bytes(c_api.TF_GetBuffer(c_api.TF_GetAllOpList()))


def kernel_list(custom: CustomOps) -> bytes:
    """The serialized KernelList of all kernels, those of these custom ops included."""
    _register(custom)
    return bytes(c_api.TF_GetBuffer(c_api.TF_GetAllRegisteredKernels()))


def kernel_list_with_xla() -> bytes:
    """As `kernel_list`, with XLA's kernels too, which are registered when the devices start."""
    tf.config.list_logical_devices()
    return kernel_list(CustomOps())


def infer_shapes(
    graph_def: bytes, node_name: str, custom: CustomOps
) -> list[list[int | None] | None] | str:
    """The shapes of a node's results, or TensorFlow's error message if it rejects the graph."""
    _register(custom)
    try:
        with tf.Graph().as_default():
            graph = tf.compat.v1.GraphDef.FromString(graph_def)
            (node,) = tf.import_graph_def(graph, return_elements=[node_name])
        shapes = [result.shape for result in node.outputs]
        return [None if shape.rank is None else shape.as_list() for shape in shapes]
    except Exception as error:
        return str(error)
