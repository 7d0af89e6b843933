"""Measures how fast the processors compute and how fast their memory is, with all of them busy."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dtx.calibration.rig import (
    Rig,
    compiled,
    initialize,
    one_after_another,
    random_variable,
    seconds_to_run,
)
from dtx.ir import DType
from dtx.machine import OpKind, Rates
from dtx.runtime.quiet import tf

_WIDTH = 1024  # of the matrices, on a CPU
_GPU_WIDTH = 4096
_WIDE_ROWS = 512  # on a CPU
_NARROW_ROWS = 8
# Together these weights are larger than a cache, as a model's are.
_NARROW_WEIGHTS = 24
_STREAMED_BYTES = 16 << 20
_STREAMED_TENSORS = 8
_GPU_SCALE = 16
_REPEATS = 4
_TINY_OPS = 200
_FUSED_OPS = 8
# Other types than float32 may be emulated and slow. They are first tried on fewer items, which is
# enough if a step takes this long.
_LEAST_SECONDS = 0.012
_FEWER_ITEMS_DIVISOR = 16


class _Probe(NamedTuple):
    """An op of one kind. Its first operand has a leading dimension of any size."""

    op: Callable[..., Any]
    item_shape: Sequence[int]  # of the first operand, without that dimension
    weight_shape: Sequence[int] | None  # of the second operand, if it has one
    operations: int  # for each item
    most_items: int  # on a CPU
    rows: int = 0  # the narrowest dimension, if it is a product or a convolution


def _convolve(image: Any, filters: Any) -> Any:
    return tf.nn.conv2d(image, filters, 1, "SAME")


def _probes(width: int, scale: int) -> dict[OpKind, _Probe]:
    image = (32, 32, 128)
    elements = 32 * 32 * 128

    def on_elements(op: Callable[[Any], Any], most_items: int = 16) -> _Probe:
        return _Probe(op, image, None, elements, most_items)

    return {
        # The operand is one matrix. A GPU takes five times as long for a batch of flat ones.
        OpKind.PRODUCT: _Probe(
            tf.matmul,
            (width,),
            (width, width),
            2 * width**2,
            _WIDE_ROWS,
            rows=min(_WIDE_ROWS * scale, width),
        ),
        OpKind.CONVOLUTION: _Probe(
            _convolve, image, (3, 3, 128, 128), 2 * 9 * 128 * elements, 8, rows=9 * 128
        ),
        # Keras compiles these even in a model that is not compiled.
        OpKind.GROUPED_CONVOLUTION: _Probe(
            compiled(_convolve), image, (3, 3, 16, 128), 2 * 9 * 16 * elements, 16
        ),
        OpKind.DEPTHWISE_CONVOLUTION: _Probe(
            lambda x, filters: tf.nn.depthwise_conv2d(x, filters, [1] * 4, "SAME"),
            image,
            (3, 3, 128, 1),
            2 * 9 * elements,
            16,
        ),
        OpKind.ELEMENTWISE: _Probe(tf.multiply, image, (128,), elements, 16),
        OpKind.TRANSCENDENTAL: on_elements(tf.nn.softmax),
        OpKind.REDUCTION: on_elements(lambda x: tf.reduce_mean(x, -1)),
        OpKind.TRANSPOSE: on_elements(lambda x: tf.transpose(x, [0, 3, 1, 2])),
        OpKind.POOLING: on_elements(lambda x: tf.nn.max_pool2d(x, 3, 2, "SAME")),
        OpKind.SORT: on_elements(lambda x: tf.math.top_k(x, 8).values),
        OpKind.RANDOM: on_elements(lambda x: tf.random.uniform(tf.shape(x))),
        OpKind.STRINGS: _Probe(
            lambda x: tf.strings.to_hash_bucket_fast(tf.as_string(x), 1000), (1024,), None, 2048, 16
        ),
    }


# The types beside float32 that are measured. The others take its rate.
_OTHER_TYPES = {
    OpKind.PRODUCT: (DType.bfloat16, DType.float16, DType.float64),
    OpKind.CONVOLUTION: (DType.bfloat16, DType.float16),
    OpKind.ELEMENTWISE: (DType.bfloat16, DType.float16),
}
# In a model, these mostly overwrite what the op before them has just computed.
_IN_PLACE_KINDS = (OpKind.ELEMENTWISE, OpKind.TRANSCENDENTAL)
_COMPILED_KINDS = (OpKind.PRODUCT, OpKind.CONVOLUTION, OpKind.ELEMENTWISE, OpKind.TRANSCENDENTAL)


class RateKey(NamedTuple):
    kind: OpKind
    dtype: DType
    is_compiled: bool


def rate_keys() -> Iterator[RateKey]:
    """The rates to measure. Under XLA, only products are measured in other types than float32."""
    for is_compiled in (False, True):
        for kind in _COMPILED_KINDS if is_compiled else OpKind:
            yield RateKey(kind, DType.float32, is_compiled)
            if kind == OpKind.PRODUCT or not is_compiled:
                yield from (RateKey(kind, each, is_compiled) for each in _OTHER_TYPES.get(kind, ()))


class Processors:
    """Runs the same work on all processors of a rig at once, so the slowest sets each figure."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._width = _GPU_WIDTH if rig.on_gpus else _WIDTH
        self._scale = _GPU_SCALE if rig.on_gpus else 1
        self._probes = _probes(self._width, self._scale)
        self._step_floor = 0.0
        self._step_floor = self._seconds(tf.no_op)
        self._rough_op_floor = self.op_floor()

    def _seconds(self, build: Callable[[], Any], devices: Sequence[str] = ()) -> float:
        """The time of some ops, without that of starting a step."""
        with self._rig.session() as session:
            targets = self._on_each(build, devices)
            initialize(session)
            return self._beyond_floor(seconds_to_run(session, targets))

    def _on_each(self, build: Callable[[], Any], devices: Sequence[str] = ()) -> list[Any]:
        targets = []
        for device in devices or self._rig.processors:
            with tf.device(device):
                targets.append(build())
        return targets

    def _beyond_floor(self, seconds: float) -> float:
        return max(seconds - self._step_floor, seconds / 10)

    def op_floor(self) -> float:
        return self._seconds(_tiny_ops) / _TINY_OPS

    def compiled_call_floor(self) -> float:
        def calls() -> Any:
            call = compiled(lambda x, weights: tf.tanh(x @ weights))
            x = weights = tf.identity(random_variable([8, 8]))
            for _ in range(_TINY_OPS // 4):
                x = call(x, weights)
            return x

        return self._seconds(calls) / (_TINY_OPS // 4)

    def memory_bandwidth(self) -> float:
        """That of sums of tensors that together are larger than a cache."""
        size = _STREAMED_BYTES * self._scale // 4

        def sums() -> Any:
            tensors = [random_variable([size]) for _ in range(_STREAMED_TENSORS)]
            half = len(tensors) // 2
            return one_after_another(half, lambda at: tensors[at] + tensors[half + at])

        touched = 3 * size * 4 * (_STREAMED_TENSORS // 2)
        return touched / self._seconds(sums)

    def speedup_when_alone(self) -> float:
        """How many times as fast the first processor multiplies while the others are idle."""
        processors = self._rig.processors
        if len(processors) == 1:
            return 1

        def products() -> Any:
            x = random_variable([self._width // 2, self._width])
            weights = random_variable([self._width] * 2)
            return one_after_another(_REPEATS, lambda _: x @ weights)

        with self._rig.session() as session:
            targets = self._on_each(products)
            initialize(session)
            speedup = seconds_to_run(session, targets) / seconds_to_run(session, targets[0])
        return min(max(speedup, 1), len(processors))

    def rate(self, key: RateKey) -> float:
        """The operations in a second. Raises Rejected if the device has no kernel for the op."""
        kind, dtype, is_compiled = key
        probe = self._probes[kind]
        most_items = probe.most_items * (1 if kind == OpKind.STRINGS else self._scale)
        op, operations = probe.op, probe.operations
        if is_compiled and not probe.rows:
            op, operations = _fused_chain(kind), operations * _FUSED_OPS
        op = compiled(op) if is_compiled else op

        with self._rig.session() as session:
            items = tf.compat.v1.placeholder(tf.int32, [])

            def build() -> Any:
                operands = [random_variable([items, *probe.item_shape], dtype.name)]
                if probe.weight_shape:
                    operands.append(random_variable(probe.weight_shape, dtype.name))
                x, *weights = map(tf.identity, operands)
                if kind not in _IN_PLACE_KINDS:
                    return one_after_another(_REPEATS, lambda _: op(x, *weights))
                for _ in range(_REPEATS):
                    x = op(x, *weights)
                return x

            targets = self._on_each(build)
            count = (
                most_items if dtype == DType.float32 else max(most_items // _FEWER_ITEMS_DIVISOR, 1)
            )
            while True:
                initialize(session, {items: count})
                seconds = self._beyond_floor(seconds_to_run(session, targets))
                if count == most_items or seconds >= _LEAST_SECONDS:
                    return operations * count / self._without_op_floor(seconds / _REPEATS)
                count = most_items

    def narrow_rate(self, is_compiled: bool) -> float:
        """That of products with so few rows that reading their weights takes most of the time."""
        width = self._width

        def multiply(x: Any, *weights: Any) -> Any:
            for each in weights:
                x = x @ each
            return x

        def build() -> Any:
            x = random_variable([_NARROW_ROWS, width])
            # Scaled so that the results stay near 1.
            shape = [width, width]
            weights = [tf.Variable(tf.fill(shape, 1 / width)) for _ in range(_NARROW_WEIGHTS)]
            tensors = [tf.identity(each) for each in (x, *weights)]
            return (compiled(multiply) if is_compiled else multiply)(*tensors)

        seconds = self._without_op_floor(self._seconds(build) / _NARROW_WEIGHTS)
        return 2 * _NARROW_ROWS * width**2 / seconds

    def peak_rates(self, measured: Mapping[RateKey, float], narrow_rate: float) -> Rates:
        """The rates that products of any width follow from. All keys are compiled, or none is."""
        by_kind: dict[OpKind, dict[DType, float]] = defaultdict(dict)
        for key, rate in measured.items():
            by_kind[key.kind][key.dtype] = rate
        wide_rate = by_kind[OpKind.PRODUCT][DType.float32]
        half_rate_rows = _half_rate_rows(self._probes[OpKind.PRODUCT].rows, wide_rate, narrow_rate)
        arithmetic = {}
        for kind, by_type in by_kind.items():
            rows = self._probes[kind].rows
            factor = 1 + half_rate_rows / rows if rows else 1
            if DType.float32 in by_type:
                arithmetic[kind] = {dtype: rate * factor for dtype, rate in by_type.items()}
        return Rates(arithmetic, half_rate_rows)

    def _without_op_floor(self, seconds: float) -> float:
        return max(seconds - self._rough_op_floor, seconds / 2)


def _fused_chain(kind: OpKind) -> Callable[..., Any]:
    """Elementwise ops that XLA runs in one pass, so that their arithmetic sets the time."""

    def chain(x: Any, *weights: Any) -> Any:
        y = x
        for _ in range(_FUSED_OPS // 2):
            y = tf.exp(tf.tanh(y)) if kind == OpKind.TRANSCENDENTAL else y * weights[0] - x
        return y

    return chain


def _tiny_ops() -> Any:
    """A chain of `_TINY_OPS` ops of the commonest kinds, on next to no data."""
    x = weights = tf.identity(random_variable([8, 8]))
    shape = tf.constant([8, 8])
    for _ in range(_TINY_OPS // 5):
        x = tf.reshape(tf.tanh(tf.transpose(x @ weights) + weights), shape)
    return x


def _half_rate_rows(wide_rows: int, wide_rate: float, narrow_rate: float) -> float:
    """Solves `rate = peak * rows / (rows + half)` for `half`, from the rates at two widths."""
    slowdown = min(max(wide_rate / narrow_rate, 1), wide_rows / _NARROW_ROWS / 2)
    return (slowdown - 1) / (1 / _NARROW_ROWS - slowdown / wide_rows)
