"""The estimates of time and memory beside measurements, for pretrained models on two workers.

Each worker has a core of its own. All of it runs in a network namespace, as
`python -m benchmarks.estimates FOLDER MODELS`.
"""

from __future__ import annotations

import contextlib
import functools
import json
import re
import shutil
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from benchmarks import pretrained
from benchmarks.measuring import Row, dtx, in_private_network, isolated, ratio_row
from benchmarks.two_machines import on_each_core, write_cluster
from dtx.stopwatch import time_interleaved
from dtx.text import duration_text, size_text

_SIGNATURE = "serving_default"
_TOKENS = ("input_ids", "attention_mask")
_INPUT_SHAPES: dict[str, dict[str, tuple[int, ...]]] = {
    "distilbert": dict.fromkeys(_TOKENS, (4, 128)),
    "distilgpt2": dict.fromkeys(_TOKENS, (4, 64)),
    "flan-t5-base": dict.fromkeys([*_TOKENS, *(f"decoder_{key}" for key in _TOKENS)], (4, 32)),
    "resnet-50": {"image": (4, 3, 224, 224)},
    "wav2vec2": {"audio": (2, 48_000)},
}
# The models without a spec of their weights' layouts are split along their input.
_SPATIAL_LAYOUTS = {"resnet-50": [None, None, "model", None], "wav2vec2": [None, "model"]}
_MEMORY_MODEL = "flan-t5-base"
_CHOSEN = "chosen"
_ROUNDS, _WARM_UP_ROUNDS = 7, 3
_RESULTS = "figures.json"


def measure(folder: Path, models: Path) -> list[Row]:
    for name in _INPUT_SHAPES:
        pretrained.find(name, models)
    in_private_network("-m", __name__, folder, models)
    results = json.loads((folder / _RESULTS).read_text())
    rows = []
    errors = []
    for name, plans in results.items():
        for plan, figures in plans.items():
            errors.append(abs(figures["estimated_seconds"] / figures["seconds"] - 1))
            title = f"{plan} ({figures['mesh']})" if plan == _CHOSEN else plan
            times = (figures["estimated_seconds"], figures["seconds"])
            rows.append(_estimate_row(f"Time of {name}, {title}", times, duration_text, (0.7, 1.4)))
        chosen = plans[_CHOSEN]["seconds"]
        fastest = min(figures["seconds"] for figures in plans.values())
        rows.append(
            ratio_row(
                f"The plan chosen for {name}",
                duration_text(chosen),
                f"the fastest: {duration_text(fastest)}",
                chosen / fastest,
                1.15,
            )
        )
    error = statistics.median(errors)
    what = f"The median error of {len(errors)} estimates of time"
    rows.append(Row(what, f"{error:.0%}", "", "", "under 20%", error < 0.2))
    for plan, figures in results[_MEMORY_MODEL].items():
        if "bytes" in figures:
            sizes = (figures["estimated_bytes"], figures["bytes"])
            what = f"Memory of {_MEMORY_MODEL}, {plan}"
            rows.append(_estimate_row(what, sizes, size_text, (0.9, 1.5)))
    return rows


def _estimate_row(
    what: str, figures: tuple[Any, Any], text: Callable[[Any], str], target: tuple[float, float]
) -> Row:
    estimate, measured = figures
    low, high = target
    ratio = estimate / measured
    peer = f"measured: {text(measured)}"
    return Row(
        what, text(estimate), peer, f"{ratio:.2f}x", f"{low:g}x to {high:g}x", low <= ratio <= high
    )


def _specs(name: str) -> dict[str, dict[str, Any]]:
    """The plans that a person might write for two devices, and an empty spec for the search."""
    shapes = _INPUT_SHAPES[name]
    first_key, first_shape = next(iter(shapes.items()))
    specs: dict[str, dict[str, Any]] = {
        "by batch": {"mesh": {"data": 2}},
        "by stages": {"mesh": {"stage": 2}, "stages": {"micro_batches": first_shape[0]}},
    }
    if name in _SPATIAL_LAYOUTS:
        specs["by space"] = {"mesh": {"model": 2}, "inputs": {first_key: _SPATIAL_LAYOUTS[name]}}
    else:
        spec = yaml.safe_load((Path(__file__).parent / "specs" / f"{name}.yaml").read_text())
        specs["by weights"] = spec | {"mesh": spec["mesh"] | {"model": 2}}
    specs[_CHOSEN] = {}
    samples = {key: list(shape) for key, shape in shapes.items()}
    return {plan: spec | {"samples": samples} for plan, spec in specs.items()}


def _inputs(name: str) -> dict[str, Any]:
    import numpy as np

    random = np.random.default_rng(0)

    def draw(key: str, shape: tuple[int, ...]) -> Any:
        if key.endswith("mask"):
            return np.ones(shape, np.int32)
        if key.endswith("ids"):
            return random.integers(5, 1000, shape, np.int32)
        return random.standard_normal(shape, np.float32)

    return {key: draw(key, shape) for key, shape in _INPUT_SHAPES[name].items()}


def _expand(model: Path, spec: dict[str, Any], machine: Path, out: Path) -> dict[str, Any]:
    spec_file = out.with_suffix(".yaml")
    spec_file.write_text(yaml.safe_dump(spec, sort_keys=False))
    words = ["--spec", spec_file, "--signature", _SIGNATURE, "--machine", machine, "--no-validate"]
    dtx("expand", model, *words, "-o", out, *([] if "mesh" in spec else ["--auto"]))
    report = json.loads((out / "report.json").read_text())
    signature = report["signatures"][_SIGNATURE]
    return {
        "mesh": ",".join(f"{axis}={size}" for axis, size in report["mesh"].items()),
        "estimated_seconds": signature["estimated_seconds"],
        "estimated_bytes": signature["peak_device_bytes"],
    }


@contextlib.contextmanager
def _calls(name: str, outs: dict[str, Path], cluster_file: Path) -> Iterator[dict[str, Any]]:
    """Loads some expanded models on the workers, and yields a function that calls each."""
    from dtx.output.folder import OutputFolder
    from dtx.runtime.cluster import Workers
    from dtx.runtime.expanded import linked_recipe, open_expanded

    inputs = _inputs(name)
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(Workers(cluster=cluster_file, trust_network=True).connect(2))
        calls = {}
        for plan, out in outs.items():
            folder = OutputFolder(out)
            recipe = linked_recipe(folder, False)
            session = stack.enter_context(open_expanded(folder, recipe, cluster, optimise=True))
            calls[plan] = functools.partial(session.direct_call(_SIGNATURE, inputs), inputs)
        yield calls


def _seconds(name: str, outs: dict[str, Path], cluster_file: Path) -> dict[str, float]:
    with _calls(name, outs, cluster_file) as calls:
        timings = time_interleaved(calls, _ROUNDS, warm_up=_WARM_UP_ROUNDS)
    return {plan: timing.median for plan, timing in timings.items()}


def _rise_in_memory(out: Path, warm_up: Path, cluster_file: Path, workers: list[int]) -> int:
    """That of the fuller worker's peak, over what it holds once TensorFlow has warmed up."""

    def status(field: str) -> list[int]:
        texts = (Path(f"/proc/{pid}/status").read_text() for pid in workers)
        return [int(re.findall(rf"{field}:\s*(\d+)", text)[0]) << 10 for text in texts]

    with _calls(_MEMORY_MODEL, {"tiny": warm_up}, cluster_file) as calls:
        calls["tiny"]()
    before = status("VmRSS")
    with _calls(_MEMORY_MODEL, {"plan": out}, cluster_file) as calls:
        for _ in range(_WARM_UP_ROUNDS):
            calls["plan"]()
    return max(peak - idle for peak, idle in zip(status("VmHWM"), before, strict=True))


def _export_tiny(folder: Path) -> None:
    """A model without weights that takes the same inputs, expanded for both workers."""
    import dtx
    from dtx.runtime.quiet import tf

    def square(*tokens: Any) -> dict[str, Any]:
        x = tf.cast(tf.add_n(tokens), tf.float32)
        return {"y": tf.matmul(x, x, transpose_a=True)}

    shapes = _INPUT_SHAPES[_MEMORY_MODEL]
    specs = [tf.TensorSpec(shape, tf.int32, key) for key, shape in shapes.items()]
    module = tf.Module()
    module.serve = tf.function(square, specs, autograph=False)
    tf.saved_model.save(module, str(folder / "model"), signatures=module.serve)
    dtx.expand(folder / "model", folder / "out", mesh="data=2", processes=2, validate=False)


def main(root: Path, models: Path) -> None:
    cluster_file = write_cluster(root)
    flags = ["--cluster", cluster_file, "--trust-network"]
    workers = functools.partial(on_each_core, "-m", "dtx", "worker", *flags, "--task")
    machine = root / "machine.yaml"
    results = {}
    with workers():
        dtx("calibrate", *flags, "-o", machine)
        for name in _INPUT_SHAPES:
            (root / name).mkdir()
            specs = _specs(name)
            outs = {plan: root / name / plan.replace(" ", "-") for plan in specs}
            results[name] = {
                plan: _expand(models / name, spec, machine, outs[plan])
                for plan, spec in specs.items()
            }
            for plan, seconds in isolated(_seconds, name, outs, cluster_file).items():
                results[name][plan]["seconds"] = seconds
            if name != _MEMORY_MODEL:
                shutil.rmtree(root / name)

    isolated(_export_tiny, root / "tiny")
    for plan, figures in results[_MEMORY_MODEL].items():
        if plan == _CHOSEN:
            continue
        out = root / _MEMORY_MODEL / plan.replace(" ", "-")
        with workers() as processes:  # A worker keeps the memory that it has once had.
            ids = [process.pid for process in processes]
            figures["bytes"] = isolated(_rise_in_memory, out, root / "tiny/out", cluster_file, ids)
    (root / _RESULTS).write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
