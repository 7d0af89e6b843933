"""Rows of figures, and measurements of whole processes.

The main process stays small, since a child inherits its peak memory.
"""

from __future__ import annotations

import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from dtx.stopwatch import Stopwatch
from scripts import private_network

T = TypeVar("T")
MIB, GIB = 1 << 20, 1 << 30
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class BenchmarkError(Exception):
    """A figure cannot be measured, or the things compared disagree."""


@dataclass(frozen=True)
class Row:
    what: str
    measured: str
    peer: str
    result: str
    target: str
    holds: bool


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_bytes: int  # of the process, or of a child that was larger
    cpu_seconds: float = 0.0  # of all of them, where it was measured


def ratio_row(what: str, measured: str, peer: str, ratio: float, most: float) -> Row:
    return Row(what, measured, peer, f"{ratio:.2f}x", f"at most {most:g}x", ratio <= most)


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def python(*words: str | Path, prefix: Sequence[str] = ()) -> Usage:
    """Run Python with these arguments, to its end. `prefix` is a command that runs it."""
    command, watch = [*prefix, sys.executable, *map(str, words)], Stopwatch()
    with tempfile.TemporaryFile("w+") as log:
        with watch.running():
            process = subprocess.Popen(command, stdout=log, stderr=log)
            _, status, used = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise BenchmarkError(
                f"{' '.join(command)} gave status {process.returncode}:\n{log.read()[-2000:]}"
            )
    return Usage(watch.seconds, used.ru_maxrss * _RSS_UNIT, used.ru_utime + used.ru_stime)


def in_private_network(*words: str | Path) -> Usage:
    """Like `python`, for anything that starts workers."""
    prefix = private_network.command_prefix()
    if prefix is None:
        raise BenchmarkError("its workers need a network namespace, which `unshare` cannot make")
    return python(*words, prefix=prefix)


def dtx(*words: str | Path) -> Usage:
    return python("-m", "dtx", *words)


def own_peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a fresh process, with a TensorFlow of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
