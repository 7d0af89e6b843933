"""Keeps Python's garbage collector from slowing down the work on large graphs."""

import contextlib
import gc
from collections.abc import Iterator

_ALLOCATIONS_PER_COLLECTION = 500_000


@contextlib.contextmanager
def rarely_collecting() -> Iterator[None]:
    """Raise the garbage collector's threshold within the `with` block.

    A graph consists of many long-lived objects. At the default threshold, scanning them takes up to
    half of the run time.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], _ALLOCATIONS_PER_COLLECTION))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
