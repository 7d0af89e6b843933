"""What a second machine gains: dtx on two workers, and JAX in two processes.

A machine is a process on a core of its own. All of it runs in a network namespace, as
`python -m benchmarks.two_machines FOLDER`.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.measuring import BenchmarkError, Row, in_private_network, isolated
from dtx.stopwatch import seconds_of
from dtx.text import duration_text

# For each way to split a model, how many times as fast as one machine two must be.
TARGETS = {"batch": 1.6, "rows": 1.5, "stages": 1.4, "weights": 1.3, "decoding": 1.1}
_DESCRIPTIONS = {
    "batch": "by batch",
    "rows": "by the rows of one image",
    "stages": "by stages",
    "weights": "by weights",
    "decoding": "by weights, in a compiled decode loop",
}
_RUNS, _WARM_UP_CALLS, _CALLS = 3, 3, 9
_RESULTS = "seconds.json"


def measure(folder: Path, _: Path) -> list[Row]:
    if len(os.sched_getaffinity(0)) < 2:
        raise BenchmarkError("it needs two cores")
    in_private_network("-m", __name__, folder)
    rows = []
    for split, runs in json.loads((folder / _RESULTS).read_text()).items():
        seconds = {side: statistics.median(run[side] for run in runs) for side in runs[0]}
        gains = {
            side: statistics.median(run["one"] / run[side] for run in runs) for side in seconds
        }
        has_jax = "JAX" in seconds
        jax_gain = f" (JAX {gains['JAX']:.2f})" if has_jax else ""
        rows.append(
            Row(
                f"Two machines, {_DESCRIPTIONS[split]}",
                duration_text(seconds["dtx"]),
                f"one: {duration_text(seconds['one'])}; "
                f"JAX: {duration_text(seconds['JAX']) if has_jax else 'not installed'}",
                f"{gains['dtx']:.2f} times as fast{jax_gain}",
                f"at least {TARGETS[split]:g}",
                gains["dtx"] >= TARGETS[split],
            )
        )
    return rows


def median_seconds(call: Callable[[], Any], result: Path) -> float:
    """Also holds the call's result against the original's, which the first caller saves."""
    import numpy as np

    times = [seconds_of(call) for _ in range(_WARM_UP_CALLS + _CALLS)]
    y = call()
    if not result.exists():
        np.save(result, y)
    expected = np.load(result)
    if not np.abs(y - expected).max() < 1e-4 * np.abs(expected).max():
        raise BenchmarkError(f"the results for {result.parent.name} differ")
    return statistics.median(times[_WARM_UP_CALLS:])


def _export(split: str, folder: Path) -> None:
    import numpy as np

    import dtx
    from benchmarks.models import chains, decoder, transformer
    from dtx.runtime.quiet import tf

    ops = {"mean": tf.reduce_mean, "relu": tf.nn.relu}
    spec: dict[str, Any] = {"mesh": {"model": 2}}
    if split == "decoding":
        shape, spec = (decoder.BATCH, 1024), decoder.spec(2)
        decoder.export(folder / "model", decoder.initial_weights(1024), shape)
    elif split == "rows":
        shape = chains.IMAGE
        convolve = functools.partial(tf.nn.conv2d, strides=1, padding="SAME")
        function = functools.partial(chains.convolutions, convolve=convolve, **ops)
        transformer.export(folder / "model", chains.kernels(), shape, function)
        spec["inputs"] = {"x": [None, "model", "..."]}
    else:
        shape = chains.DENSE_INPUT
        function = functools.partial(chains.dense, **ops)
        transformer.export(folder / "model", chains.dense_weights(), shape, function)
    if split == "stages":
        spec["stages"] = {"axis": "model", "micro_batches": chains.MICRO_BATCHES}
    elif split == "weights":
        layouts = {f"*/{name}": transformer.SPLITS[name] for name in ("up", "down")}
        spec = {**transformer.SPEC, **spec, "variables": layouts}
    dtx.expand(folder / "model", folder / "out", spec=spec, processes=2, validate=False)
    np.save(folder / "x.npy", np.random.default_rng(1).standard_normal(shape, np.float32))


def _on_one_core(folder: Path) -> float:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    import numpy as np

    from benchmarks import stock

    call = stock.loaded_call(folder / "model", np.load(folder / "x.npy"))
    return median_seconds(call, folder / "y.npy")


def _on_workers(folder: Path, cluster_file: Path) -> float:
    import numpy as np

    from dtx.output.folder import OutputFolder
    from dtx.runtime.cluster import Workers
    from dtx.runtime.expanded import linked_recipe, open_expanded

    out, inputs = OutputFolder(folder / "out"), {"x": np.load(folder / "x.npy")}
    with (
        Workers(cluster=cluster_file, trust_network=True).connect(2) as cluster,
        open_expanded(out, linked_recipe(out, False), cluster, optimise=True) as session,
    ):
        call = session.direct_call("serving_default", inputs)
        return median_seconds(lambda: call(inputs)["y"], folder / "y.npy")


@contextlib.contextmanager
def on_each_core(*words: str | Path) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Two Python processes. Each gets its number as a last argument."""
    with contextlib.ExitStack() as stack:
        processes = []
        for number, core in enumerate(sorted(os.sched_getaffinity(0))[:2]):
            command = ["taskset", "-c", core, sys.executable, *words, number]
            process = subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        yield processes


def _one_run(folder: Path, cluster_file: Path) -> dict[str, float]:
    seconds = {"one": isolated(_on_one_core, folder)}
    worker = ["-m", "dtx", "worker", "--cluster", cluster_file, "--trust-network", "--task"]
    with on_each_core(*worker):
        seconds["dtx"] = isolated(_on_workers, folder, cluster_file)
    if importlib.util.find_spec("jax"):
        with on_each_core("-m", "benchmarks.two_machines_in_jax", folder) as processes:
            printed, _ = processes[0].communicate()
        if processes[0].returncode:
            raise BenchmarkError(f"JAX fails on {folder.name}")
        seconds["JAX"] = float(printed.split()[-1])
    return seconds


def write_cluster(folder: Path) -> Path:
    cluster_file = folder / "cluster.json"
    cluster_file.write_text(json.dumps({"worker": ["127.0.0.1:2301", "127.0.0.1:2302"]}))
    return cluster_file


def main(root: Path) -> None:
    cluster_file = write_cluster(root)
    runs = {}
    for split in TARGETS:
        isolated(_export, split, root / split)
        runs[split] = [_one_run(root / split, cluster_file) for _ in range(_RUNS)]
    (root / _RESULTS).write_text(json.dumps(runs))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
