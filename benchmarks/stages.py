"""Two stages with micro-batches, beside the same stages without."""

from __future__ import annotations

from pathlib import Path

from benchmarks.measuring import Row, isolated
from dtx.stopwatch import Timing, time_interleaved
from dtx.text import duration_text

_LAYERS, _WIDTH, _BATCH = 8, 256, 2048
_TARGET = 0.75


def measure(folder: Path, _: Path) -> list[Row]:
    timings = isolated(_timings, folder)
    one, four = timings["1"].median, timings["4"].median
    figures = duration_text(four), f"one batch: {duration_text(one)}", f"{four / one:.2f}x"
    return [
        Row(
            "Two stages with four micro-batches",
            *figures,
            f"at most {_TARGET:g}x",
            four / one <= _TARGET,
        )
    ]


def _timings(folder: Path) -> dict[str, Timing]:
    import numpy as np
    import tensorflow as tf

    import dtx
    from benchmarks import stock

    tf.config.threading.set_intra_op_parallelism_threads(
        1
    )  # or one stage alone would keep every core busy
    stock.use_cpu_devices(2)
    rng, module = np.random.default_rng(0), tf.Module()
    shapes = ((_WIDTH, 4 * _WIDTH), (4 * _WIDTH, _WIDTH))
    module.layers = [
        [tf.Variable(rng.standard_normal(s, np.float32) / 32) for s in shapes]
        for _ in range(_LAYERS)
    ]

    @tf.function(input_signature=[tf.TensorSpec([_BATCH, _WIDTH])])
    def serve(x):
        for up, down in module.layers:
            x += tf.nn.relu(x @ up) @ down
        return {"y": x}

    tf.saved_model.save(module, str(folder / "model"), signatures=serve)
    x, calls = rng.standard_normal((_BATCH, _WIDTH), np.float32), {}
    for name in ("1", "4"):
        dtx.expand(
            folder / "model", folder / name, stages=2, micro_batches=int(name), validate=False
        )
        calls[name] = stock.loaded_call(folder / name, x)
    stock.require_agreement({"unsharded": stock.loaded_call(folder / "model", x), **calls})
    return time_interleaved(calls, 21, warm_up=2)
