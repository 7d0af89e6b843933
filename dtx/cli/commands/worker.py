"""The command `dtx worker`, which serves as one process of a TensorFlow cluster."""

import os
import signal
import sys
import threading
from typing import Annotated

from typer import Option

from dtx import bounds
from dtx.cli import console, options
from dtx.errors import InputError


@options.grouped()
def worker(
    cluster: options.Cluster = None,
    task: Annotated[
        int | None,
        Option(
            metavar="N",
            min=0,
            help="This worker's index in the cluster. Default: TF_CONFIG's task.",
        ),
    ] = None,
    devices: Annotated[
        int,
        Option(metavar="N", min=1, max=bounds.MAX_DEVICES, help="Logical CPU devices to offer."),
    ] = 1,
    trust_network: options.TrustNetwork = False,
    stop_with_stdin: Annotated[
        bool, Option("--stop-with-stdin", help="Stop when standard input closes.")
    ] = False,
    no_tf32: Annotated[
        bool, Option("--no-tf32", help="Use full float32 precision on GPUs, for validation.")
    ] = False,
    *,
    custom_ops: options.CustomOps,
) -> None:
    """Serve as one process of a cluster, until stopped."""
    from dtx.memory import use_few_arenas

    use_few_arenas()  # before NumPy starts its threads

    from dtx.runtime.cluster import TF_CONFIG, read_cluster, require_trust
    from dtx.runtime.worker import start_server, tend_memory

    custom_ops.select()
    require_trust(trust_network)
    tasks, own_task = read_cluster(cluster or TF_CONFIG)
    if task is not None:
        own_task = tasks[task] if task < len(tasks) else None
    if own_task is None:
        raise InputError(f"say which worker this is with --task, from 0 to {len(tasks) - 1}")
    if stop_with_stdin:
        threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    # TensorFlow's server cannot be shut down, and has nothing to clean up, so Ctrl-C just exits.
    signal.signal(signal.SIGINT, lambda number, frame: os._exit(128 + number))
    # The variable keeps the server alive.
    _server = start_server(tasks, own_task, devices, allows_tf32=not no_tf32)
    console.show(f"{own_task} is ready.")
    tend_memory()


def _exit_when_stdin_closes() -> None:
    sys.stdin.buffer.read()
    os._exit(0)
