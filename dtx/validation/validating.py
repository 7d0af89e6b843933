"""Implements `dtx validate`: checks an expanded model's files against the original model.

1. `recording.py` calls the original on given or made-up inputs, and records its results as trials.
2. `scoring.py` makes the same calls on the expanded model, and measures the differences.
3. `judging.py` excuses those that rounding or a race explains, and traces any other to its source.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec import UNSET

from dtx import defaults
from dtx.errors import InputError, RunError, ValidationError
from dtx.ir.requirements import WAY_OUT
from dtx.output import weights
from dtx.output.folder import OutputFolder, write_report
from dtx.report.document import Compared, Divergence, NotCompared, Validation, Variable
from dtx.rules import Trait, has
from dtx.runtime.cluster import IN_PROCESS, Cluster, Workers
from dtx.runtime.expanded import linked_recipe, open_expanded
from dtx.runtime.gpus import create_logical_gpus, without_tf32
from dtx.runtime.inputs import InputFile
from dtx.runtime.recipe import Recipe
from dtx.runtime.session import Session
from dtx.text import listed
from dtx.tf.graphs import all_nodes
from dtx.validation.inputs.generator import InputGenerator, ModelHints
from dtx.validation.inputs.warmup import WARMUP, Warmup, read_warmups, warmup_inputs
from dtx.validation.judging import Caveats, Judge
from dtx.validation.model_pair import DEVICE_FILES, LINKED_FILE, ModelPair
from dtx.validation.random_ops import find_seeded_results
from dtx.validation.recording import GivenInputs, NoAcceptedInputs, Recorder
from dtx.validation.scoring import Score, score_trial, summarize
from dtx.validation.trials import Trial

# The reasons why a result is not compared with the original's.
_RANDOM_RESULT = (
    "it depends on random numbers that both models cannot be given; only its replicas were compared"
)
_RANDOM_STATE = (
    "the state is random after one call; later calls were compared only between replicas"
)
_UNREADABLE = "it cannot be read from the original; only its replicas were compared"


@dataclass
class Validator:
    """Validates the expanded model in the folder `out`."""

    out: Path
    model: Path | None = None  # the original; by default, the one that the report names
    steps: int = defaults.VALIDATION_STEPS  # calls of a signature that updates variables
    tolerance: float | None = None  # by default, it follows from the dtypes
    allow_unsafe_ops: bool = False
    progress: Callable[[str], None] = lambda doing: None

    def __post_init__(self) -> None:
        self._folder = OutputFolder(self.out)
        self._original = weights.find_model(self._folder, self.model)
        self._models = ModelPair(
            folder=self._folder,
            original=self._original,
            steps=self.steps,
            tolerance=self.tolerance,
            allow_unsafe_ops=self.allow_unsafe_ops,
            progress=self.progress,
        )
        self._caveats = Caveats()
        self._judge = Judge(self._models, self._caveats)

    def run(self, inputs: Path | None = None, workers: Workers = IN_PROCESS) -> Validation:
        """Compare the two models, and write the result into the folder's report."""
        folder = self._folder
        given = {} if inputs is None else self._read_inputs(inputs)
        self.progress("Checking the weights")
        weights.verify_blocks(folder)
        with without_tf32(), workers.connect(folder.mesh.devices, allows_tf32=False) as cluster:
            if not cluster:
                create_logical_gpus(folder)
            result = self._compare(given, cluster)
        result.inputs = None if inputs is None else inputs.name
        folder.report.validation = result
        try:
            write_report(folder.path, folder.report)
        except RunError as error:
            result.warnings.append(f"the result is not recorded: {error}")
        return result

    def raise_if_failed(self, result: Validation) -> None:
        divergence = result.first_divergence
        if divergence:
            verdict = "does not match" if divergence.is_mismatch else "is not validated against"
            raise ValidationError(f"{self.out} {verdict} {self._original}: {divergence.message}")

    def _read_inputs(self, path: Path) -> dict[str, GivenInputs]:
        """The user's inputs for each signature that they fit. They must fit at least one."""
        inputs, errors = InputFile(path).inputs_of_each(self._folder.signatures, self._folder)
        # Any file fits a signature without inputs, so that does not count.
        if errors and not any(inputs.values()):
            raise InputError(*(line for error in errors.values() for line in error.lines))
        for name in errors:
            self._caveats.warn(f"{path} does not fit {name}, so its inputs were made up")
        return {name: GivenInputs(arrays, path) for name, arrays in inputs.items()}

    def _compare(self, given: dict[str, GivenInputs], cluster: Cluster | None) -> Validation:
        linked = self._models.expanded_recipe(LINKED_FILE)
        device_files = self._models.expanded_recipe(DEVICE_FILES)
        changed_weight = weights.first_changed_weight(self._folder, self._original)
        with self._models.recorder() as recorder:
            main_trials = self._record_main_trials(recorder, given, linked)
            trials = [*main_trials, *_resized_trials(recorder, main_trials, linked)]
        unreplaced_trials = self._record_with_own_random_ops(main_trials, linked)
        for trial, unreplaced in zip(main_trials, unreplaced_trials, strict=True):
            self._note_limits(trial, unreplaced)

        # The main run has Grappler on, as a server will.
        self.progress(f"Running {LINKED_FILE}")
        with open_expanded(self._folder, linked, cluster, optimise=True) as session:
            scores = self._score(session, trials)
        self._caveats.warn(*session.notes)
        if changed_weight:
            divergence: Divergence | None = self._describe_changed_weight(*changed_weight)
        else:
            divergence = self._judge.first_failure(scores, LINKED_FILE)

        reruns = [(DEVICE_FILES, device_files, trials)]
        if self._models.random_keys or any(trial.compares_random for trial in unreplaced_trials):
            unedited = linked_recipe(self._folder, self.allow_unsafe_ops)
            reruns.append((LINKED_FILE, unedited, unreplaced_trials))
        for files, recipe, rerun_trials in reruns:
            if divergence is None:
                scores, divergence = self._rerun(files, recipe, rerun_trials, scores)

        results = {}
        for trial in main_trials:
            name = trial.signature.name
            results[name] = summarize([s for s in scores if s.trial.signature.name == name])
        if divergence is None:
            divergence = self._nothing_compared(results)
        return Validation(
            passed=divergence is None,
            ran_on=session.where,
            signatures=results,
            warnings=list(dict.fromkeys(self._caveats.warnings)),
            not_compared=self._caveats.not_compared,
            first_divergence=divergence,
            inputs=None,
        )

    def _rerun(
        self, files: str, recipe: Recipe, trials: list[Trial], earlier_scores: list[Score]
    ) -> tuple[list[Score], Divergence | None]:
        """Run another form of the model in this process. Returns the scores to report."""
        self.progress(f"Running {files}")
        with open_expanded(self._folder, recipe) as session:
            scores = self._score(session, trials)
        if divergence := self._judge.first_failure(scores, files):
            return scores, divergence
        # Of a run that passes, only a comparison of seeded random ops adds anything to the report.
        seeded = [s for s in scores if s.trial.keeps_random_ops and s.trial.compares_random]
        return [*earlier_scores, *seeded], None

    def _record_main_trials(
        self, recorder: Recorder, given: dict[str, GivenInputs], linked: Recipe
    ) -> list[Trial]:
        """One trial for each signature.

        A signature that rejects all made-up inputs is reported as not compared. It is an error only
        if every signature does.
        """
        hints = ModelHints.collect(self._original, self._folder, linked, self._read_warmups())
        trials = []
        failures = []
        for name, signature in self._folder.signatures.items():
            generator = InputGenerator(self._folder, signature, hints)
            try:
                trials.append(recorder.record(signature, generator, given.get(name)))
            except NoAcceptedInputs as error:
                failures.append(error)
                reason = ". ".join(line.strip() for line in error.lines)
                for key in (*signature.outputs, *signature.updates):
                    self._caveats.not_compared.append(NotCompared(name, key, reason))
        if not trials:
            raise failures[0]
        return trials

    def _record_with_own_random_ops(self, main_trials: list[Trial], linked: Recipe) -> list[Trial]:
        """The trials again, for both models with their random ops as they are.

        A seeded op's numbers depend on the earlier calls. So the original gets a new session, which
        makes only these calls.
        """
        seeded = find_seeded_results(self._folder, self._original, linked.graph)
        trials = [trial.with_own_random_ops(seeded) for trial in main_trials]
        if not any(trial.compares_random for trial in trials):
            return trials
        with self._models.recorder(keeps_random_ops=True) as recorder:
            return [recorder.replay(trial) if trial.compares_random else trial for trial in trials]

    def _note_limits(self, trial: Trial, unreplaced: Trial) -> None:
        """Note a main trial's warnings, and the results that neither of its forms can compare."""
        self._caveats.warn(*trial.warnings)
        also_not_compared = _reasons_not_compared(unreplaced)
        for name, reason in _reasons_not_compared(trial).items():
            if name in also_not_compared:
                self._caveats.not_compared.append(NotCompared(trial.signature.name, name, reason))

    def _read_warmups(self) -> list[Warmup]:
        """The folder's warm-up requests. A bad one gets a warning, since it stops a server."""
        warmups: list[Warmup] = []
        try:
            warmups = read_warmups(self.out)
            for warmup in warmups:
                warmup_inputs(warmup, self._folder.signature(warmup.signature), self._folder)
        except InputError as error:
            cause = " ".join(line.strip() for line in error.lines).removesuffix(".")
            self._caveats.warn(
                f"{cause}. TF Serving will not load the result "
                f"until you mend or remove its {WARMUP}."
            )
        return warmups

    def _score(self, session: Session, trials: list[Trial]) -> list[Score]:
        """Score the trials, except those at other sizes that the plan's assumptions rule out.

        The model refuses those with a message that names the way out. That is a limit, not a fault.
        """
        scores = []
        for trial in trials:
            score = score_trial(session, trial, self._folder.mesh)
            if trial.is_resized and score.rejection and WAY_OUT in str(score.rejection):
                self._caveats.warn(
                    f"{score.describe_call()} is refused, though the original takes it: "
                    f"{score.rejection}"
                )
            else:
                scores.append(score)
        return scores

    def _nothing_compared(self, results: dict[str, Compared]) -> Divergence | None:
        """A failure if not a single output or variable was compared with the original's."""
        scored = {
            (signature, name)
            for signature, result in results.items()
            for name in (*result.outputs, *result.variables)
        }
        skipped = {
            (entry.signature, entry.name)
            for entry in self._caveats.not_compared
            if entry.reason != _RANDOM_STATE  # The first call was compared.
        }
        if scored - skipped:
            return None
        names = listed(sorted({name for _, name in skipped})) or "it has no outputs"
        is_from_earlier_release = any(
            output.random and output.repeatable is UNSET
            for signature in self._folder.signatures.values()
            for output in signature.outputs.values()
        )
        if is_from_earlier_release:
            advice = "An earlier dtx wrote it: expand it again"
        else:
            advice = "Check it by other means, or pass --no-validate"
        return Divergence(f"nothing could be compared: {names}. {advice}.")

    def _describe_changed_weight(self, variable: Variable, device: int) -> Divergence:
        message = f"the weight {variable.name} on device {device} is not the original's."
        if self._folder.report.trained:
            message += " Its weights were saved by dtx run --save-state, so it no longer can match."
        return Divergence(message, tensor=variable.name, device=device)


def _resized_trials(recorder: Recorder, main_trials: list[Trial], linked: Recipe) -> list[Trial]:
    """Trials at other input sizes, unless the model writes to a lookup table.

    A call that the original rejects may have changed the table first, and nothing can restore it.
    """
    if any(has(node.op, Trait.WRITES_TABLE) for node in all_nodes(linked.graph)):
        return []
    return [resized for trial in main_trials for resized in recorder.resized(trial)]


def _reasons_not_compared(trial: Trial) -> dict[str, str]:
    """The variables and outputs that a trial cannot compare in full, each with the reason."""
    reasons = {
        variable.name: _RANDOM_RESULT for variable in trial.variables if not variable.is_comparable
    }
    for variable in trial.variables:
        if variable.source_node not in trial.state_after:
            reasons[variable.name] = _UNREADABLE
    for key, output in trial.signature.outputs.items():
        if not output.is_comparable:
            reasons[key] = _RANDOM_RESULT
        elif trial.comparable_calls < len(trial.inputs):
            reasons[key] = _RANDOM_STATE
    return reasons
