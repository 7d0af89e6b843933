"""Random numbers."""

from collections.abc import Sequence
from dataclasses import replace

from dtx.emit import Ref
from dtx.ir import DType, Effect, Node
from dtx.rules.declaration import Rule, Whole, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.operands import elements, labels, rebuilt
from dtx.rules.traits import Trait, mark
from dtx.sharding import Tiling
from dtx.spmd import Broadcast, Compute, Sharded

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
mark("*CandidateSampler SampleDistortedBoundingBox*", Trait.RANDOM)


@rule(_STATELESS, Trait.SHAPE_ONLY)
def stateless(node: Node) -> Rule:
    """Each device draws the whole tensor and keeps its block. Only that gives the original's numbers."""
    return Rule([], [[Whole(size) for size in elements(node.inputs[0])]])


@rule("StatelessRandomGetKeyCounter StatelessRandomGetAlg RngReadAndSkip", Trait.SHAPE_ONLY)
def generator_state(node: Node) -> Rule:
    lengths = {"StatelessRandomGetKeyCounter": (1, 2), "RngReadAndSkip": (3,)}
    return Rule([], [[Whole(length)] for length in lengths.get(node.op, ())] or [[]])


@rule(" ".join(_STATELESS_TWINS))
def stateful(node: Node) -> Rule:
    """Device 0 draws one seed for each call. Replicas of a block derive the same numbers, other blocks others."""
    sizes, dtype = elements(node.inputs[0]), node.outputs[0].dtype

    def draw_seed(device: Local) -> Ref:
        limits = [device.ints(limit, DType.int64) for limit in (0, 2**62)]
        seeds = {key: node.attrs[key] for key in ("seed", "seed2")}
        return Ref(device.stateful(device.typed("RandomUniformInt", [2], *limits, **seeds)))

    def draw(device: Local) -> Ref:
        block = device.mesh.index(device.device, device.results[0].tiling.axes)
        seed = device.op("AddV2", device.inputs[0], device.ints([0, block], DType.int64))
        operands = [device.ints(device.shape(), DType.int64), seed, *list(device.inputs.values())[1:]]
        attrs = {"dtype": dtype, "T": DType.int64, "Tseed": DType.int64}
        return Ref(device.node(_STATELESS_TWINS[node.op], operands, attrs, [dtype], device.name))

    def expand(op: Expansion) -> Sequence[Sharded]:
        seed = op.tensor(DType.int64, (2,), Tiling.whole(1))
        op.builder.add(Compute(node, [], [seed], op.kernel(draw_seed), effect=Effect.READS, once=True))
        shared = op.builder.add(Broadcast(node, [seed], [replace(seed)], tuple(op.mesh))).outputs[0]
        return op.local(draw, [shared, *(value for at, value in op.given.items() if at)])

    operands, results = [rebuilt(node.inputs[0])], [labels(len(sizes))]
    return Rule(operands, results, dict(enumerate(sizes)), expand=expand, parts=[draw_seed, draw])
