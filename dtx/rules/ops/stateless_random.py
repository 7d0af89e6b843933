"""Random ops that take their seed as an operand. Each device draws only its own block.

TensorFlow's kernels use Philox, whose n-th 128 bits are a function of the counter plus n. So a run
of the flattened tensor is drawn, with the original's numbers, from a counter that is moved ahead.
"""

from collections.abc import Sequence

from dtx.emit import Operand, Ref
from dtx.ir import Dim, DType, Node, Shape, dims
from dtx.rules.declaration import Rule, Unsplit, rule
from dtx.rules.expansion import Expansion, Local
from dtx.rules.helpers.operands import elements, labels, rebuilt
from dtx.sharding import IndexRun, Mesh, Sharding, Splits, axes_of, block_indices, held_runs
from dtx.sharding.tensor_sharding import flatten_splits
from dtx.spmd import Sharded

# Each of these takes a seed, and has a version "V2" that takes a key, a counter and an algorithm.
_SEEDED = (
    "StatelessRandomUniform",
    "StatelessRandomUniformInt",
    "StatelessRandomUniformFullInt",
    "StatelessRandomNormal",
)
_PHILOX = 1  # the algorithm's number
_MAX_RUNS = 32  # of one block. Each run is a node in the device's graph.
_SIGN_BIT = -(2**63)


@rule(" ".join(f"{op} {op}V2" for op in _SEEDED))
def stateless(node: Node) -> Rule:
    shape = elements(node.inputs[0])
    has_plain_counter = node.op in _SEEDED or node.inputs[2].shape == (2,)
    if node.compiled or not has_plain_counter:
        # XLA picks its algorithm by the platform, and lays the numbers out in its own way.
        return Rule([], [[Unsplit(size) for size in shape]])
    return Rule(
        [rebuilt(node.inputs[0])],
        [labels(len(shape))],
        sizes=dict(enumerate(shape)),
        untiled=range(len(shape)),
        emit=_draw_block,
        expand=_expand,
    )


def _expand(op: Expansion) -> Sharded:
    """Draws a larger block, and slices it, if the one that is wanted has too many runs."""
    result = op.result()
    sharding = result.sharding
    while not _has_few_runs(sharding, result.dims, op.mesh):
        last = max(dim for dim, splits in enumerate(sharding.dims) if splits)
        sharding = sharding.with_dim(last, sharding.dims[last][:-1])
    if sharding == result.sharding:
        return op.default()[0]
    drawn = op.tensor(result.dtype, result.dims, sharding)
    op.local(None, op.operands, [drawn], is_main=True)
    return op.builder.relayout(drawn, result.sharding)


def _flat_splits(sharding: Sharding, shape: Shape) -> Splits:
    return flatten_splits(sharding.dims, shape)


def _has_few_runs(sharding: Sharding, shape: Shape, mesh: Mesh) -> bool:
    splits = _flat_splits(sharding, shape)
    if not splits:
        return True
    # A block of a count starts where other devices' blocks end, which they would have to send.
    if 0 in shape or any(symbol.count for symbol in dims.symbols(shape)):
        return False
    runs = held_runs(splits, dims.product(shape), mesh)
    return runs is not None and len(runs) <= _MAX_RUNS * mesh.ways(axes_of(splits))


def _draw_block(device: Local) -> Sequence[Ref] | Ref:
    result = device.results[0]
    splits = _flat_splits(result.sharding, result.dims)
    if not splits:
        return device.with_operands({0: device.inputs.get(0, device.shape())})
    blocks = block_indices(splits, dims.product(result.dims), device.mesh)
    runs = blocks.runs_of(device.mesh, device.device) or (IndexRun(0, 0),)
    # A type of up to 32 bits takes 32 random bits for each element, and a wider one takes 64.
    per_step = 4 if result.dtype.size <= 4 else 2

    op, key, counter, others = _generator(device)
    counters = _moved_ahead(device, counter, [run.start // per_step for run in runs])
    attrs = {"dtype": result.dtype, "Tshape": DType.int64}
    drawn = []
    for run, own_counter in zip(runs, counters, strict=True):
        skipped = run.start % per_step
        length = device.ints([skipped + run.count], DType.int64)
        node = device.node(op, [length, key, own_counter, *others], attrs, [result.dtype])
        kept = {} if skipped == 0 else {0: IndexRun(skipped, run.count)}
        drawn.append(device.select(Ref(node), 1, kept))
    return device.op("Reshape", device.concat(drawn, 0), device.shape())


def _generator(device: Local) -> tuple[str, Ref, Ref, list[Ref]]:
    """The op that takes a counter, its key, its counter, and its operands after those."""
    op = device.origin.op
    operands = [ref for position, ref in device.inputs.items() if position > 0]
    if op not in _SEEDED:
        return op, operands[0], operands[1], operands[2:]
    key, counter = device.ops("StatelessRandomGetKeyCounter", operands[0])
    return f"{op}V2", key, counter, [device.ints(_PHILOX, DType.int32), *operands[1:]]


def _moved_ahead(device: Local, counter: Ref, steps: Sequence[Dim]) -> list[Ref]:
    """A counter of 128 bits, low half first, plus each of these numbers of steps."""

    def int64(value: Operand) -> Ref:
        return device.ints(value, DType.int64)

    def in_unsigned_order(value: Ref) -> Ref:
        return device.op("BitwiseXor", value, int64(_SIGN_BIT))

    low, high = device.split(device.bitcast(counter, DType.int64), [1, 1])
    new_low = device.op("AddV2", low, int64(steps))
    has_wrapped = device.op("Less", in_unsigned_order(new_low), in_unsigned_order(low))
    new_high = device.op("AddV2", high, device.cast(has_wrapped, DType.int64))
    pairs = device.bitcast(device.op("Pack", new_low, new_high, axis=1), DType.uint64)
    return device.split(device.op("Reshape", pairs, [-1]), [2] * len(steps))
