"""The sizes that costs and validation assume where an input's size is dynamic."""

from collections.abc import Iterator, Mapping

from dtx.analysis.shapes.solving import mended, positive_sizes
from dtx.ir import Function, PartialShape, Value, dims
from dtx.ir.dims import Symbol
from dtx.sharding import Layout, Mesh

BATCH = 8
LENGTHS = (
    32,
    64,
    48,
    96,
    60,
    128,
    256,
    16,
    8,
    224,
    384,
    4,
    2,
    1,
)  # tried in turn, until the model's ops accept one
LARGE_BATCH = 256


def choose_samples(
    function: Function,
    stated: Mapping[Value, PartialShape],
    layouts: Mapping[Value, Layout],
    mesh: Mesh,
) -> tuple[dict[Symbol, int], dict[Symbol, int], set[Symbol]]:
    """The sample for costs, the one by which conflicts are settled, and the sizes that follow from those stated.

    The second has a large batch unless the user states one. A plan that moves activations to spare
    the weights looks good at a batch of 8, and gets worse with every row.
    """
    given: dict[Symbol, int] = {}
    ways: dict[Symbol, int] = {}
    for value in function.graph.args:
        for dim, size in enumerate(value.dims):
            if symbol := dims.as_symbol(size):
                blocks = mesh.ways(layouts[value].dims[dim].axes) if value in layouts else 1
                ways[symbol] = max(ways.get(symbol, 1), blocks * (1 if dim else mesh.micro_batches))
                if (sizes := stated.get(value)) and (number := sizes[dim]) is not None:
                    given[symbol] = number

    usual = {symbol: size for symbol, size in function.usual_sizes.items() if symbol in ways}
    for symbol, size in usual.items():
        if (namesake := dims.as_symbol(size)) in ways and namesake:
            ways[namesake] = max(ways[namesake], ways[symbol])
            given |= {namesake: given[symbol]} if symbol in given and namesake not in given else {}

    def completed(sizes: dict[Symbol, int]) -> dict[Symbol, int]:
        sizes = sizes | given
        return (
            sizes | {symbol: dims.evaluate(size, sizes) for symbol, size in usual.items()} | given
        )

    def sample(length: int) -> dict[Symbol, int]:
        sizes = {symbol: BATCH if symbol.index == 0 else length for symbol in ways}
        return completed(
            {symbol: -(-size // ways[symbol]) * ways[symbol] for symbol, size in sizes.items()}
        )

    slacks = [
        each.slack
        for each in function.requirements
        if all(s in ways for s in dims.symbols([each.slack]))
    ]
    slacks += positive_sizes(function.graph, lambda symbol: symbol.kind == "input")

    def misfits(sizes: dict[Symbol, int]) -> Iterator[int]:
        return (1 for slack in slacks if dims.evaluate(slack, sizes) < 0)

    if (
        chosen := next((each for each in map(sample, LENGTHS) if not any(misfits(each))), None)
    ) is None:
        better = mended(sample(LENGTHS[0]), slacks, given)
        chosen = min(
            sample(LENGTHS[0]), completed(better), better, key=lambda each: sum(misfits(each))
        )
    batches = {
        symbol: max(size, LARGE_BATCH) for symbol, size in chosen.items() if symbol.index == 0
    }
    following = (
        symbol for symbol, size in usual.items() if given.keys() >= {*dims.symbols([size])}
    )
    return chosen, completed(chosen | batches), {*given, *following}
