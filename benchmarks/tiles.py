"""The memory and the CPU time of models in tiles, beside those of the originals."""

from __future__ import annotations

import json
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import pretrained
from benchmarks.measuring import GIB, MIB, BenchmarkError, Row, dtx, isolated, own_peak_bytes
from benchmarks.models import unet

_TIMED_CALLS = 3
_TOLERANCE = 1e-3  # of the largest output
_LARGE_IMAGE = (1, 8192, 8192, 1)
_LIMIT_GIB = 2


class _Case(NamedTuple):
    title: str
    key: str
    shape: tuple[int, ...]
    counts: str
    most_memory: float
    most_time: float


class _Run(NamedTuple):
    rise: int  # of the process's peak memory, from before loading to after the first call
    cpu_seconds: float
    output: np.ndarray


def _run(model: Path, key: str, shape: tuple[int, ...], timed_calls: int) -> _Run:
    from dtx.runtime.quiet import tf

    feed = {key: tf.constant(np.random.default_rng(0).standard_normal(shape, np.float32))}
    before = own_peak_bytes()
    loaded = tf.saved_model.load(str(model))
    seconds = []
    rise = 0
    for _ in range(1 + timed_calls):
        start = time.process_time()
        (output,) = loaded.signatures["serving_default"](**feed).values()
        seconds.append(time.process_time() - start)
        rise = rise or own_peak_bytes() - before
    return _Run(rise, statistics.median(seconds[1:] or seconds), output.numpy())


def _sample(key: str, shape: tuple[int, ...]) -> list[str]:
    return ["--sample", f"{key}={','.join(map(str, shape))}"]


def _compare(case: _Case, model: Path, out: Path) -> Row:
    tiles = ["--tile", f"{case.key}={case.counts}"]
    dtx("expand", model, *tiles, *_sample(case.key, case.shape), "-o", out)
    original, tiled = (
        isolated(_run, each, case.key, case.shape, _TIMED_CALLS) for each in (model, out)
    )
    if np.abs(tiled.output - original.output).max() > _TOLERANCE * np.abs(original.output).max():
        raise BenchmarkError(f"{case.title}: the outputs differ")
    memory = tiled.rise / original.rise
    cpu_time = tiled.cpu_seconds / original.cpu_seconds
    measured, peer = (
        f"{run.rise / MIB:,.0f} MiB, {run.cpu_seconds:.1f} s" for run in (tiled, original)
    )
    return Row(
        case.title,
        measured,
        f"untiled: {peer}",
        f"{memory:.2f}x, {cpu_time:.2f}x",
        f"at most {case.most_memory:g}x, {case.most_time:g}x",
        memory <= case.most_memory and cpu_time <= case.most_time,
    )


def _within_a_limit(model: Path, out: Path) -> Row:
    """The original is not run. Its figure is dtx's estimate."""
    limit = ["--devices", "1", "--max-device-memory", f"{_LIMIT_GIB}GiB"]
    dtx("expand", model, *limit, *_sample("image", _LARGE_IMAGE), "-o", out)
    tiling = json.loads((out / "report.json").read_text())["signatures"]["serving_default"][
        "tiling"
    ]
    run = isolated(_run, out, "image", _LARGE_IMAGE, 0)
    return Row(
        f"U-Net on 8192 x 8192, in the tiles that dtx chooses for {_LIMIT_GIB} GiB",
        f"{run.rise / GIB:.1f} GiB, in {tiling['loops'][0]['tiles']} tiles",
        f"untiled, estimated: {tiling['untiled_activation_bytes'] / GIB:.0f} GiB",
        f"{run.rise / GIB:.1f} GiB",
        f"at most {_LIMIT_GIB} GiB",
        run.rise <= _LIMIT_GIB * GIB,
    )


def measure(folder: Path, models: Path) -> list[Row]:
    isolated(unet.export, segmenter := folder / "unet")
    image = (1, 2048, 1024, 1)
    cases = [
        (segmenter, _Case("U-Net on 2048 x 1024, 8 tiles", "image", image, "1,8,1,1", 0.3, 1.3)),
        (segmenter, _Case("The same, 4 x 4 tiles", "image", image, "1,4,4,1", 0.2, 1.4)),
        (
            pretrained.find("resnet-50", models),
            _Case(
                "ResNet-50 on 4096 x 4096, 8 tiles",
                "image",
                (1, 3, 4096, 4096),
                "1,1,8,1",
                0.45,
                1.3,
            ),
        ),
        (
            pretrained.find("wav2vec2", models),
            _Case("wav2vec 2.0 on 2 minutes, 16 tiles", "audio", (1, 1_920_000), "1,16", 0.45, 1.3),
        ),
    ]
    rows = [
        _compare(case, model, folder / f"out{number}") for number, (model, case) in enumerate(cases)
    ]
    return [*rows, _within_a_limit(segmenter, folder / "large")]
