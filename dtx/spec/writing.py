"""Formats the entries of a spec as lines of YAML that read back unchanged."""

import json
import math
import re
from collections.abc import Iterable

import yaml

from dtx.sharding import Mesh
from dtx.spec.model import Amount, BranchCounts, PlaceEntry, Sizes, Stages, Tiles

# A name that needs no quotes: it has no special characters, and is not a null or a boolean.
_PLAIN_KEY = re.compile(r"(?!(?i:null|none|true|false|yes|no|on|off)$)[A-Za-z_][\w./-]*", re.ASCII)


def key_text(name: str) -> str:
    """Return a name as a YAML key, in quotes if it needs them."""
    if _PLAIN_KEY.fullmatch(name):
        return name
    quoted = yaml.dump(name, default_style='"', allow_unicode=name.isprintable(), width=math.inf)
    # The reader takes the question mark of `[?,` for a dynamic size even in quotes, so escape it.
    return re.sub(r"\?(?= *[,\]])", r"\\x3f", quoted.strip())


def mesh_line(mesh: Mesh) -> str:
    axes = ", ".join(f"{axis}: {size}" for axis, size in mesh.items())
    return f"mesh: {{{axes}}}"


def stages_line(stages: Stages) -> str:
    return f"stages: {{axis: {key_text(stages.axis)}, micro_batches: {stages.micro_batches}}}"


def place_line(entry: PlaceEntry) -> str:
    return f"{key_text(entry.key)}: {_inline_mapping(entry.indices)}"


def sizes_line(entry: Sizes) -> str:
    return amount_line(entry.key, entry.sizes)


def tiles_line(entry: Tiles) -> str:
    return amount_line(entry.key, entry.counts)


def amount_line(key: str, amount: Amount) -> str:
    """Format an entry of `assume`."""
    value = (
        _inline_mapping(amount.sides) if isinstance(amount, BranchCounts) else json.dumps(amount)
    )
    return f"{key_text(key)}: {value}"


def _inline_mapping(pairs: Iterable[tuple[str, int]]) -> str:
    entries = ", ".join(f"{key_text(name)}: {number}" for name, number in pairs)
    return f"{{{entries}}}"
