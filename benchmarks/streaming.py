"""The peak memory of expanding a checkpoint that is larger than the memory allowed."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

from benchmarks.measuring import GIB, MIB, BenchmarkError, Row, Usage, dtx, isolated
from dtx.text import duration_text

_WIDTH, _ROWS, _HIDDEN, _PAIRS = (
    2048,
    1 << 18,
    1 << 14,
    8,
)  # a table of 2 GiB, and 16 kernels of 128 MiB
_MOST, _DISK = 1.5 * GIB, 9 * GIB
_SPEC = {
    "mesh": {"model": 8},
    "inputs": {"ids": "replicated"},
    "variables": {"table": ["model", None], "up_*": [None, "model"], "down_*": ["model", None]},
}


def require_disk(folder: Path) -> None:
    if shutil.disk_usage(folder).free < _DISK:
        raise BenchmarkError(
            f"it needs {_DISK // GIB} GiB free in {folder.parent}. Set TMPDIR to a larger disk."
        )


def export_and_expand(folder: Path) -> Usage:
    """Write `folder/model` and `folder/out`, and return what expanding took."""
    model, spec = folder / "model", folder / "spec.json"
    isolated(_export, model)
    spec.write_text(json.dumps(_SPEC))
    return dtx("expand", model, "--spec", spec, "-o", folder / "out", "--no-validate")


def measure(folder: Path, _: Path) -> list[Row]:
    require_disk(folder)
    used = export_and_expand(folder)
    read, written = (
        sum(file.stat().st_size for file in folder.glob(f"{name}/variables/*"))
        for name in ("model", "out")
    )
    if abs(written / read - 1) > 0.01:
        raise BenchmarkError(f"the checkpoint has {read:,} bytes, but {written:,} were written")
    return [
        Row(
            "Peak memory of `dtx expand --no-validate`, 8 devices",
            f"{used.peak_bytes / MIB:.0f} MiB, in {duration_text(used.seconds)}",
            f"the checkpoint: {read / GIB:.1f} GiB, with one table of 2 GiB",
            f"{used.peak_bytes / GIB:.2f} GiB",
            f"at most {_MOST / GIB:g} GiB",
            used.peak_bytes <= _MOST,
        )
    ]


def _export(path: Path) -> None:
    from dtx.runtime.quiet import tf

    def variable(name: str, *shape: int) -> object:
        return tf.Variable(tf.random.normal(shape) / shape[0] ** 0.5, name=name)

    module = tf.Module()
    module.table = variable("table", _ROWS, _WIDTH)
    module.ups = [variable(f"up_{at}", _WIDTH, _HIDDEN) for at in range(_PAIRS)]
    module.downs = [variable(f"down_{at}", _HIDDEN, _WIDTH) for at in range(_PAIRS)]

    def serve(ids: object) -> object:
        x = tf.gather(module.table, ids)
        for up, down in zip(module.ups, module.downs, strict=True):
            x = tf.tanh(x @ up) @ down
        return {"y": x}

    function = tf.function(serve, [tf.TensorSpec([None], tf.int32, "ids")], autograph=False)
    tf.saved_model.save(module, str(path), signatures=function.get_concrete_function())
