"""`replace_optionals`, before and after."""

from dtx.passes.canonicalize.replace_optionals import replace_optionals
from tests.passes.support import rewritten, text


def test_an_optional_becomes_a_list():
    before = """
        graph(x: float32[4])
          o: variant = OptionalFromValue(x)
          has: bool = OptionalHasValue(o)
          y: float32 = OptionalGetValue(o)
          return y, has
    """
    after = """
        graph(x: float32[*])
          o/number: int32[] = Const(-1)
          o/empty: variant[*] = EmptyTensorList(o/number, o/number)
          o: variant[*] = TensorListPushBack(o/empty, x)
          has/number: int32[] = Const(0)
          has/length: int32[*] = TensorListLength(o)
          has: bool[*] = Greater(has/length, has/number)
          y/number: int32[] = Const(-1)
          y/rest: variant[*], y: float32[*] = TensorListPopBack(o, y/number)
          return y, has
    """
    assert rewritten(replace_optionals, before) == text(after)
