"""Run an expanded model's files against the original, and record the result in its report."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dtx.errors import InputError, RunError, ValidationError
from dtx.output import weights
from dtx.output.folder import Folder, Variable
from dtx.runtime.arrays import Arrays, as_inputs, read_arrays, refuse_unknown_keys
from dtx.runtime.cluster import DEFAULT_TIMEOUT, Cluster, connect
from dtx.runtime.expanded import device_files_recipe, linked_recipe, open_expanded
from dtx.validation.divergence import Expand, first_divergence
from dtx.validation.original import open_original
from dtx.validation.samples import vocabulary
from dtx.validation.scoring import Score, score
from dtx.validation.trials import Recorder, Trial

DEFAULT_STEPS = 3
_MEANINGLESS_TOLERANCE = 0.1


def validate(
    out: str | Path,
    model: str | Path | None = None,
    inputs: str | Path | None = None,
    *,
    expand: Expand | None = None,
    steps: int = DEFAULT_STEPS,
    tolerance: float | None = None,
    allow_unsafe_ops: bool = False,
    workers: int | None = None,
    cluster: str | Path | None = None,
    trust_network: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Callable[[str], None] = lambda _: None,
    on_result: Callable[[dict[str, Any]], None] = lambda _: None,
) -> dict[str, Any]:
    """Validate `out`, and return what is written under "validation" in its report.

    On a mismatch, ValidationError is raised after the report is written and `on_result` has seen the result.
    `expand` is `dtx.expand`; without it, a mismatch is traced only as far as an output or a weight.
    """
    folder = Folder(Path(out))
    original = weights.find_model(folder, None if model is None else Path(model))
    validator = _Validator(folder, original, expand, steps, tolerance, allow_unsafe_ops, progress)
    given = {} if inputs is None else validator.read_inputs(Path(inputs))
    progress("Checking the weights")
    weights.verify_blocks(folder)
    with connect(folder.mesh.devices, workers, cluster, trust_network, timeout) as connected:
        result = validator.run(given, connected)
    result["inputs"] = None if inputs is None else Path(inputs).name
    try:
        folder.write_report(folder.path, validation=result)
    except RunError as error:
        result["warnings"].append(f"the result is not recorded: {error}")
    on_result(result)
    if not result["passed"]:
        raise ValidationError(f"{out} does not match {original}: {result['first_divergence']['message']}")
    return result


class _Validator:
    def __init__(
        self,
        folder: Folder,
        model: Path,
        expand: Expand | None,
        steps: int,
        tolerance: float | None,
        allow_unsafe_ops: bool,
        progress: Callable[[str], None],
    ) -> None:
        self._folder = folder
        self._model = model
        self._expand = expand
        self._steps = steps
        self._tolerance = tolerance
        self._unsafe = allow_unsafe_ops
        self._progress = progress
        self._warnings: list[str] = []
        self._not_compared: list[dict[str, str]] = []

    def read_inputs(self, path: Path) -> dict[str, tuple[Arrays, Path]]:
        """The user's inputs for each signature that they fit. They must fit one."""
        arrays, given, misfits = read_arrays(path), {}, {}
        refuse_unknown_keys(arrays, list(self._folder.signatures.values()), path)
        for name, signature in self._folder.signatures.items():
            try:
                given[name] = (as_inputs(arrays, signature, path), path)
            except InputError as error:
                misfits[name] = error
        if misfits and not any(inputs for inputs, _ in given.values()):
            raise InputError("\n".join(map(str, misfits.values())))
        self._warnings += [f"{path} does not fit {name}, so its inputs were made up" for name in misfits]
        return given

    def run(self, given: dict[str, tuple[Arrays, Path]], cluster: Cluster | None) -> dict[str, Any]:
        folder = self._folder
        linked = linked_recipe(folder, self._unsafe)
        separate = device_files_recipe(folder, self._unsafe)
        changed = weights.first_changed_weight(folder, self._model)
        with self._recorder() as recorder:
            words = vocabulary(linked)
            trials = [
                recorder.record(signature, given.get(name), words) for name, signature in folder.signatures.items()
            ]
        for trial in trials:
            self._warnings += trial.warnings
            self._not_compared += _not_compared(trial)

        self._progress("Running saved_model.pb")
        # With Grappler, as it will be served.
        with open_expanded(folder, linked, cluster, optimise=True) as session:
            scores = [score(session, trial, folder.mesh) for trial in trials]
            where, self._warnings = session.where, self._warnings + session.notes
        divergence = self._changed_weight(*changed) if changed else self._judge(scores, "saved_model.pb")
        if divergence is None:
            self._progress("Running the files in devices/")
            with open_expanded(folder, separate) as session:
                again = [score(session, trial, folder.mesh) for trial in trials]
            if divergence := self._judge(again, "devices/"):
                scores = again
        return {
            "passed": divergence is None,
            "ran_on": where,
            "signatures": {each.trial.signature.name: each.to_json() for each in scores},
            "warnings": list(dict.fromkeys(self._warnings)),
            "not_compared": self._not_compared,
            "first_divergence": divergence,
        }

    @contextlib.contextmanager
    def _recorder(self) -> Iterator[Recorder]:
        self._progress("Running the original")
        with open_original(self._model, self._folder, self._unsafe) as original:
            yield Recorder(original, self._folder, self._steps, self._tolerance)

    def _changed_weight(self, variable: Variable, device: int) -> dict[str, Any]:
        message = f"the weight {variable.name} on device {device} is not the original's."
        if self._folder.report.get("trained"):
            message += " Its weights were saved by dtx run --save-state, so it no longer can match."
        return {"signature": None, "tensor": variable.name, "op": None, "device": device, "message": message}

    def _judge(self, scores: list[Score], files: str) -> dict[str, Any] | None:
        """Where the first failure begins; None if there is none."""
        for each in scores:
            if not each.passed and not each.rejection and self._tolerance is None:
                self._allow_for_noise(each)
            if not each.passed:
                return self._trace(each, files)
        return None

    def _allow_for_noise(self, failed: Score) -> None:
        signature = failed.trial.signature.name
        with self._recorder() as recorder:
            try:
                jittered = recorder.jittered(failed.trial)
            except InputError:
                return
        for name, noise in failed.allow_for_noise(jittered):
            reason = f"rounding alone moves it by {noise:.0e} in the original"
            if noise < _MEANINGLESS_TOLERANCE:
                self._warnings.append(f"{name} of {signature} has a wider tolerance, since {reason}")
            elif all((entry["signature"], entry["name"]) != (signature, name) for entry in self._not_compared):
                self._not_compared.append({"signature": signature, "name": name, "reason": reason})

    def _trace(self, failed: Score, files: str) -> dict[str, Any]:
        signature, call = failed.trial.signature, failed.failed_call or 0
        place = f"in {files}, call {call + 1} of {signature.name}"
        found: dict[str, Any] = {"signature": signature.name, "op": None, "device": None}
        if failed.rejection:
            return found | {"tensor": failed.rejection.node, "message": f"{place} fails: {failed.rejection}"}
        self._progress("Looking for the first tensor that diverges")
        first = None
        if self._expand:
            recipe = (linked_recipe if files == "saved_model.pb" else device_files_recipe)(self._folder, self._unsafe)
            first = first_divergence(self._folder, recipe, self._model, failed.trial, call, self._expand)
        if first:
            name, difference = first
            found["op"] = signature.tensors[name].op
            message = f"{place} first diverges at {name} ({found['op']}): {difference}."
        else:
            name, difference = next(pair for pair in failed.differences() if not pair[1].passed)
            kind = "output" if failed.outputs.get(name) is difference else "variable"
            message = f"in {files}, {signature.name} diverges at the {kind} {name}: {difference}."
        return found | {"tensor": name, "device": difference.device, "message": message}


def _not_compared(trial: Trial) -> Iterator[dict[str, str]]:
    random = "it depends on a stateful random op; only its replicas were compared"
    later = "the state is random after one call; later calls were compared only between replicas"
    reasons = {variable.name: random for variable in trial.variables if variable.random}
    for variable in trial.variables:
        if variable.source_node not in trial.after:
            reasons[variable.name] = "it cannot be read from the original; only its replicas were compared"
    for key, output in trial.signature.outputs.items():
        if output.random or trial.certain_calls < len(trial.inputs):
            reasons[key] = random if output.random else later
    return ({"signature": trial.signature.name, "name": name, "reason": reason} for name, reason in reasons.items())
