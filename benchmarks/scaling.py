"""How the time and the memory of planning and expanding grow with the graph."""

from __future__ import annotations

import statistics
from pathlib import Path

from benchmarks.measuring import MIB, Row, Usage, isolated, own_peak_bytes, ratio_row
from dtx.stopwatch import seconds_of
from dtx.text import duration_text

_LAYERS, _ROUNDS, _MOST = (10, 100), 3, 12


def measure(folder: Path, _: Path) -> list[Row]:
    spec = isolated(_export, folder)
    rounds = [
        [isolated(_expand, folder / str(layers), spec) for layers in _LAYERS]
        for _ in range(_ROUNDS)
    ]
    small, large = (
        Usage(
            statistics.median(use.seconds for use in uses),
            statistics.median_low(use.peak_bytes for use in uses),
        )
        for uses in zip(*rounds, strict=True)
    )
    what, peer = f"Expanding {_LAYERS[1]} layers", f"{_LAYERS[0]} layers"
    return [
        ratio_row(
            f"{what}: time",
            duration_text(large.seconds),
            f"{peer}: {duration_text(small.seconds)}",
            large.seconds / small.seconds,
            _MOST,
        ),
        ratio_row(
            f"{what}: memory",
            f"{large.peak_bytes / MIB:.0f} MiB",
            f"{peer}: {small.peak_bytes / MIB:.0f} MiB",
            large.peak_bytes / small.peak_bytes,
            _MOST,
        ),
    ]


def _export(folder: Path) -> object:
    from benchmarks.models import transformer

    for layers in _LAYERS:
        transformer.export(
            folder / str(layers), transformer.initial_weights(layers, 32), (2, 8, 32)
        )
    return transformer.SPEC


def _expand(model: Path, spec: object) -> Usage:
    """Imports are left out of both figures: a fixed cost would flatter the ratio."""
    from dtx.api import expand

    before = own_peak_bytes()
    seconds = seconds_of(
        lambda: expand(model, model.with_suffix(".out"), spec=spec, force=True, validate=False)
    )
    return Usage(seconds, own_peak_bytes() - before)
