"""Random numbers."""

from collections.abc import Sequence
from dataclasses import replace

from dtx.emit import Ref
from dtx.ir import DType, Effect, Node
from dtx.rules.declaration import Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local, with_own_shape
from dtx.rules.helpers.blocks import slice_block
from dtx.rules.helpers.operands import elements, labels, rebuilt
from dtx.rules.traits import Trait, mark
from dtx.sharding import Sharding
from dtx.spmd import Broadcast, ByRule, Compute, Sharded, held_as
from dtx.tf.ops.random_ops import DRAW, REPEATABLE_OPS, STAND_IN, is_seeded

_STATELESS_TWINS = {
    "RandomUniform": "StatelessRandomUniform",
    "RandomUniformInt": "StatelessRandomUniformInt",
    "RandomStandardNormal": "StatelessRandomNormal",
    "TruncatedNormal": "StatelessTruncatedNormal",
}
_STATELESS = """
    StatelessRandomUniform StatelessRandomUniformInt StatelessRandomUniformFullInt StatelessRandomNormal
    StatelessRandomUniformV2 StatelessRandomUniformIntV2 StatelessRandomUniformFullIntV2 StatelessRandomNormalV2
    StatelessTruncatedNormal StatelessTruncatedNormalV2
"""
mark("Random* *TruncatedNormal Multinomial", Trait.RANDOM | Trait.ONLY_READS)
mark(
    "Stateless*Random* StatelessMultinomial Stateless*Normal* StatelessShuffle",
    Trait.DRAWS_FROM_SEED,
)
mark(" ".join(REPEATABLE_OPS), Trait.REPEATABLE)
mark("*CandidateSampler SampleDistortedBoundingBox*", Trait.RANDOM)
mark("FractionalAvgPool FractionalMaxPool", Trait.RANDOM | Trait.PICKS_SEEDS)


@rule(_STATELESS, Trait.SHAPE_ONLY)
def stateless(node: Node) -> Rule:
    """Each device draws the whole tensor and keeps its block. Only that gives the original's numbers."""
    return Rule([], [[Unsplit(size) for size in elements(node.inputs[0])]])


@rule("StatelessMultinomial", Trait.SHAPE_ONLY)
def stateless_choice(node: Node) -> Rule:
    """What a row draws depends on its place among all rows, and on all its classes."""
    return Rule([], [[Unsplit(node.inputs[0].dims[0]), Unsplit(elements(node.inputs[1])[0])]])


@rule("StatelessRandomGetKeyCounter StatelessRandomGetAlg RngReadAndSkip", Trait.SHAPE_ONLY)
def generator_state(node: Node) -> Rule:
    lengths = {"StatelessRandomGetKeyCounter": (1, 2), "RngReadAndSkip": (3,)}
    return Rule([], [[Unsplit(length)] for length in lengths.get(node.op, ())] or [[]])


@rule(" ".join(_STATELESS_TWINS))
def stateful(node: Node) -> Rule:
    """Unless the op is seeded, one device draws a seed for each call, and each block derives its numbers from that.

    Validation runs each block's stand-in instead, which can be given the numbers that the original is given.
    """
    sizes, dtype = elements(node.inputs[0]), node.outputs[0].dtype

    def draw_seed(device: Local) -> Ref:
        limits = [device.ints(limit, DType.int64) for limit in (0, 2**62)]
        seeds = {key: node.attrs[key] for key in ("seed", "seed2")}
        return Ref(device.stateful(device.typed("RandomUniformInt", [2], *limits, **seeds)))

    def draw(device: Local) -> Ref:
        block = device.mesh.index(device.device, device.results[0].sharding.axes)
        seed = device.op("AddV2", device.inputs[0], device.ints([0, block], DType.int64))
        operands = [
            device.ints(device.shape(), DType.int64),
            seed,
            *list(device.inputs.values())[1:],
        ]
        attrs = {"dtype": dtype, "T": DType.int64, "Tseed": DType.int64}
        drawn = device.node(_STATELESS_TWINS[node.op], operands, attrs, [dtype], device.name)
        if DRAW in node.attrs:
            whole = device.node(
                node.op,
                [device.ints(sizes, node.inputs[0].dtype), *operands[2:]],
                node.attrs,
                [dtype],
            )
            stand_in = slice_block(device, Ref(whole), device.results[0], device.device).node
            device.graph.spare.append(stand_in)
            drawn.attrs[STAND_IN], drawn.follows = stand_in.name, [stand_in]
        return Ref(drawn)

    def expand(op: Expansion) -> Sequence[Sharded]:
        if op.mesh.devices == 1:
            return op.default()
        if is_seeded(node.attrs) and not node.compiled:
            return _drawn_once(op)
        seed = op.tensor(DType.int64, (2,), Sharding.replicated(1))
        op.builder.add(
            Compute(node, [], [seed], op.kernel(draw_seed), effect=Effect.READS, once=True)
        )
        shared = op.builder.add(Broadcast(node, [seed], [replace(seed)], tuple(op.mesh))).outputs[0]
        return op.local(draw, [shared, *(value for at, value in op.given.items() if at)])

    operands, results = [rebuilt(node.inputs[0])], [labels(len(sizes))]
    declared = Rule(
        operands,
        results,
        dict(enumerate(sizes)),
        emit=with_own_shape(0),
        fails=len(node.inputs) > 1,
    )
    return replace(declared, expand=expand, emit_hooks=[draw_seed, draw])


def _drawn_once(op: Expansion) -> Sequence[Sharded]:
    """One device runs the original's op, and sends each of the others its block.

    The op's place in its stream of numbers lies in its kernel. With a kernel on each device nothing would move, but
    concurrent calls, or one that fails, would set those apart, and replicas would differ from then on.
    """
    node, result = op.node, op.result()
    whole = held_as(result, Sharding.replicated(result.rank))
    kernel = ByRule("", {}, op.sizes, tuple(op.given))
    operands = list(op.given.values())
    op.builder.add(
        Compute(
            node, operands, [whole], kernel, once=True, effect=Effect.READS, fails=node.may_fail
        )
    )
    return op.builder.add(Broadcast(node, [whole], [result], tuple(op.mesh))).outputs
