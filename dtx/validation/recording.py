"""Finds inputs that the original model accepts, and records its results as trials."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtx.errors import InputError
from dtx.output.folder import NamedSignature, OutputFolder
from dtx.runtime.arrays import Arrays
from dtx.runtime.session import Session
from dtx.runtime.tf_errors import Rejected
from dtx.validation.comparison import Difference, tolerance_for
from dtx.validation.inputs.generator import Attempt, InputGenerator, InputStream
from dtx.validation.inputs.resizing import other_sizes
from dtx.validation.noise import jitter_inputs, jitter_weights
from dtx.validation.trials import Trial

_MIN_SENSITIVITY = 1e-3  # outputs that move less than this with the inputs prove little
_MAX_WARMUPS = 2


class NoAcceptedInputs(InputError):
    """The original rejects all the inputs that dtx makes up for a signature."""


class GivenInputs(NamedTuple):
    """The user's inputs for one signature, and the file that they come from."""

    arrays: Arrays
    path: Path


class _Call(NamedTuple):
    """A call that the original has accepted."""

    inputs: Arrays
    outputs: Arrays

    @property
    def is_empty(self) -> bool:
        """Whether it has outputs, and none of them has any elements."""
        return bool(self.outputs) and not any(array.size for array in self.outputs.values())

    @property
    def has_nans(self) -> bool:
        return any(map(_has_nans, self.outputs.values()))


class _Candidate(NamedTuple):
    """An accepted call, and the stream that can give more inputs like its own."""

    call: _Call
    stream: InputStream


class Recorder:
    """Records trials in one session of the original. Each leaves its variables as it found them."""

    def __init__(
        self, original: Session, folder: OutputFolder, steps: int, tolerance: float | None
    ) -> None:
        self._original = original
        self._folder = folder
        self._steps = steps
        self._tolerance = tolerance

    def record(
        self, signature: NamedSignature, generator: InputGenerator, given: GivenInputs | None = None
    ) -> Trial:
        """Record a signature's main trial, on the given inputs or else on made-up ones."""
        variables = [self._folder.variables[name] for name in signature.updates]
        tolerance = self._tolerance
        if tolerance is None:
            tensors = [*signature.tensors.values(), *signature.outputs.values(), *variables]
            tolerance = tolerance_for(tensor.dtype for tensor in tensors)

        # A second call, on other inputs, shows whether the outputs depend on the inputs at all.
        prober = _Prober(self._original, signature)
        if given:
            calls = [prober.call_with_given(given)]
            shapes = {key: array.shape for key, array in given.arrays.items()}
            accepted = next(prober.accepted(generator.with_shapes(shapes)), None)
            second_call = accepted.call if accepted else None
        else:
            calls = prober.make_up_calls(generator)
            second_call = calls[1] if len(calls) > 1 else None

        trial = Trial(
            signature,
            tolerance,
            variables,
            inputs=[call.inputs for call in calls],
            outputs=[call.outputs for call in calls],
            component_keys=generator.component_keys,
        )
        trial.warnings = list(_weaknesses(trial, calls[0], second_call))
        if not variables:
            return trial
        # The calls so far each started from the checkpoint. Now let the updates accumulate.
        trial.inputs = [calls[step % len(calls)].inputs for step in range(self._steps)]
        trial.state_before = self._read_state(trial)
        return self.replay(trial)

    def resized(self, trial: Trial) -> list[Trial]:
        """A trial of one call for each other size that the original accepts."""
        devices = self._folder.mesh.devices
        trials = []
        for inputs in other_sizes(trial.signature, trial.inputs[0], devices, trial.component_keys):
            resized = replace(trial, inputs=[inputs], warnings=[], is_resized=True)
            with contextlib.suppress(InputError):
                trials.append(self.replay(resized))
        return trials

    def replay(self, trial: Trial) -> Trial:
        """The trial with the results that this session gives for its calls."""
        name = trial.signature.name
        try:
            outputs = [self._original.call([name], inputs)[0] for inputs in trial.inputs]
            return replace(trial, outputs=outputs, state_after=self._read_state(trial))
        except Rejected as error:
            raise InputError(
                f"the original model fails when {name} is called again: {error}"
            ) from error
        finally:
            if trial.variables:
                self._original.restore()

    def jittered(self, trial: Trial) -> Trial:
        """The trial with inputs and weights moved by one rounding step.

        How far its results move is a measure of the original's own rounding noise.
        """
        variables = {variable.source_node: variable for variable in self._folder.variables.values()}
        jitter_weights(self._original, variables)
        jittered = self.replay(replace(trial, inputs=jitter_inputs(trial.signature, trial.inputs)))
        self._original.restore()
        return jittered

    def _read_state(self, trial: Trial) -> Arrays:
        nodes = (variable.source_node for variable in trial.variables)
        return self._original.read(filter(self._original.has_variable, nodes))


class _Prober:
    """Tries inputs on one signature of the original. Every call starts from the checkpoint."""

    def __init__(self, original: Session, signature: NamedSignature) -> None:
        self._original = original
        self._signature = signature
        self._rejections: list[Rejected] = []

    def call_with_given(self, given: GivenInputs) -> _Call:
        try:
            return self._call(given.arrays)
        except Rejected as error:
            raise InputError(
                f"the original model rejects the inputs in {given.path}: {error}"
            ) from error

    def accepted(self, streams: Iterable[InputStream]) -> Iterator[_Candidate]:
        """Try the next inputs of each stream, one at a time, and yield the accepted calls."""
        for stream in streams:
            inputs = next(stream, None)
            if inputs is None:
                continue
            try:
                call = self._call(inputs)
            except Rejected as error:
                self._rejections.append(error)
            else:
                yield _Candidate(call, stream)

    def make_up_calls(self, generator: InputGenerator) -> list[_Call]:
        """Up to two calls on random inputs of one kind, followed by the warm-up requests.

        Warm-up requests alone prove little, since many are one row of zeros. They are still better
        than random inputs whose outputs are empty or NaN.
        """
        warmup_stream = generator.warmups()
        warmups = [call for call, _ in self.accepted([warmup_stream] * _MAX_WARMUPS)]
        attempts = generator.attempts_like(warmups[0].inputs) if warmups else generator.attempts()
        best = self._best_candidate(attempts)
        if warmups and (best is None or best.call.is_empty or best.call.has_nans):
            return warmups
        if best is None:
            cause = (
                self._rejections[0] if self._rejections else "no rank of its inputs suits its ops"
            )
            raise NoAcceptedInputs(
                "the original model rejects the inputs that dtx made up "
                f"for {self._signature.name}: {cause}",
                "Give real ones with --inputs FILE.npz, "
                "or serialized records with --inputs FILE.tfrecord.",
            )
        second = [call for call, _ in self.accepted([best.stream])]
        return [best.call, *second, *warmups]

    def _best_candidate(self, attempts: Iterable[Attempt]) -> _Candidate | None:
        """The first accepted call, preferring outputs that are not empty, and then not NaN."""
        candidates = []
        for attempt in attempts:
            # Another style of values may avoid NaNs, but only other sizes avoid empty outputs.
            for candidate in self.accepted(attempt):
                candidates.append(candidate)
                if not candidate.call.has_nans:
                    break
            if any(not candidate.call.is_empty for candidate in candidates):
                break

        def flaws(candidate: _Candidate) -> tuple[bool, bool]:
            return candidate.call.is_empty, candidate.call.has_nans

        return min(candidates, key=flaws, default=None)

    def _call(self, inputs: Arrays) -> _Call:
        try:
            (outputs,) = self._original.call([self._signature.name], inputs)
        finally:
            if self._signature.updates:
                self._original.restore()
        return _Call(inputs, outputs)


def _has_nans(array: NDArray[Any]) -> bool:
    return bool(np.any(array != array))  # Unlike np.isnan, this takes any dtype.


def _weaknesses(trial: Trial, first: _Call, second: _Call | None) -> Iterator[str]:
    """Warnings about why agreement on these outputs would prove little."""
    signature = trial.signature
    comparable = {key: tensor for key, tensor in signature.outputs.items() if tensor.is_comparable}
    for key in comparable:
        if _has_nans(first.outputs[key]):
            yield (
                f"the original gives NaN in {key} of {signature.name}. "
                "Try other inputs with --inputs."
            )
    if second is None or not comparable or not signature.inputs or signature.updates:
        return
    changes = (
        trial.expect(tensor, first.outputs[key]).compare(second.outputs[key])
        for key, tensor in comparable.items()
    )
    if all(map(_is_negligible, changes)):
        yield (
            f"the outputs of {signature.name} hardly depend on its inputs, "
            "so their agreement proves little. Use trained weights, or real inputs with --inputs."
        )


def _is_negligible(change: Difference) -> bool:
    if not change.tolerance:
        return change.passed
    return change.error <= max(change.tolerance, _MIN_SENSITIVITY)
