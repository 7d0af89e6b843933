"""Device nodes and function bodies, and above all the digest by which bodies are shared."""

import numpy as np
import pytest

from dtx.emit import Body, DeviceNode, Ref, Scope
from dtx.emit.nodes import LAYOUTS, LOCAL_SHAPES, argument
from dtx.ir import DType, ShapeAttr
from tests.emit.building import ops_of

F32 = DType.float32
SCOPE = Scope()


def node_of(op, inputs=(), attrs=None, name="node", results=1):
    return DeviceNode(name, op, 0, list(inputs), attrs or {}, [F32] * results, SCOPE)


def body_of(attrs=None, op="MatMul", name="node", order=(0, 1), dtype=F32, keeps_names=True):
    """A function that applies one op to its two arguments."""
    args = [argument(dtype, 0, SCOPE), argument(dtype, 0, SCOPE)]
    node = node_of(op, [args[position] for position in order], attrs, name)
    return Body([arg.node for arg in args], [Ref(node)], keeps_names=keeps_names)


def test_the_digest_ignores_the_names_of_nodes():
    assert body_of(name="device_0/dense").digest == body_of(name="device_1/dense_7").digest


def test_the_digest_ignores_the_order_of_attributes():
    attrs = {"T": F32, "transpose_a": True, "transpose_b": False}
    assert body_of(attrs).digest == body_of(dict(reversed(attrs.items()))).digest


def with_one_at(position):
    """An array that is too long for NumPy to print in full."""
    array = np.zeros(5000, np.float32)
    array[position] = 1
    return array


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (True, False),
        (F32, DType.float64),
        ([1, 2], [2, 1]),
        (ShapeAttr((2, None)), ShapeAttr((2, 3))),
        (with_one_at(2000), with_one_at(2001)),
        (np.zeros((2, 3)), np.zeros((3, 2))),
        (np.array([b"a"], object), np.array([b"b"], object)),
        (body_of(op="AddV2"), body_of(op="Mul")),
        ([body_of(op="AddV2")], [body_of(op="Mul")]),
    ],
)
def test_the_digest_depends_on_the_values_of_attributes(first, second):
    assert body_of({"key": first}).digest == body_of({"key": first}).digest
    assert body_of({"key": first}).digest != body_of({"key": second}).digest


def test_the_digest_ignores_names_in_nested_functions():
    first, second = (body_of({"f": body_of(name=name)}) for name in ("a", "b"))
    assert first.digest == second.digest


@pytest.mark.parametrize(
    "change", [{"op": "Mul"}, {"order": (1, 0)}, {"dtype": DType.int32}, {"keeps_names": False}]
)
def test_the_digest_depends_on_ops_edges_and_argument_types(change):
    assert body_of(**change).digest != body_of().digest


def test_the_digest_ignores_the_annotations_that_a_function_drops():
    assert body_of({LOCAL_SHAPES: [ShapeAttr((2,))]}).digest == body_of().digest
    assert body_of({LAYOUTS: ["x"]}).digest != body_of().digest
    anonymous = body_of({LAYOUTS: ["x"]}, keeps_names=False)
    assert anonymous.digest == body_of(keeps_names=False).digest


def test_a_body_has_the_nodes_that_its_results_need_in_order():
    arg = argument(F32, 0, SCOPE)
    check = node_of("Assert", [arg], results=0)
    exp = node_of("Exp", [Ref(node_of("Neg", [arg]))])
    node_of("Log", [arg])
    pure, checked = Body([arg.node], [Ref(exp)]), Body([arg.node], [Ref(exp)], [check])
    assert (ops_of(pure.nodes), pure.is_stateful) == (["Neg", "Exp"], False)
    assert (ops_of(checked.nodes), checked.is_stateful) == (["Neg", "Exp", "Assert"], True)
    assert pure.digest != checked.digest


def test_walk_enters_nested_functions():
    call = body_of({"f": body_of(op="Mul")}, op="PartitionedCall")
    case = node_of("Case", attrs={"branches": [call, body_of(op="Sub")]})
    assert ops_of(case.walk()) == ["Case", "PartitionedCall", "Mul", "Sub"]


def test_an_annotation_has_an_entry_for_each_result():
    node = node_of("SplitV", attrs={"num_split": 3}, results=3)
    node.annotate(LAYOUTS, 1, "x")
    assert node.without_annotations().attrs == {"num_split": 3}
    assert node.attrs == {"num_split": 3, LAYOUTS: ["", "x", ""]}
