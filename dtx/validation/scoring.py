"""Make a trial's calls on an expanded model, and measure every block against the original."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dtx.report.document import Compared, Match, Variable
from dtx.runtime.arrays import Arrays
from dtx.runtime.session import Rejected, Session
from dtx.sharding import Mesh
from dtx.validation.comparison import Difference, worst
from dtx.validation.noise import NOISE_FACTOR, is_noise
from dtx.validation.trials import Trial


@dataclass
class Score:
    """The worst difference of each output and variable, over all calls and devices."""

    trial: Trial
    outputs: dict[str, Difference] = field(default_factory=dict)
    variables: dict[str, Difference] = field(default_factory=dict)
    failed_call: int | None = None  # the first
    rejection: Rejected | None = None

    def differences(self) -> list[tuple[str, Difference]]:
        return [*self.outputs.items(), *self.variables.items()]

    @property
    def passed(self) -> bool:
        return self.rejection is None and all(
            difference.passed for _, difference in self.differences()
        )

    def note_output(self, call: int, key: str, difference: Difference) -> None:
        self.outputs[key] = worst([self.outputs.get(key, difference), difference])
        if not difference.passed and self.failed_call is None:
            self.failed_call = call

    def leave_out(self, all_noise: Collection[str]) -> None:
        """Drop the misses of results that are known to be rounding noise alone. A wrong shape or a NaN still counts."""
        for found in (self.outputs, self.variables):
            for name in found.keys() & all_noise:
                if 0 < found[name].tolerance < found[name].error < float("inf"):
                    del found[name]

    def allow_for_noise(self, jittered: Trial) -> Iterator[tuple[str, float]]:
        """Raise the tolerance of what fails only by as much as the original moves under rounding. Yields those."""
        trial, outputs = self.trial, self.trial.signature.outputs
        calls = list(zip(trial.outputs, jittered.outputs, strict=True))[: trial.certain_calls]
        output_noise = {
            key: max(trial.expect(tensor, want[key]).whole(got[key]).error for want, got in calls)
            for key, tensor in outputs.items()
            if tensor.is_comparable
        }
        variable_noise = {
            v.name: trial.expect(v, trial.after[node], trial.before[node])
            .whole(jittered.after[node])
            .error
            for v in trial.variables
            if (node := v.source_node) in trial.after and v.is_comparable
        }
        for found, noises in ((self.outputs, output_noise), (self.variables, variable_noise)):
            for name, noise in noises.items():
                if name in found and is_noise(found[name], noise):
                    found[name] = replace(found[name], tolerance=NOISE_FACTOR * noise)
                    yield name, noise


def compared(scores: Sequence[Score]) -> Compared:
    """The trials of one signature, the main one first. A result that fails in any shows its failure."""

    def matches(found: Iterable[dict[str, Difference]]) -> dict[str, Match]:
        by_name = defaultdict(list)
        for name, difference in (item for each in found for item in each.items()):
            by_name[name].append(difference)
        return {
            name: max(each, key=lambda d: (not d.passed, d.error)).match()
            for name, each in by_name.items()
        }

    outputs, variables = (
        matches(each.outputs for each in scores),
        matches(each.variables for each in scores),
    )
    main, *others = (each.trial for each in scores)
    passed = all(each.passed for each in scores)
    return Compared(
        passed,
        len(main.inputs),
        outputs,
        variables,
        [each.sizes() for each in others if each.is_resized],
    )


def score(session: Session, trial: Trial, mesh: Mesh) -> Score:
    result, name = Score(trial), trial.signature.name
    for call, inputs in enumerate(trial.inputs):
        # Each of the two signatures must update the variables when it is called alone.
        choices = [[name, f"{name}_shards"], [name], [f"{name}_shards"]]
        names = choices[call % len(choices) if trial.variables else 0]
        try:
            answers = dict(zip(names, session.call(names, inputs), strict=True))
        except Rejected as error:
            result.rejection, result.failed_call = error, call
            break
        for key, difference in _outputs(
            trial, call, answers.get(name), answers.get(f"{name}_shards"), mesh
        ):
            result.note_output(call, key, difference)
    if trial.variables:
        result.variables = {} if result.rejection else dict(_variables(session, trial, mesh))
        session.restore()
    return result


def _outputs(
    trial: Trial, call: int, joined: Arrays | None, shards: Arrays | None, mesh: Mesh
) -> Iterator[tuple[str, Difference]]:
    for key, tensor in trial.signature.outputs.items():
        if tensor.is_comparable and call < trial.certain_calls:
            expected = trial.expect(tensor, trial.outputs[call][key])
        elif (
            joined is not None
        ):  # The numbers are the expanded model's own, but its replicas must agree.
            expected = trial.expect(tensor, joined[key])
        else:
            continue
        if shards is not None:
            blocks = {device: shards[f"{key}_{device}"] for device in tensor.holders(mesh)}
            yield key, expected.blocks(blocks, tensor.layout, mesh)
        if joined is not None:
            yield key, expected.whole(joined[key])


def _variables(session: Session, trial: Trial, mesh: Mesh) -> Iterator[tuple[str, Difference]]:
    nodes = (
        variable.node(device) for variable in trial.variables for device in range(mesh.devices)
    )
    state = session.read(filter(session.has_variable, nodes))
    for variable in trial.variables:
        blocks = {
            device: state[node]
            for device in range(mesh.devices)
            if (node := variable.node(device)) in state
        }
        if not blocks:
            yield variable.name, Difference(float("inf"), 0, problem="no device holds it")
        elif not variable.is_comparable or variable.source_node not in trial.after:
            yield variable.name, _replicas(trial, variable, blocks, mesh)
        else:
            expected = trial.expect(
                variable, trial.after[variable.source_node], trial.before[variable.source_node]
            )
            yield variable.name, expected.blocks(blocks, variable.layout, mesh)


def _replicas(trial: Trial, variable: Variable, blocks: dict[int, Any], mesh: Mesh) -> Difference:
    first: dict[str, Any] = {}
    return worst(
        replace(
            trial.expect(variable, first.setdefault(variable.block_key(mesh, device), block)).whole(
                block
            ),
            device=device,
        )
        for device, block in blocks.items()
    )
