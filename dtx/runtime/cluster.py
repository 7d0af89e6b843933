"""Worker processes: reading their addresses, checking that they answer, and starting local ones."""

import contextlib
import functools
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dtx import defaults
from dtx.errors import InputError, WorkerExited, WorkerLost
from dtx.progress import SILENT, Progress
from dtx.tf.ops import custom_ops

TF_CONFIG = "TF_CONFIG"

_LEADING_JOBS = ("chief", "master")  # their tasks come first
_IGNORED_JOBS = ("evaluator", "ps")  # they hold no devices of the mesh
_EXAMPLE = 'Write {"worker": ["host1:2222", "host2:2222"]}.'
_JOB_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)
_TASK_INDEX = re.compile("[0-9]{1,9}")
_ADDRESS = re.compile(
    r"(\[[0-9A-Fa-f:.]+\]|[\w-]{1,63}(\.[\w-]{1,63})*):(?P<port>[0-9]{1,5})", re.ASCII
)
_NO_GRPC_PROXY = "no_grpc_proxy"
# The connection preface of HTTP/2, followed by an empty SETTINGS frame.
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_RETRY_SECONDS = 0.2


def require_trust(trust_network: bool) -> None:
    """Refuse to start or use workers unless the user has passed --trust-network."""
    if not trust_network:
        raise InputError(
            "TensorFlow's workers listen on every network interface, whatever address they are "
            "given, and run any graph that they are sent, without authentication or encryption. "
            "Whoever can reach their ports can run code as you. "
            "If only people you trust can, pass --trust-network."
        )


@dataclass(frozen=True)
class Task:
    """One worker process, as TensorFlow's cluster specs name it."""

    job: str
    index: int
    address: str

    @property
    def device(self) -> str:
        """The prefix of the names of its devices."""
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
    """Read a cluster spec from a JSON file, or from the environment if `source` is "TF_CONFIG".

    Returns its tasks, and the one among them that it names as this process, if any.
    """
    config = _read_json(source)
    jobs: Any = config.get("cluster", config) if isinstance(config, dict) else None
    tasks = _parse_tasks(jobs, source)
    for task in tasks:
        if not _is_address(task.address):
            raise InputError(
                f"the cluster {source} has the address {task.address!r}, not HOST:PORT. {_EXAMPLE}"
            )
    addresses = {task.address for task in tasks}
    names = {task.device for task in tasks}
    if not tasks or len(addresses) < len(tasks) or len(names) < len(tasks):
        raise InputError(
            f"the cluster {source} must list at least one chief or worker, and each only once. "
            f"{_EXAMPLE}"
        )
    return tasks, _own_task(config.get("task"), tasks)


def _read_json(source: str | Path) -> Any:
    from_environment = str(source) == TF_CONFIG
    if from_environment and TF_CONFIG not in os.environ:
        raise InputError(
            f"the variable {TF_CONFIG} is not set. Set it, or name a file with --cluster."
        )
    try:
        return json.loads(os.environ[TF_CONFIG] if from_environment else Path(source).read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the cluster {source}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"the cluster {source} is not JSON: {error}. {_EXAMPLE}") from error


def _parse_tasks(jobs: Any, source: str | Path) -> list[Task]:
    """The tasks of all jobs. A job gives its addresses as a list, or as a dict by index."""
    is_well_formed = isinstance(jobs, dict) and all(
        isinstance(addresses, (list, dict)) for addresses in jobs.values()
    )
    if not is_well_formed:
        raise InputError(f"the cluster {source} does not list addresses by job. {_EXAMPLE}")
    tasks = []
    for job in sorted(jobs.keys() - _IGNORED_JOBS, key=lambda job: (job not in _LEADING_JOBS, job)):
        addresses = jobs[job] if isinstance(jobs[job], dict) else dict(enumerate(jobs[job]))
        is_numbered = all(_TASK_INDEX.fullmatch(str(index)) for index in addresses)
        if not _JOB_NAME.fullmatch(job) or not is_numbered:
            raise InputError(
                f"the job {job!r} in the cluster {source} needs a plain name and numbered tasks. "
                f"{_EXAMPLE}"
            )
        tasks += [Task(job, int(index), addresses[index]) for index in sorted(addresses, key=int)]
    return tasks


def _is_address(address: object) -> bool:
    parsed = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    return parsed is not None and 0 < int(parsed["port"]) < 1 << 16


def _own_task(entry: object, tasks: list[Task]) -> Task | None:
    """The task that the "task" entry of a TF_CONFIG names."""
    if not isinstance(entry, dict):
        return None
    job = entry.get("type")
    index = str(entry.get("index", 0))
    return next((task for task in tasks if task.job == job and str(task.index) == index), None)


def worker_of(device: int, devices: int, workers: int) -> int:
    """The worker that holds a device of the mesh. Each gets a run of neighbouring devices."""
    return device * workers // devices


def bypass_proxies(tasks: Sequence[Task]) -> None:
    """Exempt the workers from `http_proxy`. gRPC would call the proxy, and wait there for ever."""
    exempt = os.environ.get(_NO_GRPC_PROXY, os.environ.get("no_proxy", "")).split(",")
    exempt += [task.host for task in tasks]
    os.environ[_NO_GRPC_PROXY] = ",".join(dict.fromkeys(host for host in exempt if host))


class LocalWorker:
    """A `dtx worker` that this process starts."""

    def __init__(self, command: list[str], environment: dict[str, str], log: Path) -> None:
        self._command = command
        self._environment = environment
        self.log = log  # its standard error
        self.start()

    def start(self) -> None:
        with self.log.open("wb") as stderr:
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                env=self._environment,
                # Ctrl-C must reach only this process, which may have calls to finish.
                start_new_session=True,
            )

    def stop(self) -> None:
        with self.process:
            self.process.kill()


class Cluster:
    """A client's view of running workers."""

    def __init__(
        self, tasks: Sequence[Task], timeout: float, processes: Sequence[LocalWorker] = ()
    ) -> None:
        self.tasks = tasks
        self.processes = dict(zip(tasks, processes, strict=False))
        # The worker that sessions connect to, and that keeps their whole graph. The first is the
        # fastest, since it splits the inputs and joins the outputs.
        self.master = tasks[0]
        self.restarts = 0  # of local workers
        self._timeout = timeout
        self._has_answered: set[Task] = set()

    @property
    def target(self) -> str:
        return f"grpc://{self.master.address}"

    @property
    def process_ids(self) -> list[int]:
        """Those of the workers that this process has started."""
        return [worker.process.pid for worker in self.processes.values()]

    def restart_exited(self) -> None:
        """Start those of this process's workers again that have ended."""
        for task, worker in self.processes.items():
            if worker.process.poll() is not None:
                worker.stop()
                worker.start()
                self.restarts += 1
                self._has_answered.discard(task)

    def check(self) -> None:
        """Raise WorkerLost with the worker's name, if one has died or is silent for the timeout.

        TensorFlow's own timeout would also end a step that is merely long, and does not say which
        worker is at fault.
        """
        for task in self.tasks:
            self._wait_for_answer(task)
            self._has_answered.add(task)

    def _wait_for_answer(self, task: Task) -> None:
        deadline = time.monotonic() + self._timeout
        was_running = task in self._has_answered
        # Many workers that import TensorFlow on few cores may take any time to start.
        is_starting_here = task in self.processes and not was_running
        while True:
            error = _ping(task, max(deadline - time.monotonic(), _RETRY_SECONDS))
            if error is None:
                return
            self._raise_if_exited(task)
            if was_running and isinstance(error, ConnectionRefusedError):
                raise WorkerLost(f"{task} has stopped. Start it again with dtx worker.")
            if time.monotonic() >= deadline and not is_starting_here:
                if was_running:
                    state = "is frozen or cut off"
                else:
                    state = "has not started, or cannot be reached"
                raise WorkerLost(
                    f"{task} {state}: no answer in {self._timeout:g} s. "
                    "Set that time with --timeout."
                )
            time.sleep(_RETRY_SECONDS)

    def _raise_if_exited(self, task: Task) -> None:
        """Report the exit of a local worker, with the last line of its log."""
        if task not in self.processes:
            return
        worker = self.processes[task]
        try:
            status = worker.process.wait(_RETRY_SECONDS)
        except subprocess.TimeoutExpired:
            return
        how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        was_killed = status == -signal.SIGKILL  # from outside, so its log has no cause
        lines = [] if was_killed else worker.log.read_text(errors="replace").strip().splitlines()
        error = WorkerExited(f"{task} {how}: {lines[-1]}" if lines else f"{task} {how}")
        error.was_killed = was_killed
        raise error


def _ping(task: Task, timeout: float) -> OSError | None:
    """Return None if a gRPC server answers, or else the error.

    A connection alone proves nothing, since the kernel accepts one even for a frozen process.
    """
    try:
        with socket.create_connection((task.host, task.port), timeout) as connection:
            connection.sendall(_HTTP2_GREETING)
            return None if connection.recv(1) else ConnectionResetError()
    except OSError as error:
        return error


@dataclass(frozen=True)
class Workers:
    """The user's choice of where a model runs. By default it runs in this process."""

    workers: int | None = None  # start this many local workers
    cluster: str | Path | None = None  # use the running workers of this cluster spec
    trust_network: bool = False
    timeout: float = defaults.WORKER_TIMEOUT_SECONDS

    @property
    def is_in_process(self) -> bool:
        return self.workers is None and self.cluster is None

    def check(self, devices: int | None = None) -> None:
        """Raise InputError if the choice is faulty, or does not suit a mesh of `devices`."""
        if self.workers is not None and self.cluster is not None:
            raise InputError(
                "give --workers to start local workers, or --cluster for running ones, but not both"
            )
        if self.workers is not None and devices and not 1 <= self.workers <= devices:
            raise InputError(
                f"--workers must be from 1 to {devices}, the number of devices in the mesh"
            )
        if not self.is_in_process:
            require_trust(self.trust_network)
        self.listed_tasks  # noqa: B018  This refuses a bad file.

    @functools.cached_property
    def listed_tasks(self) -> list[Task]:
        """Those of `cluster`. It is read only once, since it may be a pipe."""
        return [] if self.cluster is None else read_cluster(self.cluster)[0]

    @property
    def flags(self) -> list[str]:
        """The command-line words that make the same choice."""
        if self.is_in_process:
            return []
        where = ["--workers", self.workers] if self.workers else ["--cluster", self.cluster]
        return [*map(str, where), "--trust-network"]

    @contextlib.contextmanager
    def connect(
        self, devices: int, allows_tf32: bool = True, progress: Progress = SILENT
    ) -> Iterator[Cluster | None]:
        """Like `started`, but wait until all workers answer."""
        with self.started(devices, allows_tf32) as cluster:
            if cluster:
                progress.start("Waiting for the workers")
                cluster.check()
            yield cluster

    @contextlib.contextmanager
    def started(self, devices: int, allows_tf32: bool = True) -> Iterator[Cluster | None]:
        """Yield the cluster, or None to run in this process.

        `allows_tf32` affects only new workers. Those that already run keep their own precision.
        """
        self.check(devices)
        if self.is_in_process:
            yield None
            return
        with contextlib.ExitStack() as stack:
            if self.workers:
                tasks = _tasks_on_free_ports(self.workers)
                devices_each = math.ceil(devices / self.workers)
                processes = _start_workers(tasks, devices_each, allows_tf32, stack)
            else:
                tasks = self.listed_tasks
                processes = []
            bypass_proxies(tasks)
            yield Cluster(tasks, self.timeout, processes)


IN_PROCESS = Workers()


def _tasks_on_free_ports(count: int) -> list[Task]:
    tasks = []
    with contextlib.ExitStack() as stack:  # All sockets stay open, so that their ports differ.
        for index in range(count):
            server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            _, port = server.getsockname()
            tasks.append(Task("worker", index, f"127.0.0.1:{port}"))
    return tasks


def _start_workers(
    tasks: list[Task], devices_each: int, allows_tf32: bool, stack: contextlib.ExitStack
) -> list[LocalWorker]:
    """Start `dtx worker` for each task. Closing `stack` kills the processes."""
    logs = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dtx-")))
    environment = dict(os.environ)
    # Otherwise the first worker takes all the memory of each GPU.
    environment.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    environment[TF_CONFIG] = json.dumps({"worker": [task.address for task in tasks]})
    workers = []
    for task in tasks:
        # A worker stops when its stdin closes, so even a kill of this process leaves none behind.
        command = [sys.executable, "-P", "-m", "dtx", "worker"]
        command += ["--trust-network", "--stop-with-stdin"]
        command += ["--task", str(task.index), "--devices", str(devices_each)]
        command += custom_ops.chosen().flags
        if not allows_tf32:
            command.append("--no-tf32")
        worker = LocalWorker(command, environment, logs / f"{task.index}.log")
        stack.callback(worker.stop)
        workers.append(worker)
    return workers
