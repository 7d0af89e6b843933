"""`mark_clamping_slices`, before and after."""

from dtx.passes.semantics.mark_clamping_slices import mark_clamping_slices
from tests.passes.support import rewritten, text


def test_only_a_start_that_a_loop_carries_is_clamped():
    before = """
        graph(x: float32[8], start: int32[1], size: int32[1], p: bool[])
          fixed: float32 = Slice(x, start, size) {compiled=True}
          y: int32 = While(start) {compiled=True}
            condition(i1: int32)
              return p
            body(i: int32)
              moving: float32 = Slice(x, i, size) {compiled=True}
              return i
          return y
    """
    after = """
        graph(x: float32[*], start: int32[*], size: int32[*], p: bool[*])
          fixed: float32[*] = Slice(x, start, size)
          y: int32[*] = While(start)
            condition(i1: int32[*])
              return p
            body(i: int32[*])
              moving: float32[*] = Slice(x, i, size) {_dtx_clamps=True}
              return i
          return y
    """
    assert rewritten(mark_clamping_slices, before) == text(after)
