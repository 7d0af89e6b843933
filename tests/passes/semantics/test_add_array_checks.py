"""`add_array_checks`, before and after."""
# ruff: noqa: E501  The printer does not wrap its lines.

from dtx.passes.canonicalize.replace_tensor_arrays import replace_tensor_arrays
from dtx.passes.semantics.add_array_checks import add_array_checks
from tests.passes.support import rewritten, text


def after_replacing(function, context):
    replace_tensor_arrays(function, context)
    add_array_checks(function, context)


def test_an_index_that_may_repeat_keeps_a_shadow_array():
    before = """
        graph(x: float32[4], i: int32[], j: int32[], n: int32[])
          h: resource, f0: float32 = TensorArrayV3(n) {dtype=float32, dynamic_size=False}
          f1: float32 = TensorArrayWriteV3(h, i, x, f0) {T=float32, effect=WRITES}
          f2: float32 = TensorArrayWriteV3(h, j, x, f1) {T=float32, effect=WRITES}
          size: int32 = TensorArraySizeV3(h, f2)
          return size
    """
    after = """
        graph(x: float32[*], i: int32[*], j: int32[*], n: int32[*])
          h/item_shape: int32[] = Const(-1)
          h/checks/TensorArrayV3: resource[*], h/checks/TensorArrayV3:1: float32[*] = TensorArrayV3(n)
          f0: variant[*] = TensorListReserve(h/item_shape, n)
          f1/checks/Shape: int32[*] = Shape(x)
          f1/checks/Const: int32[1] = Const([0])
          f1/checks/Const_1: int32[] = Const(0)
          f1/checks/ConcatV2: int32[*] = ConcatV2(f1/checks/Shape, f1/checks/Const, f1/checks/Const_1)
          f1/checks/Const_2: float32[] = Const(0.0)
          f1/checks/Fill: float32[*] = Fill(f1/checks/ConcatV2, f1/checks/Const_2)
          f1/checks/TensorArrayWriteV3: float32[*] = TensorArrayWriteV3(h/checks/TensorArrayV3, i, f1/checks/Fill, h/checks/TensorArrayV3:1)
          f1: variant[*] = TensorListSetItem(f0, i, x)
          f2/checks/Shape: int32[*] = Shape(x)
          f2/checks/Const: int32[1] = Const([0])
          f2/checks/Const_1: int32[] = Const(0)
          f2/checks/ConcatV2: int32[*] = ConcatV2(f2/checks/Shape, f2/checks/Const, f2/checks/Const_1)
          f2/checks/Const_2: float32[] = Const(0.0)
          f2/checks/Fill: float32[*] = Fill(f2/checks/ConcatV2, f2/checks/Const_2)
          f2/checks/TensorArrayWriteV3: float32[*] = TensorArrayWriteV3(h/checks/TensorArrayV3, j, f2/checks/Fill, h/checks/TensorArrayV3:1)
          f2: variant[*] = TensorListSetItem(f1, j, x)
          size: int32[*] = TensorListLength(f2)
          return size
    """
    assert rewritten(after_replacing, before) == text(after)
