"""`inline_constant_branches`, before and after."""

from dtx.passes.optimize.inline_constant_branches import inline_constant_branches
from tests.passes.support import rewritten, text


def test_the_live_branch_replaces_the_if():
    before = """
        graph(x: float32[4])
          p: bool = Const(True)
          y: float32 = If(p)
            then()
              a: float32 = Exp(x)
              return a
            else()
              b: float32 = Neg(x)
              return b
          return y
    """
    after = """
        graph(x: float32[4])
          p: bool[] = Const(True)
          a: float32[4] = Exp(x)
          return a
    """
    assert rewritten(inline_constant_branches, before, shapes=True) == text(after)
