"""`order_effects`, before and after."""

from dtx.passes.semantics.order_effects import order_effects
from tests.passes.support import rewritten, text


def test_effects_wait_for_one_another_and_pure_ops_for_nothing():
    before = """
        variables(v: float32[4], w: float32[4])
        graph(x: float32[4])
          r: float32 = ReadVariableOp(w) {effect=READS}
          pure: float32 = Neg(x) after r
          write = AssignVariableOp(w, x) after pure {effect=WRITES}
          other = AssignVariableOp(v, x) after write {effect=WRITES}
          return r, pure
    """
    after = """
        graph(x: float32[*])
          r: float32[*] = ReadVariableOp(w)
          pure: float32[*] = Neg(x)
          write = AssignVariableOp(w, x) after r
          other = AssignVariableOp(v, x)
          return r, pure
    """
    assert rewritten(order_effects, before) == text(after)
