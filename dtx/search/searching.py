"""The whole search: over the meshes, and then to a spec whose costs are those of planning it afresh."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from dtx.analysis.analysis import Analysis
from dtx.errors import InputError, NothingFits, RunError, SpecError, nearest
from dtx.ir import dims
from dtx.planning.guesses import Guesses
from dtx.planning.plan import Plan, make_plan
from dtx.planning.setting import NO_MESH, Setting, make_setting
from dtx.planning.timing import Rates
from dtx.search import writing
from dtx.search.highs import GAP
from dtx.search.meshes import meshes_of
from dtx.search.on_mesh import MeshSearch, Outcome
from dtx.search.pinning import Pins, excess
from dtx.search.problem import Budget
from dtx.sharding import Mesh
from dtx.spec import Limit, Sizes, Spec, parse_spec
from dtx.spec.writing import amount_line
from dtx.text import listed

TIME_LIMIT = 120.0  # seconds


@dataclass(frozen=True)
class Found:
    text: str  # the spec
    plan: Plan  # of that text
    summary: list[str]  # the text's opening comment
    seconds: float  # the plan's estimate
    bound: float  # no candidate takes less
    timed_out: bool
    assumed: list[str]  # the samples that the user did not state, as INPUT=SIZES
    guesses: list[str]  # what else the costs rest on, as entries of `assume`


def search(
    load: Callable[[Spec], Analysis],
    spec: Spec,
    budget: Budget = Budget(),  # noqa: B008
    rates: Rates = Rates(),  # noqa: B008
    devices: int | None = None,
    time_limit: float = TIME_LIMIT,
    progress: Callable[[str], None] = lambda doing: None,
) -> Found:
    """The fastest layouts that keep what `spec` pins. `budget` overrides the spec's limits on memory."""
    spec, budget = _with_limits(spec, budget)
    meshes = _meshes(spec, devices, rates)
    has_samples = bool(spec.samples)
    progress("Reading the model")
    analysis = load(spec)
    deadline = time.monotonic() + time_limit
    outcomes: dict[Mesh, Outcome] = {}
    settings, timed_out = {}, False
    for done, mesh in enumerate(meshes):
        progress(f"Searching on the mesh {mesh}")
        setting = make_setting(analysis, replace(spec, mesh=mesh), searching=True)
        spec = replace(spec, samples=_priced_sizes(setting) or spec.samples)  # All meshes are priced at the same.
        settings[mesh] = replace(setting, spec=replace(spec, mesh=mesh))
        share = (deadline - time.monotonic()) / (len(meshes) - done)
        searcher = MeshSearch(settings[mesh], rates, budget, time.monotonic() + share)
        if outcome := searcher.run():
            outcomes[mesh] = outcome
        timed_out |= searcher.timed_out
    fitting = {mesh: outcome for mesh, outcome in outcomes.items() if outcome.attempt.fits}
    if not fitting and timed_out:
        raise RunError(f"no layouts that fit were found in {time_limit:g} s. Raise --time-limit, or pin more.")
    if not outcomes:
        raise InputError("no layouts agree with the pins: ops that update variables together need them split alike")
    if not fitting:
        smallest = min(outcomes.values(), key=lambda outcome: outcome.attempt.rank)
        raise NothingFits(*writing.shortfall(smallest.attempt.plan, budget))

    fastest = min(outcome.attempt.seconds for outcome in fitting.values())
    mesh, best = next(item for item in fitting.items() if item[1].attempt.seconds <= fastest * (1 + GAP))
    progress("Shortening the spec")
    pins = best.pinner.prune(best.attempt, deadline).pins
    timed_out |= best.pinner.timed_out
    body, plan = _planned_afresh(load, settings[mesh], pins, budget)
    seconds, bound = plan.seconds(rates), min(outcome.bound for outcome in fitting.values())
    summary = [*writing.cost_lines(plan, rates)]
    summary += (
        [f"For one call of each signature: {'; '.join(_verdict(each, outcomes.get(each)) for each in meshes)}."]
        if devices
        else []
    )
    summary += [writing.distance(seconds, bound)]
    summary += ["The time limit stopped the search, so another run may give other layouts."] if timed_out else []
    assumed = [] if has_samples else [f"{each.key}={','.join(map(str, each.sizes))}" for each in spec.samples]
    guessed = (guess for each in plan.signatures for guess in Guesses(each).costs if guess.section == "assume")
    guesses = list(dict.fromkeys(amount_line(guess.name, guess.value) for guess in guessed))
    summary += [f"~ marks what rests on the guesses {listed(guesses, between='; ')}."] if guesses else []
    summary += ["The samples were not given, and are guesses."] if assumed else []
    return Found(writing.comment(summary) + body, plan, summary, seconds, bound, timed_out, assumed, guesses)


def _with_limits(spec: Spec, budget: Budget) -> tuple[Spec, Budget]:
    weights = spec.limits.max_device_weights if budget.weights is None else Limit(budget.weights, 0)
    memory = spec.limits.max_device_memory if budget.memory is None else Limit(budget.memory, 0)
    limits = replace(spec.limits, max_device_weights=weights, max_device_memory=memory)
    return replace(spec, limits=limits), Budget(weights.value if weights else None, memory.value if memory else None)


def _meshes(spec: Spec, devices: int | None, rates: Rates) -> list[Mesh]:
    for axis in rates.axis_bandwidths:
        if spec.mesh and axis not in spec.mesh:
            raise InputError(
                f"--bandwidth names the axis {axis!r}, but the mesh is {spec.mesh}.{nearest(axis, spec.mesh)}"
            )
    if devices is not None:
        return meshes_of(devices, spec, rates)
    if spec.mesh is None:
        raise SpecError([f"{NO_MESH}, or let dtx choose one with --devices 8", *spec.faults])
    return [spec.mesh]


def _priced_sizes(setting: Setting) -> tuple[Sizes, ...]:
    """Of the dynamic inputs, as far as the signatures that share a key agree on them."""
    shapes, dynamic = defaultdict(set), dict[str, None]()
    for part in setting.parts:
        for key, value in part.function.inputs.items():
            shapes[key].add(tuple(map(part.meter.size, value.dims)))
            dynamic |= {key: None} if None in dims.static(value.dims) else {}
    return tuple(
        Sizes(key, tuple(sizes[0] if len({*sizes}) == 1 else None for sizes in zip(*shapes[key], strict=True)), 0)
        for key in dynamic
        if len({*map(len, shapes[key])}) == 1
    )


def _planned_afresh(load: Callable[[Spec], Analysis], setting: Setting, pins: Pins, budget: Budget) -> tuple[str, Plan]:
    """A key under `tensors` can keep the analysis from fusing ops, so a glob there must be tried on a new one."""
    spec, analysis = setting.spec, setting.analysis
    for use_globs in (True, False):
        text = writing.spec_text(spec, pins, analysis, use_globs)
        written = parse_spec(text, "the spec that was found")
        plan = make_plan(load(written) if len(written.tensors) > len(spec.tensors) else analysis, written)
        if not any(excess(plan, budget)):
            return text, plan
    raise NothingFits(*writing.shortfall(plan, budget))


def _verdict(mesh: Mesh, outcome: Outcome | None) -> str:
    if outcome is None:
        return f"{mesh} gave no result"
    return (
        f"{mesh} takes {writing.duration(outcome.attempt.seconds)}" if outcome.attempt.fits else f"{mesh} does not fit"
    )
