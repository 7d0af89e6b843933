"""A Program as a TensorFlow graph, with the feeds of its two calls."""

import contextlib
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.auto_control_deps import AutomaticControlDependencies
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from dtx.tf.graphs import all_nodes
from tests.fuzz import swept
from tests.fuzz.moves import MOVES

v1, raw = tf.compat.v1, tf.raw_ops
_MOST_ELEMENTS = 4000
_ERRORS = {
    "float16": 2e-2,
    "bfloat16": 1e-1,
    "float32": 2e-4,
    "complex64": 2e-4,
    "float64": 1e-9,
    "complex128": 1e-9,
}
# TensorFlow's ways to refuse an op while the graph is built.
_REFUSALS = (
    ValueError,
    TypeError,
    IndexError,
    LookupError,
    ZeroDivisionError,
    tf.errors.InvalidArgumentError,
)


@dataclass(eq=False)
class Made:
    tensor: tf.Tensor
    error: float = 0  # how far rounding may move it, relative to its largest element
    is_used: bool = False


@dataclass
class Built:
    graph_def: object
    outputs: dict  # the error that each may have
    feeds: list


def build(program, compiles=True):
    with tf.Graph().as_default() as graph:
        builder = Builder(program, graph, compiles)
        with AutomaticControlDependencies() as ordered:
            builder.start()
            builder.run(program.statements)
            results = [each for each in builder.pool if not each.is_used] + builder.state()
            returned = [ordered.mark_as_return(each.tensor) for each in results]
        outputs = {
            tf.identity(t, f"out{at}").op.name: each.error
            for at, (t, each) in enumerate(zip(returned, results, strict=True))
        }
    graph_def = graph.as_graph_def(add_shapes=True)
    for node in (node for node in all_nodes(graph_def) if node.op.endswith("Case")):
        # As an If is. Else what no branch reads would still be computed.
        node.attr["_lower_using_switch_merge"].b = (
            "_xla_propagate_compile_time_consts" not in node.attr
        )
    return Built(graph_def, outputs, builder.feeds)


def _elements(dtype, shape, rng):
    """Few and small, so that there are ties and zeros, and nothing overflows."""
    numbers = rng.integers(0 if dtype.is_unsigned else -4, 5, shape)
    if dtype == tf.string:
        return np.asarray(np.char.mod("%d", numbers).astype(bytes), object)
    numbers = (
        numbers + 1j * rng.integers(-2, 3, shape)
        if dtype.is_complex
        else numbers > 0
        if dtype.is_bool
        else numbers
    )
    return np.asarray(numbers / 2 if dtype.is_floating else numbers).astype(dtype.as_numpy_dtype)


def _with_corners(array, rng):
    dtype, array = tf.as_dtype(array.dtype), np.array(array)
    if dtype.is_floating:
        corners = [[-0.0], [-0.0, np.nan], [-np.inf], [-0.0, np.nan, np.inf, -np.inf]][
            rng.integers(4)
        ]
    else:
        corners = (
            [-1, 9, 50] if dtype in (tf.int32, tf.int64) else [b"x"] if dtype == tf.string else []
        )
    chosen = rng.random(array.shape) < rng.choice([0, 0.1, 0.5]) * bool(corners)
    array[chosen] = np.array(corners, array.dtype)[
        rng.integers(len(corners) or 1, size=chosen.sum())
    ]
    return array


class Builder:
    """Holds the tensors that a statement may use, and makes its choices."""

    def __init__(self, program, graph, compiles):
        self.pool, self.feeds = [], [{}, {}]
        self._program, self._graph, self._compiles = program, graph, compiles
        self.is_compiled = False  # whether the present statement lies in a compiled function
        self._elements = self.rng = np.random.default_rng(program.seed)
        self._taken = []  # by the present statement
        self._is_smooth = False
        self._handle, self._shape = None, tuple(first for first, _ in program.sizes[:2])
        self._has_swept_state = False

    def start(self):
        for dtype, dims in self._program.inputs:
            sizes = [
                self._program.sizes[at] if len(dims) < 5 or dim < 2 else (1 + dim % 2,) * 2
                for dim, at in enumerate(dims)
            ]
            shapes = [tuple(pair[call] for pair in sizes) for call in (0, 1)]
            arrays = [_elements(tf.as_dtype(dtype), shape, self._elements) for shape in shapes]
            self.pool.append(Made(self._input(arrays)))
        if moves_of(self._program.statements) & {"read", "write"}:
            self._handle = raw.VarHandleOp(
                dtype=tf.int32, shape=self._shape, shared_name="held", name="held"
            )
            first = self._input(
                [_elements(tf.int32, self._shape, self._elements) for _ in range(2)]
            )
            raw.AssignVariableOp(resource=self._handle, value=first)

    def state(self):
        return (
            []
            if self._handle is None
            else [Made(raw.ReadVariableOp(resource=self._handle, dtype=tf.int32))]
        )

    def _input(self, arrays, corners=True):
        name = f"a{len(self.feeds[0])}"
        arrays = [
            arrays[0],
            _with_corners(arrays[1], self._elements)
            if self._program.corners and corners
            else arrays[1],
        ]
        for feed, array in zip(self.feeds, arrays, strict=True):
            feed[name] = array
        shape = [
            first if first == second else None
            for first, second in zip(*(a.shape for a in arrays), strict=True)
        ]
        with self._graph.as_default(), tf.name_scope(""), tf.control_dependencies(None):
            return v1.placeholder(tf.as_dtype(arrays[0].dtype), shape, name)

    def run(self, statements):
        """A statement that TensorFlow refuses to build is left out."""
        for statement in statements:
            around = self.rng, self._taken, self._is_smooth, list(self.pool)
            self.rng, self._taken, made = np.random.default_rng(statement.seed), [], []
            with contextlib.suppress(*_REFUSALS):
                made = [each for each in self._statement(statement) if _is_usable(each.tensor)]
            for each in self._taken if made else ():
                each.is_used = True
            self.rng, self._taken, self._is_smooth, self.pool = around
            self.pool += made

    def _statement(self, statement):
        if statement.move in swept.SWEPT:
            return self._swept(swept.SWEPT[statement.move], statement.operand)
        if statement.move == "compiled":
            return self._compiled(statement.body)
        move = MOVES.get(statement.move)
        self._is_smooth = bool(move and move.smooth)
        usable = self._usable()
        x = self._take(usable[-1 - statement.operand % len(usable)])
        if not move:
            return self._control(statement, x)
        return self._made(move(self, x), move.rounds)

    def _made(self, results, rounds):
        results = [each for each in tf.nest.flatten(results) if isinstance(each, tf.Tensor)]
        inherited = max((each.error for each in self._taken), default=0)
        types = [each.dtype.name for each in (*results, *(each.tensor for each in self._taken))]
        own = max((_ERRORS.get(name, 0) for name in types), default=0) * (rounds or inherited > 0)
        return [Made(each, max(inherited, own) * (each.dtype.name in _ERRORS)) for each in results]

    def _swept(self, case, operand):
        if case.name in swept.WITH_STATE:  # Its variables and tables have fixed names.
            if self._has_swept_state or v1.get_default_graph() is not self._graph:
                return []
            self._has_swept_state = True
        is_touchy = swept.is_touchy(case)
        pairs = zip(case.inputs, swept.second_inputs(case, self.rng), strict=True)
        operands = [
            self._input([swept.drawn(each, self._elements) for each in pair], not is_touchy)
            for pair in pairs
        ]
        first = case.inputs[0]
        fitting = [
            each
            for each in self.pool
            if not each.error and each.tensor.shape.rank == len(first.shape)
        ]
        fitting = [each for each in fitting if each.tensor.dtype == operands[0].dtype]
        takes_any = first.low is None and not (
            first.make or is_touchy or case.name in swept.WITH_STATE
        )
        if fitting and takes_any and self.chance(0.3):
            operands[0] = self._take(fitting[-1 - operand % len(fitting)])
        return self._made(case.function(*operands), case.name not in swept.EXACT)

    def _compiled(self, statements):
        """It hands on all the tensors that it has not used itself."""
        made = []

        def function():
            outer, was_compiled = self.pool, self.is_compiled
            self.pool, self.is_compiled = list(outer), True
            self.run(statements)
            made.extend(each for each in self.pool[len(outer) :] if not each.is_used)
            self.pool, self.is_compiled = outer, was_compiled
            return [each.tensor for each in made]

        # Outside a function, TensorFlow would not order a compiled call among a variable's ops.
        compiled = tf.function(function, autograph=False, jit_compile=self._compiles)
        results = tf.function(lambda: compiled(), autograph=False)()
        return [Made(tensor, each.error) for tensor, each in zip(results, made, strict=True)]

    def _control(self, statement, x):
        """A region returns its last exact tensor that can replace `x`, and a sum of the rest."""

        def region(statements, given):
            outer, self.pool = self.pool, [*self.pool, Made(given, is_used=True)]
            self.run(statements)
            made, self.pool = [each for each in self.pool[len(outer) :] if not each.is_used], outer
            alike = [
                e
                for e in made
                if not e.error and (e.tensor.dtype, e.tensor.shape.rank) == (x.dtype, x.shape.rank)
            ]
            return alike[-1].tensor if alike else given, sum(
                map(_digest, made), tf.constant(0.0, tf.float64)
            )

        if statement.move == "loop":
            turns = self.pick(2, 3, tf.minimum(self.size(), 3))

            def turn(at, carried, total):
                carried, digest = region(statement.body, carried)
                return (
                    at + 1,
                    carried[
                        tuple(slice(8) if size is None else slice(None) for size in carried.shape)
                    ],
                    total + digest,
                )

            shapes = (
                tf.TensorShape([]),
                self.pick(x.shape, tf.TensorShape([None] * x.shape.rank)),
                tf.TensorShape([]),
            )
            start = (0, x, tf.constant(0.0, tf.float64))
            result, total = tf.while_loop(lambda at, *_: at < turns, turn, start, shapes)[1:]
        else:
            sides = [
                lambda part=part: region(part, x)
                for part in (statement.body, statement.body[1:], ())
            ]
            choice = self.size()
            result, total = (
                tf.cond(tf.equal(choice % 2, 0), *sides[:2])
                if statement.move == "branch"
                else tf.switch_case(choice, sides)
            )
        return [Made(total, _ERRORS["float32"]), Made(result)]

    def _usable(self):
        return [each for each in self.pool if self._is_smooth or not each.error]

    def _take(self, made):
        self._taken.append(made)
        return made.tensor

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, share):
        return bool(self.rng.random() < share)

    def axis(self, x):
        return int(self.rng.integers(x.shape.rank))

    def partner(self, x):
        """A tensor of its type, whose shape may be the same, broadcast, or not fit."""
        others = [
            each for each in self._usable() if each.tensor is not x and each.tensor.dtype == x.dtype
        ]
        if others and self.chance(0.4):
            return self._take(self.pick(*others))
        if x.shape.rank and self.chance(0.3):
            return x[(*[slice(None)] * self.axis(x), slice(self.pick(1, self.size())))]
        if x.shape.rank and self.chance(0.5):
            return tf.reverse(x, [self.axis(x)])
        shapes = [
            [size or self.pick(*sizes) for size in x.shape] for sizes in ((2, 4), (1, 1, 2, 3))
        ]
        known = [each for each in self.feeds[0] if x.op.name == each]
        shapes = [feed[known[0]].shape for feed in self.feeds] if known else shapes
        shapes[1] = [1 if self.chance(0.15) else size for size in shapes[1]]
        return self._input([_elements(x.dtype, shape, self._elements) for shape in shapes])

    def index(self):
        """An int32 that is fed, and may be the lowest that there is."""
        return self._input(
            [np.int32(self.pick(0, 1, 2)), np.int32(self.pick(-(2**31), 2**31 - 1, -1, 3))]
        )

    def size(self, depth=2):
        """A small int32, from sizes and inputs."""
        if depth and self.chance(0.4):
            left, right = self.size(depth - 1), self.pick(1, 2, 3, self.size(0))
            combine = self.pick(
                tf.add, tf.subtract, tf.multiply, tf.math.floordiv, tf.math.floormod, tf.minimum
            )
            if self.is_compiled and combine in (tf.math.floordiv, tf.math.floormod):
                right = tf.maximum(
                    right, 1
                )  # XLA leaves a quotient by 0 undefined, and a size from it varies.
            combined = combine(left, right)
            return (
                tf.minimum(combined, 8)
                if self.chance(0.3)
                else combined % 9
                if self.chance(0.3)
                else combined
            )
        ranked = [each.tensor for each in self.pool if each.tensor.shape.rank]
        if not ranked or self.chance(0.25):
            return self._input([np.int32(self.pick(1, 2)), np.int32(self.pick(0, 1, 2, 3, -1))])
        source = self.pick(*ranked)
        return tf.shape(source)[self.axis(source)]

    def indices(self, limit, count=None):
        """A vector of indices, which are below `limit` unless the call has corners."""
        fed = self._input(
            [self._elements.integers(0, 8, size).astype(np.int32) for size in (12, 12)]
        )
        fed = tf.tile(fed, [self.pick(3, 5) if count is None else count // 12 + 1])[
            : self.pick(3, 5) if count is None else count
        ]
        return tf.cast(
            tf.where((fed >= 0) & (fed < 8), fed % tf.maximum(limit, 1), fed),
            self.pick(tf.int32, tf.int64),
        )

    def table(self, shape, is_variable=False):
        """Fed, or else a variable that each call sets to what is fed."""
        fed = self._input(
            [_elements(tf.float32, shape, self._elements) for _ in range(2)], corners=False
        )
        if v1.get_default_graph() is not self._graph and is_variable:
            raise ValueError("a loop or a branch cannot declare a variable")
        if not is_variable and (v1.get_default_graph() is not self._graph or self.chance(0.3)):
            return fed
        return self._set_to(fed)

    def hash_table(self, key_dtype):
        with self._graph.as_default(), tf.name_scope(""), tf.control_dependencies(None):
            name = f"hashed_{len(self._graph.get_operations())}"
            return raw.MutableHashTableV2(
                key_dtype=key_dtype, value_dtype=tf.int64, shared_name=name, name=name
            )

    def generator_state(self, length):
        return self._set_to(self._input([self._elements.integers(0, 99, length) for _ in range(2)]))

    def _set_to(self, fed):
        name, dtype = fed.op.name, fed.dtype
        with self._graph.as_default(), tf.name_scope(""), tf.control_dependencies(None):
            handle = raw.VarHandleOp(
                dtype=dtype, shape=fed.shape, shared_name=name, name=f"table_{name}"
            )
            raw.AssignVariableOp(resource=handle, value=fed)
        return BaseResourceVariable(
            dtype.is_floating, fed.shape, dtype, handle, handle_name=name, unique_id=name
        )

    def variable(self):
        return self._handle, self._shape


def moves_of(statements):
    return {move for each in statements for move in (each.move, *moves_of(each.body))}


def _is_usable(tensor):
    count = tensor.shape.num_elements() or 0
    return (
        tensor.shape.rank is not None
        and count <= _MOST_ELEMENTS
        and tensor.dtype not in (tf.variant, tf.resource)
    )


def _digest(made):
    """A number that depends on a tensor's size, and on its elements unless rounding matters."""
    x = made.tensor
    if made.error > _ERRORS["float32"] or x.dtype == tf.string:
        return tf.cast(tf.size(x), tf.float64)
    x = tf.cast(tf.math.real(x) if x.dtype.is_complex else x, tf.float64)
    return tf.reduce_sum(tf.where(tf.math.is_finite(x), tf.tanh(x) + 2, 5))
