"""Worker processes: where they are, whether they answer, and starting local ones."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dtx.errors import InputError, RunError
from dtx.tf.ops import custom_ops

DEFAULT_TIMEOUT = 60.0
TF_CONFIG = "TF_CONFIG"

_LEADERS = ("chief", "master")  # jobs whose tasks come first
_BYSTANDERS = ("evaluator", "ps")  # jobs that hold no devices of the mesh
_NO_PROXY = "no_grpc_proxy"
_ADDRESS = re.compile(
    r"(\[[0-9A-Fa-f:.]+\]|[\w-]{1,63}(\.[\w-]{1,63})*):(?P<port>[0-9]{1,5})", re.ASCII
)
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_RETRY_SECONDS = 0.2


def require_trust(trust_network: bool) -> None:
    if not trust_network:
        raise InputError(
            "TensorFlow's workers listen on every network interface, whatever address they are given, and run any "
            "graph that they are sent, without authentication or encryption. Whoever can reach their ports can run "
            "code as you. If only people you trust can, pass --trust-network."
        )


@dataclass(frozen=True)
class Task:
    job: str
    index: int
    address: str

    @property
    def device(self) -> str:
        return f"/job:{self.job}/replica:0/task:{self.index}"

    @property
    def host(self) -> str:
        return self.address.rpartition(":")[0].strip("[]")

    @property
    def port(self) -> int:
        return int(self.address.rpartition(":")[2])

    def __str__(self) -> str:
        return f"{self.job} {self.index} ({self.address})"


def read_cluster(source: str | Path) -> tuple[list[Task], Task | None]:
    """The tasks in a JSON file or in the variable TF_CONFIG, and the one that it names as this process."""
    example = 'Write {"worker": ["host1:2222", "host2:2222"]}.'
    try:
        if str(source) == TF_CONFIG and TF_CONFIG not in os.environ:
            raise InputError(
                f"the variable {TF_CONFIG} is not set. Set it, or name a file with --cluster."
            )
        written = json.loads(
            os.environ[TF_CONFIG] if str(source) == TF_CONFIG else Path(source).read_bytes()
        )
    except OSError as error:
        raise InputError(f"cannot read the cluster {source}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"the cluster {source} is not JSON: {error}. {example}") from error
    jobs: Any = written.get("cluster", written) if isinstance(written, dict) else None
    if not isinstance(jobs, dict) or not all(
        isinstance(listed, (list, dict)) for listed in jobs.values()
    ):
        raise InputError(f"the cluster {source} does not list addresses by job. {example}")
    tasks = []
    for job in sorted(jobs.keys() - _BYSTANDERS, key=lambda job: (job not in _LEADERS, job)):
        listed = jobs[job] if isinstance(jobs[job], dict) else dict(enumerate(jobs[job]))
        if not re.fullmatch(r"[A-Za-z]\w*", job, re.ASCII) or not all(map(_is_index, listed)):
            raise InputError(
                f"the job {job!r} in the cluster {source} needs a plain name and numbered tasks. {example}"
            )
        tasks += [Task(job, int(index), listed[index]) for index in sorted(listed, key=int)]
    for task in tasks:
        found = _ADDRESS.fullmatch(task.address) if isinstance(task.address, str) else None
        if not found or not 0 < int(found["port"]) < 1 << 16:
            raise InputError(
                f"the cluster {source} has the address {task.address!r}, not HOST:PORT. {example}"
            )
    if min(len({task.address for task in tasks}), len({task.device for task in tasks})) < max(
        len(tasks), 1
    ):
        raise InputError(
            f"the cluster {source} must list at least one chief or worker, and each only once. {example}"
        )
    own = written.get("task")
    job, index = (own.get("type"), own.get("index", 0)) if isinstance(own, dict) else (None, 0)
    return tasks, next(
        (task for task in tasks if (task.job, str(task.index)) == (job, str(index))), None
    )


def _is_index(written: object) -> bool:
    return re.fullmatch("[0-9]{1,9}", str(written)) is not None


def bypass_proxies(tasks: Sequence[Task]) -> None:
    """gRPC would take its calls to whatever `http_proxy` names, and wait there for ever."""
    known = os.environ.get(_NO_PROXY, os.environ.get("no_proxy", "")).split(",")
    os.environ[_NO_PROXY] = ",".join(
        dict.fromkeys(filter(None, [*known, *(task.host for task in tasks)]))
    )


class Cluster:
    """Workers as a client sees them. `processes` are those that this process started, with their logs."""

    def __init__(
        self,
        tasks: Sequence[Task],
        timeout: float,
        processes: Sequence[tuple[subprocess.Popen[bytes], Path]] = (),
    ) -> None:
        self.tasks = tasks
        self._timeout = timeout
        self.processes = dict(zip(tasks, processes, strict=False))
        self._seen: set[Task] = set()

    @property
    def target(self) -> str:
        return f"grpc://{self.tasks[0].address}"

    def check(self) -> None:
        """Raise RunError, naming it, if a worker has died or stays silent for the timeout.

        TensorFlow's own timeout would also end a step that is only long, and does not say who is at fault.
        """
        for task in self.tasks:
            deadline = time.monotonic() + self._timeout
            while (
                error := _greet(task, max(deadline - time.monotonic(), _RETRY_SECONDS))
            ) is not None:
                self._check_process(task)
                if task in self._seen and isinstance(error, ConnectionRefusedError):
                    raise RunError(f"{task} has stopped. Start it again with dtx worker.")
                if time.monotonic() >= deadline:
                    state = (
                        "is frozen or cut off"
                        if task in self._seen
                        else "has not started, or cannot be reached"
                    )
                    raise RunError(
                        f"{task} {state}: no answer in {self._timeout:g} s. Set that time with --timeout."
                    )
                time.sleep(_RETRY_SECONDS)
            self._seen.add(task)

    def _check_process(self, task: Task) -> None:
        if task in self.processes:
            process, log = self.processes[task]
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(_RETRY_SECONDS)
                how = (
                    f"was killed by signal {-status}"
                    if status < 0
                    else f"ended with status {status}"
                )
                last_words = log.read_text(errors="replace").strip().splitlines()[-1:]
                raise RunError(": ".join([f"{task} {how}", *last_words]))


def _greet(task: Task, timeout: float) -> OSError | None:
    """None if a gRPC server answers. A connection alone proves nothing: the kernel accepts it for a frozen one."""
    try:
        with socket.create_connection((task.host, task.port), timeout) as connection:
            connection.sendall(_HTTP2_GREETING)
            return None if connection.recv(1) else ConnectionResetError()
    except OSError as error:
        return error


@dataclass(frozen=True)
class Workers:
    """Where to run: on the running workers of `cluster`, on `workers` new local ones, or else in this process."""

    workers: int | None = None
    cluster: str | Path | None = None
    trust_network: bool = False
    timeout: float = DEFAULT_TIMEOUT

    @contextlib.contextmanager
    def connect(self, devices: int, allows_tf32: bool = True) -> Iterator[Cluster | None]:
        """Workers that are already running keep their own precision."""
        if self.workers is not None and self.cluster is not None:
            raise InputError(
                "give --workers to start local workers, or --cluster for running ones, but not both"
            )
        if self.workers is not None and not 1 <= self.workers <= devices:
            raise InputError(
                f"--workers must be from 1 to {devices}, the number of devices in the mesh"
            )
        if self.workers is None and self.cluster is None:
            yield None
            return
        require_trust(self.trust_network)
        with contextlib.ExitStack() as stack:
            if self.workers:
                connected = _start_local(
                    self.workers, -(-devices // self.workers), self.timeout, allows_tf32, stack
                )
            else:
                connected = Cluster(read_cluster(self.cluster or "")[0], self.timeout)
            bypass_proxies(connected.tasks)
            connected.check()
            yield connected


HERE = Workers()


def _start_local(
    count: int, devices_each: int, timeout: float, allows_tf32: bool, stack: contextlib.ExitStack
) -> Cluster:
    with contextlib.ExitStack() as reserved:
        sockets = [
            reserved.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        tasks = [
            Task("worker", index, f"127.0.0.1:{held.getsockname()[1]}")
            for index, held in enumerate(sockets)
        ]
    logs = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dtx-")))
    sharing = {
        "TF_FORCE_GPU_ALLOW_GROWTH": "true"
    }  # Else the first worker takes all the memory of each GPU.
    environment = (
        sharing | os.environ | {TF_CONFIG: json.dumps({"worker": [task.address for task in tasks]})}
    )
    processes = []
    for task in tasks:
        command = [
            sys.executable,
            "-P",
            "-m",
            "dtx",
            "worker",
            "--trust-network",
            "--stop-with-stdin",
        ]
        command += [
            "--task",
            str(task.index),
            "--devices",
            str(devices_each),
            *custom_ops.chosen().flags,
        ]
        command += [] if allows_tf32 else ["--no-tf32"]
        log = logs / f"{task.index}.log"
        with log.open("wb") as stderr:
            # A worker stops when its stdin closes, so even a kill of this process leaves none behind.
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                env=environment,
            )
        stack.enter_context(process)
        stack.callback(process.kill)
        processes.append((process, log))
    return Cluster(tasks, timeout, processes)
