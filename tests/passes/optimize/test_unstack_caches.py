"""`unstack_caches`, before and after."""

from dtx.passes.optimize.unstack_caches import unstack_caches
from tests.passes.support import rewritten, text


def test_a_loop_carries_each_row():
    before = """
        graph(cache: float32[2, 4], p: bool[])
          y: float32 = While(cache)
            condition(c1: float32)
              return p
            body(c: float32)
              k: float32, v: float32 = Unpack(c) {axis=0, num=2}
              k2: float32 = Exp(k)
              stack: float32 = Pack(k2, v) {axis=0}
              return stack
          return y
    """
    after = """
        graph(cache: float32[2, 4], p: bool[])
          y/rows_of_0: float32[4], y/rows_of_0:1: float32[4] = Unpack(cache)
          y/row_0: float32[4], y/row_1: float32[4] = While(y/rows_of_0, y/rows_of_0:1)
            condition(c1/row_0: float32[4], c1/row_1: float32[4])
              c1: float32[2, 4] = Pack(c1/row_0, c1/row_1)
              return p
            body(c/row_0: float32[4], c/row_1: float32[4])
              c: float32[2, 4] = Pack(c/row_0, c/row_1)
              k: float32[4] = Identity(c/row_0)
              v: float32[4] = Identity(c/row_1)
              k2: float32[4] = Exp(k)
              stack: float32[2, 4] = Pack(k2, v)
              return k2, v
          y: float32[2, 4] = Pack(y/row_0, y/row_1)
          return y
    """
    assert rewritten(unstack_caches, before, shapes=True, has_placement=True) == text(after)
