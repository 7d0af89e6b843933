"""`simplify_broadcast_gradients`, before and after."""

from dtx.passes.canonicalize.simplify_broadcast_gradients import simplify_broadcast_gradients
from tests.passes.support import rewritten, text


def test_the_other_shape_becomes_the_results():
    before = """
        graph(g: float32[8, 4], sx: int32[2], sm: int32[2])
          axes: int32, unused: int32 = BroadcastGradientArgs(sx, sm)
          y: float32 = Sum(g, axes) {keep_dims=True}
          return y
    """
    after = """
        graph(g: float32[*], sx: int32[*], sm: int32[*])
          axes/result_shape: int32[*] = BroadcastArgs(sx, sm)
          axes: int32[*], unused: int32[*] = BroadcastGradientArgs(sx, axes/result_shape)
          y: float32[*] = Sum(g, axes)
          return y
    """
    assert rewritten(simplify_broadcast_gradients, before) == text(after)
