"""`guard_updates`, before and after."""

from dtx.passes.semantics.guard_updates import guard_updates
from tests.passes.support import rewritten, text


def test_an_unfetched_update_in_a_branch_asks_first():
    before = """
        variables(w: float32[4])
        graph(x: float32[4], p: bool[])
          y: float32, done: float32 = If(p)
            then()
              update = AssignVariableOp(w, x) {effect=WRITES}
              a: float32 = Neg(x)
              return a, x
            else()
              return x, x
          return y, done
    """
    after = """
        graph(x: float32[*], p: bool[*])
          update/is_fetched: bool[] = IsFetched()
          y: float32[*], done: float32[*] = If(p)
            then()
              update/if_fetched = If(update/is_fetched)
                then()
                  update = AssignVariableOp(w, x)
                  return
                else()
                  return
              a: float32[*] = Neg(x)
              return a, x
            else()
              return x, x
          return y, done
    """
    assert rewritten(
        guard_updates, before, needed_by={"update": frozenset({"done"}), "a": frozenset({"y"})}
    ) == text(after)
