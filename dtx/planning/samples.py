"""The sizes that costs and validation assume where an input's size is dynamic."""

from collections.abc import Mapping

from dtx.ir import Function, PartialShape, Value, dims
from dtx.ir.dims import Symbol
from dtx.sharding import Layout, Mesh

BATCH = 8
LENGTHS = (32, 64, 48, 96, 60, 128, 256, 16, 8, 224, 384, 4, 2, 1)  # tried in turn, until the model's ops accept one
LARGE_BATCH = 256


def choose_samples(
    function: Function, stated: Mapping[Value, PartialShape], layouts: Mapping[Value, Layout], mesh: Mesh
) -> tuple[dict[Symbol, int], dict[Symbol, int]]:
    """The sample for costs, and the one by which conflicts are settled.

    The second has a large batch unless the user states one. A plan that moves activations to spare
    the weights looks good at a batch of 8, and gets worse with every row.
    """
    given: dict[Symbol, int] = {}
    ways: dict[Symbol, int] = {}
    for value in function.graph.args:
        for dim, size in enumerate(value.dims):
            if symbol := dims.as_symbol(size):
                blocks = mesh.ways(layouts[value].splits[dim].axes) if value in layouts else 1
                ways[symbol] = max(ways.get(symbol, 1), blocks)
                if (sizes := stated.get(value)) and (number := sizes[dim]) is not None:
                    given[symbol] = number

    def sample(length: int) -> dict[Symbol, int]:
        sizes = {symbol: BATCH if symbol.index == 0 else length for symbol in ways}
        return {symbol: dims.ceil_divide(size, ways[symbol]) * ways[symbol] for symbol, size in sizes.items()} | given  # type: ignore[return-value]

    dynamic = {size for node in function.graph.walk() for value in node.outputs for size in value.dims}
    derived = [size for size in dynamic if not isinstance(size, int) and dims.from_inputs([size])]

    def fits(sizes: dict[Symbol, int]) -> bool:
        equal = all(dims.evaluate(a, sizes) == dims.evaluate(b, sizes) for a, b, _ in function.equalities)
        return equal and all(dims.evaluate(size, sizes) > 0 for size in derived)

    chosen = next(filter(fits, map(sample, LENGTHS)), sample(LENGTHS[0]))
    batches = {symbol: max(size, LARGE_BATCH) for symbol, size in chosen.items() if symbol.index == 0}
    return chosen, chosen | batches | given
