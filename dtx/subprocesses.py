"""Calls functions in a child process, to keep slow imports, log noise and crashes out of dtx's own.

A function is named as "package.module:function", so that the parent never imports its module.
Arguments and results are pickled. A `DtxError` that the function raises is raised in the parent.
Any other exception ends the child, as a crash does, and the parent gets `ChildCrashed`. Only its
text comes back, since unpickling an exception of TensorFlow's would import TensorFlow.

The process pools of the standard library do not serve here. They either fork, or start a child
that imports the user's main script again.
"""

import contextlib
import faulthandler
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from dtx.errors import DtxError

_KEPT_STDERR_LINES = 50
_PARENT_CHECK_SECONDS = 0.5
# The kinds of message that a child sends.
_RESULT, _ERROR, _EVENT = range(3)
_DTX_ROOT = Path(__file__).parent.parent


class ChildCrashed(Exception):
    """The child ended without an answer. The message is the end of its standard error."""

    def __init__(self, stderr: str, returncode: int) -> None:
        super().__init__(stderr)
        self.returncode = returncode

    @property
    def was_killed(self) -> bool:
        """Whether it got SIGKILL, as a process does when the system runs out of memory."""
        return self.returncode == -signal.SIGKILL


class ChildProcess:
    """A Python process that serves calls one at a time.

    It starts at the first call, and again at the first call after a crash. It ends with `stop`,
    when this object is collected, or when the parent exits.
    """

    def __init__(
        self, environment: Mapping[str, str] | None = None, shows_stderr: bool = False
    ) -> None:
        """`environment` holds variables to set in the child, on top of the parent's."""
        self._environment = environment or {}
        self._shows_stderr = shows_stderr
        self._running: _RunningChild | None = None

    def call(
        self, function: str, *args: object, on_event: Callable[[Any], None] | None = None
    ) -> Any:
        """Calls the function with this "package.module:function" name, and returns its result.

        With `on_event`, the function gets a last argument that passes a value on to that.
        """
        if self._running is None:
            self._running = _RunningChild(self._environment, self._shows_stderr)
        try:
            self._running.send((function, args, on_event is not None))
            while True:
                kind, value = self._running.receive()
                if kind != _EVENT or on_event is None:
                    break
                on_event(value)
        except BaseException:
            # The child has crashed, or after Ctrl-C would send this answer to the next call.
            self.stop()
            raise
        if kind == _ERROR:
            raise value
        return value

    def stop(self) -> None:
        if self._running is not None:
            self._running.end()
            self._running = None


def call_once(function: str, *args: object, environment: Mapping[str, str] | None = None) -> Any:
    """Calls a function in a child process that is started for this one call."""
    child = ChildProcess(environment)
    try:
        return child.call(function, *args)
    finally:
        child.stop()


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Ends the current process if the block takes longer. Its parent then gets `ChildCrashed`.

    A function that runs in a child puts this around the step that may hang, so that imports and
    other slow but sound work do not count. It also stops native code that holds the GIL.
    """
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


class _RunningChild:
    """One started process, and the connection to it."""

    def __init__(self, environment: Mapping[str, str], shows_stderr: bool) -> None:
        self._connection, child_end = Pipe()
        with child_end:
            # -P keeps the current directory off the child's module path.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=child_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env={**os.environ, **environment, "PYTHONPATH": _module_path()},
            )
        self.end = weakref.finalize(self, _end, self._process, self._connection)

        # The child would block on a full pipe, so a thread reads its standard error all along.
        self._stderr_tail = deque[bytes](maxlen=_KEPT_STDERR_LINES)
        self._stderr_reader = threading.Thread(
            target=_read_stderr, args=(self._process, self._stderr_tail, shows_stderr), daemon=True
        )
        self._stderr_reader.start()

    def send(self, request: object) -> None:
        with self._noticing_crash():
            self._connection.send(request)

    def receive(self) -> tuple[int, Any]:
        """Waits for the child's next message."""
        with self._noticing_crash():
            message: tuple[int, Any] = self._connection.recv()
        return message

    @contextlib.contextmanager
    def _noticing_crash(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError):
            returncode = self._process.wait()
            # A process that the child has started may keep the pipe open.
            self._stderr_reader.join(timeout=1)
            stderr = b"".join(self._stderr_tail).decode(errors="replace")
            raise ChildCrashed(stderr.strip(), returncode) from None


def _read_stderr(process: subprocess.Popen[bytes], lines: deque[bytes], shows: bool) -> None:
    assert process.stderr is not None
    with process.stderr:
        for line in process.stderr:
            lines.append(line)
            if shows:
                sys.stderr.write(line.decode(errors="replace"))


def _end(process: subprocess.Popen[bytes], connection: Connection) -> None:
    """A child holds nothing that needs saving, and TensorFlow is slow to exit, so it is killed."""
    process.kill()
    process.wait()
    connection.close()


def _module_path() -> str:
    """The child's PYTHONPATH, on which it finds the same modules as the parent.

    The current directory is left out, since it may hold files that came with a model. It stays if
    dtx itself is imported from there, or if the user has put it on PYTHONPATH.
    """
    folders = [entry or os.curdir for entry in sys.path if isinstance(entry, str)]
    if not _is_current_directory(_DTX_ROOT):
        folders = [folder for folder in folders if not _is_current_directory(folder)]
    if from_user := os.environ.get("PYTHONPATH"):
        folders.append(from_user)
    return os.pathsep.join(folders)


def _is_current_directory(folder: str | Path) -> bool:
    try:
        return os.path.samefile(folder, os.curdir)
    except OSError:
        return False


def _exit_with_parent(parent_id: int) -> None:
    """A parent that is killed cannot stop its child, and a long call would not notice."""
    while os.getppid() == parent_id:
        time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(1)


def _serve() -> None:
    """The child's main loop, which answers calls until the parent closes the connection."""
    # Ctrl-C reaches both processes. The parent decides whether the child is to end.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The connection comes as standard input. It is moved, so that no called function reads it.
    connection = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    while True:
        function, args, sends_events = connection.recv()
        if sends_events:
            args = (*args, lambda event: connection.send((_EVENT, event)))
        try:
            result = pkgutil.resolve_name(function)(*args)
        except DtxError as error:
            connection.send((_ERROR, error))
        else:
            connection.send((_RESULT, result))


if __name__ == "__main__":
    try:
        _serve()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # An ordinary exit would wait for any thread that a library has started.
