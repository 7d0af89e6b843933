"""One of the two JAX processes of `two_machines.py`. It prints the seconds of a call.

As on dtx's workers, a call starts with a NumPy array, and ends when all of the result is one.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.models import chains, decoder, transformer
from benchmarks.two_machines import median_seconds

_AXIS = "model"
_OPS = {"mean": jnp.mean, "relu": jax.nn.relu}


def _convolve(x: Any, kernel: Any) -> Any:
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _pipeline(weights: dict[str, Any], x: Any) -> Any:
    """GPipe's schedule on one device, which has its stage's layers stacked in `weights`."""
    is_first = jax.lax.axis_index(_AXIS) == 0

    def tick(received: Any, fed: Any) -> tuple[Any, Any]:
        x = jnp.where(is_first, fed, received)
        for up, down in zip(weights["up"], weights["down"], strict=True):
            x = chains.dense_layer(x, up, down, **_OPS)
        return jax.lax.ppermute(x, _AXIS, [(0, 1)]), jnp.mean(x, -1)

    micro_batches = x.reshape(chains.MICRO_BATCHES, -1, x.shape[1])
    nothing = jnp.zeros_like(micro_batches[0])
    _, means = jax.lax.scan(tick, nothing, jnp.concatenate([micro_batches, nothing[None]]))
    return jax.lax.psum(jnp.where(is_first, 0, means[1:].reshape(-1)), _AXIS)


def _call(split: str, x: Any) -> Callable[[], Any]:
    if split == "decoding":
        return decoder.in_jax(decoder.initial_weights(x.shape[1]), x)
    mesh = Mesh(np.array(jax.devices()), (_AXIS,))

    def placed(array: Any, *axes: str | None) -> Any:
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    weights = chains.kernels() if split == "rows" else chains.dense_weights()
    function = functools.partial(chains.dense, **_OPS)
    if split == "stages":
        held = {
            name: placed(np.stack([weights[key] for key in weights if key.endswith(name)]), _AXIS)
            for name in ("up", "down")
        }
        specs = {"in_specs": (PartitionSpec(_AXIS), PartitionSpec()), "out_specs": PartitionSpec()}
        function = jax.shard_map(_pipeline, mesh=mesh, check_vma=False, **specs)
    elif split == "weights":
        held = {
            key: placed(value, *transformer.SPLITS[key.partition("/")[2]])
            for key, value in weights.items()
        }
    else:
        held = {key: placed(value) for key, value in weights.items()}
    if split == "rows":
        function = functools.partial(chains.convolutions, convolve=_convolve, **_OPS)
    input_axes = {"batch": (_AXIS,), "rows": (None, _AXIS)}.get(split, ())
    compiled = jax.jit(function, out_shardings=NamedSharding(mesh, PartitionSpec()))
    return lambda: np.asarray(compiled(held, placed(x, *input_axes)))


def main(folder: Path, process: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize("127.0.0.1:2303", 2, process)
    print(median_seconds(_call(folder.name, np.load(folder / "x.npy")), folder / "y.npy"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
