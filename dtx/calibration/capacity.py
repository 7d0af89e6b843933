"""Finds how much memory each processor has free for a model."""

import contextlib
import re
from collections import Counter

from dtx import memory
from dtx.calibration.rig import Rig
from dtx.runtime.quiet import tf
from dtx.runtime.tf_errors import Rejected

_AVAILABLE = re.compile(r"MemAvailable:\s*([0-9]+) kB")
# A container's limit, under version 2 and version 1 of control groups.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# For TensorFlow's graphs and kernels, which the estimate of a plan leaves out.
_RESERVED_BYTES = 1 << 30
# Figures are rounded down to this, so that equal machines get equal ones.
_GRANULARITY = 256 << 20


def free_memory(rig: Rig) -> tuple[int, ...]:
    """The bytes of each processor, or nothing if some worker does not tell."""
    if rig.on_gpus:
        with rig.session() as session:
            limits = session.steps.memory_limits()
        return tuple(_rounded(limits[device]) for device in rig.processors)
    if rig.cluster is None:
        return (_rounded(memory.available() - _RESERVED_BYTES),)

    workers_on = Counter(task.host for task in rig.cluster.tasks)
    sizes = []
    for task, device in zip(rig.cluster.tasks, rig.processors, strict=True):
        available = _available_to(rig, device)
        if available is None:
            return ()
        sizes.append(_rounded(available // workers_on[task.host] - _RESERVED_BYTES))
    return tuple(sizes)


def _rounded(size: int) -> int:
    return max(size // _GRANULARITY, 1) * _GRANULARITY


def _available_to(rig: Rig, device: str) -> int | None:
    """What Linux says that a worker can get. A worker runs only graphs, so a graph asks."""
    available = _AVAILABLE.search(_read_on(rig, device, "/proc/meminfo"))
    if available is None:
        return None
    limits = (_read_on(rig, device, path).strip() for path in _CONTAINER_LIMITS)
    return min([int(available[1]) << 10, *(int(limit) for limit in limits if limit.isdigit())])


def _read_on(rig: Rig, device: str, path: str) -> str:
    """The start of a text file on a worker, or "" if it has none."""
    with rig.session() as session, contextlib.suppress(Rejected):
        with tf.device(device):
            # ReadFile would trust the size of these files, which is given as 0.
            lines = tf.data.TextLineDataset(path).take(8).batch(8).get_single_element()
        return b"\n".join(session.steps.run(lines, {})).decode(errors="replace")
    return ""
