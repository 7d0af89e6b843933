"""`capture_invariants`, before and after."""

from dtx.passes.canonicalize.capture_invariants import capture_invariants
from tests.passes.support import rewritten, text


def test_a_loop_captures_what_it_does_not_change():
    before = """
        graph(x: float32[4, 4], w: float32[4, 4], p: bool[])
          y: float32, w2: float32 = While(x, w)
            condition(a1: float32, b1: float32)
              return p
            body(a: float32, b: float32)
              product: float32 = MatMul(a, b)
              return product, b
          return y, w2
    """
    after = """
        graph(x: float32[*], w: float32[*], p: bool[*])
          y: float32[*] = While(x)
            condition(a1: float32[*])
              return p
            body(a: float32[*])
              product: float32[*] = MatMul(a, w)
              return product
          return y, w
    """
    assert rewritten(capture_invariants, before) == text(after)


def test_a_branch_drops_what_both_sides_pass_through():
    before = """
        graph(x: float32[4], p: bool[])
          y: float32, same: float32 = If(p)
            then()
              a: float32 = Neg(x)
              return a, x
            else()
              return x, x
          return y, same
    """
    after = """
        graph(x: float32[*], p: bool[*])
          y: float32[*] = If(p)
            then()
              a: float32[*] = Neg(x)
              return a
            else()
              return x
          return y, x
    """
    assert rewritten(capture_invariants, before) == text(after)
