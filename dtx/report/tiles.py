"""Builds the report's account of tiles, and the warnings about them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import asdict

from dtx.planning.plan import FunctionPlan
from dtx.planning.tiling.summary import LoopSummary, TileOfTensor
from dtx.report.document import Advice, Report, Tile, TiledTensor, TileLoop, Tiling, UntiledOp
from dtx.report.names import fold_names
from dtx.spmd import Sharded
from dtx.text import listed, size_text

# Tiles are idle if the activations' peak is still this share of that without them.
_NEARLY_ALL = 0.9


def describe_tiling(signature: FunctionPlan) -> Tiling:
    tiling = signature.tiling
    assert tiling is not None
    inputs = signature.function.inputs
    return Tiling(
        counts={
            key: list(signature.tiles[value])
            for key, value in inputs.items()
            if value in signature.tiles
        },
        loops=[_describe_loop(signature, loop) for loop in tiling.loops],
        untiled_ops=[
            UntiledOp(each.step.node.name, each.step.node.op, each.reason, each.bytes)
            for each in tiling.untiled_steps
        ],
        untiled_activation_bytes=int(tiling.untiled_costs.peak.max()),
        untiled_flops=int(tiling.untiled_costs.flops.max()),
    )


def _describe_loop(signature: FunctionPlan, loop: LoopSummary) -> TileLoop:
    keys = {value.name: key for key, value in signature.function.inputs.items()}
    by_name = defaultdict(list)
    for read in loop.reads:
        by_name[keys.get(read.source.name, read.source.name)].append(read)
    return TileLoop(
        name=loop.step.node.name,
        tiles=loop.step.tile_count(signature.cost_model),
        ops=len({tile.source.producer for tile in loop.computed}),
        reads={name: _largest(reads) for name, reads in by_name.items()},
        results=[value.name for value in loop.results],
    )


def _largest(tiles: Iterable[TileOfTensor]) -> Tile:
    tile = max(tiles, key=lambda each: each.bytes)
    return Tile(tile.shape, tile.margins, tile.bytes)


def tiled_tensors(signature: FunctionPlan) -> dict[Sharded, TiledTensor]:
    """The tensors that the signature's loops compute."""
    loops = signature.tiling.loops if signature.tiling else []
    kept = {value for loop in loops for value in loop.results}
    tiles: dict[Sharded, list[TileOfTensor]] = defaultdict(list)
    names: dict[Sharded, dict[str, None]] = defaultdict(dict)
    for loop in loops:
        for tile in loop.computed:
            tiles[tile.source].append(tile)
            names[tile.source][loop.step.node.name] = None
    described = {}
    for value, of_value in tiles.items():
        largest = asdict(_largest(of_value))
        described[value] = TiledTensor(**largest, kept=value in kept, loops=list(names[value]))
    return described


def advise_on_tiles(report: Report) -> Iterator[Advice]:
    """Warns of the ops that keep tiles from saving more, and of tiles that save nothing."""
    by_cause: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    idle = []
    for name, signature in report.signatures.items():
        if not signature.tiling:
            continue
        for op in signature.tiling.untiled_ops:
            by_cause[op.op, op.reason][op.node] = op.bytes
        peak = max(signature.device_activation_bytes)
        if peak >= _NEARLY_ALL * signature.tiling.untiled_activation_bytes:
            idle.append(name)
    for (op_type, reason), sizes in by_cause.items():
        yield Advice(
            "untiled-op",
            f"{op_type} runs in one piece, on up to {size_text(max(sizes.values()))}, "
            f"as {reason}: {listed(fold_names(sizes))}.",
        )
    if idle:
        yield Advice(
            "idle-tiles",
            f"in {listed(idle)} the tiles save hardly any memory at the sample sizes. "
            "Give the real sizes with --sample, or let dtx choose with --max-device-memory. "
            "See dtx inspect costs.",
        )
