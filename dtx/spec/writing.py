"""The parts of a spec as YAML that reads back as it was meant."""

import json
import math
import re

import yaml

from dtx.sharding import Mesh
from dtx.spec.model import Amount, PlaceEntry, Runs, Sizes, Stages

_PLAIN = re.compile(r"(?!(?i:null|none|true|false|yes|no|on|off)$)[A-Za-z_][\w./-]*", re.ASCII)


def key_text(name: str) -> str:
    if _PLAIN.fullmatch(name):
        return name
    quoted = yaml.dump(
        name, default_style='"', allow_unicode=name.isprintable(), width=math.inf
    ).strip()
    return re.sub(
        r"\?(?= *[,\]])", r"\\x3f", quoted
    )  # The reader takes [?, for a dynamic size, even in quotes.


def mesh_line(mesh: Mesh) -> str:
    return f"mesh: {{{', '.join(f'{axis}: {size}' for axis, size in mesh.items())}}}"


def stages_line(stages: Stages) -> str:
    return f"stages: {{axis: {key_text(stages.axis)}, micro_batches: {stages.micro_batches}}}"


def place_line(home: PlaceEntry) -> str:
    return f"{key_text(home.key)}: {{{', '.join(f'{key_text(axis)}: {index}' for axis, index in home.at)}}}"


def sizes_line(entry: Sizes) -> str:
    return amount_line(entry.key, entry.sizes)


def amount_line(key: str, amount: Amount) -> str:
    if isinstance(amount, Runs):
        return f"{key_text(key)}: {{{', '.join(f'{key_text(side)}: {runs}' for side, runs in amount.sides)}}}"
    return f"{key_text(key)}: {json.dumps(amount)}"
