"""The attributes that dtx puts on stateful random ops, so that their results can be validated.

An op without seeds gives new numbers in each run. Validation replaces it, in both the original and
the expanded model, by a stateless op with a fixed key. An op with seeds is left as it is, and is
compared directly if the expanded model gives the original's numbers.
"""

import zlib
from collections.abc import Mapping
from typing import Any

# For replacing an op in validation:

# The `random_key` of the op's node in the original, by which the two models' nodes are paired.
RANDOM_KEY = "_draw"
# Set if the original runs the op under XLA, which makes other numbers from the same key.
DRAWN_BY_XLA = "_drawn_by_xla"
# On an op that draws only one device's block: the name of a node that draws the full tensor and
# slices out the same block. Validation uses that node instead.
STAND_IN = "_stand_in"

# Set on seeded ops by the importer, and consumed by `analysis/random_ops.py`:

# Identifies the op's kernel in the original. Ops that share a kernel share its stream of numbers.
KERNEL_ID = "_stream"
# Whether the original may create a new kernel, and so restart the stream, for each set of fetches.
KERNEL_PER_FETCH = "_per_fetch"

# The verdict of that analysis. An op has one of these, or both if its numbers are the original's
# only as long as all calls fetch the same outputs. It is then compared, and also warned about.

# Set if the op gives the original's numbers when all calls fetch the same outputs.
MATCHES_ORIGINAL = "_matched"
# The reason, for a warning, why the op may not give the original's numbers.
MISMATCH_WARNING = "_unmatched"

# The ops that validation can replace by stateless ones.
REPEATABLE_OPS = (
    "RandomUniform",
    "RandomUniformInt",
    "RandomStandardNormal",
    "TruncatedNormal",
    "ParameterizedTruncatedNormal",
    "Multinomial",
    "RandomShuffle",
    "RandomGamma",
    "RandomPoissonV2",
)


def is_seeded(attrs: Mapping[str, Any]) -> bool:
    """Whether a random op has a seed. If both seeds are 0, TensorFlow picks its own."""
    return bool(attrs.get("seed") or attrs.get("seed2"))


def random_key(function: str, node: str) -> int:
    """A number that identifies a random op of the original. `function` is "" in the main graph."""
    return zlib.crc32(f"{function}/{node}".encode())
