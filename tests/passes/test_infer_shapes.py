"""`infer_shapes`, before and after."""

from dtx.passes.infer_shapes import infer_shapes
from tests.passes.support import rewritten, text


def test_a_dynamic_size_becomes_a_symbol():
    before = """
        graph(x: float32[None, 3], w: float32[3, 8])
          y: float32 = MatMul(x, w) {transpose_a=False, transpose_b=False}
          return y
    """
    after = """
        graph(x: float32[x[0], 3], w: float32[3, 8])
          y: float32[x[0], 8] = MatMul(x, w)
          return y
    """
    assert rewritten(infer_shapes, before) == text(after)
