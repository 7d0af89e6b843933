"""The decode loop as JAX exports it, beside that export and the same loop from TensorFlow."""

from __future__ import annotations

from pathlib import Path

from benchmarks.measuring import Row, isolated
from dtx.stopwatch import Timing, time_interleaved
from dtx.text import duration_text

_WIDTH, _DEVICES, _TARGET = 128, 4, 1.15


def measure(folder: Path, _: Path) -> list[Row]:
    timings, (moved, peer) = isolated(_figures, folder)
    whole, ours = timings["unsharded"].median, timings["dtx"].median
    times = (
        duration_text(ours),
        f"the export: {duration_text(whole)}",
        f"{ours / whole:.2f}x",
        f"at most {_TARGET:g}x",
    )
    traffic = f"{moved:,} bytes", f"from TensorFlow: {peer:,}", f"{moved / peer:.2f}x", "at most 1x"
    return [
        Row("Decode loop from JAX on 1 device", *times, ours / whole <= _TARGET),
        Row(f"Decode loop from JAX on {_DEVICES} devices: traffic", *traffic, moved <= peer),
    ]


def _figures(folder: Path) -> tuple[dict[str, Timing], list[int]]:
    import numpy as np

    import dtx
    from benchmarks import stock
    from benchmarks.models import decoder

    stock.use_cpu_devices(1)
    weights = decoder.initial_weights(_WIDTH)
    x = np.random.default_rng(1).standard_normal((decoder.BATCH, _WIDTH), np.float32)
    exports = [
        decoder.export_from_jax(folder / "jax", weights, x.shape),
        decoder.export(folder / "tf", weights, x.shape),
    ]
    plans = [
        dtx.analyze(each, spec=decoder.spec(_DEVICES))["signatures"]["serving_default"]
        for each in exports
    ]
    dtx.expand(exports[0], folder / "out", spec=decoder.spec(1), validate=False)
    calls = {
        "unsharded": stock.loaded_call(exports[0], x),
        "dtx": stock.loaded_call(folder / "out", x),
    }
    stock.require_agreement(calls)
    return time_interleaved(calls, 100, warm_up=2), [plan["communication_bytes"] for plan in plans]
