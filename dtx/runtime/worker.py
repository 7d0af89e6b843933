"""The server of `dtx worker`. It loads no model: a client sends it the graphs of its devices."""

import os
import socket
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from dtx import memory
from dtx.errors import RunError
from dtx.runtime.cluster import Task, bypass_proxies
from dtx.runtime.cores import usable_cores
from dtx.runtime.quiet import leave_out_optional_packages, tf

_PERIOD_SECONDS = 0.25
_CHECKS_IN_A_PERIOD = 10
_IDLE_SHARE = 0.1  # of one core
_SPARE_THREADS = 3
# A worker that has grown by less keeps what it frees. Getting it back would slow every step.
_FREE_GROWTH_BYTES = 256 << 20


def start_server(tasks: Sequence[Task], own: Task, devices: int, allows_tf32: bool) -> Any:
    """Start serving as the task `own`, in the background, for as long as the process lives."""
    # TensorFlow would share a port that is taken, or fail without saying why.
    try:
        socket.create_server(("", own.port)).close()
    except OSError as error:
        raise RunError(f"{own} cannot listen on its port: {error.strerror}") from error
    bypass_proxies(tasks)
    leave_out_optional_packages()
    addresses: dict[str, dict[int, str]] = {}
    for task in tasks:
        addresses.setdefault(task.job, {})[task.index] = task.address
    tf.config.experimental.enable_tensor_float_32_execution(allows_tf32)
    config = tf.compat.v1.ConfigProto(device_count={"CPU": devices}, **_thread_counts())
    # There are more threads than cores, so an idle one that spins takes time from one that works.
    config.experimental.disable_thread_spinning = True
    try:
        return tf.distribute.Server(addresses, own.job, own.index, "grpc", config)
    except tf.errors.OpError as error:
        raise RunError(f"{own} cannot start: {error.message}") from error


def _thread_counts() -> dict[str, int]:
    """The fields of a ConfigProto in which a worker differs from TensorFlow's thread per core."""
    cores = usable_cores()
    counts = {}
    # These threads also send tensors. If ops hold them all, the other workers wait for data that is
    # ready, and the workers take turns.
    if "TF_NUM_INTEROP_THREADS" not in os.environ:
        counts["inter_op_parallelism_threads"] = cores + _SPARE_THREADS
    # With one thread, Eigen blocks a product in a way that is slow for a micro-batch's few rows.
    if "TF_NUM_INTRAOP_THREADS" not in os.environ:
        counts["intra_op_parallelism_threads"] = max(cores, 2)
    return counts


def tend_memory() -> NoReturn:
    """Keep a server within its machine's memory, for as long as the process lives.

    A step that asks for too much then fails, and the worker lives on. What steps and sessions have
    freed goes back to the system before it raises the peak, and whenever the worker falls idle.
    """
    memory.keep_freed(_FREE_GROWTH_BYTES)
    peak_keeper = memory.PeakKeeper(_FREE_GROWTH_BYTES)
    was_busy = True
    while True:
        cpu_seconds = time.process_time()
        with memory.capped_at_available():
            for _ in range(_CHECKS_IN_A_PERIOD):
                time.sleep(_PERIOD_SECONDS / _CHECKS_IN_A_PERIOD)
                peak_keeper.check()
        is_busy = time.process_time() - cpu_seconds > _IDLE_SHARE * _PERIOD_SECONDS
        if was_busy and not is_busy:
            memory.release_freed()
        was_busy = is_busy
