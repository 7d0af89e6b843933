"""Makes a trial's calls on an expanded model, and compares every block with the original's."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from dtx.progress import Progress
from dtx.report.document import Compared, Match, Variable
from dtx.runtime.arrays import Arrays
from dtx.runtime.session import Session
from dtx.runtime.tf_errors import Rejected
from dtx.sharding import Mesh
from dtx.tf.conventions import SHARDS_SUFFIX
from dtx.validation.comparison import Array, Difference, worst
from dtx.validation.noise import NOISE_FACTOR, is_noise
from dtx.validation.trials import Trial


@dataclass
class Score:
    """The worst difference of each output and variable in one trial, over all calls and devices."""

    trial: Trial
    outputs: dict[str, Difference] = field(default_factory=dict)
    variables: dict[str, Difference] = field(default_factory=dict)
    failed_call: int | None = None  # the index of the first call that failed
    rejection: Rejected | None = None  # the error, if the expanded model raised one

    @property
    def passed(self) -> bool:
        return self.rejection is None and not self.failures()

    def failures(self) -> list[tuple[str, Difference]]:
        """The outputs, and then the variables, that exceed their tolerance."""
        differences = [*self.outputs.items(), *self.variables.items()]
        return [(name, difference) for name, difference in differences if not difference.passed]

    def describe_call(self) -> str:
        """The call that failed, for a message."""
        name = self.trial.signature.name
        if self.trial.is_resized:
            return f"a call of {name} on {self.trial.describe_sizes()}"
        return f"call {(self.failed_call or 0) + 1} of {name}"

    def add_output(self, call: int, key: str, difference: Difference) -> None:
        self.outputs[key] = worst([self.outputs.get(key, difference), difference])
        if not difference.passed and self.failed_call is None:
            self.failed_call = call

    def drop_noise(self, pure_noise: Collection[str]) -> None:
        """Drop the failures of results that are known to be nothing but rounding noise.

        A wrong shape or a NaN still counts.
        """
        for differences in (self.outputs, self.variables):
            for name in differences.keys() & pure_noise:
                difference = differences[name]
                if 0 < difference.tolerance < difference.error < math.inf:
                    del differences[name]

    def widen_tolerances(self, jittered: Trial) -> list[tuple[str, float]]:
        """Pass each result that fails by no more than rounding moves it in the original.

        Returns the names of those results, each with its noise.
        """
        widened = []
        for differences, noises in (
            (self.outputs, _output_noise(self.trial, jittered)),
            (self.variables, _variable_noise(self.trial, jittered)),
        ):
            for name, noise in noises.items():
                if name in differences and is_noise(differences[name], noise):
                    differences[name] = replace(differences[name], tolerance=NOISE_FACTOR * noise)
                    widened.append((name, noise))
        return widened


def _output_noise(trial: Trial, jittered: Trial) -> dict[str, float]:
    """How far each output moves under jitter, at most, in the calls that can be compared."""
    calls = list(zip(trial.outputs, jittered.outputs, strict=True))[: trial.comparable_calls]
    noise = {}
    for key, tensor in trial.signature.outputs.items():
        if tensor.is_comparable:
            noise[key] = max(
                trial.expect(tensor, plain[key]).compare(moved[key]).error for plain, moved in calls
            )
    return noise


def _variable_noise(trial: Trial, jittered: Trial) -> dict[str, float]:
    noise = {}
    for variable in trial.variables:
        if expectation := trial.expect_update(variable):
            moved = jittered.state_after[variable.source_node]
            noise[variable.name] = expectation.compare(moved).error
    return noise


def summarize(scores: Sequence[Score]) -> Compared:
    """The report's entry for one signature, from the scores of its trials, the main one first."""
    main, *others = (score.trial for score in scores)
    return Compared(
        passed=all(score.passed for score in scores),
        calls=len(main.inputs),
        outputs=_worst_matches(score.outputs for score in scores),
        variables=_worst_matches(score.variables for score in scores),
        other_sizes=[trial.describe_sizes() for trial in others if trial.is_resized],
    )


def _worst_matches(all_differences: Iterable[dict[str, Difference]]) -> dict[str, Match]:
    """For each result, a failure if it has one in any trial, or else its largest error."""
    by_name = defaultdict(list)
    for differences in all_differences:
        for name, difference in differences.items():
            by_name[name].append(difference)

    def severity(difference: Difference) -> tuple[bool, float]:
        return not difference.passed, difference.error

    return {name: max(found, key=severity).as_match() for name, found in by_name.items()}


def score_trial(session: Session, trial: Trial, mesh: Mesh, progress: Progress) -> Score:
    """Run a trial on an expanded model, and restore the model's variables afterwards."""
    score = Score(trial)
    # Each signature has two variants: one returns global tensors, and one each device's blocks.
    joined = trial.signature.name
    shards = joined + SHARDS_SUFFIX
    rotation = [[joined, shards]]
    if trial.variables:  # Each variant must also update the variables when it is called alone.
        rotation += [[joined], [shards]]

    for call in range(len(trial.inputs)):
        try:
            differences = _compare_call(session, trial, call, rotation[call % len(rotation)], mesh)
        except Rejected as error:
            score.rejection = error
            score.failed_call = call
            break
        for key, difference in differences:
            score.add_output(call, key, difference)
        progress.advance()
    if trial.variables:
        if not score.rejection:
            score.variables = _compare_variables(session, trial, mesh)
        session.restore()
    return score


def _compare_call(
    session: Session, trial: Trial, call: int, variants: list[str], mesh: Mesh
) -> list[tuple[str, Difference]]:
    """Make one call. Its outputs are freed on return, and so before the next call makes its own."""
    outputs = dict(zip(variants, session.call(variants, trial.inputs[call]), strict=True))
    name = trial.signature.name
    return list(
        _compare_outputs(trial, call, outputs.get(name), outputs.get(name + SHARDS_SUFFIX), mesh)
    )


def _compare_outputs(
    trial: Trial, call: int, joined: Arrays | None, shards: Arrays | None, mesh: Mesh
) -> Iterator[tuple[str, Difference]]:
    for key, tensor in trial.signature.outputs.items():
        if tensor.is_comparable and call < trial.comparable_calls and key in trial.outputs[call]:
            expectation = trial.expect(tensor, trial.outputs[call][key])
        elif joined is not None:
            # There is nothing to compare with, but the replicas must still agree.
            expectation = trial.expect(tensor, joined[key])
        else:
            continue
        if shards is not None:
            blocks = [(device, shards[f"{key}_{device}"]) for device in tensor.holders(mesh)]
            yield key, expectation.compare_blocks(blocks, tensor.layout, mesh)
        if joined is not None:
            yield key, expectation.compare(joined[key])


def _compare_variables(session: Session, trial: Trial, mesh: Mesh) -> dict[str, Difference]:
    holders = {
        variable.name: [
            device
            for device in range(mesh.devices)
            if session.state.has_variable(variable.node(device))
        ]
        for variable in trial.variables
    }
    # The blocks arrive a few at a time, in the order in which they are compared.
    values = session.state.read_each(
        variable.node(device) for variable in trial.variables for device in holders[variable.name]
    )
    differences = {}
    for variable in trial.variables:
        blocks = ((device, next(values)[1]) for device in holders[variable.name])
        if not holders[variable.name]:
            difference = Difference(math.inf, 0, problem="no device holds it")
        elif expectation := trial.expect_update(variable):
            difference = expectation.compare_blocks(blocks, variable.layout, mesh)
        else:
            difference = _compare_replicas(trial, variable, blocks, mesh)
        differences[variable.name] = difference
    return differences


def _compare_replicas(
    trial: Trial, variable: Variable, blocks: Iterable[tuple[int, Array]], mesh: Mesh
) -> Difference:
    """The worst difference between any block and the first replica of the same block."""
    first_replicas: Arrays = {}
    differences = []
    for device, block in blocks:
        first = first_replicas.setdefault(variable.block_key(mesh, device), block)
        difference = trial.expect(variable, first).compare(block)
        differences.append(replace(difference, device=device))
    return worst(differences)
