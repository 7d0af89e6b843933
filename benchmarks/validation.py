"""The CPU time and the peak memory of `dtx validate`, in one process and on workers."""

from __future__ import annotations

import shutil
from pathlib import Path

from benchmarks import pretrained, streaming
from benchmarks.measuring import GIB, MIB, Row, dtx, in_private_network, isolated, python, ratio_row

_SPEC = Path(__file__).parent / "specs" / "flan-t5-base.yaml"
_LAYERS, _WIDTH = 64, 4096  # kernels of 64 MiB
_MOST_IN_A_PROCESS = 2 * GIB

_LOAD_AND_CALL = """
import sys, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
model = tf.saved_model.load(sys.argv[1])
serve = model.signatures["serving_default"]
serve(**{key: tf.ones([8, 32], tf.int32) for key in serve.structured_input_signature[1]})
"""


def flan_t5(folder: Path, models: Path) -> list[Row]:
    model, out = pretrained.find("flan-t5-base", models), folder / "out"
    dtx("expand", model, "--spec", _SPEC, "-o", out, "--no-validate")
    checkpoint = _checkpoint_bytes(model)
    tensorflow = python("-c", "import tensorflow").peak_bytes
    once_each = sum(python("-c", _LOAD_AND_CALL, path).cpu_seconds for path in (model, out))
    alone = dtx("validate", out)

    def memory_row(what: str, peak_bytes: int, most: float) -> Row:
        measured = f"{peak_bytes / MIB:,.0f} MiB"
        peer = (
            f"`import tensorflow`: {tensorflow / MIB:.0f} MiB; weights: {checkpoint / MIB:.0f} MiB"
        )
        return ratio_row(what, measured, peer, (peak_bytes - tensorflow) / checkpoint, most)

    return [
        ratio_row(
            "Validating Flan-T5-base on 4 devices: CPU time",
            f"{alone.cpu_seconds:.0f} s",
            f"one run of each model: {once_each:.0f} s",
            alone.cpu_seconds / once_each,
            2.5,
        ),
        memory_row("The same: peak memory", alone.peak_bytes, 1.3),
        memory_row("The same on 2 workers: the fullest process", _peak_on_workers(out, 2), 0.75),
    ]


def large_models(folder: Path, _: Path) -> list[Row]:
    streaming.require_disk(folder)
    model, out = folder / "model", folder / "out"
    isolated(_export_layers, model)
    dtx("expand", model, "--stages", "4", "-o", out, "--no-validate")
    rows = [_large_row(f"{_LAYERS} layers in 4 stages", model, out)]
    shutil.rmtree(model)
    shutil.rmtree(out)
    streaming.export_and_expand(folder)
    return [*rows, _large_row("a table of 2 GiB and 16 kernels", model, out)]


def _large_row(what: str, model: Path, out: Path) -> Row:
    peak_bytes = _peak_on_workers(out, 4)
    return Row(
        f"Validating {what} on 4 workers: the fullest process",
        f"{peak_bytes / MIB:,.0f} MiB",
        f"the checkpoint: {_checkpoint_bytes(model) / GIB:.1f} GiB",
        f"{peak_bytes / GIB:.2f} GiB",
        f"at most {_MOST_IN_A_PROCESS / GIB:g} GiB",
        peak_bytes <= _MOST_IN_A_PROCESS,
    )


def _peak_on_workers(out: Path, workers: int) -> int:
    """That of the fullest among the workers and their client. The validation must pass."""
    words = ("validate", out, "--workers", str(workers), "--trust-network")
    return in_private_network("-m", "dtx", *words).peak_bytes


def _checkpoint_bytes(model: Path) -> int:
    return sum(file.stat().st_size for file in model.glob("variables/*"))


def _export_layers(path: Path) -> None:
    from dtx.runtime.quiet import tf

    module = tf.Module()
    module.kernels = [
        tf.Variable(tf.random.normal([_WIDTH, _WIDTH]) / _WIDTH, name=f"kernel_{layer}")
        for layer in range(_LAYERS)
    ]

    def serve(x: object) -> object:
        for kernel in module.kernels:
            x = tf.tanh(x @ kernel) + x
        return {"y": x}

    function = tf.function(serve, [tf.TensorSpec([None, _WIDTH], name="x")], autograph=False)
    tf.saved_model.save(module, str(path), signatures=function.get_concrete_function())
