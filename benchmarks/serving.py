"""What `dtx serve` adds to a call, what batching gains, and whether its memory stays flat."""

from __future__ import annotations

import asyncio
import contextlib
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks import pretrained
from benchmarks.measuring import MIB, BenchmarkError, Row, dtx, isolated
from dtx.stopwatch import time_interleaved
from dtx.text import duration_text

_SPEC = Path(__file__).parent / "specs" / "distilbert.yaml"
_TOKENS = (1, 128)
_LAYERS, _WIDTH = 4, 1024
_CLIENTS, _REQUESTS_IN_A_RUN = 16, 4000
_REQUESTS, _VERSIONS = 50_000, 20
_BATCH_SIZES = 2000
_MOST_GROWTH = 0.05
_CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
_BATCHING = ("--max-batch-size", str(_CLIENTS), "--batch-timeout", "10")


class _Server(NamedTuple):
    address: str
    stub: Any
    process: psutil.Process


def measure(folder: Path, models: Path) -> list[Row]:
    distilbert = pretrained.find("distilbert", models)
    dtx("expand", distilbert, "--spec", _SPEC, "-o", folder / "distilbert", "--no-validate")
    isolated(_export, folder)
    return [
        isolated(_latency, folder / "distilbert"),
        isolated(_throughput, folder / "dense-out"),
        isolated(_memory_over_versions, folder / "dense-out"),
        isolated(_memory_over_sizes, folder / "mixing-out"),
    ]


def _export(folder: Path) -> None:
    import numpy as np

    from benchmarks.models import transformer
    from dtx import expand
    from dtx.runtime.quiet import tf

    def dense(weights: dict[str, Any], x: Any) -> Any:
        for kernel in weights.values():
            x = tf.tanh(x @ kernel)
        return x

    rng = np.random.default_rng(0)
    kernels = {
        f"kernel_{layer}": rng.standard_normal((_WIDTH, _WIDTH), np.float32) / _WIDTH**0.5
        for layer in range(_LAYERS)
    }
    transformer.export(folder / "dense", kernels, (None, _WIDTH), dense)
    layouts = {"kernel_[02]": [None, "model"], "kernel_[13]": ["model", None]}
    spec = {**transformer.SPEC, "mesh": {"model": 2}, "variables": layouts}
    expand(folder / "dense", folder / "dense-out", spec=spec, validate=False)

    # Its rows mix, so the server cannot pad them to a few sizes.
    transformer.export(folder / "mixing", {}, (None, 8), lambda _, x: x - tf.reduce_mean(x, 0))
    expand(folder / "mixing", folder / "mixing-out", mesh="data=2", compile="on", validate=False)


@contextlib.contextmanager
def _serving(base: Path, *flags: str) -> Iterator[_Server]:
    from dtx.runtime.quiet import load_tensorflow

    load_tensorflow()
    import grpc
    from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

    command = [sys.executable, "-m", "dtx", "serve", str(base), "--model-name", "m", *flags]
    log = base.with_suffix(".log")
    with log.open("w") as stderr:
        process = subprocess.Popen([*command, "--port", "0", "--rest-api-port", "0"], stderr=stderr)
    try:
        while "Serving version" not in (text := log.read_text()):
            if process.poll() is not None:
                raise BenchmarkError(f"dtx serve has ended:\n{text}")
            time.sleep(0.1)
        (address,) = re.findall(r"gRPC: (\S+)", text)
        with grpc.insecure_channel(address, _CHANNEL_OPTIONS) as channel:
            yield _Server(address, PredictionServiceStub(channel), psutil.Process(process.pid))
    finally:
        process.kill()
        process.wait()


def _request(**inputs: Any) -> Any:
    from tensorflow_serving.apis.predict_pb2 import PredictRequest

    from dtx.runtime.quiet import tf

    tensors = {key: tf.make_tensor_proto(value) for key, value in inputs.items()}
    return PredictRequest(model_spec={"name": "m"}, inputs=tensors)


def _ones(*shape: int) -> Any:
    import numpy as np

    return np.ones(shape, np.float32)


def _latency(out: Path) -> Row:
    import numpy as np

    from dtx.output.folder import OutputFolder
    from dtx.runtime.expanded import linked_recipe, open_expanded

    ids = np.random.default_rng(0).integers(1000, 20_000, _TOKENS, np.int32)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    folder = OutputFolder(out)
    with (
        _serving(out) as server,
        open_expanded(folder, linked_recipe(folder, False), optimise=True) as session,
    ):
        direct, request = session.direct_call("serving_default", inputs), _request(**inputs)
        served = np.array(server.stub.Predict(request).outputs["logits"].float_val, np.float32)
        if not np.allclose(served, direct(inputs)["logits"].ravel(), atol=1e-4):
            raise BenchmarkError("the server's logits differ from those of a direct call")
        calls = {"direct": lambda: direct(inputs), "gRPC": lambda: server.stub.Predict(request)}
        timings = time_interleaved(calls, 100, warm_up=5)
    alone, over_grpc = timings["direct"].median, timings["gRPC"].median
    added = over_grpc - alone
    return Row(
        "Serving DistilBERT over gRPC",
        duration_text(over_grpc),
        f"a direct call: {duration_text(alone)}",
        f"{added * 1000:+.1f} ms, or {added / alone:+.0%}",
        "at most 2 ms or 10%",
        added <= max(0.002, alone / 10),
    )


def _send_from_clients(server: _Server, count: int) -> int:
    """Each client sends a row as soon as it has its last answer. Returns the version at the end.

    They are coroutines, which take the least of the cores that they share with the server.
    """
    import grpc
    from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

    request = _request(x=_ones(1, _WIDTH))

    async def client(stub: Any) -> int:
        for _ in range(count // _CLIENTS):
            response = await stub.Predict(request)
        return response.model_spec.version.value

    async def all_clients() -> int:
        async with grpc.aio.insecure_channel(server.address, _CHANNEL_OPTIONS) as channel:
            stub = PredictionServiceStub(channel)
            return min(await asyncio.gather(*(client(stub) for _ in range(_CLIENTS))))

    return asyncio.run(all_clients())


def _throughput(out: Path) -> Row:
    with _serving(out) as plain, _serving(out, *_BATCHING) as batched:
        calls: dict[str, Callable[[], object]] = {
            "plain": lambda: _send_from_clients(plain, _REQUESTS_IN_A_RUN),
            "batched": lambda: _send_from_clients(batched, _REQUESTS_IN_A_RUN),
        }
        timings = time_interleaved(calls, 3)
    without, with_batching = (_REQUESTS_IN_A_RUN / timings[name].median for name in calls)
    return Row(
        f"Serving {_CLIENTS} clients with batching",
        f"{with_batching:,.0f} requests/s",
        f"without: {without:,.0f} requests/s",
        f"{with_batching / without:.2f}x",
        "at least 2x",
        with_batching >= 2 * without,
    )


def _memory_over_versions(out: Path) -> Row:
    base = out.with_name("versions")
    shutil.copytree(out, base / "0")
    sizes = []
    with _serving(base, *_BATCHING) as server:
        for version in range(1, _VERSIONS + 1):
            shutil.copytree(out, base / "staged").rename(base / str(version))
            while _send_from_clients(server, 100) != version:
                pass
            _send_from_clients(server, _REQUESTS // _VERSIONS)
            sizes.append(server.process.memory_info().rss)
    return _growth_row(f"{_REQUESTS:,} requests and {_VERSIONS} new versions", sizes)


def _memory_over_sizes(out: Path) -> Row:
    sizes = []
    with _serving(out) as server:
        for rows in range(1, _BATCH_SIZES + 1):
            server.stub.Predict(_request(x=_ones(rows, 8)))
            sizes.append(server.process.memory_info().rss)
    return _growth_row(f"{_BATCH_SIZES:,} batch sizes of a compiled model", sizes)


def _growth_row(what: str, sizes: list[int]) -> Row:
    quarter = len(sizes) // 4
    first, last = max(sizes[:quarter]), max(sizes[-quarter:])
    return Row(
        f"The server's memory over {what}",
        f"{last / MIB:,.0f} MiB in the last quarter",
        f"the first: {first / MIB:,.0f} MiB",
        f"{last / first - 1:+.1%}",
        f"at most +{_MOST_GROWTH:.0%}",
        last <= first * (1 + _MOST_GROWTH),
    )
