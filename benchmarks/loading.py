"""The time that `tf.saved_model.load` takes for a data-parallel ResNet-50, beside the original."""

from __future__ import annotations

import functools
import gc
from pathlib import Path

from benchmarks.measuring import Row, dtx, isolated, ratio_row
from dtx.stopwatch import Timing, time_interleaved
from dtx.text import duration_text

_DEVICES, _ROUNDS, _MOST = 4, 3, 4


def measure(folder: Path, _: Path) -> list[Row]:
    model, out = folder / "model", folder / "out"
    isolated(_export, model)
    dtx("expand", model, "--mesh", f"data={_DEVICES}", "-o", out, "--no-validate")
    timings = isolated(_timings, model, out)
    whole, ours = timings["unsharded"].median, timings["dtx"].median
    what = f"Loading ResNet-50 for `data={_DEVICES}`"
    return [
        ratio_row(
            what, duration_text(ours), f"unsharded: {duration_text(whole)}", ours / whole, _MOST
        )
    ]


def _export(path: Path) -> None:
    from dtx.runtime.quiet import tf

    tf.keras.applications.ResNet50(weights=None).export(str(path), verbose=False)


def _timings(model: Path, out: Path) -> dict[str, Timing]:
    from benchmarks import stock
    from dtx.runtime.quiet import tf

    stock.use_cpu_devices(_DEVICES)
    held = []  # Otherwise a load would pay for freeing the one before it.

    def load(path: Path) -> None:
        held.append(tf.saved_model.load(str(path)))
        gc.freeze()  # Nor is the collector to search it again in later loads.

    load(model)  # The first load in a process also starts TensorFlow.
    loads = {"unsharded": functools.partial(load, model), "dtx": functools.partial(load, out)}
    return time_interleaved(loads, _ROUNDS, warm_up=0)
