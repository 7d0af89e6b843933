"""`fix_list_lengths`, before and after."""

from dtx.passes.semantics.fix_list_lengths import fix_list_lengths
from tests.passes.support import rewritten, text


def test_a_compiled_list_becomes_a_buffer_and_an_index():
    before = """
        graph(x: float32[4], shape: int32[1], n: int32[])
          empty: variant = EmptyTensorList(shape, n) {compiled=True}
          items: variant = TensorListPushBack(empty, x) {compiled=True}
          y: float32 = TensorListStack(items, shape) {compiled=True}
          return y
    """
    after = """
        graph(x: float32[*], shape: int32[*], n: int32[*])
          empty: variant[*] = TensorListReserve(shape, n)
          empty/number: int32[] = Const(0)
          items: variant[*] = TensorListSetItem(empty, empty/number, x)
          items/number: int32[] = Const(1)
          items/top: int32[*] = AddV2(empty/number, items/number)
          y: float32[*] = TensorListStack(items, shape)
          return y
    """
    assert rewritten(fix_list_lengths, before) == text(after)
