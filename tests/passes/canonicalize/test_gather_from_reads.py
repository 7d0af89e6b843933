"""`gather_from_reads`, before and after."""

from dtx.passes.canonicalize.gather_from_reads import gather_from_reads
from tests.passes.support import rewritten, text


def test_only_a_variable_that_never_changes_is_read():
    before = """
        variables(fixed: float32[8, 4], trained: float32[8, 4])
        graph(ids: int32[2], x: float32[8, 4])
          a: float32 = ResourceGather(fixed, ids) {dtype=float32, Tindices=int32, effect=READS}
          b: float32 = ResourceGather(trained, ids) {dtype=float32, Tindices=int32, effect=READS}
          update = AssignVariableOp(trained, x) {effect=WRITES}
          return a, b
    """
    after = """
        graph(ids: int32[*], x: float32[*])
          a/read: float32[*] = ReadVariableOp(fixed)
          a/axis: int32[] = Const(0)
          a: float32[*] = GatherV2(a/read, ids, a/axis)
          b: float32[*] = ResourceGather(trained, ids)
          update = AssignVariableOp(trained, x)
          return a, b
    """
    assert rewritten(gather_from_reads, before) == text(after)
