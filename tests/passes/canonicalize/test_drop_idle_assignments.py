"""`drop_idle_assignments`, before and after."""

from dtx.passes.canonicalize.drop_idle_assignments import drop_idle_assignments
from tests.passes.support import rewritten, text


def test_only_an_assignment_that_changes_nothing_goes():
    before = """
        variables(v: float32[4], w: float32[4])
        graph(x: float32[4])
          r: float32 = ReadVariableOp(v) {effect=READS}
          idle = AssignVariableOp(v, r) {effect=WRITES}
          real = AssignVariableOp(w, r) {effect=WRITES}
          return r
    """
    after = """
        graph(x: float32[*])
          r: float32[*] = ReadVariableOp(v)
          real = AssignVariableOp(w, r)
          return r
    """
    assert rewritten(drop_idle_assignments, before) == text(after)
