"""Variables, tables, random numbers, lists and control flow."""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from dtx.rules import RULES
from tests.rules.cases.movement import PAIRS
from tests.support.harness import Case, F, N, op, read_after, variable

raw = tf.raw_ops
X, POSITIVE = F(5, 7), F(5, 7, low=1, high=2)
FLOAT = {"element_dtype": tf.float32}


def updated(name, **attrs):
    def function(x, *operands):
        handle = variable(x)
        return read_after(op(name, **attrs)(handle, *operands), handle)

    return function


def optimizer(name):
    """Fills in each operand by its name and type."""

    def function(x, gradient, indices):
        handles, operands = [], []
        for arg in op_def_registry.get(name).input_arg:
            if arg.type == tf.resource.as_datatype_enum:
                handles.append(variable(x * (0.1 if arg.name == "mg" else 1), arg.name))
            rows = tf.gather(gradient, [4, 0, 2]) if "Sparse" in name else gradient
            given = {
                "grad": rows,
                "delta": rows,
                "indices": indices,
                "global_step": tf.constant(2, tf.int64),
                "lr_power": -0.5,
            }
            operands.append(
                handles[-1]
                if arg.type == tf.resource.as_datatype_enum
                else given.get(arg.name, 0.25)
            )
        step = op(name)(*operands)
        return [read_after(step, handle) for handle in handles]

    return function


def handle_ops(x):
    handle = variable(x)
    with tf.control_dependencies([raw.DisableCopyOnRead(resource=handle)]):
        results = [raw.VarIsInitializedOp(resource=handle), raw.VariableShape(input=handle)]
        results.append(raw.ReadVariableOp(resource=handle, dtype=tf.float32))
    with (
        tf.control_dependencies(results),
        tf.control_dependencies([raw.DestroyResourceOp(resource=handle)]),
    ):
        return [tf.identity(result) for result in results]


def set_slice(x, y):
    handle = variable(x)
    return read_after(
        raw.ResourceStridedSliceAssign(
            ref=handle, begin=[0, 6], end=[5, 0], strides=[1, -2], value=y
        ),
        handle,
    )


def asserted(x):
    with tf.control_dependencies([raw.Assert(condition=tf.reduce_all(x < 99), data=[x])]):
        return x + 1


def in_turn(table, *steps):
    """Run each step on the table after the one before, and return their results."""
    results = []
    for step in steps:
        with tf.control_dependencies(results[-1:]):
            results.append(step(table))
    return [result for result in results if isinstance(result, tf.Tensor)]


def mutable_table(keys):
    return in_turn(
        raw.MutableHashTableV2(key_dtype=tf.int32, value_dtype=tf.int32),
        lambda table: op("LookupTableImportV2")(table, [0, 1], [10, 11]),
        lambda table: op("LookupTableInsertV2")(table, [2, 3], [12, 13]),
        lambda table: op("LookupTableRemoveV2")(table, [1]),
        lambda table: op("LookupTableFindV2")(table, keys, -1),
        op("LookupTableSizeV2"),
        lambda table: tf.reduce_sum(
            op("LookupTableExportV2", Tkeys=tf.int32, Tvalues=tf.int32)(table)
        ),
    )


def fixed_table(keys):
    table = raw.HashTableV2(key_dtype=tf.int32, value_dtype=tf.int32)
    return in_turn(
        table,
        lambda t: op("InitializeTableV2")(t, [0, 3], [7, 8]),
        lambda t: op("LookupTableFindV2")(t, keys, -1),
    )


_FOLDER = tempfile.TemporaryDirectory()


def table_from_file(keys):
    (path := Path(_FOLDER.name, "words.txt")).write_text("zero\none\n")
    table = raw.HashTableV2(key_dtype=tf.int64, value_dtype=tf.string)
    load = op("InitializeTableFromTextFileV2", key_index=-1, value_index=-2)
    return in_turn(
        table, lambda t: load(t, str(path)), lambda t: op("LookupTableFindV2")(t, keys, "?")
    )


def stateless(name):
    def function(x, seed):
        key = (
            [*op("StatelessRandomGetKeyCounter")(seed), raw.StatelessRandomGetAlg()]
            if name.endswith("V2")
            else [seed]
        )
        bounds = [3, 99] if "UniformInt" in name else []
        attrs = {"dtype": tf.int32} if "FullInt" in name else {}
        return x + tf.cast(op(name, **attrs)(tf.shape(x), *key, *bounds), tf.float32)

    return function


def generator(state):
    handle = variable(state)
    first = op("RngReadAndSkip")(handle, 1, tf.constant(5, tf.uint64))
    return first, read_after(first, handle, tf.int64)


def stateful(name):
    """The numbers differ from the original's, so only their range is compared.

    test_random.py tests the rest.
    """
    bounds = [0, 9] if name.endswith("Int") else []
    attrs = {} if bounds else {"dtype": tf.float32}
    return lambda x: tf.where(tf.abs(op(name, **attrs)(tf.shape(x), *bounds)) < 10, x, 0)


def list_ops(x):
    shape = tf.shape(x)[1:]
    items = raw.TensorListFromTensor(tensor=x, element_shape=shape)
    first = raw.TensorListGetItem(input_handle=items, index=1, element_shape=shape, **FLOAT)
    items = raw.TensorListPushBack(
        input_handle=raw.TensorListSetItem(input_handle=items, index=0, item=first), tensor=-first
    )
    items, last = raw.TensorListPopBack(input_handle=items, element_shape=shape, **FLOAT)
    items = raw.TensorListScatterIntoExistingList(
        input_handle=raw.TensorListResize(input_handle=items, size=5), tensor=x[:2], indices=[4, 1]
    )
    return [
        last,
        raw.TensorListStack(input_handle=items, element_shape=shape, **FLOAT),
        raw.TensorListGather(input_handle=items, indices=[4, 0], element_shape=shape, **FLOAT),
        raw.TensorListLength(input_handle=items),
    ]


def new_lists(x):
    shape = tf.shape(x)[1:]
    lists = [
        raw.TensorListSetItem(
            input_handle=raw.TensorListReserve(element_shape=-1, num_elements=2, **FLOAT),
            index=1,
            item=x[0],
        ),
        raw.TensorListPushBack(
            input_handle=raw.EmptyTensorList(element_shape=-1, max_num_elements=-1, **FLOAT),
            tensor=x[1],
        ),
        raw.TensorListScatterV2(tensor=x, indices=[2, 0, 1], element_shape=shape, num_elements=3),
    ]
    stacks = [
        raw.TensorListStack(input_handle=items, element_shape=shape, **FLOAT) for items in lists
    ]
    return [*stacks, raw.TensorListElementShape(input_handle=lists[2], shape_type=tf.int32)]


def recurrent(x, w):
    def step(t, state, states):
        state = tf.tanh(x[t] + state @ w)
        return t + 1, state, states.write(t, state)

    start = (0, tf.zeros_like(x[0]), tf.TensorArray(tf.float32, tf.shape(x)[0]))
    return tf.while_loop(lambda t, *_: t < tf.shape(x)[0], step, start)[2].stack()


def nested(x):
    def inner(i, y):
        y = tf.while_loop(lambda z: tf.reduce_max(tf.abs(z)) < 9, lambda z: [z * 2], [y])[0] / 7
        return i + 1, tf.cond(
            tf.reduce_sum(y) > 0.1, lambda: y - tf.reduce_mean(y, 0), lambda: y + x
        )

    return tf.while_loop(lambda i, _: i < 3, inner, (0, x))[1]


def branches(x, index):
    return [
        tf.switch_case(index + k, [lambda: x + 1, lambda: x[::-1], lambda: tf.nn.softmax(x)])
        for k in range(4)
    ]


def optional(x, index):
    maybe = tf.cond(index < 1, lambda: raw.OptionalFromValue(components=[x]), raw.OptionalNone)
    value = raw.OptionalGetValue(optional=maybe, output_types=[x.dtype], output_shapes=[x.shape])
    return value, raw.OptionalHasValue(optional=maybe)


def effects_in_control_flow(x, index):
    handle = variable(x)

    def add(amount):
        with tf.control_dependencies([raw.AssignAddVariableOp(resource=handle, value=amount)]):
            return tf.identity(1)

    def step(i):
        doubled = add(raw.ReadVariableOp(resource=handle, dtype=tf.float32))
        with tf.control_dependencies([doubled]):
            chosen = tf.cond(i > 0, lambda: add(x), lambda: 1)
        with tf.control_dependencies([chosen]):
            return [i + tf.switch_case(index, [lambda: add(-x / 2), lambda: 1])]

    return read_after(tf.while_loop(lambda i: i < 3, step, [0])[0], handle)


def traced(function):
    """Inside a tf.function, control flow is functional and side effects are ordered."""
    return tf.function(function, autograph=False)


CASES = [
    *(
        Case(name, "ff", updated(name), [X, X], dynamic=False)
        for name in ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
    ),
    *(
        Case(
            name,
            "ff",
            optimizer(name),
            [POSITIVE, X, N(3, make=lambda _: np.array([3, 0, 4]))],
            dynamic=False,
        )
        for name in RULES
        if name.startswith(("ResourceApply", "ResourceSparseApply"))
    ),
    *(
        Case(
            name,
            "ff",
            updated(name),
            [X, N(3, make=lambda _: np.array([3, 0, 4])), F(3, 7, low=1, high=2)],
            dynamic=False,
        )
        for name in (
            f"ResourceScatter{kind}"
            for kind in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Update")
        )
    ),
    Case(
        "ResourceScatterAdd of a scalar, twice to one row",
        "ff",
        updated("ResourceScatterAdd"),
        [X, N(3, 2), F()],
        dynamic=False,
    ),
    *(
        Case(name, "fff", updated(name), [F(5, 7, 3), PAIRS, F(11, 3)], dynamic=False)
        for name in (f"ResourceScatterNd{kind}" for kind in ("Add", "Sub", "Min", "Max", "Update"))
    ),
    Case(
        "ResourceGather",
        "pf",
        lambda x, i: op("ResourceGather", dtype=tf.float32)(variable(x), i),
        [X, N(3, 2)],
        dynamic=False,
    ),
    Case(
        "ResourceGatherNd",
        "pp",
        lambda x, i: op("ResourceGatherNd", dtype=tf.float32)(variable(x), i),
        [X, PAIRS],
        dynamic=False,
    ),
    Case("ResourceStridedSliceAssign", "fp", set_slice, [X, F(5, 3)], dynamic=False),
    Case("ops on a handle", "ff", handle_ops, [X], dynamic=False),
    Case("Assert", "pp", asserted, [X]),
    Case("mutable table", "ff", mutable_table, [N(5, 7)]),
    Case("fixed table", "ff", fixed_table, [N(5, 7)]),
    Case("table from a file", "f", table_from_file, [N(5, dtype="int64")]),
    *(
        Case(name, "ff", stateless(name), [X, N(2)])
        for name in RULES
        if name.startswith(("StatelessRandom", "StatelessTruncated")) and "Get" not in name
    ),
    Case(
        "StatelessMultinomial",
        "ww",
        lambda x, seed: op("StatelessMultinomial")(x, 2, seed),
        [X, N(2)],
    ),
    Case("RngReadAndSkip", "w", generator, [N(3, dtype="int64")], dynamic=False),
    *(
        Case(name, "pp", stateful(name), [X])
        for name in ("RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal")
    ),
    Case("list ops", "wff", list_ops, [F(3, 5, 7)]),
    Case("new lists", "wff", new_lists, [F(3, 5, 7)]),
    Case("recurrent loop", "wfp", traced(recurrent), [F(3, 5, 7), F(7, 7)]),
    Case("nested control flow", "pp", traced(nested), [X]),
    Case("optionals", "ff", traced(optional), [X, N(high=1)]),
    Case("branches", "pp", traced(branches), [X, N(high=1)]),
    Case("effects in control flow", "ff", effects_in_control_flow, [X, N(high=1)], dynamic=False),
]
