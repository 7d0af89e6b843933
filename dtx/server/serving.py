"""Starts a server, and stops it on SIGTERM or Ctrl-C once the requests under way are answered."""

import asyncio
import contextlib
import importlib.util
import ipaddress
import os
import signal
import socket

from dtx import memory
from dtx.errors import InputError, RunError
from dtx.runtime.cluster import Cluster
from dtx.runtime.quiet import load_tensorflow
from dtx.server import folders
from dtx.server.settings import Log, Settings

_EXTRA_MODULES = (
    "tensorflow_serving",
    "grpc_health",
    "starlette",
    "uvicorn",
    "uvloop",
    "orjson",
    "prometheus_client",
)
_MEMORY_CAP_SECONDS = 0.5


def serve(settings: Settings, log: Log) -> None:
    """Return when the server has been stopped."""
    if not all(map(importlib.util.find_spec, _EXTRA_MODULES)):
        raise InputError(
            "dtx serve needs the extra `serve`. In dtx's folder, run: pip install '.[serve]'"
        )
    settings.check()
    devices = _devices_to_offer(settings, log)
    # gRPC binds its own socket later, and does not say why it cannot.
    _listen(settings.host, settings.grpc_port, "--port").close()
    with (
        _listen(settings.host, settings.rest_port, "--rest-api-port") as rest_listener,
        settings.workers.started(devices) as cluster,
    ):
        # TF Serving's messages import TensorFlow, which would not be quiet.
        load_tensorflow()
        import uvloop

        uvloop.run(_serve(settings, rest_listener, cluster, log))


def _devices_to_offer(settings: Settings, log: Log) -> int:
    """The size of the newest mesh, for local workers. A later, larger one shares their devices."""
    if folders.is_lone(settings.base):
        return folders.open_version(settings.base).mesh.devices
    found = folders.numbered_folders(settings.base)
    if not found:
        log.warn(f"{settings.base} has no version yet. Add one as {settings.base / '1'}.")
    fewest = settings.workers.workers or 1
    for _, path in sorted(found.items(), reverse=True):
        with contextlib.suppress(InputError):  # Its status will tell.
            return max(folders.open_version(path).mesh.devices, fewest)
    return fewest


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (socket.gaierror, UnicodeError) as error:
        raise InputError(f"--host {host!r} is no address of this machine") from error
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise RunError(
            f"cannot listen on port {port} of {host}: {cause}. Choose another {flag} or --host."
        ) from error


async def _serve(
    settings: Settings, rest_listener: socket.socket, cluster: Cluster | None, log: Log
) -> None:
    from dtx.server.grpc_api import GrpcApi
    from dtx.server.metrics import Metrics
    from dtx.server.rest import RestApi
    from dtx.server.service import Service
    from dtx.server.versions import Versions

    metrics = Metrics(settings.model_name)
    versions = Versions(settings, cluster, metrics, log)
    service = Service(settings, versions, metrics, log)
    address, rest_port = rest_listener.getsockname()[:2]
    host = f"[{address}]" if ":" in address else address
    grpc_api = GrpcApi(service, f"{host}:{settings.grpc_port}")
    rest_api = RestApi(service, rest_listener)

    scheme = "https" if settings.certificate else "http"
    log.tell(f"REST: {scheme}://{host}:{rest_port}/v1/models/{settings.model_name}")
    log.tell(f"gRPC: {host}:{grpc_api.port}")
    if not ipaddress.ip_address(address).is_loopback:
        encryption = "" if settings.certificate else ", without encryption"
        log.warn(f"whoever can reach these ports can call the model{encryption}.")

    stopping = asyncio.Event()
    _stop_on_signals(stopping, log)
    guard = asyncio.create_task(versions.watch_workers(cluster) if cluster else _cap_memory())
    tasks = [
        asyncio.create_task(versions.watch_folders(stopping)),
        asyncio.create_task(grpc_api.serve(stopping)),
        asyncio.create_task(rest_api.serve(stopping)),
    ]
    # A task ends only on a signal or with an error. Either way, all must end.
    ended, _ = await asyncio.wait([guard, *tasks], return_when=asyncio.FIRST_COMPLETED)
    stopping.set()
    await asyncio.wait(tasks)
    await versions.close()
    guard.cancel()
    for task in (*ended, *tasks):
        task.result()


def _stop_on_signals(stopping: asyncio.Event, log: Log) -> None:
    def on_signal(number: int) -> None:
        if stopping.is_set():
            os._exit(128 + number)
        log.tell("Finishing the requests under way. A second signal stops at once.")
        stopping.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)


async def _cap_memory() -> None:
    """Have a call that needs too much memory fail, where the system would kill the server."""
    while True:
        with memory.capped_at_available():
            await asyncio.sleep(_MEMORY_CAP_SECONDS)
