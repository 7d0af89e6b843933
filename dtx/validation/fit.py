"""Works out the least memory that a validation needs, to refuse at once one that cannot fit.

The figures are lower bounds, so that nothing is refused that might have run.
"""

from typing import NamedTuple

from dtx import memory
from dtx.errors import OutOfMemory
from dtx.output.folder import NamedSignature
from dtx.runtime.cluster import worker_of
from dtx.text import counted, size_text
from dtx.validation.inputs.warmup import WARMUP
from dtx.validation.job import Job

_TENSORFLOW_BYTES = 250 << 20  # what importing it allocates, beside the pages of its libraries
_SURE_SHARE = 0.4  # of the estimated activations, which err high


class Need(NamedTuple):
    """The bytes that some processes need at one time."""

    weights: int
    activations: int
    processes: int

    @property
    def total(self) -> int:
        return self.weights + self.activations + self.processes * _TENSORFLOW_BYTES

    def __str__(self) -> str:
        parts = [f"{size_text(self.weights)} of weights"]
        if self.activations:
            parts.append(f"{size_text(self.activations)} of activations")
        runtime = f"{size_text(self.processes * _TENSORFLOW_BYTES)} for TensorFlow"
        if self.processes > 1:
            runtime += f" in {counted(self.processes, 'process', 'processes')}"
        return f"at least {size_text(self.total)} ({', '.join([*parts, runtime])})"


def require_fit(job: Job) -> None:
    """Raise OutOfMemory if the validation cannot fit this machine. A cluster's are not known."""
    workers = job.options.workers
    if workers.cluster is not None:
        return
    by_process = _needs_by_process(job, workers.workers or 1)
    fullest = max(by_process, key=lambda need: need.total)
    together = Need(
        weights=sum(need.weights for need in by_process),
        activations=max(need.activations for need in by_process),
        processes=len(by_process) + bool(workers.workers),  # Workers have a client.
    )
    if together.total > (available := memory.available()):
        shortfall = f"it needs {together}, and {size_text(available)} are available"
    elif (limit := memory.process_limit()) is not None and fullest.total > limit:
        shortfall = f"one process needs {fullest}, and ulimit allows it {size_text(limit)}"
    else:
        return
    raise OutOfMemory(f"validation does not fit this machine: {shortfall}.", *ways_out(job))


def ways_out(job: Job) -> list[str]:
    """What to try when a validation runs out of memory."""
    workers = job.options.workers
    if workers.cluster is not None:
        lines = ["Add workers to the --cluster, or give them more memory."]
    else:
        lines = ["Run it on several machines: start dtx worker on each, and pass --cluster FILE."]
    if workers.cluster is None and memory.process_limit() is not None:
        lines.append("Or raise the limit with ulimit, or pass --workers N for more processes.")
    if not all(map(_has_fixed_sizes, job.folder.signatures.values())):
        lines.append("If the activations are too large, give smaller inputs with --inputs FILE.")
    if not job.expected:
        lines.append("If the original is too large, use its recorded outputs: --expected FILE.")
    return lines


def _needs_by_process(job: Job, processes: int) -> list[Need]:
    """For each process, the larger of its shares of the original and of the expanded model."""
    folder = job.folder
    # The original is always on CPUs, and is closed before the expanded model is loaded.
    original = 0 if job.expected else sum(each.bytes for each in folder.variables.values())
    weights = [0] * processes
    activations = [0] * processes
    if not folder.on_gpus:
        sampled = [each for each in folder.signatures.values() if _runs_as_costed(job, each)]
        for device, held in enumerate(folder.report.device_weight_bytes):
            process = worker_of(device, folder.mesh.devices, processes)
            weights[process] += held
            # Devices need not reach their peaks together.
            peaks = (int(_SURE_SHARE * each.device_activation_bytes[device]) for each in sampled)
            activations[process] = max([activations[process], *peaks])
    share = Need(original // processes, _untiled_activations(job), 1)
    expanded = [Need(*figures, 1) for figures in zip(weights, activations, strict=True)]
    if sum(need.total for need in expanded) < share.total * processes:
        return [share] * processes
    return expanded


def _untiled_activations(job: Job) -> int:
    """What the original needs for a signature with tiles, if its inputs cannot shrink."""
    peaks = (
        signature.tiling.untiled_activation_bytes
        for signature in job.folder.signatures.values()
        if signature.tiling and not job.expected and _runs_as_costed(job, signature)
    )
    return int(_SURE_SHARE * max(peaks, default=0))


def _runs_as_costed(job: Job, signature: NamedSignature) -> bool:
    """Whether validation must make the very call for which the report counts activations."""
    if signature.tiling and not job.expected and not _has_fixed_sizes(signature):
        return False  # Its inputs shrink, to suit the original.
    # Real values may give other sizes than a spec assumes, and XLA may need far less.
    if job.folder.source.has_assumptions is not False or signature.compiled:
        return False
    if any(guess.section != "samples" and "memory" in guess.affects for guess in signature.guesses):
        return False
    if job.expected and job.expected.signature.name != signature.name:
        return False
    if not job.options.inputs:  # Made-up calls take the lengths of warm-up requests.
        return not (job.folder.path / WARMUP).exists()
    given = job.given.get(signature.name)
    return given is not None and all(
        list(array.shape) == signature.inputs[key].sample_shape for key, array in given.items()
    )


def _has_fixed_sizes(signature: NamedSignature) -> bool:
    shapes = [described.shape for described in signature.inputs.values()]
    return all(shape is not None and None not in shape for shape in shapes)
