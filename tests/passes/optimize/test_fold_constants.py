"""`fold_constants`, before and after."""

from dtx.passes.optimize.fold_constants import fold_constants
from tests.passes.support import rewritten, text


def test_a_shape_becomes_a_symbolic_constant():
    before = """
        graph(x: float32[None, 3])
          s: int32 = Shape(x) {out_type=int32}
          return s
    """
    after = """
        graph(x: float32[x[0], 3])
          s: int32[2] = Const([x[0], 3])
          return s
    """
    assert rewritten(fold_constants, before, shapes=True) == text(after)
