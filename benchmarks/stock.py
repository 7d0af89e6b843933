"""Running exports with stock TensorFlow. It sets up the devices, so it needs its own process."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import BenchmarkError
from dtx.runtime.quiet import tf


def use_cpu_devices(count: int) -> None:
    tf.config.set_visible_devices([], "GPU")
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(
        cpu, [tf.config.LogicalDeviceConfiguration()] * count
    )


def loaded_call(path: Path, x: Any) -> Callable[[], Any]:
    """A call from `x` to `y`, which ends when the result is a NumPy array."""
    loaded, fed = tf.saved_model.load(str(path)), tf.constant(x)
    return lambda: loaded.signatures["serving_default"](x=fed)["y"].numpy()


def require_agreement(calls: Mapping[str, Callable[[], Any]]) -> None:
    results = {name: call() for name, call in calls.items()}
    expected = results.pop("unsharded")
    for name, result in results.items():
        error = np.abs(result - expected).max() / np.abs(expected).max()
        if not error < 1e-4:
            raise BenchmarkError(f"{name} differs from the unsharded model by {error:.1e}")
