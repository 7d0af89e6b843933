"""Holds the proof that rows do not mix against the original, called on parts of a batch."""

from dataclasses import replace

import numpy as np

from dtx.analysis.rows import why_rows_may_mix
from dtx.ir import Graph


def independent_outputs(analysis):
    """The keys of the outputs for which the proof holds, each taken by itself."""
    function = analysis.model.functions[0]
    graph = function.graph
    keys = []
    for key, result in zip(function.output_keys, graph.results, strict=True):
        alone = replace(function, graph=Graph(graph.args, graph.nodes, [result]), output_keys=[key])
        if why_rows_may_mix(analysis, alone) is None:
            keys.append(key)
    return keys


def two_requests(analysis, feed):
    """A feed's first row and its others. None unless a server could have joined them."""
    inputs = analysis.model.functions[0].inputs.items()
    batched = [key for key, value in inputs if value.rank and value.static_shape[0] is None]
    sizes = {len(feed[key]) for key in batched}
    if len(sizes) != 1 or sizes.pop() < 2:
        return None
    return [
        feed | {key: np.asarray(feed[key])[rows] for key in batched}
        for rows in (slice(1), slice(1, None))
    ]
