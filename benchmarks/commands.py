"""Whole commands on pretrained models, timed from the start of the process to its end."""

from __future__ import annotations

import functools
from pathlib import Path

from benchmarks import pretrained
from benchmarks.measuring import MIB, Row, dtx, python, ratio_row
from dtx.stopwatch import time_interleaved
from dtx.text import duration_text

SPECS = Path(__file__).parent / "specs"
_ROUNDS = 5
_LINEAR = 4.4  # four times the devices, and a tenth for longer names


def startup(_: Path, models: Path) -> list[Row]:
    model = pretrained.find("distilgpt2", models)
    calls = {
        "import": functools.partial(python, "-c", "import tensorflow"),
        "help": functools.partial(dtx, "--help"),
        "check": functools.partial(dtx, "check", model, "--spec", SPECS / "distilgpt2.yaml"),
    }
    taken = {name: timing.median for name, timing in time_interleaved(calls, _ROUNDS).items()}
    peer = f"`import tensorflow`: {duration_text(taken['import'])}"
    return [
        ratio_row(what, duration_text(taken[name]), peer, taken[name] / taken["import"], most)
        for what, name, most in (
            ("`dtx --help`", "help", 0.1),
            ("`dtx check` on DistilGPT-2", "check", 0.5),
        )
    ]


def many_devices(_: Path, models: Path) -> list[Row]:
    model, spec = pretrained.find("distilgpt2", models), SPECS / "distilgpt2.yaml"
    check = functools.partial(
        dtx, "check", model, "--spec", spec, "--sample", "input_ids=256,128", "--mesh"
    )
    meshes = {"few": "data=2,model=4", "many": "data=256,model=4"}
    taken = time_interleaved(
        {name: functools.partial(check, mesh) for name, mesh in meshes.items()}, _ROUNDS
    )
    few, many = taken["few"].median, taken["many"].median
    return [
        ratio_row(
            "`dtx check` on 1,024 devices",
            duration_text(many),
            f"8 devices: {duration_text(few)}",
            many / few,
            1.5,
        )
    ]


def wide_mesh(folder: Path, models: Path) -> list[Row]:
    """The mesh grows along one axis at a time. Wide groups could make all-reduces quadratic."""
    model, spec = pretrained.find("distilbert", models), SPECS / "distilbert.yaml"

    def expand(mesh: str) -> tuple[float, int]:
        used = dtx(
            "expand",
            model,
            "--spec",
            spec,
            "--mesh",
            mesh,
            "-o",
            folder / "out",
            "--force",
            "--no-validate",
        )
        return used.seconds, (folder / "out" / "saved_model.pb").stat().st_size

    rows = []
    for small, large in (
        ("data=4,model=4", "data=16,model=4"),
        ("data=1,model=16", "data=1,model=64"),
    ):
        (quick, base), (seconds, size) = expand(small), expand(large)
        what, peer = f"DistilBERT for `{large}`", f"`{small}`"
        rows += [
            Row(
                f"Expanding {what}",
                duration_text(seconds),
                f"{peer}: {duration_text(quick)}",
                "",
                "under 60 s",
                seconds < 60,
            ),
            ratio_row(
                f"Graph of {what}",
                f"{size / MIB:.1f} MiB",
                f"{peer}: {base / MIB:.1f} MiB",
                size / base,
                _LINEAR,
            ),
        ]
    return rows
