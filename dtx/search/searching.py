"""The entry point of the search. It compares meshes, and writes the best layouts as a spec.

The costs that it reports are those of planning that spec, as any other command would.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dtx.errors import Fault, InputError, NothingFits, RunError, SpecError
from dtx.planning.guesses import Guesses
from dtx.planning.plan import Plan, make_plan
from dtx.planning.resolve.resolved_spec import NO_MESH
from dtx.planning.topology import ONE_PROCESS, Topology
from dtx.progress import SILENT, Progress
from dtx.report.over_limit import oversized_weights
from dtx.search import wording, writing
from dtx.search.attempts import Attempt, Pins, Setting
from dtx.search.comparison import Comparison, Contender, Loader, Origin
from dtx.search.deadline import Deadline
from dtx.search.device_count import fewest_devices
from dtx.search.ilp.highs import GAP
from dtx.search.meshes import arrangements
from dtx.search.staging import pins_for_stages
from dtx.search.summary import Candidate, Summary, describe, mesh_title
from dtx.spec import Sizes, Spec, parse_spec
from dtx.spec.matching import raise_faults
from dtx.spec.writing import amount_line

TIME_LIMIT = 120.0  # In seconds.
# On a real machine, a smaller gain is within the estimate's error, and not worth any transfers.
_LEAST_GAIN_OVER_REPLICAS = 0.05


@dataclass(frozen=True)
class SearchResult:
    """The result of a search."""

    plan: Plan  # The plan of the spec that was found.
    summary: Summary
    cost_lines: list[str]  # Sentences on the plan's memory, time and traffic.


def search(
    load: Loader,
    spec: Spec,
    topology: Topology = ONE_PROCESS,
    devices: int | None = None,
    time_limit: float = TIME_LIMIT,
    progress: Progress = SILENT,
    is_mesh_implied: bool = False,
) -> SearchResult:
    """Finds the fastest layouts that keep what `spec` pins, and that meet its limits on memory.

    With `devices`, it compares the meshes of that many devices. With neither those nor a mesh, it
    takes the fewest devices that meet the limits, or else as many as the machine has. A mesh that
    is only implied by micro-batches counts as none.
    """
    setting = Setting(topology, Deadline(time_limit))
    machine = topology.machine
    is_open = devices is None and (spec.mesh is None or is_mesh_implied)
    asks_for_fewest = is_open and bool(spec.limits.capacities)
    if is_open and machine.device_type and not asks_for_fewest:
        devices = machine.devices
    _check_mesh_options(spec, topology, has_devices=asks_for_fewest or devices is not None)

    def variants_for(count: int | None) -> list[Spec]:
        return arrangements(spec, count, machine.axis_bandwidths)

    variants = variants_for(1 if asks_for_fewest else devices)
    progress.start("Reading the model")
    comparison = Comparison(load, variants[0], setting, progress)
    progress.start("Searching for layouts", time_limit=time_limit)
    one_device = comparison.add_one_device(spec)
    if asks_for_fewest:
        count = fewest_devices(comparison, variants_for, one_device, setting.deadline)
        variants = variants_for(count)
    assert variants[0].mesh is not None
    count = variants[0].mesh.devices
    if count > 1:
        comparison.add_replicas(variants[0])
    comparison.search(variants)
    best = _best(comparison.on_devices(count), variants)
    if best is None:
        if asks_for_fewest:  # One device sends nothing, and so may need the least.
            comparison.search(variants_for(1))
        raise _failure(comparison, spec, setting.deadline, time_limit, asks_for_fewest)

    progress.start("Shortening the spec")
    body, final = _write_and_replan(load, best, best.outcome.fewest_pins(setting.deadline))
    guesses = [Guesses(signature, final.plan.tables) for signature in final.plan.signatures]
    has_sizes = spec.samples or spec.real_inputs
    summary = Summary(
        spec="",
        mesh=dict(final.plan.mesh),
        estimated_seconds=final.seconds,
        signatures=[signature.function.name for signature in final.plan.signatures],
        has_given_rates=topology.has_given_rates,
        are_fewest_devices=asks_for_fewest and not setting.deadline.was_hit,
        candidates=_candidates(comparison.contenders, best, final),
        without_result=[mesh_title(variant) for variant in comparison.without_result],
        timed_out=setting.deadline.was_hit,
        assumed_samples=[] if has_sizes else [_sample_option(each) for each in comparison.samples],
        guesses=_assume_entries(guesses),
    )
    cost_lines = list(wording.cost_lines(final.plan, guesses))
    summary.spec = writing.header_comment(wording.spec_header(summary, cost_lines)) + body
    return SearchResult(final.plan, summary, cost_lines)


def _best(contenders: Sequence[Contender], variants: Sequence[Spec]) -> Contender | None:
    """Of those that fit and are about as fast as any, the one whose mesh comes first."""
    fitting = [each for each in contenders if each.attempt.fits]
    if not fitting:
        return None
    fastest = min(each.attempt.seconds for each in fitting)
    for each in fitting:
        is_measured = each.attempt.plan.topology.machine.device_type is not None
        is_near = each.attempt.seconds <= fastest * (1 + _LEAST_GAIN_OVER_REPLICAS)
        if each.origin == Origin.REPLICAS and is_measured and is_near:
            return each
    positions = {(each.mesh, each.stages): position for position, each in enumerate(variants)}

    def preference(contender: Contender) -> tuple[int, bool]:
        position = positions[contender.spec.mesh, contender.spec.stages]
        return position, contender.origin != Origin.SEARCHED

    good_enough = fastest * (1 + GAP)
    return min((each for each in fitting if each.attempt.seconds <= good_enough), key=preference)


def _candidates(
    contenders: Sequence[Contender], best: Contender, final: Attempt
) -> list[Candidate]:
    """By devices and then by time. Of each other number of devices, the best plan is listed."""
    shown = [each for each in contenders if each.devices == best.devices > 1]
    for devices in {each.devices for each in contenders} - {1, best.devices}:
        with_as_many = (each for each in contenders if each.devices == devices)
        shown.append(min(with_as_many, key=lambda each: each.attempt.rank))
    candidates = [
        describe(final if each is best else each.attempt, each.origin, is_chosen=each is best)
        for each in shown
    ]
    candidates.sort(key=lambda each: (each.devices, each.estimated_seconds))

    one_device = describe(contenders[0].attempt, Origin.ONE_DEVICE, is_chosen=False)
    if best.devices > 1:
        return [one_device, *candidates]
    if final.plan.spec.tiles:
        return [one_device, describe(final, best.origin, is_chosen=True), *candidates]
    return [describe(final, Origin.ONE_DEVICE, is_chosen=True), *candidates]


def _failure(
    comparison: Comparison, spec: Spec, deadline: Deadline, time_limit: float, for_any_count: bool
) -> Exception:
    if deadline.was_hit:
        return RunError(
            f"no layouts that fit were found in {time_limit:g} s. Raise --time-limit, or pin more."
        )
    attempts = [each.attempt for each in comparison.contenders if each.origin == Origin.SEARCHED]
    if not attempts:
        return InputError(
            "no layouts agree with the pins: "
            "ops that update variables together need them split alike"
        )
    smallest = min(attempts, key=lambda attempt: attempt.rank).plan
    lines = wording.shortfall(smallest, for_any_count)
    # Unless the user asked for stages, every axis was tried for splitting weights, so a new axis is
    # no way out.
    if spec.stages:
        lines.extend(oversized_weights(smallest))
    return NothingFits(*lines)


def _check_mesh_options(spec: Spec, topology: Topology, has_devices: bool) -> None:
    if spec.mesh:
        topology.check_axes(spec.mesh)
    raise_faults(spec.capacity_faults())
    if not has_devices and spec.mesh is None:
        way_out = "or let dtx choose one with --devices 8, or with --max-device-memory 16GiB."
        raise SpecError([Fault(f"{NO_MESH.message}, {way_out}"), *spec.faults])


def _sample_option(sample: Sizes) -> str:
    """A sample as the argument of `--sample`."""
    return f"{sample.key}={','.join(map(str, sample.sizes))}"


def _assume_entries(guesses_by_signature: Sequence[Guesses]) -> list[str]:
    """The entries of `assume` that would give what the costs guess."""
    guesses = (
        guess for of_signature in guesses_by_signature for guess in of_signature.affected_costs
    )
    entries = (
        amount_line(guess.name, guess.value) for guess in guesses if guess.section == "assume"
    )
    return list(dict.fromkeys(entries))


def _write_and_replan(load: Loader, best: Contender, pruned_pins: Pins) -> tuple[str, Attempt]:
    """Writes the spec and plans it anew. If the shortest form does not fit, tries longer ones."""
    attempt = best.attempt
    analysis = attempt.plan.analysis
    # The attempt has the micro-batches and the tiles that the search chose.
    spec = replace(best.spec, stages=attempt.plan.spec.stages, tiles=attempt.plan.spec.tiles)
    if spec.placing_axes:
        alternatives = [pins_for_stages(pruned_pins, analysis), attempt.pins]
    else:
        alternatives = [pruned_pins, attempt.pins] if spec.tiles else [pruned_pins]
    for pins in alternatives:
        for use_globs in (True, False):
            text = writing.spec_text(spec, pins, analysis, use_globs)
            if not pins and not attempt.pins:
                return text, attempt  # The text adds nothing to the spec that was planned.
            written = parse_spec(text, "the spec that was found")
            # A key under `tensors` can keep the analysis from fusing ops, so it needs a new one.
            adds_tensors = len(written.tensors) > len(spec.tensors)
            analysed = load(written) if adds_tensors else analysis
            final = Attempt.of(pins, make_plan(analysed, written, attempt.plan.topology))
            if final.fits:
                return text, final
    raise NothingFits(*wording.shortfall(final.plan))
