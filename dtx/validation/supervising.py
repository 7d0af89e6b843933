"""Runs a validation in a child process, so that dtx outlives TensorFlow and can say how it died."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable

from dtx import memory
from dtx.collector import rarely_collecting
from dtx.errors import DtxError, OutOfMemory, OutOfTime, RunError, WorkerExited
from dtx.files import clear_leftovers, real_path
from dtx.output.folder import write_report
from dtx.progress import Progress, Status
from dtx.report.document import Validation
from dtx.runtime import quiet
from dtx.subprocesses import ChildCrashed, ChildProcess
from dtx.tf.ops import custom_ops
from dtx.validation.fit import require_fit, ways_out
from dtx.validation.job import Job
from dtx.validation.optional_calls import RAN_OUT_OF_MEMORY, Attempt, OptionalCalls

# How C++, glibc and Python say that an allocation has failed.
_ALLOCATION_FAILURES = ("bad_alloc", "cannot allocate memory", "out of memory", "memoryerror")

# What a validation tells its supervisor as it goes.
Event = Status | Attempt | None


class Supervisor:
    """Sees one job through, and records the result in its folder's report."""

    def __init__(self, job: Job, progress: Progress) -> None:
        self._job = job
        self._progress = progress
        self._skipped: dict[str, str] = {}
        self._phase = ""
        self._attempt: Attempt | None = None

    def run(self) -> Validation:
        require_fit(self._job)
        result = None
        while result is None:
            result = self._run_or_skip_attempt()
        folder = self._job.folder
        folder.report.validation = result
        try:
            write_report(folder.path, folder.report)
        except RunError as error:
            result.warnings.append(f"the result is not recorded: {error}")
        return result

    def _run_or_skip_attempt(self) -> Validation | None:
        """Validate from the start. Returns None if optional work ended that, and is now skipped."""
        self._phase, self._attempt = "Starting", None
        try:
            return self._run_once()
        except (ChildCrashed, MemoryError, OutOfMemory, OutOfTime, WorkerExited) as failure:
            if self._attempt is None or not _may_skip(self._attempt, failure):
                raise self._explain(failure) from failure
            self._skipped[self._attempt.name] = _reason_to_skip(failure)
            return None

    def _run_once(self) -> Validation:
        job = self._job
        # A program that has imported TensorFlow may have registered ops and Python functions
        # with it, or divided its GPUs. A child would have none of that.
        if "tensorflow" in sys.modules:
            return _validate(job, self._skipped, self._on_event)
        # The parent owns the temporary files, since the child may be killed.
        with tempfile.TemporaryDirectory(prefix="dtx-") as scratch:
            shows_log = os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0"
            child = ChildProcess({"TMPDIR": scratch, **memory.few_arenas()}, shows_log)
            arguments = (job, custom_ops.chosen(), self._skipped)
            try:
                result: Validation = child.call(
                    f"{__name__}:validate_in_child", *arguments, on_event=self._on_event
                )
            finally:
                child.stop()
                if job.options.workers.cluster:  # The search has a folder beside OUT.
                    clear_leftovers(real_path(job.folder.path))
        return result

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Status):
            self._phase = event.phase
            self._progress.show(event)
        else:
            self._attempt = event

    def _explain(self, failure: Exception) -> DtxError:
        when = f"while {self._phase[0].lower()}{self._phase[1:]}"
        if isinstance(failure, ChildCrashed):
            cause = _describe_crash(failure)
        else:
            cause = str(failure) or "Python ran out of memory"
        message = f"validation stopped {when}: {cause.removesuffix('.')}."
        if _is_of_memory(failure):
            return OutOfMemory(message, *ways_out(self._job))
        if not isinstance(failure, ChildCrashed):
            return RunError(message)
        details = ["Run again with --debug for its last messages."]
        # Under a limit on memory, a library or a thread can fail in any words.
        if not _is_python_error(failure) or memory.process_limit() is not None:
            details += ["If memory was short:", *ways_out(self._job)]
        return RunError(message, *details)


def validate_in_child(
    job: Job,
    custom: custom_ops.CustomOps,
    skipped: dict[str, str],
    tell: Callable[[Event], None],
) -> Validation:
    """The child's entry point."""
    custom_ops.choose(custom.libraries, custom.modules)
    quiet.leave_out_optional_packages()
    with rarely_collecting():
        try:
            return _validate(job, skipped, tell)
        except OSError as error:
            raise RunError(error) from error


def _validate(job: Job, skipped: dict[str, str], tell: Callable[[Event], None]) -> Validation:
    from dtx.validation.validating import Validator  # A parent has no use for it.

    return Validator(job, Progress(tell), OptionalCalls(tell, dict(skipped))).run()


def _may_skip(attempt: Attempt, failure: Exception) -> bool:
    if _is_of_memory(failure):
        return True
    return not attempt.in_expanded_model and not _is_python_error(failure)


def _is_python_error(failure: Exception) -> bool:
    return isinstance(failure, ChildCrashed) and failure.returncode > 0


def _is_of_memory(failure: Exception) -> bool:
    if isinstance(failure, ChildCrashed | WorkerExited):
        last_words = str(failure).lower()
        return failure.was_killed or any(words in last_words for words in _ALLOCATION_FAILURES)
    return isinstance(failure, MemoryError | OutOfMemory)


def _reason_to_skip(failure: Exception) -> str:
    if _is_of_memory(failure):
        return RAN_OUT_OF_MEMORY
    if isinstance(failure, OutOfTime):
        return str(failure)
    return "TensorFlow crashed on it"


def _describe_crash(crash: ChildCrashed) -> str:
    if crash.was_killed:
        return "the system killed its process, most likely for lack of memory"
    if _is_of_memory(crash):
        return "its process ran out of memory"
    if _is_python_error(crash):
        how = "a bug in dtx"
    else:
        how = f"its process crashed ({signal.strsignal(-crash.returncode)})"
    last_lines = str(crash).splitlines()[-1:]
    return ": ".join([how, *last_lines])
