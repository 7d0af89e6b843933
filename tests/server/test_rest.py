"""The REST API, as TF Serving's documentation and its json_tensor.cc describe it."""

import gzip
import http.client
import json
import math

import pytest

from tests.server.support import MODEL

ROW = {"n": 3, "text": "é", "on": True}
EXAMPLES = [{"x": 0.25, "word": "a"}, {"x": [0.5], "word": {"b64": "Yg"}}]


def several(**changes):
    return {"signature_name": "several", "instances": [ROW | changes]}


@pytest.mark.parametrize(
    ("path", "body", "answer"),
    [
        (":predict", {"instances": [[2], [3.0]]}, {"predictions": [[3], [3.5]]}),
        (":predict", {"instances": [{"x": [2]}]}, {"predictions": [[3]]}),
        (":predict", {"instances": [1.0, 2.0, 5.0]}, {"predictions": [2.5, 3, 4.5]}),
        (":predict", {"inputs": [[2]]}, {"outputs": [[3]]}),
        (":predict", {"inputs": {"x": [[2]], "ignored": 1}}, {"outputs": [[3]]}),
        ("/versions/1:Predict", {"inputs": {"x": [[2]]}}, {"outputs": [[3]]}),
        (
            ":predict",
            several(),
            {"predictions": [{"m": 6, "same": "é", "raw_bytes": {"b64": "w6k="}, "off": False}]},
        ),
        (
            ":predict",
            {"signature_name": "several", "inputs": {"n": [], "text": [], "on": []}},
            {"outputs": {"m": [], "same": [], "raw_bytes": [], "off": []}},
        ),
        (":predict", {"signature_name": "scaled", "inputs": [[1, 2]]}, {"outputs": [[3, 6]]}),
        (
            ":predict",
            {"signature_name": "scaled", "inputs": {"x": [[1]], "scale": 0.1}},
            {"outputs": [[0.1]]},  # and not 0.10000000149011612
        ),
        (
            ":predict",
            {"signature_name": "centred", "inputs": [[1, 2], [3, 6]]},
            {"outputs": {"y": [[-1, -2], [1, 2]], "total": 12}},
        ),
        (
            ":regress",
            {"signature_name": "regress", "context": {"n": 2}, "examples": EXAMPLES},
            {"results": [2.25, 2.5]},
        ),
        (
            ":classify",
            {"signature_name": "classify", "examples": EXAMPLES},
            {"results": [[["a", 0.25], ["a!", 0.75]], [["b", 0.5], ["b!", 0.5]]]},
        ),
    ],
)
def test_answers(server, path, body, answer):
    assert server.ask(path, body) == (200, answer)


def test_every_real_type_has_a_form(server):
    _, answer = server.ask(":predict", {"signature_name": "types", "instances": [1.5]})
    (row,) = answer["predictions"]
    assert {key: value for key, value in row.items() if value != 1} == dict.fromkeys(
        ("float64", "float16", "bfloat16"), 1.5
    )
    assert row["bool"] is True and type(row["uint64"]) is int


def test_nan_and_infinities_pass_both_ways(server):
    body = b'{"instances": [[NaN], [Infinity], [-Infinity], [2]]}'
    nan, *others = server.ask(":predict", body)[1]["predictions"]
    assert math.isnan(nan[0]) and others == [[math.inf], [-math.inf], [3]]


def test_bytes_that_are_no_text_come_back_in_base64(server):
    (row,) = server.ask(":predict", several(text={"b64": "/wA="}))[1]["predictions"]
    assert row["same"] == row["raw_bytes"] == {"b64": "/wA="}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_request_as_windows_saves_it(server, encoding):
    body = '{\r\n"instances": [[2]]}\r\n'.encode(encoding)
    assert server.ask(":predict", body) == (200, {"predictions": [[3]]})


def test_a_compressed_request(server):
    body = gzip.compress(b'{"instances": [[2]]}')
    assert server.ask(":predict", body, Content_Encoding="gzip") == (200, {"predictions": [[3]]})


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (":predict", b"{", 400, "not JSON"),
        (":predict", b"\xff", 400, "not JSON"),
        (":predict", b"[" * 100_000, 400, "nested too deeply"),
        (":predict", b'{"inputs": ' + b"[" * 200 + b"]" * 200 + b"}", 400, "nested too deeply"),
        (":predict", [1], 400, "a JSON object"),
        (":predict", {}, 400, "either `instances` or `inputs`"),
        (":predict", {"instances": [[1]], "inputs": [[1]]}, 400, "either"),
        (":predict", {"instances": []}, 400, "at least one"),
        (":predict", {"instances": [[1], [2, 3]]}, 400, "unequal lengths"),
        (":predict", {"instances": [{"x": [1]}, [1]]}, 400, "the same keys"),
        (":predict", {"instances": [["1"]]}, 400, "holds a string"),
        (":predict", {"instances": [[True]]}, 400, "holds true or false"),
        (":predict", {"instances": [[None]]}, 400, "holds null"),
        (":predict", {"instances": [[1e39]]}, 400, "out of range for float32"),
        (":predict", {"instances": [[10**400]]}, 400, "out of range for float32"),
        (":predict", {"instances": [[1, 2]]}, 400, "x has the shape [1, 2]"),
        (":predict", {"inputs": {"\ud800\n": 1}}, 400, r"no input '\ud800\n'. It has: x."),
        (":predict", {"signature_name": 1, "inputs": 1}, 400, "must be a string"),
        (":predict", {"signature_name": "other", "inputs": 1}, 400, "no signature 'other'"),
        (":predict", several(n=256), 400, "out of range for uint8"),
        (":predict", several(n=-1), 400, "out of range for uint8"),
        (":predict", several(n=1.5), 400, "a decimal number"),
        (":predict", several(text={"b64": "*"}), 400, "cannot be decoded"),
        (":predict", several(text={"hex": "ff"}), 400, "an object other than"),
        (":predict", {"signature_name": "several", "instances": [1]}, 400, "a key for each"),
        (
            ":predict",
            {"signature_name": "scaled", "inputs": {"x": [[1]], "scael": 2}},
            400,
            "no input 'scael'",
        ),
        (":predict", {"signature_name": "centred", "instances": [[1, 2]]}, 400, "Send `inputs`"),
        (":predict", {"signature_name": "complexes", "inputs": [1]}, 400, "Use gRPC"),
        (":predict", {"signature_name": "lookup", "inputs": [9]}, 400, "9 is not in [0, 5)"),
        (":regress", {"examples": [{"x": 1.0}]}, 400, "no signature for regress"),
        (":regress", {"signature_name": "regress", "examples": []}, 400, "no examples"),
        (":regress", {"signature_name": "regress", "examples": [{}]}, 400, "is required"),
        (":regress", {"signature_name": "regress", "examples": [{"x": [[1]]}]}, 400, "flat list"),
        (":classify", {"signature_name": "classify"}, 400, "`examples`"),
        (":explain", {}, 400, "Use POST"),
        (":predict", None, 400, "cannot GET"),
        ("/labels/stable:predict", {"inputs": [[1]]}, 400, "no labels"),
        ("/versions/2:predict", {"inputs": [[1]]}, 404, "version 2"),
        ("/versions/2", None, 404, "version 2"),
        ("x:predict", {"inputs": [[1]]}, 404, "no model is called 'mx'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_its_cause(server, path, body, status, cause):
    found, answer = server.ask(path, body)
    assert (found, list(answer)) == (status, ["error"]) and cause in answer["error"]
    assert "Traceback" not in answer["error"] and "/tmp" not in answer["error"]
    assert "bug" not in server.log


def test_a_large_request_is_refused_before_it_is_read(server):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", f"{MODEL}:predict", headers={"Content-Length": str(1 << 40)})
    reply = connection.getresponse()
    assert reply.status == 413 and "--max-request-size of 1" in json.load(reply)["error"]


def test_a_request_that_grows_past_the_limit_is_refused(server):
    assert server.ask(":predict", gzip.compress(bytes(2 << 20)), Content_Encoding="gzip")[0] == 413
    context = {"word": "w" * 100_000}
    body = {"signature_name": "regress", "context": context, "examples": [{}] * 100}
    assert server.ask(":regress", body)[0] == 413


def test_status_metadata_and_health(server):
    state = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert server.ask("") == (200, {"model_version_status": [{"version": "1", **state}]})
    _, metadata = server.ask("/versions/1/metadata")
    assert metadata["model_spec"] == {"name": "m", "signature_name": "", "version": "1"}
    x = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"]["x"]
    sizes = [{"size": "-1", "name": ""}, {"size": "1", "name": ""}]
    assert (x["dtype"], x["tensor_shape"]) == ("DT_FLOAT", {"dim": sizes, "unknown_rank": False})
    assert server.health() == (200, "SERVING")
    assert "was never validated" in server.log


def test_requests_are_counted_under_tf_servings_names(server):
    count = ':tensorflow:serving:request_count{model_name="m",status="OK"}'
    server.ask(":predict", {"inputs": [[1]]})
    before = server.metric(count)
    server.ask(":predict", {"inputs": [[1]]})
    assert server.metric(count) == before + 1
    labels = '{API="predict",entrypoint="REST",model_name="m"}'
    assert server.metric(f":tensorflow:serving:request_latency_count{labels}") >= 2
