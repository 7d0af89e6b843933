"""`fuse_bags`, before and after."""

from dtx.passes.infer_shapes import infer_shapes
from dtx.passes.optimize.fuse_bags import fuse_bags
from tests.passes.support import rewritten, text


def test_a_lookup_and_its_pooling_become_a_bag():
    before = """
        variables(w: float32[100, 4])
        graph(ids: int32[6], segments: int32[6])
          table: float32 = ReadVariableOp(w) {effect=READS}
          zero: int32 = Const(0)
          count: int32 = Const(3)
          rows: float32 = GatherV2(table, ids, zero) {batch_dims=0}
          y: float32 = UnsortedSegmentSum(rows, segments, count)
          return y
    """
    after = """
        graph(ids: int32[6], segments: int32[6])
          table: float32[100, 4] = ReadVariableOp(w)
          zero: int32[] = Const(0)
          count: int32[] = Const(3)
          rows: float32[6, 4] = GatherV2(table, ids, zero)
          y: float32[3, 4] = Bag(table, ids, segments, count)
          return y
    """
    assert rewritten(fuse_bags, before, shapes=True) == text(after)

    pinned = rewritten(fuse_bags, before, shapes=True, pinned=["rows"])
    assert pinned == rewritten(infer_shapes, before)
