"""`remove_dead_code`, before and after."""

from dtx.passes.remove_dead_code import remove_dead_code
from tests.passes.support import rewritten, text


def test_results_and_effects_keep_ops_and_loop_variables():
    before = """
        variables(w: float32[4])
        graph(x: float32[4], p: bool[])
          dead: float32 = Neg(x)
          update = AssignVariableOp(w, x) {effect=WRITES}
          y: float32, unused: float32 = While(x, dead)
            condition(a1: float32, b1: float32)
              return p
            body(a: float32, b: float32)
              a2: float32 = Exp(a)
              b2: float32 = Exp(b)
              return a2, b2
          return y
    """
    after = """
        graph(x: float32[*], p: bool[*])
          update = AssignVariableOp(w, x)
          y: float32[*] = While(x)
            condition(a1: float32[*])
              return p
            body(a: float32[*])
              a2: float32[*] = Exp(a)
              return a2
          return y
    """
    assert rewritten(remove_dead_code, before) == text(after)
