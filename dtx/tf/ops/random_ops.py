"""How a stateful random op is known again in an expanded model, so that validation can give both the same numbers."""

import zlib
from collections.abc import Mapping
from typing import Any

DRAW = "_draw"  # an attribute: the key of the original's node
DRAWN_BY_XLA = (
    "_drawn_by_xla"  # an attribute. From one seed, XLA makes other numbers than TensorFlow does.
)
STAND_IN = (
    "_stand_in"  # an attribute: a node that draws the whole tensor, and cuts out the same block
)
STREAM = "_stream"  # an attribute. Seeded ops with the same share one kernel in the original, and so one stream.
PER_FETCH = "_per_fetch"  # an attribute: the original may have one more kernel of the op for each choice of fetches
MATCHED = "_matched"  # an attribute: the op is seeded, and gives the original's numbers if all calls fetch the same
UNMATCHED = "_unmatched"  # an attribute: why a seeded op may not give them
REPEATABLE_OPS = (
    *(
        "RandomUniform",
        "RandomUniformInt",
        "RandomStandardNormal",
        "TruncatedNormal",
        "ParameterizedTruncatedNormal",
    ),
    *("Multinomial", "RandomShuffle", "RandomGamma", "RandomPoissonV2"),
)


def is_seeded(attrs: Mapping[str, Any]) -> bool:
    """With both seeds 0, TensorFlow picks its own."""
    return bool(attrs.get("seed") or attrs.get("seed2"))


def draw_key(function: str, node: str) -> int:
    """Of a node in a function, or with no function in the graph itself."""
    return zlib.crc32(f"{function}/{node}".encode())
