"""How many cores this process may use."""

import os


def usable_cores() -> int:
    """As TensorFlow counts them: all of the machine's, unless the process is pinned to some."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
