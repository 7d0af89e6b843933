"""Starting and stopping a server, and its versions."""

import json
import shutil
import signal
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
import tensorflow as tf
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tensorflow_serving.apis import prediction_service_pb2_grpc

from dtx import api
from dtx.errors import InputError, ValidationError
from dtx.server import folders
from dtx.server.refusals import refusal_for
from tests.server.support import (
    CHANNEL_OPTIONS,
    adder,
    predict_request,
    serving,
    until,
    with_warmup,
)
from tests.support import dtx
from tests.support.runtime import edit_weight, expand, export

ONE = {"instances": [[1]]}
ONE_ROW = np.ones((1, 1), np.float32)


@pytest.fixture(scope="module")
def plus(tmp_path_factory):
    """Expanded models that add 1, 2 and 3."""
    folder = tmp_path_factory.mktemp("adders")
    return {n: adder(folder / f"model{n}", folder / f"out{n}", n) for n in (1, 2, 3)}


def publish(out, base, number, edit=lambda folder: None):
    staged = shutil.copytree(out, base / "staged")
    edit(staged)
    staged.rename(base / str(number))


def cut_weights(folder):
    (data,) = folder.glob("variables/*.data-*")
    data.write_bytes(data.read_bytes()[:-1])


def test_versions_change_without_a_failed_request(plus, tmp_path):
    base, seen, done = tmp_path / "base", [], threading.Event()
    base.mkdir()

    def client():
        while not done.is_set():
            seen.append(server.ask(":predict", ONE))

    def fails(number, cause):
        until(lambda: server.state_of(number) == "END")
        status = server.statuses()[number]
        assert status["error_code"] != "OK" and cause in status["error_message"]
        assert str(tmp_path) not in status["error_message"]
        assert server.state_of(1) == "AVAILABLE"

    def comes_to_answer(value):
        until(lambda: seen[-1:] == [(200, {"predictions": [[value]]})])

    with serving(base, waits=False) as server, ThreadPoolExecutor() as pool:
        assert server.ask(":predict", ONE)[0] == 503 and "no version yet" in server.log
        publish(plus[1], base, 1)
        until(lambda: server.state_of(1) == "AVAILABLE")
        clients = [pool.submit(client) for _ in range(2)]
        try:
            publish(plus[2], base, 2, cut_weights)
            fails(2, "variables")
            publish(plus[2], base, 3, with_warmup(z=ONE_ROW))
            fails(3, "request 1 of base/3/assets.extra/tf_serving_warmup_requests fails")
            shutil.copytree(plus[2] / "variables", base / "2/variables", dirs_exist_ok=True)
            comes_to_answer(3)  # The copy is complete at last.
            publish(plus[3], base, 10, with_warmup(x=ONE_ROW))
            comes_to_answer(4)
            until(lambda: server.state_of(2) == "END")
            assert server.ask("/versions/2:predict", ONE)[0] == 404
            (base / "10").rename(base / "10.withdrawn")
            comes_to_answer(3)
        finally:
            done.set()
        assert [client.result() for client in clients] == [None, None]
    assert {status for status, _ in seen} == {200}


def test_a_lone_folder_that_is_expanded_again_is_loaded_again(plus, tmp_path):
    out = shutil.copytree(plus[1], tmp_path / "out")
    with serving(out) as server:
        expand(plus[2].with_name("model2"), out, mesh="d=3", force=True)
        until(lambda: server.ask(":predict", ONE) == (200, {"predictions": [[3]]}))

        (out / "saved_model.pb").write_text("damaged")
        until(lambda: "is not as dtx wrote it" in server.statuses()[1]["error_message"])
        assert server.state_of(1) == "AVAILABLE" and server.ask(":predict", ONE)[0] == 200


def test_a_folder_that_fails_its_validation_is_not_served(tmp_path, capsys):
    out = adder(tmp_path / "model", tmp_path / "out", 1)
    edit_weight(out, "b/block_0", lambda block: block.fill(7))
    with serving(out) as server:
        with pytest.raises(ValidationError):
            api.validate(out)
        until(lambda: server.state_of(1) == "END")
        assert "failed its validation" in server.statuses()[1]["error_message"]
        assert server.ask(":predict", ONE)[0] == 503
    status, _, errors = dtx(capsys, "serve", out)
    assert status == 2 and "failed its validation" in errors


def test_half_of_an_asset_is_not_served(tmp_path):
    (tmp_path / "words.txt").write_text("a\nb\nc\n")
    module = tf.Module()
    lines = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), "string", -2, "int64", -1)
    module.table = tf.lookup.StaticHashTable(lines, -1)
    module.serve = tf.function(module.table.lookup, [tf.TensorSpec([None], tf.string)])
    tf.saved_model.save(module, str(tmp_path / "model"), signatures=module.serve)
    out = expand(tmp_path / "model", tmp_path / "out", mesh="d=2")
    folders.open_version(out)
    (out / "assets/words.txt").write_text("a\n")
    with pytest.raises(InputError, match=r"words\.txt is not as dtx wrote it"):
        folders.open_version(out)


def test_unsafe_ops_need_their_flag(tmp_path):
    def writes(module, x):
        tf.io.write_file(str(tmp_path / "written"), "text")
        return {"y": x}

    model = export(tmp_path / "model", writes, {"x": ([None], "float32")})
    with serving(expand(model, tmp_path / "out", mesh="d=2"), waits=False) as server:
        assert server.process.wait() == 2 and "--allow-unsafe-ops" in server.log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model-name", "a/b"], "--model-name"),
        (["--port", 9, "--rest-api-port", 9], "must differ"),
        (["--max-request-size", "big"], "is not a size"),
        (["--max-request-size", "2GiB"], "below 2"),
        (["--batch-timeout", 5], "needs --max-batch-size"),
        (["--tls-key", "key.pem"], "needs --tls-cert"),
        (["--tls-cert", "missing.pem"], "cannot use the certificate missing.pem"),
        (["--tls-cert", __file__], "must be PEM files"),
        (["--workers", 2], "--trust-network"),
    ],
)
def test_bad_options(plus, flags, cause, capsys):
    status, _, errors = dtx(capsys, "serve", plus[1], *flags)
    assert status == 2 and cause in errors


def test_what_is_no_expanded_model(plus, tmp_path, capsys):
    assert "does not exist" in dtx(capsys, "serve", tmp_path / "missing")[2]
    assert "that dtx expand wrote" in dtx(capsys, "serve", plus[1].with_name("model1"))[2]


@pytest.mark.parametrize("flag", ["--port", "--rest-api-port"])
def test_a_port_that_is_taken(plus, flag, capsys):
    ports = {"--port": 0, "--rest-api-port": 0}
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports[flag] = taken.getsockname()[1]
        status, _, errors = dtx(capsys, "serve", plus[1], *sum(ports.items(), ()))
    assert status == 3 and f"already in use. Choose another {flag} " in errors


def test_no_path_reaches_a_client():
    message = 'cannot read /srv/my models/3/a.txt, from File "/home/a/b.py" on /job:worker/task:0'
    refusal = refusal_for(InputError(message), Path("/srv/my models"))
    assert (
        refusal.message == 'cannot read my models/3/a.txt, from File "b.py" on /job:worker/task:0'
    )


def test_tls_on_loopback_only(plus, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    with serving(plus[1], "--tls-cert", tmp_path / "pem", tls=context) as server:
        assert server.url.startswith("https://")
        assert server.ask(":predict", ONE) == (200, {"predictions": [[2]]})
        credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
        with grpc.secure_channel(server.address, credentials, CHANNEL_OPTIONS) as channel:
            stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
            assert list(stub.Predict(predict_request(x=ONE_ROW)).outputs["y"].float_val) == [2]
        with pytest.raises(grpc.RpcError):
            server.stub.Predict(predict_request(x=ONE_ROW))
        sockets = psutil.Process(server.process.pid).net_connections()
        listening = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
        assert [address.removeprefix("::ffff:") for address in listening] == ["127.0.0.1"] * 2


def test_a_full_queue_refuses_and_sigterm_finishes_what_is_in_it(plus):
    flags = ("--max-queue", 2, "--max-batch-size", 2, "--batch-timeout", 60_000)
    with ThreadPoolExecutor() as pool, serving(plus[1], *flags) as server:
        assert server.health() == (200, "SERVING")
        watch = health_pb2_grpc.HealthStub(server.channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        # One request waits for its body, and the other for that one to fill its batch.
        body = json.dumps(ONE).encode()
        rest = server.begin_predict(body)
        over_grpc = pool.submit(server.stub.Predict, predict_request(x=ONE_ROW))
        until(lambda: server.metric("dtx_pending_requests") == 2)
        status, answer = server.ask(":predict", ONE)
        assert status == 503 and "queue is full" in answer["error"]

        server.process.send_signal(signal.SIGTERM)
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        with closing(rest):
            rest.send(body)
            assert json.load(rest.getresponse()) == {"predictions": [[2]]}
        assert list(over_grpc.result().outputs["y"].float_val) == [2]
        assert server.process.wait() == 0


@pytest.mark.slow
def test_a_client_that_does_not_read_cannot_keep_the_server_from_stopping(plus):
    body = json.dumps({"inputs": [0.1] * 4_000_000}).encode()
    with serving(plus[1]) as server, closing(server.begin_predict(body)) as client:
        client.send(body)
        assert client.sock.recv(12) == b"HTTP/1.1 200"
        server.process.terminate()
        assert server.process.wait(180) == 0
