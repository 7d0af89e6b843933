"""`relax_uniques`, before and after."""

from dtx.passes.optimize.relax_uniques import relax_uniques
from tests.passes.support import rewritten, text


def test_only_a_unique_whose_rows_no_output_sees_may_repeat():
    before = """
        graph(x: int32[6], table: float32[100, 4])
          zero: int32 = Const(0)
          ids: int32, at: int32 = Unique(x)
          rows: float32 = GatherV2(table, ids, zero) {batch_dims=0}
          y: float32 = GatherV2(rows, at, zero) {batch_dims=0}
          seen: int32, unused: int32 = Unique(x)
          return y, seen
    """
    after = """
        graph(x: int32[6], table: float32[100, 4])
          zero: int32[] = Const(0)
          ids: int32[ids.shape[0]], at: int32[6] = Unique(x) {_dtx_may_repeat=True}
          rows: float32[ids.shape[0], 4] = GatherV2(table, ids, zero)
          y: float32[6, 4] = GatherV2(rows, at, zero)
          seen: int32[seen.shape[0]], unused: int32[6] = Unique(x)
          return y, seen
    """
    assert rewritten(relax_uniques, before, shapes=True) == text(after)
