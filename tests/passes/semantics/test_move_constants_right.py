"""`move_constants_right`, before and after."""

from dtx.passes.semantics.move_constants_right import move_constants_right
from tests.passes.support import rewritten, text


def test_only_compiled_code_is_changed():
    before = """
        graph(x: float32[4])
          zero: float32 = Const(0.0)
          a: float32 = Maximum(zero, x) {compiled=True}
          b: float32 = Maximum(zero, x)
          return a, b
    """
    after = """
        graph(x: float32[*])
          zero: float32[] = Const(0.0)
          a: float32[*] = Maximum(x, zero)
          b: float32[*] = Maximum(zero, x)
          return a, b
    """
    assert rewritten(move_constants_right, before) == text(after)
