"""Serves from real workers that freeze and die. It fails with an assertion, or ends with status 0.

test_on_workers.py runs this script in a network namespace.
"""

import json
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import tensorflow as tf

from dtx.runtime.cluster import Workers
from tests.server.support import TABLE, predict_request, serving, until, with_warmup
from tests.support.runtime import expand, export

LOOKUP = {"signature_name": "lookup", "inputs": [1, 4, 2]}
COUNT = {"signature_name": "count", "inputs": [0]}


def looks_up(server):
    status, answer = server.ask(":predict", LOOKUP)
    assert status in (200, 503), answer
    if status == 200:
        np.testing.assert_array_equal(np.float32(answer["outputs"]), TABLE[[1, 4, 2]])
    return status == 200


def assert_down(server):
    status, answer = server.ask(":predict", LOOKUP)
    assert status == 503 and "a worker is down" in answer["error"], answer
    assert server.stub.Predict.future(predict_request(x=[[1.0]])).code().name == "UNAVAILABLE"
    until(lambda: server.health() == (503, "NOT_SERVING"))
    assert server.statuses()[1]["error_code"] == "UNAVAILABLE"


def large_results_do_not_mix(server):
    def call(number):
        x = np.full((1100, 1000), number, np.float32)
        y = server.stub.Predict(predict_request("scaled", x=x)).outputs["y"]
        return np.array_equal(tf.make_ndarray(y), 3 * x)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, range(8)))


def on_a_cluster(out, file):
    with Workers(2, None, True).connect(2) as cluster:
        file.write_text(json.dumps({"worker": [task.address for task in cluster.tasks]}))
        workers = list(cluster.processes.values())
        with serving(out, "--cluster", file, "--trust-network", "--timeout", 3) as server:
            large_results_do_not_mix(server)
            for worker in workers:  # The first is the master too.
                worker.stop()
                assert_down(server)
                worker.start()
                until(lambda: looks_up(server))
                until(lambda: server.health() == (200, "SERVING"))

            # A worker that was only frozen still has the state.
            assert server.ask(":predict", COUNT) == (200, {"outputs": [1]})
            workers[1].process.send_signal(signal.SIGSTOP)
            assert_down(server)
            workers[1].process.send_signal(signal.SIGCONT)
            until(lambda: looks_up(server))
            assert server.ask(":predict", COUNT) == (200, {"outputs": [2]})

            workers[1].stop()
            workers[1].start()
            until(lambda: server.statuses()[1]["error_code"] == "DATA_LOSS")
            until(lambda: "is lost" in server.ask(":predict", COUNT)[1]["error"])
            assert server.health() == (503, "NOT_SERVING") and "is lost" in server.log
            server.process.terminate()
            assert server.process.wait() == 0


def on_local_workers(out):
    with serving(out, "--workers", 2, "--trust-network") as server:
        parent = psutil.Process(server.process.pid)
        parent.children()[0].kill()
        until(lambda: server.log.count("Serving version 1") == 2)
        assert looks_up(server) and "killed by signal 9" in server.log
        children = parent.children()
        children[1].suspend()
        server.process.terminate()
        assert server.process.wait() == 0
        assert not any(child.is_running() for child in children)


def with_a_version_that_costs_a_worker(out, base):
    base.mkdir()

    def endless(module, x):
        return {"y": tf.while_loop(lambda y: y > 0, lambda y: [tf.abs(y)], [x])[0]}

    # Its warm-up never ends, so a worker is sure to die during the load.
    model = export(base.with_name("endless"), endless, {"x": ([], "float32")})
    with_warmup(x=1.0)(expand(model, base / "staged", mesh="d=2"))
    shutil.copytree(out, base / "1")
    with serving(base, "--workers", 2, "--trust-network") as server:
        (base / "staged").rename(base / "2")
        for attempt in (1, 2):
            until(lambda: server.log.count("Loading version 2") == attempt)  # noqa: B023
            workers = psutil.Process(server.process.pid).children()
            workers.sort(key=psutil.Process.cmdline)  # by --task
            busy = workers[0].cpu_times().user + 3
            until(lambda: workers[0].cpu_times().user > busy)  # noqa: B023
            workers[-1].kill()
        until(lambda: server.log.count("Serving version 1") == 2)
        assert looks_up(server) and "a worker was lost" in server.statuses()[2]["error_message"]


if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
        sys.exit("Workers listen on every interface. Run this under: unshare --map-root-user --net")
    on_a_cluster(Path(sys.argv[1]), Path(sys.argv[2], "cluster.json"))
    on_local_workers(Path(sys.argv[1]))
    with_a_version_that_costs_a_worker(Path(sys.argv[1]), Path(sys.argv[2], "base"))
