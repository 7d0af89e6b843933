"""Run an expanded model's files against the original, and record the result in its report."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec import UNSET

from dtx.analysis.races import racing_outputs
from dtx.errors import InputError, RunError, ValidationError
from dtx.ir.requirements import WAY_OUT
from dtx.load.model import load_model
from dtx.output import weights
from dtx.output.folder import Folder, write_report
from dtx.report.document import Compared, Divergence, NotCompared, Validation, Variable
from dtx.rules import Trait, has
from dtx.runtime.arrays import Arrays
from dtx.runtime.cluster import HERE, Cluster, Workers
from dtx.runtime.expanded import device_files_recipe, linked_recipe, open_expanded
from dtx.runtime.gpus import logical_gpus, without_tf32
from dtx.runtime.inputs import InputFile
from dtx.runtime.recipe import Recipe
from dtx.runtime.session import Session
from dtx.text import listed
from dtx.tf.exports import read_export
from dtx.tf.graphs import all_nodes
from dtx.validation.divergence import first_divergence
from dtx.validation.inputs.making import Maker, Original, fitted_warmup
from dtx.validation.inputs.random_source import vocabulary
from dtx.validation.inputs.warmup import WARMUP, Warmup, read_warmups
from dtx.validation.original import open_original
from dtx.validation.random_ops import find_seeded, repeat_expanded
from dtx.validation.scoring import Score, compared, score
from dtx.validation.trials import NoInputs, Recorder, Trial

_RACE = "the original reads a variable for it, in no fixed order with the update in the same call"
_MEANINGLESS_TOLERANCE = 0.1
_LINKED, _SEPARATE = "saved_model.pb", "devices/"
_RANDOM = (
    "it depends on random numbers that both models cannot be given; only its replicas were compared"
)
_LATER = "the state is random after one call; later calls were compared only between replicas"


@dataclass
class Validator:
    out: Path
    model: Path | None = None
    steps: int = 3
    tolerance: float | None = None
    allow_unsafe_ops: bool = False
    progress: Callable[[str], None] = lambda doing: None

    def __post_init__(self) -> None:
        self._folder = Folder(self.out)
        self._model = weights.find_model(self._folder, self.model)
        self._warnings: list[str] = []
        self._not_compared: list[NotCompared] = []
        self._draws: set[int] = set()  # the keys of those that both models repeat
        self._all_noise: dict[str, set[str]] = defaultdict(
            set
        )  # by signature, the results that are rounding alone
        self._racing: dict[str, set[str]] = {}  # the outputs of each signature that has failed

    def run(self, inputs: Path | None = None, workers: Workers = HERE) -> Validation:
        """Compare the two, and write the result into the report."""
        folder, given = self._folder, {} if inputs is None else self._read_inputs(inputs)
        self.progress("Checking the weights")
        weights.verify_blocks(folder)
        with without_tf32(), workers.connect(folder.mesh.devices, allows_tf32=False) as cluster:
            if not cluster:
                logical_gpus(folder)
            result = folder.report.validation = self._compare(given, cluster)
        result.inputs = None if inputs is None else inputs.name
        try:
            write_report(folder.path, folder.report)
        except RunError as error:
            result.warnings.append(f"the result is not recorded: {error}")
        return result

    def raise_if_failed(self, result: Validation) -> None:
        if result.first_divergence:
            verdict = (
                "does not match"
                if result.first_divergence.is_mismatch
                else "is not validated against"
            )
            raise ValidationError(
                f"{self.out} {verdict} {self._model}: {result.first_divergence.message}"
            )

    def _read_inputs(self, path: Path) -> dict[str, tuple[Arrays, Path]]:
        """The user's inputs for each signature that they fit. They must fit one."""
        file, given, misfits = InputFile(path), {}, {}
        file.refuse_unknown_keys(self._folder)
        for name, signature in self._folder.signatures.items():
            try:
                given[name] = (file.inputs_of(signature, self._folder), path)
            except InputError as error:
                misfits[name] = error
        if misfits and not any(inputs for inputs, _ in given.values()):
            raise InputError(*(line for error in misfits.values() for line in error.lines))
        self._warnings += [
            f"{path} does not fit {name}, so its inputs were made up" for name in misfits
        ]
        return given

    def _compare(
        self, given: dict[str, tuple[Arrays, Path]], cluster: Cluster | None
    ) -> Validation:
        folder = self._folder
        linked, separate = (self._recipe(files) for files in (_LINKED, _SEPARATE))
        changed = weights.first_changed_weight(folder, self._model)
        with self._recorder() as recorder:
            main = self._record(recorder, given, linked)
            # A call that the original rejects may have changed a table first, and nothing puts that back.
            changes_tables = any(
                has(node.op, Trait.WRITES_TABLE) for node in all_nodes(linked.graph)
            )
            trials = (
                main
                if changes_tables
                else [*main, *(each for trial in main for each in recorder.resized(trial))]
            )
        own = self._with_own_draws(main, linked)
        for trial, as_it_is in zip(main, own, strict=True):
            self._warnings += trial.warnings
            unchecked = {each.name for each in _not_compared(as_it_is)}
            self._not_compared += (each for each in _not_compared(trial) if each.name in unchecked)

        self.progress("Running saved_model.pb")
        # With Grappler, as it will be served.
        with open_expanded(folder, linked, cluster, optimise=True) as session:
            scores = self._score(session, trials)
            where, self._warnings = session.where, self._warnings + session.notes
        divergence = self._changed_weight(*changed) if changed else self._judge(scores, _LINKED)
        reruns = [(_SEPARATE, separate, trials)]
        if self._draws or any(trial.compares_draws for trial in own):
            reruns.append((_LINKED, linked_recipe(folder, self.allow_unsafe_ops), own))
        for files, recipe, repeated in reruns:
            if divergence is None:
                self.progress(f"Running {files}")
                with open_expanded(folder, recipe) as session:
                    again = self._score(session, repeated)
                if divergence := self._judge(again, files):
                    scores = again
                else:
                    scores += [
                        each
                        for each in again
                        if each.trial.has_own_draws and each.trial.compares_draws
                    ]
        names = [trial.signature.name for trial in main]
        results = {
            name: compared([s for s in scores if s.trial.signature.name == name]) for name in names
        }
        divergence = divergence or self._blindness(results)
        warnings = list(dict.fromkeys(self._warnings))
        return Validation(
            divergence is None, where, results, warnings, self._not_compared, divergence, None
        )

    def _with_own_draws(self, main: list[Trial], linked: Recipe) -> list[Trial]:
        """A seeded op's numbers depend on the calls before, so a new session of the original makes just these."""
        seeded = find_seeded(self._folder, self._model, linked.graph)
        trials = [trial.with_own_draws(seeded) for trial in main]
        if not any(trial.compares_draws for trial in trials):
            return trials
        with self._recorder(repeats_draws=False) as recorder:
            return [recorder.again(trial) if trial.compares_draws else trial for trial in trials]

    def _record(
        self, recorder: Recorder, given: dict[str, tuple[Arrays, Path]], linked: Recipe
    ) -> list[Trial]:
        """A signature for which no inputs are found is reported as not compared, as long as another has some."""
        folder, trials, failures = self._folder, [], []
        meta_graph = read_export(self._model, folder.source.tags).meta_graph
        original = Original(self._model, meta_graph, vocabulary(linked), self._warmups())
        for name, signature in folder.signatures.items():
            try:
                trials.append(
                    recorder.record(signature, given.get(name), Maker(folder, signature, original))
                )
            except NoInputs as error:
                failures.append(error)
                reason = ". ".join(line.strip() for line in error.lines)
                self._not_compared += [
                    NotCompared(name, key, reason)
                    for key in (*signature.outputs, *signature.updates)
                ]
        if not trials:
            raise failures[0]
        return trials

    def _warmups(self) -> list[Warmup]:
        """Those in OUT, since a server does not load a model that fails one."""
        warmups: list[Warmup] = []
        try:
            warmups = read_warmups(self.out)
            for name, inputs in warmups:
                fitted_warmup(inputs, self._folder.signature(name), self._folder)
        except InputError as error:
            cause = " ".join(line.strip() for line in error.lines).removesuffix(".")
            self._warnings.append(
                f"{cause}. TF Serving will not load the result until you mend or remove its {WARMUP}."
            )
        return warmups

    def _recipe(self, files: str) -> Recipe:
        read = linked_recipe if files == _LINKED else device_files_recipe
        return read(
            self._folder,
            self.allow_unsafe_ops,
            lambda graph: self._draws.update(repeat_expanded(graph)),
        )

    def _score(self, session: Session, trials: list[Trial]) -> list[Score]:
        """Sizes that the plan has ruled out, and refuses with the way out, are a limit and no fault."""
        scores = []
        for each in (score(session, trial, self._folder.mesh) for trial in trials):
            if each.trial.is_resized and each.rejection and WAY_OUT in str(each.rejection):
                self._warnings.append(
                    f"{_call_text(each)} is refused, though the original takes it: {each.rejection}"
                )
            else:
                scores.append(each)
        return scores

    def _blindness(self, results: dict[str, Compared]) -> Divergence | None:
        found = {
            (name, key)
            for name, each in results.items()
            for key in (*each.outputs, *each.variables)
        }
        skipped = {
            (each.signature, each.name) for each in self._not_compared if each.reason != _LATER
        }
        if found - skipped:
            return None
        names = listed(sorted({name for _, name in skipped})) or "it has no outputs"
        outputs = [
            output for each in self._folder.signatures.values() for output in each.outputs.values()
        ]
        is_old = any(output.random and output.repeatable is UNSET for output in outputs)
        advice = (
            "An earlier dtx wrote it: expand it again"
            if is_old
            else "Check it by other means, or pass --no-validate"
        )
        return Divergence(f"nothing could be compared: {names}. {advice}.")

    @contextlib.contextmanager
    def _recorder(self, repeats_draws: bool = True) -> Iterator[Recorder]:
        self.progress("Running the original")
        draws = self._draws if repeats_draws else ()
        with open_original(self._model, self._folder, self.allow_unsafe_ops, draws) as original:
            yield Recorder(original, self._folder, self.steps, self.tolerance)

    def _changed_weight(self, variable: Variable, device: int) -> Divergence:
        message = f"the weight {variable.name} on device {device} is not the original's."
        if self._folder.report.trained:
            message += " Its weights were saved by dtx run --save-state, so it no longer can match."
        return Divergence(message, tensor=variable.name, device=device)

    def _judge(self, scores: list[Score], files: str) -> Divergence | None:
        """Where the first failure begins; None if there is none."""
        for each in scores:
            if not each.passed and each.trial.variables:
                self._leave_out_races(each)
            each.leave_out(self._all_noise[each.trial.signature.name])
            if not each.passed and not each.rejection and self.tolerance is None:
                self._allow_for_noise(each)
            if not each.passed:
                return self._trace(each, files)
        return None

    def _leave_out_races(self, failed: Score) -> None:
        """Only where they differ: most races go the same way in both models, and then the comparison counts."""
        signature, source = failed.trial.signature.name, self._folder.source
        if signature not in self._racing:
            (function,) = load_model(self._model, [signature], source.fetch, source.tags).functions
            self._racing[signature] = racing_outputs(function)
        for key in sorted(self._racing[signature] & failed.outputs.keys()):
            if not failed.outputs[key].passed:
                del failed.outputs[key]
                self._skip(signature, key, _RACE)

    def _skip(self, signature: str, name: str, reason: str) -> None:
        if all((entry.signature, entry.name) != (signature, name) for entry in self._not_compared):
            self._not_compared.append(NotCompared(signature, name, reason))

    def _allow_for_noise(self, failed: Score) -> None:
        signature = failed.trial.signature.name
        with self._recorder(repeats_draws=not failed.trial.has_own_draws) as recorder:
            try:
                jittered = recorder.jittered(failed.trial)
            except InputError:
                return
        for name, noise in failed.allow_for_noise(jittered):
            reason = f"rounding alone moves it by {noise:.0e} in the original"
            if failed.trial.is_resized:  # The main trial has compared it.
                continue
            if noise < _MEANINGLESS_TOLERANCE:
                self._warnings.append(
                    f"{name} of {signature} has a wider tolerance, since {reason}"
                )
            else:
                self._skip(signature, name, reason)
                self._all_noise[signature].add(name)

    def _trace(self, failed: Score, files: str) -> Divergence:
        signature, call = failed.trial.signature, failed.failed_call or 0
        place = f"in {files}, {_call_text(failed)}"
        way_out = (
            " If XLA is the cause, expand it with --compile off." if signature.compiled else ""
        )
        if failed.rejection:
            return Divergence(
                f"{place} fails: {failed.rejection}{way_out}", signature.name, failed.rejection.node
            )
        self.progress("Looking for the first tensor that diverges")
        if first := first_divergence(
            self._folder, self._recipe(files), self._model, failed.trial, call
        ):
            name, difference = first
            message = (
                f"{place} first diverges at {name} ({signature.tensors[name].op}): {difference}."
            )
        else:
            name, difference = next(pair for pair in failed.differences() if not pair[1].passed)
            kind = "output" if failed.outputs.get(name) is difference else "variable"
            subject = _call_text(failed) if failed.trial.is_resized else signature.name
            message = f"in {files}, {subject} diverges at the {kind} {name}: {difference}."
        op = signature.tensors[name].op if first else None
        return Divergence(message + way_out, signature.name, name, op, difference.device)


def _call_text(failed: Score) -> str:
    trial = failed.trial
    if not trial.is_resized:
        return f"call {(failed.failed_call or 0) + 1} of {trial.signature.name}"
    return f"a call of {trial.signature.name} on {trial.sizes()}"


def _not_compared(trial: Trial) -> Iterator[NotCompared]:
    reasons = {variable.name: _RANDOM for variable in trial.variables if not variable.is_comparable}
    for variable in trial.variables:
        if variable.source_node not in trial.after:
            reasons[variable.name] = (
                "it cannot be read from the original; only its replicas were compared"
            )
    for key, output in trial.signature.outputs.items():
        if not output.is_comparable or trial.certain_calls < len(trial.inputs):
            reasons[key] = _LATER if output.is_comparable else _RANDOM
    return (NotCompared(trial.signature.name, name, reason) for name, reason in reasons.items())
