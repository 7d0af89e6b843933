"""The command line: it parses options, calls the rest of dtx, and prints the results.

Its modules import the rest of dtx only inside a command, so that --help and shell completion are
instant.
"""

import gc
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from dtx.collector import rarely_collecting
from dtx.errors import DtxError, RunError
from dtx.text import printable

_INTERRUPTED = 128 + signal.SIGINT
_CLOSED_PIPE = 128 + signal.SIGPIPE
_STDOUT_DESCRIPTOR = 1


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run one command, by default the one in `sys.argv`, and exit with its status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    # --debug is accepted anywhere on the line, so it is taken out before Typer parses the rest.
    debug = "--debug" in words
    words = [word for word in words if word != "--debug"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not crash the command.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with rarely_collecting():
            status = _run(words, debug)
            if arguments is None:
                # The process is about to end, and need not scan its graphs for garbage first.
                gc.freeze()
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, and would report the closed pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT_DESCRIPTOR)
        status = _CLOSED_PIPE
    sys.exit(status)


def _run(words: list[str], debug: bool) -> int:
    """Run a command, print any error that it raises, and return the exit status."""
    from dtx.cli import completion, console
    from dtx.cli.app import app

    completion.drop_bash_equals_sign()
    try:
        return int(app(words, prog_name="dtx", standalone_mode=False) or 0)
    except SystemExit as stop:
        # Typer and rich exit with status 1 on a closed pipe, but for dtx 1 means a failed check.
        if isinstance(stop.__context__, BrokenPipeError):
            raise stop.__context__ from None
        return int(stop.code or 0)
    except BrokenPipeError:
        raise
    except Exception as error:
        # A usage error's class is Click's in some versions of Typer, and private in others.
        if hasattr(error, "format_message"):
            return _show_usage_error(error, words)
        traceback_lines = traceback.format_exc().splitlines() if debug else []
        resume_with = error.resume_with if isinstance(error, DtxError) else ()
        console.error(*_error_lines(error), command=resume_with)
        console.tell(*traceback_lines)
        return error.status if isinstance(error, DtxError) else RunError.status


def _show_usage_error(error: Any, words: list[str]) -> int:
    from dtx.cli import console

    # The message may quote the user's words. It is escaped only if they need it, because it may
    # also be the help text, whose line breaks must stay.
    if not "".join(words).isprintable():
        error.message = printable(error.message)
    shown = io.StringIO()
    error.show(shown)
    console.tell(*shown.getvalue().splitlines())
    return int(error.exit_code)


def _error_lines(error: Exception) -> list[str]:
    if isinstance(error, DtxError):
        return error.lines
    if isinstance(error, OSError):
        return [str(error)]
    if isinstance(error, MemoryError):
        return ["out of memory"]
    return [
        f"a bug in dtx: {type(error).__name__}: {error}",
        "Run again with --debug for the traceback.",
    ]
