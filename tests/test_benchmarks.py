"""What the benchmarks count with. The benchmarks themselves are too slow for a test."""

import pytest

from benchmarks import hlo, pretrained
from benchmarks.measuring import MIB, BenchmarkError, python


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("%a = f32[10]{0} all-reduce(%x), channel_id=1, replica_groups=[1,4]<=[4]", 2 * 3 * 40),
        (
            "%a = (f32[10]{0}, /*index=1*/pred[8]{0}) all-reduce(%x, %y), "
            "replica_groups={{0,1},{2,3}}",
            2 * 2 * 48,
        ),
        (
            "%a = bf16[4,8]{1,0} all-gather(%x), replica_groups=mesh['x'=2,'y'=2] {'y'}, "
            "dimensions={0}",
            4 * 32,
        ),
        ("%a = s32[] reduce-scatter(%x), replica_groups={}", 4 * 3 * 4),
        ("%a = (f32[2]{0}, f32[2]{0}) all-to-all(%x, %y), replica_groups={{0,2},{1,3}}", 4 * 8),
        (
            "%a = f32[5]{0} collective-permute(%x), source_target_pairs={{0,0},{1,2},{2,1}}, "
            "metadata={}",
            2 * 20,
        ),
        ("%a = f32[5]{0} add(%all-reduce.1, %all-gather)", 0),
    ],
)
def test_ring_traffic_on_four_devices(line, expected):
    assert hlo.traffic(line, 4) == expected


@pytest.mark.parametrize(
    "rest", ["all-reduce(%x), replica_groups=new", "all-reduce-start(%x), replica_groups={}"]
)
def test_an_unknown_collective_is_not_counted_as_nothing(rest):
    with pytest.raises(BenchmarkError):
        hlo.traffic(f"%a = f32[5]{{0}} {rest}", 4)


LOOP = """
%body (p: f32[5]) -> f32[5] {
  %a = f32[5]{0} collective-permute(%p), source_target_pairs={{0,1}}, metadata={}
}
ENTRY %main (x: f32[5]) -> f32[5] {
  %w = f32[5]{0} while(%x), condition=%more, body=%body, backend_config={"known_trip_count":{"n":"8"}}
  %b = f32[5]{0} collective-permute(%w), source_target_pairs={{0,1}}, metadata={}
}
"""  # noqa: E501


def test_a_collective_in_a_loop_counts_for_each_iteration():
    assert hlo.traffic(LOOP, 4) == 9 * 20
    with pytest.raises(BenchmarkError, match="unknown bound"):
        hlo.traffic(LOOP.replace("known_trip_count", "other"), 4)


def test_a_process_is_measured_and_its_failure_raised():
    assert python("-c", "b'x' * (64 << 20)").peak_bytes > 64 * MIB
    with pytest.raises(BenchmarkError, match="broken"):
        python("-c", "raise SystemExit('bro' + 'ken')")


def test_an_export_replaces_nothing(tmp_path):
    (tmp_path / "mine").touch()
    with pytest.raises(BenchmarkError, match="exists"):
        pretrained.export("distilbert", tmp_path)
