"""A compiled decode loop: dtx and JAX beside the unsharded model."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from benchmarks.measuring import Row, isolated
from dtx.stopwatch import Timing, time_interleaved
from dtx.text import counted, duration_text

# width, devices, rounds, the most that dtx may take as a multiple of the unsharded loop
_CASES = ((128, 1, 100, 1.15), (128, 4, 40, 12), (1024, 4, 15, 1.4))


def measure(folder: Path, _: Path) -> list[Row]:
    rows = []
    for width, devices, rounds, most in _CASES:
        timings = isolated(_timings, folder / f"{width}_on_{devices}", width, devices, rounds)
        whole, ours, theirs = timings["unsharded"].median, timings["dtx"].median, timings.get("JAX")
        rows.append(
            Row(
                f"Compiled decode loop: width {width:,} on {counted(devices, 'device')}",
                duration_text(ours),
                f"unsharded: {duration_text(whole)}; "
                f"JAX: {duration_text(theirs.median) if theirs else 'not installed'}",
                f"{ours / whole:.2f}x" + (f" (JAX {theirs.median / whole:.2f}x)" if theirs else ""),
                f"at most {most:g}x",
                ours / whole <= most,
            )
        )
    return rows


def _timings(folder: Path, width: int, devices: int, rounds: int) -> dict[str, Timing]:
    import numpy as np

    import dtx
    from benchmarks import stock
    from benchmarks.models import decoder

    stock.use_cpu_devices(devices)
    weights = decoder.initial_weights(width)
    x = np.random.default_rng(1).standard_normal((decoder.BATCH, width), np.float32)
    decoder.export(folder / "model", weights, x.shape)
    dtx.expand(folder / "model", folder / "out", spec=decoder.spec(devices), validate=False)
    calls = {
        "unsharded": stock.loaded_call(folder / "model", x),
        "dtx": stock.loaded_call(folder / "out", x),
    }
    if importlib.util.find_spec("jax"):
        import jax

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", devices)
        calls["JAX"] = decoder.in_jax(weights, x)
    stock.require_agreement(calls)
    return time_interleaved(calls, rounds, warm_up=2)
