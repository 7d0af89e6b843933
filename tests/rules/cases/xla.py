"""The ops that only compiled functions hold."""

import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops as raw
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2 as numbers

from tests.support.harness import B, Case, F, N
from tests.support.jax_exports import converted

X, CUBE = F(5, 13), F(5, 7, 3)
START = N(2, low=-2, high=14)
DOT = numbers.DotDimensionNumbers(
    lhs_batch_dimensions=[2],
    rhs_batch_dimensions=[0],
    lhs_contracting_dimensions=[1],
    rhs_contracting_dimensions=[2],
)
CONVOLUTION = numbers.ConvolutionDimensionNumbers(
    input_feature_dimension=2,
    input_spatial_dimensions=[1],
    kernel_spatial_dimensions=[0],
    kernel_input_feature_dimension=1,
    kernel_output_feature_dimension=2,
    output_feature_dimension=1,
    output_spatial_dimensions=[2],
)


def of_scalars(function):
    return tf.function(function, autograph=False).get_concrete_function(*[tf.TensorSpec([])] * 2)


def gather(x, at):
    chosen = numbers.GatherDimensionNumbers(
        offset_dims=[0, 2], collapsed_slice_dims=[0], start_index_map=[2, 0], index_vector_dim=0
    )
    return xla.gather(x, at, chosen, [1, tf.shape(x)[1], 2])


def scatter(x, at, rows):
    chosen = numbers.ScatterDimensionNumbers(
        update_window_dims=[1],
        inserted_window_dims=[0],
        scatter_dims_to_operand_dims=[0],
        index_vector_dim=1,
    )
    return xla.scatter(x, at, rows, of_scalars(lambda a, b: a + b), chosen)


def scatter_into_first_column(x, at, items):
    chosen = numbers.ScatterDimensionNumbers(
        inserted_window_dims=[0, 1], scatter_dims_to_operand_dims=[0], index_vector_dim=1
    )
    return xla.scatter(x, at, items, of_scalars(lambda a, b: a + b), chosen)


def convolutions(x, kernel):
    operands = (x, kernel, [2], [[3, -1]], [1], [2])
    return [xla.conv(*operands, CONVOLUTION, use_v2=is_new) for is_new in (False, True)]


def window_sums(x):
    return xla.reduce_window(
        x, 0.0, of_scalars(lambda a, b: a + b), [1, 4], [1, 3], padding=[[0, 0], [2, 1]]
    )


def sorts(x):
    descending = of_scalars(lambda a, b: a > b)
    return [xla.sort(x), *xla.key_value_sort(x, -x), *xla.variadic_sort([x], 1, descending, True)]


def reductions(x):
    attrs = {"dimensions_to_reduce": [1], "reducer": of_scalars(lambda a, b: a + b)}
    return [xla.reduce(x, 0.0, **attrs), *raw.xla_variadic_reduce([x], [0.0], **attrs)]


def copies(x):
    return xla.optimization_barrier(raw.xla_sharding(x), raw.xla_reduce_precision(x, 5, 10))


MOVING = [
    Case(
        "XlaDynamicSlice",
        "pf",
        lambda x, at: xla.dynamic_slice(x, at, [3, tf.shape(x)[1]]),
        [X, START],
    ),
    Case(
        "XlaDynamicSlice of both",
        "pp",
        lambda x, at: xla.dynamic_slice(x, at, [2, 6]),
        [B(5, 13), START],
        dynamic=False,
    ),
    Case("XlaDynamicUpdateSlice", "ff", xla.dynamic_update_slice, [F(7, 13), F(3, 2), START]),
    Case(
        "XlaDynamicUpdateSlice of rows",
        "pf",
        lambda x, at: xla.dynamic_update_slice(x, -x[:2], at),
        [X, START],
    ),
    Case(
        "XlaDynamicUpdateSlice at a known place",
        "fp",
        lambda x, new, at: xla.dynamic_update_slice(x, new, [at, 7]),
        [X, F(2, 9), N(low=-1, high=6)],
        dynamic=(13, 9),
    ),
    Case("XlaGather", "pfw", gather, [CUBE, N(2, 6, low=-1, high=7)]),
    Case("XlaPad", "ppp", lambda x: xla.pad(x, 0.5, [3, -2, 1], [-1, 1, 0], [0, 0, 2]), [CUBE]),
    Case("XlaPad of a scalar", "", lambda x: xla.pad(x, 0.5, *[np.zeros(0, np.int32)] * 3), [F()]),
]
CASES = [
    *MOVING,
    Case("XlaScatter", "ff", scatter, [X, N(3, low=-1, high=7), F(3, 13)], dynamic=(5,)),
    Case(
        "XlaScatter into a column",
        "fw",
        scatter_into_first_column,
        [X, N(3, 1), F(3)],
        dynamic=False,
    ),
    Case(
        "XlaDot",
        "fpf",
        lambda a, b: [xla.dot_general(a, b, DOT, use_v2=is_new) for is_new in (False, True)],
        [CUBE, F(3, 2, 7)],
        dynamic=False,
    ),
    Case(
        "XlaEinsum",
        "fp",
        lambda a, b: raw.xla_einsum(a, b, "mk,nk->nm"),
        [X, F(3, 13)],
        dynamic=False,
    ),
    Case("XlaConv", "fpp", convolutions, [F(5, 13, 6), F(3, 6, 2)], dynamic=(13,)),
    Case("XlaReduceWindow", "fp", window_sums, [X]),
    Case("XlaSort", "fw", sorts, [X], dynamic=False),
    Case("XlaReduce", "fp", reductions, [X], dynamic=False),
    Case("XlaCallModule", "ff", converted(jnp.cbrt), [X], dynamic=False),
    Case("XlaSharding", "ff", copies, [X], dynamic=False),
]
