"""`replace_references`, before and after."""

from dtx.passes.canonicalize.replace_references import replace_references
from tests.passes.support import rewritten, text


def test_an_outdated_copy_is_read_again():
    before = """
        variables(w: float32[4])
        graph(x: float32[4])
          copy: float32 = Identity(w)
          add: float32 = AssignAdd(w, x) {T=float32, _references=1, effect=WRITES}
          y: float32 = Mul(x, copy) after add
          return y
    """
    after = """
        graph(x: float32[*])
          copy/read_0: float32[*] = ReadVariableOp(w)
          copy: float32[*] = Identity(copy/read_0)
          add = AssignAddVariableOp(w, x)
          y/read_3: float32[*] = ReadVariableOp(w)
          y: float32[*] = Mul(x, y/read_3) after add
          return y
    """
    assert rewritten(replace_references, before) == text(after)
