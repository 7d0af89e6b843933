"""The bytes that one call moves under dtx and under XLA, for the same program and layouts."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks import hlo
from benchmarks.measuring import BenchmarkError, isolated, markdown

if TYPE_CHECKING:
    from benchmarks.models.programs import Program

_DEVICES = 4


def table(folder: Path) -> str:
    if not importlib.util.find_spec("jax"):
        return "Traffic was skipped, since JAX is not installed: `pip install -e '.[benchmark]'`."
    return markdown(
        ("Program", "Mesh", "dtx, bytes", "XLA, bytes", "dtx / XLA"), isolated(_rows, folder)
    )


def _rows(folder: Path) -> list[tuple[str, ...]]:
    import jax
    import numpy as np

    from benchmarks.models.programs import PROGRAMS

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", _DEVICES)
    rows: list[tuple[str, ...]] = []
    for at, program in enumerate(PROGRAMS):
        (ours, our_results), (theirs, their_results) = (
            _with_dtx(program, folder / str(at)),
            _with_xla(program),
        )
        for got, expected in zip(our_results, their_results, strict=True):
            if not np.abs(got - expected).max() <= 1e-4 * np.abs(expected).max():
                raise BenchmarkError(f"dtx and JAX give different results for: {program.name}")
        mesh = " x ".join(map(str, program.mesh.values()))
        rows.append((program.name, mesh, f"{ours:,}", f"{theirs:,}", f"{ours / theirs:.3g}"))
    return rows


def _axes(layout: str) -> list[str | None]:
    return [None if letter == "." else letter for letter in layout]


def _with_dtx(program: Program, folder: Path) -> tuple[int, list[Any]]:
    import dtx
    from dtx.runtime.quiet import tf

    def serve(*inputs: Any) -> dict[str, Any]:
        return {
            f"out{at}": result
            for at, result in enumerate(tf.nest.flatten(program.in_tensorflow(*inputs)))
        }

    feeds = {f"in{at}": tf.constant(array) for at, (array, _) in enumerate(program.inputs)}
    function = tf.function(
        serve, [tf.TensorSpec.from_tensor(x, key) for key, x in feeds.items()], autograph=False
    )
    tf.saved_model.save(
        tf.Module(), str(folder / "model"), signatures=function.get_concrete_function()
    )
    inputs = {key: _axes(layout) for key, (_, layout) in zip(feeds, program.inputs, strict=True)}
    outputs = {f"out{at}": _axes(layout) for at, layout in enumerate(program.outputs)}
    spec = {"mesh": program.mesh, "inputs": inputs, "outputs": outputs}
    report = dtx.expand(folder / "model", folder / "out", spec=spec, validate=False)
    loaded = tf.saved_model.load(str(folder / "out"))
    results = loaded.signatures["serving_default"](**feeds)
    return report["signatures"]["serving_default"]["communication_bytes"], [
        results[key].numpy() for key in outputs
    ]


def _with_xla(program: Program) -> tuple[int, list[Any]]:
    import jax
    import numpy as np

    mesh = jax.sharding.Mesh(
        np.array(jax.devices()).reshape(*program.mesh.values()), tuple(program.mesh)
    )

    def sharding(layout: str) -> Any:
        return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*_axes(layout)))

    inputs = [jax.device_put(array, sharding(layout)) for array, layout in program.inputs]
    function = jax.jit(
        lambda *arrays: jax.tree.leaves(program.in_jax(*arrays)),
        out_shardings=list(map(sharding, program.outputs)),
    )
    compiled = function.lower(*inputs).compile()
    return hlo.traffic(compiled.as_text(), _DEVICES), [
        np.asarray(result) for result in compiled(*inputs)
    ]
