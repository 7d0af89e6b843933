"""The calls that validation makes, and what the original answers to them."""

import contextlib
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace as struct_replace
from numpy.typing import NDArray

from dtx.errors import InputError
from dtx.output.folder import Folder, NamedSignature
from dtx.report.document import Typed, Variable
from dtx.runtime.arrays import Arrays
from dtx.runtime.session import Rejected, Session
from dtx.validation.comparison import Expectation, is_inexact, tolerance_for
from dtx.validation.inputs.making import Attempt, Calls, Maker
from dtx.validation.inputs.resizing import other_sizes
from dtx.validation.noise import jitter_inputs, jitter_weights
from dtx.validation.random_ops import Seeded

_FLAT = 1e-3  # outputs that move less than this with the inputs prove little
_WARMUPS = 2


class NoInputs(InputError):
    """The original rejects all that dtx makes up for a signature."""


@dataclass
class Trial:
    """Calls of one signature in order, starting from the checkpoint."""

    signature: NamedSignature
    tolerance: float
    variables: list[Variable]  # those that it updates
    inputs: list[Arrays] = field(default_factory=list)
    outputs: list[Arrays] = field(default_factory=list)
    before: Arrays = field(default_factory=dict)  # by source node
    after: Arrays = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    parts: Container[str] = ()  # the inputs that make up a sparse or ragged one
    is_resized: bool = False  # it tries other sizes than the inputs were made or given with
    has_own_draws: bool = False  # no random op was replaced

    def expect(
        self, tensor: Typed, value: NDArray[Any], before: NDArray[Any] | None = None
    ) -> Expectation:
        return Expectation(value, self.tolerance if is_inexact(tensor.dtype) else 0.0, before)

    def sizes(self) -> str:
        """Of its first call, as --shape writes them."""
        return " ".join(
            f"{key}={','.join(map(str, each.shape))}"
            for key, each in self.inputs[0].items()
            if each.ndim
        )

    def with_own_draws(self, seeded: Seeded) -> "Trial":
        """For a model that draws its own numbers. What depends on unseeded ones is compared only between replicas."""
        name = self.signature.name
        outputs = {
            key: struct_replace(each, repeatable=(name, key) in seeded.outputs)
            for key, each in self.signature.outputs.items()
        }
        variables = [
            struct_replace(each, repeatable=each.source_node in seeded.variables)
            for each in self.variables
        ]
        signature = struct_replace(self.signature, outputs=outputs)
        return replace(self, signature=signature, variables=variables, has_own_draws=True)

    @property
    def compares_draws(self) -> bool:
        return any(
            each.random and each.is_comparable
            for each in (*self.signature.outputs.values(), *self.variables)
        )

    @property
    def certain_calls(self) -> int:
        """How many calls can be compared. Once numbers of its own are in a model's state, the two part ways."""
        return len(self.inputs) if all(variable.is_comparable for variable in self.variables) else 1


class Recorder:
    """Chooses inputs that the original accepts, and records its answers."""

    def __init__(
        self, original: Session, folder: Folder, steps: int, tolerance: float | None
    ) -> None:
        self._original, self._folder, self._steps, self._tolerance = (
            original,
            folder,
            steps,
            tolerance,
        )

    def record(
        self, signature: NamedSignature, given: tuple[Arrays, Path] | None, maker: Maker
    ) -> Trial:
        variables = [self._folder.variables[name] for name in signature.updates]
        tensors = [*signature.tensors.values(), *signature.outputs.values(), *variables]
        tolerance = (
            tolerance_for(tensor.dtype for tensor in tensors)
            if self._tolerance is None
            else self._tolerance
        )
        trial = Trial(signature, tolerance, variables)
        if given:
            try:
                calls = [(given[0], self._probe(signature, given[0]))]
            except Rejected as error:
                raise InputError(
                    f"the original model rejects the inputs in {given[1]}: {error}"
                ) from error
            shapes = {key: array.shape for key, array in given[0].items()}
            contrast = next(
                (call for _, call in self._accepted(signature, maker.in_shapes(shapes), [])), None
            )
        else:
            calls = self._make_up(signature, maker)
            contrast = calls[1] if len(calls) > 1 else None
        trial.parts = maker.parts
        trial.warnings = list(_weaknesses(trial, calls[0][1], contrast[1] if contrast else None))
        trial.inputs, trial.outputs = (
            [inputs for inputs, _ in calls],
            [outputs for _, outputs in calls],
        )
        if variables:
            trial.inputs = [trial.inputs[step % len(calls)] for step in range(self._steps)]
            trial.before = self._state(trial)
            trial = self._replay(trial, trial.inputs)
        return trial

    def resized(self, trial: Trial) -> list[Trial]:
        """A trial of one call for each other size that the original accepts."""
        trials = []
        for inputs in other_sizes(
            trial.signature, trial.inputs[0], self._folder.mesh.devices, trial.parts
        ):
            with contextlib.suppress(InputError):
                trials.append(
                    self._replay(
                        replace(trial, inputs=[inputs], warnings=[], is_resized=True), [inputs]
                    )
                )
        return trials

    def again(self, trial: Trial) -> Trial:
        """The trial with what this session answers to its calls."""
        return self._replay(trial, trial.inputs)

    def jittered(self, trial: Trial) -> Trial:
        """The trial again, with inputs and weights moved by one rounding step: the original's own noise."""
        jitter_weights(
            self._original, {each.source_node: each for each in self._folder.variables.values()}
        )
        jittered = self._replay(trial, jitter_inputs(trial.signature, trial.inputs))
        self._original.restore()
        return jittered

    def _replay(self, trial: Trial, calls: list[Arrays]) -> Trial:
        try:
            outputs = [self._original.call([trial.signature.name], inputs)[0] for inputs in calls]
            return replace(trial, outputs=outputs, after=self._state(trial))
        except Rejected as error:
            raise InputError(
                f"the original model fails when {trial.signature.name} is called again: {error}"
            ) from error
        finally:
            if trial.variables:
                self._original.restore()

    def _state(self, trial: Trial) -> Arrays:
        return self._original.read(
            filter(self._original.has_variable, (v.source_node for v in trial.variables))
        )

    def _probe(self, signature: NamedSignature, inputs: Arrays) -> Arrays:
        try:
            return self._original.call([signature.name], inputs)[0]
        finally:
            if signature.updates:
                self._original.restore()

    def _accepted(
        self, signature: NamedSignature, attempt: Attempt, rejections: list[Rejected]
    ) -> Iterator[tuple[Calls, tuple[Arrays, Arrays]]]:
        """The next call of each kind, with the original's answer."""
        for calls in attempt:
            try:
                if (inputs := next(calls, None)) is not None:
                    yield calls, (inputs, self._probe(signature, inputs))
            except Rejected as error:
                rejections.append(error)

    def _make_up(self, signature: NamedSignature, maker: Maker) -> list[tuple[Arrays, Arrays]]:
        """Two calls of the first kind that is accepted, and if possible answered with something other than NaN.

        Warm-up requests follow them. Alone they prove little: many are one row of zeros.
        """
        rejections: list[Rejected] = []
        accepted = []
        warmups = [
            call for _, call in self._accepted(signature, [maker.warmups()] * _WARMUPS, rejections)
        ]
        for attempt in maker.attempts_like(warmups[0][0]) if warmups else maker.attempts():
            for calls, call in self._accepted(signature, attempt, rejections):
                is_empty = bool(call[1]) and not any(each.size for each in call[1].values())
                accepted.append(
                    ((is_empty, has_nans := any(map(_has_nans, call[1].values()))), calls, call)
                )
                if not has_nans:  # Other values may mend NaN, and other sizes an empty answer.
                    break
            if any(not is_empty for (is_empty, _), _, _ in accepted):
                break
        if accepted:
            flaws, calls, call = min(accepted, key=lambda each: each[0])
            if not (warmups and any(flaws)):
                return [
                    call,
                    *(second for _, second in self._accepted(signature, [calls], rejections)),
                    *warmups,
                ]
        if warmups:
            return warmups
        cause = rejections[0] if rejections else "no rank of its inputs suits its ops"
        raise NoInputs(
            f"the original model rejects the inputs that dtx made up for {signature.name}: {cause}",
            "Give real ones with --inputs FILE.npz, or serialized records with --inputs FILE.tfrecord.",
        )


def _has_nans(array: NDArray[Any]) -> bool:
    return bool(np.any(array != array))


def _weaknesses(trial: Trial, outputs: Arrays, contrast: Arrays | None) -> Iterator[str]:
    """Why agreement on these outputs would prove little."""
    signature = trial.signature
    certain = {key: tensor for key, tensor in signature.outputs.items() if tensor.is_comparable}
    for key in certain:
        if _has_nans(outputs[key]):
            yield f"the original gives NaN in {key} of {signature.name}. Try other inputs with --inputs."
    if contrast is None or not certain or not signature.inputs or signature.updates:
        return
    moves = (
        trial.expect(tensor, outputs[key]).whole(contrast[key]) for key, tensor in certain.items()
    )
    if all(move.error <= (move.tolerance and max(move.tolerance, _FLAT)) for move in moves):
        yield (
            f"the outputs of {signature.name} hardly depend on its inputs, so their agreement proves little. "
            "Use trained weights, or real inputs with --inputs."
        )
