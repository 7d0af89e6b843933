"""A real `dtx serve` on free ports of loopback, and a model with many kinds of signature."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import tensorflow as tf
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2, prediction_service_pb2_grpc

from dtx.tf import protos
from dtx.validation.inputs.warmup import WARMUP
from tests.support.runtime import expand, export, normal

MODEL = "/v1/models/m"
TABLE = normal(5, 2)
CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
_PATIENCE_SECONDS = 180


def until(holds):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (found := holds()):
        assert time.monotonic() < deadline, "it never came to hold"
        time.sleep(0.05)
    return found


class Server:
    def __init__(self, process, log, tls):
        self.process, self._log = process, log
        until(lambda: "gRPC: " in self.log or process.poll() is not None)
        assert process.poll() is None, self.log
        self.url = re.search(r"REST: (https?://[^/]+)", self.log)[1]
        self.address = re.search(r"gRPC: (\S+)", self.log)[1]
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        )
        self.channel = grpc.insecure_channel(self.address, CHANNEL_OPTIONS)
        self.stub = prediction_service_pb2_grpc.PredictionServiceStub(self.channel)

    @property
    def log(self):
        return self._log.read_text()

    def fetch(self, path, body=None, **headers):
        """The status and the text of an answer."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        try:
            reply = self._opener.open(
                urllib.request.Request(self.url + path, data, headers), timeout=_PATIENCE_SECONDS
            )
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.read().decode()

    def ask(self, path, body=None, **headers):
        """`path` follows the model's."""
        status, text = self.fetch(MODEL + path, body, **headers)
        return status, json.loads(text)

    def begin_predict(self, body):
        """A connection that has sent the headers for `body`, and not the body itself."""
        address = self.url.removeprefix("http://")
        connection = http.client.HTTPConnection(address, timeout=_PATIENCE_SECONDS)
        connection.request("POST", f"{MODEL}:predict", headers={"Content-Length": str(len(body))})
        return connection

    def statuses(self):
        listed = self.ask("")[1].get("model_version_status", [])
        return {int(each["version"]): {"state": each["state"], **each["status"]} for each in listed}

    def state_of(self, version):
        return self.statuses().get(version, {}).get("state")

    def metric(self, name):
        text = self.fetch("/monitoring/prometheus/metrics")[1]
        return float(re.search(rf"(?m)^{re.escape(name)} (\S+)", text)[1])

    def health(self):
        """As REST and as gRPC tell it."""
        check = health_pb2_grpc.HealthStub(self.channel).Check(health_pb2.HealthCheckRequest())
        return self.fetch("/health")[0], check.ServingStatus.Name(check.status)


@contextlib.contextmanager
def serving(base, *flags, tls=None, waits=True):
    words = ["serve", base, "--model-name", "m", "--port", 0, "--rest-api-port", 0, *flags]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as stderr:
            process = subprocess.Popen(
                [sys.executable, "-m", "dtx", *map(str, words)], stderr=stderr
            )
        try:
            server = Server(process, log, tls)
            if waits:
                until(lambda: "Serving version" in server.log or process.poll() is not None)
                assert process.poll() is None, server.log
            with server.channel:
                yield server
        finally:
            process.kill()
            process.wait()


def predict_request(signature="", **inputs):
    tensors = {key: tf.make_tensor_proto(value) for key, value in inputs.items()}
    spec = {"name": "m", "signature_name": signature}
    return predict_pb2.PredictRequest(model_spec=spec, inputs=tensors)


def with_warmup(**inputs):
    def write(folder):
        (folder / WARMUP).parent.mkdir()
        log = prediction_log_pb2.PredictionLog(predict_log={"request": predict_request(**inputs)})
        with tf.io.TFRecordWriter(str(folder / WARMUP)) as writer:
            writer.write(log.SerializeToString())

    return write


def adder(folder, out, amount):
    """An expanded model for `y = x + amount`."""
    inputs = {"x": ([None, 1], "float32")}
    model = export(folder, lambda m, x: {"y": x + m.b}, inputs, b=[float(amount)])
    return expand(model, out, mesh="d=2")


def export_signatures(path):
    module = tf.Module()
    module.table, module.calls = tf.Variable(TABLE), tf.Variable(0)
    signatures = {}

    def signature(**inputs):
        def add(function):
            specs = [tf.TensorSpec(*spec, name=name) for name, spec in inputs.items()]
            signatures[function.__name__] = tf.function(function, specs, autograph=False)

        return add

    def features(examples):
        wanted = {"x": tf.io.FixedLenFeature([], tf.float32)}
        wanted["n"] = tf.io.FixedLenFeature([], tf.int64, 0)
        wanted["word"] = tf.io.FixedLenFeature([], tf.string, "")
        return tf.io.parse_example(examples, wanted)

    @signature(x=([None, 1], "float32"))
    def serving_default(x):
        return {"y": x / 2 + 2}

    @signature(n=([None], "uint8"), text=([None], "string"), on=([None], "bool"))
    def several(n, text, on):
        return {"m": tf.cast(n, tf.int64) * 2, "same": text, "raw_bytes": text, "off": ~on}

    @signature(x=([None, None], "float32"), scale=([], "float32"))
    def scaled(x, scale):
        return {"y": x * scale}

    @signature(x=([None, 2], "float32"))
    def centred(x):
        return {"y": x - tf.reduce_mean(x, 0), "total": tf.reduce_sum(x)}

    @signature(ids=([None], "int32"))
    def lookup(ids):
        return {"rows": tf.gather(module.table, ids)}

    @signature(x=([None], "float32"))
    def types(x):
        names = ["float64", "float16", "bfloat16", "int8", "int32", "int64", "bool"]
        names += ["uint16", "uint32", "uint64"]
        return {name: tf.cast(x, name) for name in names}

    @signature(x=([None], "float32"))
    def complexes(x):
        return {"z": tf.complex(x, -x)}

    @signature(inputs=([None], "string"))
    def regress(inputs):
        parsed = features(inputs)
        return {"outputs": (parsed["x"] + tf.cast(parsed["n"], tf.float32))[:, None]}

    @signature(inputs=([None], "string"))
    def classify(inputs):
        parsed = features(inputs)
        labels = tf.stack([parsed["word"], parsed["word"] + "!"], 1)
        return {"classes": labels, "scores": tf.stack([parsed["x"], 1 - parsed["x"]], 1)}

    @signature(x=([None], "int32"))
    def count(x):
        return {"calls": x * 0 + module.calls.assign_add(1)}

    tf.saved_model.save(module, str(path), signatures=signatures)
    saved = protos.SavedModel.FromString((path / "saved_model.pb").read_bytes())
    default = saved.meta_graphs[0].signature_def["scaled"].defaults["scale"]
    default.MergeFromString(tf.make_tensor_proto(3.0).SerializeToString())
    (path / "saved_model.pb").write_bytes(saved.SerializeToString())
    return path
