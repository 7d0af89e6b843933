"""Keeps Python's garbage collector from slowing down the work on large graphs."""

import contextlib
import gc
from collections.abc import Iterator

_ALLOCATIONS_PER_COLLECTION = 500_000
_USUAL_ALLOCATIONS = 2000  # the default of Python 3.13


@contextlib.contextmanager
def rarely_collecting() -> Iterator[None]:
    """Raise the garbage collector's threshold within the `with` block.

    A graph consists of many long-lived objects. At the default threshold, scanning them takes up to
    half of the run time.
    """
    with _with_threshold(max(gc.get_threshold()[0], _ALLOCATIONS_PER_COLLECTION)):
        yield


def collecting_as_usual() -> contextlib.AbstractContextManager[None]:
    """Undo `rarely_collecting` for a server, whose failed requests leave large cycles behind."""
    return _with_threshold(_USUAL_ALLOCATIONS)


@contextlib.contextmanager
def _with_threshold(allocations: int) -> Iterator[None]:
    thresholds = gc.get_threshold()
    gc.set_threshold(allocations)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
