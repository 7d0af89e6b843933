"""The command line. Its modules import the rest of dtx only inside a command, so that --help is instant."""

import gc
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn, cast

from dtx.collector import rarely_collecting
from dtx.errors import DtxError, RunError
from dtx.text import printable

_INTERRUPTED = 128 + signal.SIGINT
_CLOSED_PIPE = 128 + signal.SIGPIPE


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run one command and exit with its status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(
        sys.stdout, io.TextIOWrapper
    ):  # A name must not crash a terminal that cannot show it.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with rarely_collecting():
            status = _run([word for word in words if word != "--debug"], debug="--debug" in words)
            if arguments is None:
                gc.freeze()  # The process ends here, and need not search its graphs for garbage first.
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = _CLOSED_PIPE
    sys.exit(status)


def _run(words: list[str], debug: bool) -> int:
    from dtx.cli import console
    from dtx.cli.app import app

    try:
        return int(app(words, prog_name="dtx", standalone_mode=False) or 0)
    except SystemExit as stop:
        # Typer and rich answer a closed pipe with status 1, which here means a failed check.
        if isinstance(stop.__context__, BrokenPipeError):
            raise stop.__context__ from None
        return int(stop.code or 0)
    except BrokenPipeError:
        raise
    except Exception as error:
        if hasattr(
            usage := cast(Any, error), "format_message"
        ):  # Typer's own, which may quote the words.
            usage.message = (
                usage.message if "".join(words).isprintable() else printable(usage.message)
            )
            usage.show()
            return int(usage.exit_code)
        console.error(*_describe(error), *(traceback.format_exc().splitlines() if debug else ()))
        return error.status if isinstance(error, DtxError) else RunError.status


def _describe(error: Exception) -> list[str]:
    if isinstance(error, DtxError):
        return error.lines
    if isinstance(error, (OSError, MemoryError)):
        return [str(error) if isinstance(error, OSError) else "out of memory"]
    return [
        f"a bug in dtx: {type(error).__name__}: {error}",
        "Run again with --debug for the traceback.",
    ]
