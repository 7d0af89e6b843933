"""Elementwise ops, contractions and linear algebra.

On four devices, a size of 3 or 5 leaves a block empty.
"""

import numpy as np
import tensorflow as tf
from tensorflow.dtensor.python import gen_dtensor_ops

from tests.support.harness import B, Case, F, In, N, each, op

raw = tf.raw_ops
UNIT, LARGE = F(5, 7, low=0.1, high=0.9), F(5, 7, low=1.1, high=3)
COMPLEX, TEXT = In((5, 7), "complex64"), In((5, 7), "string")


def positive_definite(values):
    return values @ np.swapaxes(values, -1, -2) + 4 * np.eye(values.shape[-1])


SQUARES = F(5, 3, 3, make=positive_definite)
CASES = [
    *each(
        """Abs Acos Asin Asinh Atan Atanh BesselI0 BesselI0e BesselI1 BesselI1e BesselJ0 BesselJ1
        BesselK0 BesselK0e BesselK1 BesselK1e BesselY0 BesselY1 Cos Cosh Dawsn Digamma Erf Erfc
        Erfinv Exp Expint Expm1 FresnelCos FresnelSin Inv Lgamma Log Log1p Ndtri Reciprocal Rsqrt
        Sin Sinh Spence Sqrt Square Tan AsString""",
        UNIT,
    ),
    *each(
        """Ceil Elu Floor Identity IsFinite IsInf IsNan LeakyRelu Neg OnesLike PreventGradient Relu
        Relu6 Rint Round Selu Sigmoid Sign Softplus Softsign StopGradient Tanh ZerosLike
        FakeQuantWithMinMaxArgs""",
        F(5, 7),
    ),
    *each("Acosh", LARGE),
    *each("Angle ComplexAbs Conj Imag Real", COMPLEX),
    *each("Invert PopulationCount", N(5, 7)),
    *each("LogicalNot", B(5, 7)),
    *each("Bucketize", F(5, 7), boundaries=[-1.0, 0.5]),
    *each("Cast", F(5, 7), DstT=tf.int32),
    *each("CheckNumerics CheckNumericsV2", F(5, 7), message="bad"),
    *each("EnsureShape", F(5, 7), shape=[None, None]),
    *each("StringLength StringLower StringStrip StringToNumber StringUpper", TEXT),
    *each("StringToHashBucketFast", TEXT, num_buckets=11),
    *each("StringToHashBucketStrong", TEXT, num_buckets=11, key=[1, 2]),
    *each("StaticRegexFullMatch", TEXT, pattern="1.*"),
    *each("StaticRegexReplace", TEXT, pattern="1", rewrite="one"),
    *each(
        """Add AddV2 Atan2 Complex Div DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Igamma
        IgammaGradA Igammac Less LessEqual Maximum Minimum Mod Mul MulNoNan NextAfter NotEqual Pow
        RealDiv SquaredDifference Sub Xdivy Xlog1py Xlogy Zeta""",
        LARGE,
        F(7, low=0.5, high=2),
    ),
    *each(
        """ApproximateEqual EluGrad InvGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad
        RsqrtGrad SeluGrad SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad TanhGrad""",
        F(5, 7),
        UNIT,
    ),
    *each(
        "BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift TruncateDiv TruncateMod",
        N(5, 7, high=99),
        N(5, 1, low=1),
    ),
    *each("LogicalAnd LogicalOr", B(5, 7), B(1, 7)),
    *each("Polygamma", F(5, 7, low=1, high=3, make=np.floor), LARGE),
    *each("Betainc", LARGE, LARGE, UNIT),
    *each("ClipByValue", F(5, 7), F(low=-1, high=0), F(low=0, high=1)),
    *each("SelectV2", B(5, 7), F(7), F(3, 1, 1)),
    *each("Select", B(5), F(5, 7), F(5, 7), splits="f"),
    *each("BiasAdd BiasAddV1", F(5, 3, 7), F(7), splits="fff"),
    Case("BiasAdd channels first", "fff", op("BiasAdd", data_format="NCHW"), [F(5, 3, 7), F(3)]),
    *each("BiasAddGrad", F(5, 3, 7), splits="ppf"),
    *(
        Case(
            f"{name} as == writes it",
            "ff",
            op(name, incompatible_shape_error=False),
            [N(5, 7), N(7)],
        )
        for name in ("Equal", "NotEqual")
    ),
    Case("AddN", "ff", lambda a, b: raw.AddN(inputs=[a, b, a]), [F(5, 7), F(5, 7)]),
    Case("IdentityN", "ff", lambda a, b: raw.IdentityN(input=[a, b]), [F(5, 7), N(3)]),
    Case("StringJoin", "ff", lambda a, b: tf.strings.join([a, b], "-"), [TEXT, In((), "string")]),
    Case("StringFormat", "ww", lambda x: tf.strings.format("{}", x), [N(5, 7)]),
    Case(
        "Bitcast", "ff", lambda x: [tf.bitcast(x, tf.uint8), tf.bitcast(x, tf.float32)], [N(5, 7)]
    ),
    Case("Bitcast wider", "fw", lambda x: tf.bitcast(x, tf.int64), [N(5, 2)]),
    Case("first column broadcast", "fp", lambda x: x - x[:, :1] + x[:, -1:], [F(5, 7)]),
    Case(
        "Relayout",
        "ff",
        lambda x: gen_dtensor_ops.relayout(input=x, layout="sharding_specs:match, mesh:"),
        [F(5, 7)],
        tf.identity,
    ),
    Case(
        "RelayoutLike",
        "ff",
        lambda x: gen_dtensor_ops.relayout_like(input=x, layout_input=x * 2),
        [F(5, 7)],
        tf.identity,
    ),
    *each(
        "AdjustHue AdjustSaturation", F(5, 7, 2, 3, low=0, high=1), F(low=0, high=1), splits="fffw"
    ),
    *each("AdjustContrastv2", F(5, 7, 2, 3), F(), splits="fppf"),
    *each("LRN", F(5, 7, 2, 3), splits="fffw"),
    Case(
        "LRNGrad",
        "fffw",
        lambda g, x: raw.LRNGrad(input_grads=g, input_image=x, output_image=raw.LRN(input=x)),
        [F(5, 7, 2, 3)] * 2,
    ),
    *each("EncodePng", N(5, 2, 7, 3, dtype="uint8"), splits="fwww"),
    *each("MatMul", F(5, 7), F(7, 3), splits="fp"),
    Case(
        "MatMul transposed",
        "pf",
        op("MatMul", transpose_a=True, transpose_b=True),
        [F(7, 5), F(3, 7)],
    ),
    Case("MatMul of integers", "fp", tf.matmul, [N(5, 3), N(3, 7)]),
    *each("BatchMatMul", F(3, 5, 7), F(3, 7, 2), splits="ffp"),
    *each("BatchMatMulV2", F(3, 2, 5, 7), F(2, 11, 7), splits="fffp", adj_y=True),
    *each("BatchMatMulV3", F(3, 5, 7), F(1, 7, 2), splits="ffp", Tout=tf.float32),
    Case(
        "Einsum",
        "ffp",
        lambda a, b: tf.einsum("...qd,dhk->...hqk", a, b),
        [F(3, 5, 7), F(7, 2, 11)],
    ),
    Case(
        "Einsum diagonal and sum",
        "wwp",
        lambda a: raw.Einsum(inputs=[a], equation="iij->i"),
        [F(3, 3, 5)],
    ),
    *each(
        """Cholesky MatrixInverse MatrixSquareRoot MatrixDeterminant LogMatrixDeterminant Lu
        SelfAdjointEigV2""",
        SQUARES,
        splits="fww",
    ),
    *each(
        "MatrixLogarithm",
        In((5, 3, 3), "complex64", make=lambda z: z + 9 * np.eye(3)),
        splits="fww",
    ),
    *each("Qr Svd", F(5, 3, 2), splits="fww"),
    Case("Svd values", "fww", lambda x: tf.linalg.svd(x, compute_uv=False), [F(5, 3, 2)]),
    *each("MatrixSolve MatrixTriangularSolve", SQUARES, F(5, 3, 7), splits="fww"),
    Case(
        "MatrixSolveLs",
        "fwf",
        lambda b, a: tf.linalg.lstsq(a, b, fast=False),
        [F(5, 3, 7), SQUARES],
    ),
    Case("MatrixBandPart", "fff", lambda x: tf.linalg.band_part(x, 1, 0), [F(5, 3, 7)]),
    Case("MatrixBandPart, lower", "fff", lambda x: tf.linalg.band_part(x, -1, 2), [F(3, 7, 5)]),
    Case("MatrixBandPart, upper", "fff", lambda x: tf.linalg.band_part(x, 2, -1), [F(3, 5, 7)]),
    Case(
        "MatrixBandPart of any width",
        "ff",
        tf.linalg.band_part,
        [B(5, 7), N(low=-2, high=0), N(low=0, high=3)],
    ),
    Case("MatrixDiagV3", "ff", tf.linalg.diag, [F(5, 3)]),
    Case("MatrixDiagPartV3", "fww", tf.linalg.diag_part, [F(5, 3, 7)]),
    Case("MatrixSetDiagV3", "fww", tf.linalg.set_diag, [F(5, 3, 7), F(5, 3)]),
    *each("DiagPart", F(5, 3, 5, 3), splits="ffww"),
    *(
        case
        for rank, suffix in enumerate(("", "2D", "3D"), 1)
        for shape, splits, sizes in [
            ((5, 2, 3, 4), "f" * (4 - rank) + "w" * rank, [2, 3, 6][-rank:])
        ]
        for case in [
            *each(f"FFT{suffix} IFFT{suffix}", In(shape, "complex64"), splits=splits),
            Case(
                f"RFFT{suffix}",
                splits,
                lambda x, n=f"RFFT{suffix}", s=sizes: op(n)(x, [*s[:-1], 4]),
                [F(*shape)],
            ),
            Case(
                f"IRFFT{suffix}",
                splits,
                lambda x, n=f"IRFFT{suffix}", s=sizes: op(n)(x, s),
                [In(shape, "complex64")],
            ),
        ]
    ),
]
