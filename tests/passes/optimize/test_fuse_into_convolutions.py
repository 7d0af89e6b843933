"""`fuse_into_convolutions`, before and after."""

from dtx.passes.infer_shapes import infer_shapes
from dtx.passes.optimize.fuse_into_convolutions import fuse_into_convolutions
from tests.passes.support import rewritten, text

CONVOLUTION = "padding='VALID', data_format='NHWC', strides=[1] * 4, dilations=[1] * 4"


def test_padding_becomes_an_attribute():
    before = f"""
        graph(x: float32[1, 8, 8, 3], w: float32[3, 3, 3, 4])
          amounts: int32 = Const([[0, 0], [1, 1], [1, 1], [0, 0]])
          padded: float32 = Pad(x, amounts)
          y: float32 = Conv2D(padded, w) {{{CONVOLUTION}}}
          return y
    """
    after = """
        graph(x: float32[1, 8, 8, 3], w: float32[3, 3, 3, 4])
          amounts: int32[4, 2] = Const([[0, 0], [1, 1], [1, 1], [0, 0]])
          y: float32[1, 8, 8, 4] = Conv2D(x, w)
          return y
    """
    assert rewritten(fuse_into_convolutions, before, shapes=True) == text(after)

    pinned = rewritten(fuse_into_convolutions, before, shapes=True, pinned=["padded"])
    assert pinned == rewritten(infer_shapes, before)


def test_space_to_batch_becomes_a_dilation():
    before = f"""
        graph(x: float32[1, 8, 8, 3], w: float32[3, 3, 3, 4])
          steps: int32 = Const([2, 2])
          none: int32 = Const([[0, 0], [0, 0]])
          spread: float32 = SpaceToBatchND(x, steps, none)
          c: float32 = Conv2D(spread, w) {{{CONVOLUTION}}}
          y: float32 = BatchToSpaceND(c, steps, none)
          return y
    """
    after = """
        graph(x: float32[1, 8, 8, 3], w: float32[3, 3, 3, 4])
          steps: int32[2] = Const([2, 2])
          none: int32[2, 2] = Const([[0, 0], [0, 0]])
          y: float32[1, 4, 4, 4] = Conv2D(x, w)
          return y
    """
    assert rewritten(fuse_into_convolutions, before, shapes=True) == text(after)


def test_a_depthwise_convolution_is_dilated_too_unless_a_size_is_still_to_be_checked():
    before = f"""
        graph(x: float32[1, 8, 8, 3], w: float32[3, 3, 3, 1])
          steps: int32 = Const([2, 2])
          none: int32 = Const([[0, 0], [0, 0]])
          spread: float32 = SpaceToBatchND(x, steps, none)
          c: float32 = DepthwiseConv2dNative(spread, w) {{{CONVOLUTION}}}
          y: float32 = BatchToSpaceND(c, steps, none)
          return y
    """
    fused = "y: float32[1, 4, 4, 3] = DepthwiseConv2dNativeDilated(x, w)"
    assert fused in rewritten(fuse_into_convolutions, before, shapes=True)

    dynamic = before.replace("x: float32[1, 8,", "x: float32[1, None,")
    assert "SpaceToBatchND" in rewritten(fuse_into_convolutions, dynamic, shapes=True)
