"""`reduce_before_transpose`, before and after."""

from dtx.passes.infer_shapes import infer_shapes
from dtx.passes.optimize.reduce_before_transpose import reduce_before_transpose
from tests.passes.support import rewritten, text


def test_the_reduction_goes_first():
    before = """
        graph(x: float32[2, 3, 4])
          perm: int32 = Const([1, 2, 0])
          t: float32 = Transpose(x, perm)
          axes: int32 = Const([0])
          y: float32 = Sum(t, axes) {keep_dims=False}
          return y
    """
    after = """
        graph(x: float32[2, 3, 4])
          perm: int32[3] = Const([1, 2, 0])
          t: float32[3, 4, 2] = Transpose(x, perm)
          axes: int32[1] = Const([0])
          y/axes: int32[1] = Const([1])
          y/perm: int32[2] = Const([1, 0])
          y/before_transpose: float32[2, 4] = Sum(x, y/axes)
          y: float32[4, 2] = Transpose(y/before_transpose, y/perm)
          return y
    """
    assert rewritten(reduce_before_transpose, before, shapes=True) == text(after)

    pinned = rewritten(reduce_before_transpose, before, shapes=True, pinned=["t"])
    assert pinned == rewritten(infer_shapes, before)
