"""`restore_scans_and_splits`, before and after."""

from dtx.passes.optimize.restore_scans_and_splits import restore_scans_and_splits
from dtx.tf.ops.xla import COMBINER
from tests.passes.support import rewritten, text

SUMMING = f"{COMBINER}='add', compiled=True"


def test_equal_slices_become_a_split():
    before = """
        graph(x: float32[2, 8])
          left: int32 = Const([0, 0])
          right: int32 = Const([0, 4])
          size: int32 = Const([2, 4])
          a: float32 = Slice(x, left, size) {compiled=True}
          b: float32 = Slice(x, right, size) {compiled=True}
          return a, b
    """
    after = """
        graph(x: float32[2, 8])
          left: int32[2] = Const([0, 0])
          right: int32[2] = Const([0, 4])
          size: int32[2] = Const([2, 4])
          a/axis: int32[] = Const(1)
          a: float32[2, 4], b: float32[2, 4] = Split(a/axis, x)
          return a, b
    """
    assert rewritten(restore_scans_and_splits, before, shapes=True) == text(after)


def test_a_window_over_all_that_precedes_becomes_a_cumsum():
    before = f"""
        graph(x: float32[8])
          zero: float32 = Const(0.0)
          width: int32 = Const([8])
          one: int32 = Const([1])
          padding: int32 = Const([[7, 0]])
          y: float32 = XlaReduceWindow(x, zero, width, one, one, one, padding) {{{SUMMING}}}
          return y
    """
    after = """
        graph(x: float32[8])
          zero: float32[] = Const(0.0)
          width: int32[1] = Const([8])
          one: int32[1] = Const([1])
          padding: int32[1, 2] = Const([[7, 0]])
          y/axis: int32[] = Const(0)
          y: float32[8] = Cumsum(x, y/axis)
          return y
    """
    assert rewritten(restore_scans_and_splits, before, shapes=True) == text(after)
