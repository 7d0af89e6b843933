"""`replace_tensor_arrays`, before and after."""

from dtx.passes.canonicalize.replace_tensor_arrays import replace_tensor_arrays
from tests.passes.support import rewritten, text


def test_the_flow_becomes_the_list():
    before = """
        graph(x: float32[4], i: int32[], j: int32[], n: int32[])
          h: resource, f0: float32 = TensorArrayV3(n) {dtype=float32, dynamic_size=False}
          f1: float32 = TensorArrayWriteV3(h, i, x, f0) {T=float32, effect=WRITES}
          y: float32 = TensorArrayReadV3(h, j, f1) {dtype=float32, effect=WRITES}
          return y
    """
    after = """
        graph(x: float32[*], i: int32[*], j: int32[*], n: int32[*])
          h/item_shape: int32[] = Const(-1)
          f0: variant[*] = TensorListReserve(h/item_shape, n)
          f1: variant[*] = TensorListSetItem(f0, i, x)
          y/item_shape: int32[] = Const(-1)
          y: float32[*] = TensorListGetItem(f1, j, y/item_shape)
          return y
    """
    assert rewritten(replace_tensor_arrays, before) == text(after)
