"""Errors as a client gets them: a status code, and a cause that reveals no path of the server's."""

import re
from pathlib import Path

from grpc import StatusCode

from dtx.errors import DtxError, InputError, OutOfMemory, WorkerLost
from dtx.runtime.tf_errors import Rejected
from dtx.text import printable, size_text

WORKER_IS_DOWN = "a worker is down. The model is served again once it is back"

_MAX_CHARACTERS = 1000  # A message may quote a request, and gRPC limits its length.
# The folders of an absolute path. A device's name, such as /job:worker/task:0, is none.
_FOLDERS = re.compile(r"""(?<![^\s"'(\[=])(/[^/\s"':]+)+/""")
_CODES_BY_NUMBER = {code.value[0]: code for code in StatusCode}


class Refusal(Exception):
    """A request or a version has failed."""

    def __init__(self, code: StatusCode, message: str) -> None:
        self.code = code
        self.message = printable(message[:_MAX_CHARACTERS])
        super().__init__(self.message)


class BadRequest(Refusal):
    def __init__(self, message: str) -> None:
        super().__init__(StatusCode.INVALID_ARGUMENT, message)


class TooLarge(Refusal):
    def __init__(self, what: str, max_bytes: int) -> None:
        cause = f"{what} would exceed the server's --max-request-size of {size_text(max_bytes)}"
        super().__init__(StatusCode.RESOURCE_EXHAUSTED, cause)


def refusal_for(error: BaseException, base: Path) -> Refusal | None:
    """What a client is told of an error in a model below `base`. None for a fault of dtx's own."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, WorkerLost):  # Its message has the worker's address.
        return Refusal(StatusCode.UNAVAILABLE, WORKER_IS_DOWN)
    if isinstance(error, MemoryError):
        return Refusal(StatusCode.RESOURCE_EXHAUSTED, "the server ran out of memory")
    if isinstance(error, Rejected):
        code, message = _CODES_BY_NUMBER[error.code], str(error)
    elif isinstance(error, DtxError):
        code, message = _code_of(error), error.as_one_line()
    else:
        return None
    relative = message.replace(str(base.absolute()), base.absolute().name)
    return Refusal(code, _FOLDERS.sub("", relative))


def _code_of(error: DtxError) -> StatusCode:
    if isinstance(error, OutOfMemory):
        return StatusCode.RESOURCE_EXHAUSTED
    return StatusCode.INVALID_ARGUMENT if isinstance(error, InputError) else StatusCode.INTERNAL
