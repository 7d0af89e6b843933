"""Keeping Python's garbage collector from slowing the work on large graphs."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def rarely_collecting() -> Iterator[None]:
    """A graph is many long-lived objects. At the default threshold, scanning them takes up to half of the time."""
    before = gc.get_threshold()
    gc.set_threshold(max(before[0], 500_000))
    try:
        yield
    finally:
        gc.set_threshold(*before)
