"""`structure_control_flow`, before and after."""

from dtx.passes.canonicalize.structure_control_flow import structure_control_flow
from tests.passes.support import rewritten, text


def test_a_switch_and_a_merge_become_an_if():
    before = """
        graph(x: float32[4], p: bool[])
          f: float32, t: float32 = Switch(x, p)
          a: float32 = Neg(f)
          b: float32 = Exp(t)
          y: float32, side: int32 = Merge(a, b)
          return y
    """
    after = """
        graph(x: float32[*], p: bool[*])
          y: float32[*], side: int32[*] = If(p)
            then()
              b: float32[*] = Exp(x)
              y/index_1: int32[] = Const(1)
              return b, y/index_1
            else()
              a: float32[*] = Neg(x)
              y/index_0: int32[] = Const(0)
              return a, y/index_0
          return y
    """
    assert rewritten(structure_control_flow, before) == text(after)


def test_a_frame_becomes_a_while():
    before = """
        graph(x: int32[], n: int32[])
          first: int32 = Enter(x) {frame_name="f", parallel_iterations=1}
          limit: int32 = Enter(n) {frame_name="f", parallel_iterations=1}
          i: int32, side: int32 = Merge(first, again)
          less: bool = Less(i, limit)
          test: bool = LoopCond(less)
          last: int32, current: int32 = Switch(i, test)
          twice: int32 = AddV2(current, current)
          again: int32 = NextIteration(twice)
          y: int32 = Exit(last)
          return y
    """
    after = """
        graph(x: int32[*], n: int32[*])
          test/while: int32[*] = While(x)
            condition(i: int32[*])
              less: bool[*] = Less(i, n)
              return less
            body(i/carried: int32[*])
              twice: int32[*] = AddV2(i/carried, i/carried)
              return twice
          return test/while
    """
    assert rewritten(structure_control_flow, before) == text(after)
