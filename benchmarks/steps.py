"""The step of a tensor-parallel transformer: dtx and DTensor beside the unsharded model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from benchmarks.measuring import Row, isolated
from dtx.stopwatch import time_interleaved
from dtx.text import duration_text

_LAYERS, _DEVICES = 12, 4
# (batch, length, width), rounds, the most that dtx may take as a multiple of the unsharded step
_CASES = (((8, 64, 256), 40, 1.1), ((1, 16, 64), 300, 2.0))


def measure(folder: Path, _: Path) -> list[Row]:
    rows = []
    for shape, rounds, most in _CASES:
        taken = isolated(step_seconds, folder / f"width_{shape[2]}", shape, rounds)
        ours, theirs = (taken[name] / taken["unsharded"] for name in ("dtx", "DTensor"))
        rows.append(
            Row(
                "Transformer step: batch {}, length {}, width {}".format(*shape),
                duration_text(taken["dtx"]),
                f"unsharded: {duration_text(taken['unsharded'])}; "
                f"DTensor: {duration_text(taken['DTensor'])}",
                f"{ours:.2f}x (DTensor {theirs:.2f}x)",
                f"at most {most:g}x, and below DTensor",
                ours <= most and ours < theirs,
            )
        )
    return rows


def step_seconds(folder: Path, shape: tuple[int, int, int], rounds: int) -> dict[str, float]:
    import numpy as np

    import dtx
    from benchmarks import stock
    from benchmarks.models import transformer

    stock.use_cpu_devices(_DEVICES)
    weights = transformer.initial_weights(_LAYERS, shape[2])
    x = np.random.default_rng(1).standard_normal(shape, np.float32)
    transformer.export(folder / "model", weights, shape)
    dtx.expand(folder / "model", folder / "out", spec=transformer.SPEC, validate=False)
    steps = {
        "unsharded": stock.loaded_call(folder / "model", x),
        "dtx": stock.loaded_call(folder / "out", x),
        "DTensor": _dtensor_step(weights, x),
    }
    stock.require_agreement(steps)
    return {
        name: timing.median for name, timing in time_interleaved(steps, rounds, warm_up=3).items()
    }


def _dtensor_step(weights: Mapping[str, Any], x: Any) -> Callable[[], Any]:
    from benchmarks.models import transformer
    from dtx.runtime.quiet import tf

    dtensor = tf.experimental.dtensor
    mesh = dtensor.create_mesh(
        [("model", _DEVICES)], devices=[f"CPU:{at}" for at in range(_DEVICES)]
    )

    def place(array: Any, axes: list[str | None] | None = None) -> Any:
        whole = dtensor.copy_to_mesh(
            tf.constant(array), dtensor.Layout.replicated(mesh, len(array.shape))
        )
        layout = dtensor.Layout(
            [axis or dtensor.UNSHARDED for axis in axes or [None] * len(array.shape)], mesh
        )
        return dtensor.relayout(whole, layout)

    variables = {
        name: dtensor.DVariable(place(value, transformer.SPLITS.get(name.partition("/")[2])))
        for name, value in weights.items()
    }
    placed, replicated = place(x), dtensor.Layout.replicated(mesh, 3)
    step = tf.function(
        lambda x: dtensor.relayout(transformer.forward(variables, x), replicated), autograph=False
    )
    return lambda: step(placed).numpy()
