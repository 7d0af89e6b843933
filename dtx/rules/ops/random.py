"""Random numbers."""

from collections.abc import Sequence
from dataclasses import replace

from dtx.emit import DeviceNode, Ref
from dtx.ir import Dim, DType, Effect, Node
from dtx.rules.declaration import Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local, with_own_shape
from dtx.rules.helpers.blocks import slice_block
from dtx.rules.helpers.operands import elements, labels, rebuilt
from dtx.rules.traits import Trait, mark
from dtx.sharding import Sharding
from dtx.spmd import Broadcast, ByRule, Compute, Sharded, with_sharding
from dtx.tf.ops.random_ops import RANDOM_KEY, REPEATABLE_OPS, STAND_IN, is_seeded

_STATELESS_EQUIVALENTS = {
    "RandomUniform": "StatelessRandomUniform",
    "RandomUniformInt": "StatelessRandomUniformInt",
    "RandomStandardNormal": "StatelessRandomNormal",
    "TruncatedNormal": "StatelessTruncatedNormal",
}
# The shapes of the results of the ops that give a generator's state.
_STATE_SHAPES: dict[str, list[list[int]]] = {
    "StatelessRandomGetKeyCounter": [[1], [2]],
    "StatelessRandomGetAlg": [[]],
    "RngReadAndSkip": [[3]],
}

mark("Random* *TruncatedNormal Multinomial", Trait.RANDOM | Trait.ONLY_READS)
mark(
    "Stateless*Random* StatelessMultinomial Stateless*Normal* StatelessShuffle",
    Trait.DRAWS_FROM_SEED,
)
mark(" ".join(REPEATABLE_OPS), Trait.REPEATABLE)
mark("*CandidateSampler SampleDistortedBoundingBox*", Trait.RANDOM)
mark("FractionalAvgPool FractionalMaxPool", Trait.RANDOM | Trait.PICKS_SEEDS)


@rule("StatelessTruncatedNormal StatelessTruncatedNormalV2", Trait.SHAPE_ONLY)
def stateless_truncated(node: Node) -> Rule:
    """Each device draws the full tensor, since the op rejects a varying number of samples."""
    return Rule([], [[Unsplit(size) for size in elements(node.inputs[0])]])


@rule("StatelessMultinomial", Trait.SHAPE_ONLY)
def stateless_multinomial(node: Node) -> Rule:
    """What a row draws depends on its position among all rows, and on all of its classes."""
    return Rule([], [[Unsplit(node.inputs[0].dims[0]), Unsplit(elements(node.inputs[1])[0])]])


@rule(" ".join(_STATE_SHAPES), Trait.SHAPE_ONLY)
def generator_state(node: Node) -> Rule:
    return Rule([], [[Unsplit(size) for size in shape] for shape in _STATE_SHAPES[node.op]])


@rule(" ".join(_STATELESS_EQUIVALENTS))
def stateful(node: Node) -> Rule:
    """One device draws a seed for each call, and each block derives its numbers from that seed.

    An op that has seeds of its own must give the original's numbers, so one device runs it instead.
    """
    shape = elements(node.inputs[0])
    dtype = node.outputs[0].dtype

    def draw_seed(device: Local) -> Ref:
        low = device.ints(0, DType.int64)
        high = device.ints(2**62, DType.int64)
        seed = device.typed_node(
            "RandomUniformInt", [2], low, high, seed=node.attrs["seed"], seed2=node.attrs["seed2"]
        )
        return Ref(device.stateful(seed))

    def draw(device: Local) -> Ref:
        shared_seed, *bounds = device.inputs.values()
        block_index = device.mesh.index(device.device, device.results[0].sharding.axes)
        seed = device.op("AddV2", shared_seed, device.ints([0, block_index], DType.int64))
        operands = [device.ints(device.shape(), DType.int64), seed, *bounds]
        attrs = {"dtype": dtype, "T": DType.int64, "Tseed": DType.int64}
        drawn = device.node(_STATELESS_EQUIVALENTS[node.op], operands, attrs, [dtype], device.name)
        if RANDOM_KEY in node.attrs:
            _add_stand_in(device, drawn, shape, bounds)
        return Ref(drawn)

    def expand(op: Expansion) -> Sequence[Sharded]:
        if op.mesh.devices == 1:
            return op.default()
        if is_seeded(node.attrs) and not node.compiled:
            return _draw_on_one_device(op)
        seed = op.tensor(DType.int64, (2,), Sharding.replicated(1))
        kernel = op.kernel(draw_seed)
        op.builder.add(Compute(node, [], [seed], kernel, effect=Effect.READS, runs_once=True))
        shared_seed = replace(seed)
        op.builder.add(Broadcast(node, [seed], [shared_seed], tuple(op.mesh)))
        bounds = [value for position, value in op.operands.items() if position > 0]
        return op.local(draw, [shared_seed, *bounds])

    return Rule(
        [rebuilt(node.inputs[0])],
        [labels(len(shape))],
        sizes=dict(enumerate(shape)),
        emit=with_own_shape(0),
        expand=expand,
        emit_hooks=[draw_seed, draw],
        # RandomUniformInt fails on bounds with nothing between them.
        may_fail=len(node.inputs) > 1,
    )


def _add_stand_in(
    device: Local, drawn: DeviceNode, shape: Sequence[Dim], bounds: Sequence[Ref]
) -> None:
    """Adds what validation runs in the place of `drawn`: this device's block of the original op.

    Validation can give that op the same numbers as the original model's.
    """
    node = device.origin
    operands = [device.ints(shape, node.inputs[0].dtype), *bounds]
    original = device.node(node.op, operands, node.attrs, [node.outputs[0].dtype])
    stand_in = slice_block(device, Ref(original), device.results[0], device.device).node
    device.graph.kept_for_validation.append(stand_in)
    drawn.attrs[STAND_IN] = stand_in.name
    drawn.follows = [stand_in]


def _draw_on_one_device(op: Expansion) -> Sequence[Sharded]:
    """One device runs the original op, and sends each of the others its block.

    An op's position in its stream of numbers is state in its kernel. With a kernel on each device
    nothing would have to move. But concurrent calls, or a call that fails, would leave those
    kernels at different positions, and replicas would differ from then on.
    """
    node = op.node
    result = op.result()
    drawn = with_sharding(result, Sharding.replicated(result.rank))
    kernel = ByRule("", {}, op.sizes, tuple(op.operands))
    operands = list(op.operands.values())
    step = Compute(
        node, operands, [drawn], kernel, runs_once=True, effect=Effect.READS, may_fail=node.may_fail
    )
    op.builder.add(step)
    return op.builder.add(Broadcast(node, [drawn], [result], tuple(op.mesh))).outputs
