"""The server of `dtx worker`. It loads no model: a client sends it the graphs of its devices."""

import socket
from collections.abc import Sequence
from typing import Any

from dtx.errors import RunError
from dtx.runtime.cluster import Task, bypass_proxies
from dtx.runtime.quiet import tf


def start_server(tasks: Sequence[Task], own: Task, devices: int, allows_tf32: bool) -> Any:
    """Start serving as the task `own`, in the background, for as long as the process lives."""
    # TensorFlow would share a port that is taken, or fail without saying why.
    try:
        socket.create_server(("", own.port)).close()
    except OSError as error:
        raise RunError(f"{own} cannot listen on its port: {error.strerror}") from error
    bypass_proxies(tasks)
    addresses: dict[str, dict[int, str]] = {}
    for task in tasks:
        addresses.setdefault(task.job, {})[task.index] = task.address
    tf.config.experimental.enable_tensor_float_32_execution(allows_tf32)
    config = tf.compat.v1.ConfigProto(device_count={"CPU": devices})
    try:
        return tf.distribute.Server(addresses, own.job, own.index, "grpc", config)
    except tf.errors.OpError as error:
        raise RunError(f"{own} cannot start: {error.message}") from error
