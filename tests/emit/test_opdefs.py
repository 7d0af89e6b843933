"""The type attributes and the result types of the ops that dtx adds."""

import pytest

from dtx.emit.opdefs import _SIGNATURES, type_op
from dtx.ir import DType
from dtx.tf.ops.registry import core_ops

F32, I32, I64, BOOL = DType.float32, DType.int32, DType.int64, DType.bool


@pytest.mark.parametrize(
    ("op", "operands", "given", "derived", "results"),
    [
        ("AddV2", [F32, F32], {}, {"T": F32}, [F32]),
        ("Equal", [I64, I64], {}, {"T": I64}, [BOOL]),
        ("SelectV2", [BOOL, I32, I32], {}, {"T": I32}, [I32]),
        ("Cast", [I64], {"DstT": F32}, {"SrcT": I64}, [F32]),
        ("Sum", [F32, I64], {"keep_dims": True}, {"T": F32, "Tidx": I64}, [F32]),
        ("Pack", [I64, I64, I64], {}, {"N": 3, "T": I64}, [I64]),
        ("ConcatV2", [F32, F32, I32], {}, {"N": 2, "T": F32, "Tidx": I32}, [F32]),
        ("Merge", [F32, F32], {}, {"N": 2, "T": F32}, [F32, I32]),
        ("SplitV", [F32, I64, I32], {"num_split": 3}, {"T": F32, "Tlen": I64}, [F32] * 3),
        ("DynamicPartition", [I64, I32], {"num_partitions": 2}, {"T": I64}, [I64] * 2),
        ("VarHandleOp", [], {"dtype": F32}, {}, [DType.resource]),
        ("ReadVariableOp", [DType.resource], {"dtype": F32}, {}, [F32]),
        ("AssignVariableOp", [DType.resource, I32], {}, {"dtype": I32}, []),
    ],
)
def test_types_follow_from_the_operands(op, operands, given, derived, results):
    assert type_op(op, operands, given) == (given | derived, results)


def test_every_derived_attribute_is_one_that_tensorflow_defines():
    for op, signature in _SIGNATURES.items():
        derived, _ = type_op(op, [F32] * len(signature.operands), dict.fromkeys(signature.results))
        defined = {attr.name for attr in core_ops()[op].attr}
        assert derived.keys() - set(signature.results) <= defined, op
        assert set(signature.results) <= defined | DType.__members__.keys(), op
