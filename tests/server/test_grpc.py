"""The gRPC API, through TF Serving's own client."""

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    model_service_pb2_grpc,
    regression_pb2,
)

from tests.server.support import predict_request

X = np.array([[2], [3]], np.float32)
EXAMPLES = {
    "example_list_with_context": {
        "context": {"features": {"feature": {"word": {"bytes_list": {"value": [b"a"]}}}}},
        "examples": [{"features": {"feature": {"x": {"float_list": {"value": [0.25]}}}}}],
    }
}


def spec(signature):
    return {"name": "m", "signature_name": signature}


def failure_of(call, request):
    with pytest.raises(grpc.RpcError) as raised:
        call(request)
    return raised.value.code().name, raised.value.details()


def test_predict_answers_in_the_typed_fields(server):
    response = server.stub.Predict(predict_request(x=X))
    assert list(response.outputs["y"].float_val) == [3, 3.5]
    assert tf.make_ndarray(response.outputs["y"]).shape == (2, 1)
    answering = response.model_spec
    assert (answering.name, answering.version.value) == ("m", 1)
    assert answering.signature_name == "serving_default"


@pytest.mark.parametrize("x", [[1.5, 0, 100], []])
def test_every_type_is_encoded(server, x):
    x = np.array(x, np.float32)
    outputs = server.stub.Predict(predict_request("types", x=x)).outputs
    assert len(outputs) == 10
    for name, proto in outputs.items():
        np.testing.assert_array_equal(tf.make_ndarray(proto), tf.cast(x, name).numpy(), strict=True)
    z = server.stub.Predict(predict_request("complexes", x=x)).outputs["z"]
    np.testing.assert_array_equal(tf.make_ndarray(z), x - 1j * x)


def test_strings_defaults_and_a_filter(server):
    request = predict_request("several", n=np.uint8([3]), text=[b"\xff\0"], on=[True])
    request.output_filter.append("same")
    outputs = server.stub.Predict(request).outputs
    assert {key: list(proto.string_val) for key, proto in outputs.items()} == {"same": [b"\xff\0"]}
    assert list(server.stub.Predict(predict_request("scaled", x=X)).outputs["y"].float_val) == [
        6,
        9,
    ]


def test_classify_regress_and_both_at_once(server):
    classify = classification_pb2.ClassificationRequest(model_spec=spec("classify"), input=EXAMPLES)
    classified = server.stub.Classify(classify).result
    pairs = [(each.label, each.score) for each in classified.classifications[0].classes]
    assert pairs == [("a", 0.25), ("a!", 0.75)]
    regress = regression_pb2.RegressionRequest(model_spec=spec("regress"), input=EXAMPLES)
    regressed = server.stub.Regress(regress).result
    assert [each.value for each in regressed.regressions] == [0.25]

    tasks = [
        {"model_spec": spec(name), "method_name": f"tensorflow/serving/{name}"}
        for name in ("classify", "regress")
    ]
    both = server.stub.MultiInference(
        inference_pb2.MultiInferenceRequest(tasks=tasks, input=EXAMPLES)
    ).results
    assert (both[0].classification_result, both[1].regression_result) == (classified, regressed)


def test_metadata_and_status(server):
    request = get_model_metadata_pb2.GetModelMetadataRequest(model_spec={"name": "m"})
    assert failure_of(server.stub.GetModelMetadata, request)[0] == "INVALID_ARGUMENT"
    request.metadata_field.append("signature_def")
    signatures = get_model_metadata_pb2.SignatureDefMap()
    assert server.stub.GetModelMetadata(request).metadata["signature_def"].Unpack(signatures)
    assert list(signatures.signature_def["lookup"].inputs) == ["ids"]

    (status,) = (
        model_service_pb2_grpc.ModelServiceStub(server.channel)
        .GetModelStatus(get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "m"}))
        .model_version_status
    )
    assert (status.version, status.state) == (1, status.AVAILABLE)


def sizes(*numbers):
    return {"dim": [{"size": number} for number in numbers]}


@pytest.mark.parametrize(
    ("changes", "code", "cause"),
    [
        ({"model_spec": {"name": "other"}}, "NOT_FOUND", "no model is called 'other'"),
        ({"model_spec": {"version": {"value": 7}}}, "NOT_FOUND", "version 7"),
        ({"model_spec": {"signature_name": "x"}}, "FAILED_PRECONDITION", "no signature 'x'"),
        ({"output_filter": ["z"]}, "INVALID_ARGUMENT", "no output 'z'"),
        ({"output_filter": ["y", "y"]}, "INVALID_ARGUMENT", "twice"),
        ({"inputs": {"z": {"dtype": 1}}}, "INVALID_ARGUMENT", "no input 'z'"),
        ({"inputs": {"x": {"dtype": 3, "tensor_shape": sizes(1, 1)}}}, "INVALID_ARGUMENT", "int32"),
        (
            {"inputs": {"x": {"tensor_shape": sizes(*[9] * 65)}}},
            "INVALID_ARGUMENT",
            "64 dimensions",
        ),
        ({"inputs": {"x": {}}}, "INVALID_ARGUMENT", "dtype is unknown"),
        ({"inputs": {"x": {"dtype": 20}}}, "INVALID_ARGUMENT", "is not read"),
        ({"inputs": {"x": {"dtype": 1, "tensor_shape": sizes(-1)}}}, "INVALID_ARGUMENT", "stated"),
        (
            {"inputs": {"x": {"dtype": 1, "tensor_shape": sizes(2, 1), "tensor_content": b"123"}}},
            "INVALID_ARGUMENT",
            "no valid tensor",
        ),
        (
            {"inputs": {"x": {"dtype": 1, "tensor_shape": sizes(1 << 40, 1), "float_val": [1]}}},
            "RESOURCE_EXHAUSTED",
            "--max-request-size",
        ),
        (
            {"inputs": {"x": {"dtype": 1, "tensor_content": bytes(2 << 20)}}},
            "RESOURCE_EXHAUSTED",
            "larger than max",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_gets_its_cause(server, changes, code, cause):
    request = predict_request(x=X)
    request.MergeFrom(type(request)(**changes))
    found, details = failure_of(server.stub.Predict, request)
    assert found == code and cause in details


def test_bytes_that_are_no_request(server):
    call = server.channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
    assert failure_of(call, b"\xff\xff")[0] == "INVALID_ARGUMENT"
