"""What the machine, its container and ulimit leave of the memory."""

import resource
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from dtx import memory

GIB = 1 << 30


@pytest.mark.parametrize(
    ("membership", "files", "available"),
    [
        ("0::/\n", {}, 8 * GIB),
        ("0::/\n", {"memory.max": "max", "memory.stat": "anon 5"}, 8 * GIB),
        ("0::/\n", {"memory.max": 3 * GIB, "memory.stat": f"anon {GIB}\nfile {GIB}"}, 2 * GIB),
        ("0::/pod/job\n", {"pod/memory.max": GIB, "pod/memory.stat": "anon 0"}, GIB),
        (
            "5:cpu:/a\n4:memory:/hidden\n",
            {"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.stat": f"total_rss {GIB}"},
            3 * GIB,
        ),
    ],
)
def test_the_tightest_limit_counts(membership, files, available, tmp_path, monkeypatch):
    for name, content in {"own": membership, **files}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{content}".removesuffix("\n") + "\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=8 * GIB))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    assert memory.available() == available


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not say what is allocated")
def test_the_cap_refuses_what_is_not_available_and_is_then_lifted(monkeypatch):
    before = resource.getrlimit(resource.RLIMIT_DATA)
    monkeypatch.setattr(memory, "available", lambda: GIB)
    with pytest.raises(MemoryError), memory.capped_at_available():
        np.empty(GIB // 2, np.uint8)
        np.empty(2 * GIB, np.uint8)
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


def test_batches_keep_the_order_and_the_bound():
    sizes = {"a": 3, "b": 3, "c": 9, "d": 0, "e": 6, "f": 1}
    assert list(memory.batches(sizes, 6)) == [["a", "b"], ["c"], ["d", "e"], ["f"]]
