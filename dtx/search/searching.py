"""The whole search: over the meshes, and then to a spec whose costs are those of planning it afresh."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dtx.analysis.analysis import Analysis
from dtx.errors import InputError, NothingFits, RunError, SpecError, nearest
from dtx.ir import dims
from dtx.planning.cost.timing import Rates
from dtx.planning.guesses import Guesses
from dtx.planning.plan import Plan, make_plan
from dtx.planning.resolve.resolved_spec import NO_MESH, ResolvedSpec, resolve_spec
from dtx.report.over_limit import oversized_weights
from dtx.search import writing
from dtx.search.ilp.highs import GAP
from dtx.search.ilp.problem import Budget
from dtx.search.meshes import arrangements
from dtx.search.on_mesh import MeshSearch, Outcome
from dtx.search.pinning import Pins, excess
from dtx.search.staging import StagedSearch, for_stages, least_slowdown, one_part
from dtx.spec import Limit, Sizes, Spec, parse_spec
from dtx.spec.writing import amount_line
from dtx.text import listed

TIME_LIMIT = 120.0  # seconds
_STAGED_SHARE = 0.25  # of the time for a mesh without stages, which has more layouts to weigh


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
    choices = _choices(spec, devices, rates)
    has_samples = bool(spec.samples)
    progress("Reading the model")
    analyses = {
        bool(spec.placing_axes): load(spec)
    }  # Where anything is placed, loops are rewritten for that.
    deadline = time.monotonic() + time_limit
    outcomes: dict[int, Outcome] = {}
    verdicts, timed_out = [], False
    shares = [1 if choice.stages is spec.stages else _STAGED_SHARE for choice in choices]
    for at, choice in enumerate(choices):
        if choice.stages is not spec.stages and _cannot_win(choice, [*outcomes.values()]):
            continue
        progress(f"Searching on the mesh {writing.mesh_title(choice)}")
        choice = replace(choice, samples=spec.samples)
        if (places := bool(choice.placing_axes)) not in analyses:
            analyses[places] = load(choice)
        analysis = analyses[places]
        if places:
            resolve_spec(analysis, choice)  # It raises the faults of `place`.
        resolved = one_part(analysis, choice)
        spec = replace(
            spec, samples=_priced_sizes(resolved) or spec.samples
        )  # All meshes are priced at the same.
        resolved = replace(resolved, spec=replace(resolved.spec, samples=spec.samples))
        choices[at] = choice = replace(choice, samples=spec.samples)
        stop = time.monotonic() + (deadline - time.monotonic()) * shares[at] / sum(shares[at:])
        searcher = (
            StagedSearch(resolved, choice, rates, budget, stop)
            if places
            else MeshSearch(resolved, rates, budget, stop)
        )
        if outcome := searcher.run():
            outcomes[at] = outcome
        verdicts.append(_verdict(choice, outcome))
        timed_out |= searcher.timed_out
    fitting = {at: outcome for at, outcome in outcomes.items() if outcome.attempt.fits}
    if not fitting and timed_out:
        raise RunError(
            f"no layouts that fit were found in {time_limit:g} s. Raise --time-limit, or pin more."
        )
    if not outcomes:
        raise InputError(
            "no layouts agree with the pins: ops that update variables together need them split alike"
        )
    if not fitting:
        smallest = min(outcomes.values(), key=lambda outcome: outcome.attempt.rank)
        # Without stages of the user's, every axis was tried for splitting, and a new one is no way out.
        advice = oversized_weights(smallest.attempt.plan) if spec.stages else ()
        raise NothingFits(*writing.shortfall(smallest.attempt.plan, budget), *advice)

    fastest = min(outcome.attempt.seconds for outcome in fitting.values())
    at, best = next(
        item for item in fitting.items() if item[1].attempt.seconds <= fastest * (1 + GAP)
    )
    progress("Shortening the spec")
    pins = best.pinner.prune(best.layouts, deadline).pins
    timed_out |= best.pinner.timed_out
    chosen = replace(choices[at], stages=best.attempt.plan.spec.stages)
    analysis = best.attempt.plan.analysis
    pinnings = [for_stages(pins, analysis), best.attempt.pins] if chosen.placing_axes else [pins]
    body, plan = _planned_afresh(load, analysis, chosen, pinnings, budget)
    seconds, bound = plan.seconds(rates), min(outcome.bound for outcome in fitting.values())
    summary = [*writing.cost_lines(plan, rates)]
    summary += (
        [f"For one call of each signature: {'; '.join(verdicts)}."]
        if devices or len(verdicts) > 1
        else []
    )
    summary += [writing.distance(seconds, bound)]
    summary += (
        ["The time limit stopped the search, so another run may give other layouts."]
        if timed_out
        else []
    )
    assumed = (
        []
        if has_samples
        else [f"{each.key}={','.join(map(str, each.sizes))}" for each in spec.samples]
    )
    guessed = (
        guess
        for each in plan.signatures
        for guess in Guesses(each).costs
        if guess.section == "assume"
    )
    guesses = list(dict.fromkeys(amount_line(guess.name, guess.value) for guess in guessed))
    summary += (
        [f"~ marks what rests on the guesses {listed(guesses, between='; ')}."] if guesses else []
    )
    summary += ["The samples were not given, and are guesses."] if assumed else []
    return Found(
        writing.comment(summary) + body, plan, summary, seconds, bound, timed_out, assumed, guesses
    )


def _with_limits(spec: Spec, budget: Budget) -> tuple[Spec, Budget]:
    weights = spec.limits.max_device_weights if budget.weights is None else Limit(budget.weights, 0)
    memory = spec.limits.max_device_memory if budget.memory is None else Limit(budget.memory, 0)
    limits = replace(spec.limits, max_device_weights=weights, max_device_memory=memory)
    return replace(spec, limits=limits), Budget(
        weights.value if weights else None, memory.value if memory else None
    )


def _choices(spec: Spec, devices: int | None, rates: Rates) -> list[Spec]:
    for axis in rates.axis_bandwidths:
        if spec.mesh and axis not in spec.mesh:
            raise InputError(
                f"--bandwidth names the axis {axis!r}, but the mesh is {spec.mesh}.{nearest(axis, spec.mesh)}"
            )
    if devices is None and spec.mesh is None:
        raise SpecError([f"{NO_MESH}, or let dtx choose one with --devices 8", *spec.faults])
    return arrangements(spec, devices, rates)


def _cannot_win(staged: Spec, outcomes: Sequence[Outcome]) -> bool:
    """Whether even equal stages on free links would be slower than a plan that is known."""
    if not any(each.attempt.fits for each in outcomes):
        return False
    assert staged.mesh is not None and staged.stages is not None
    least = outcomes[0].floor * least_slowdown(staged.mesh[staged.stages.axis])
    return any(each.attempt.fits and each.attempt.seconds <= least for each in outcomes)


def _priced_sizes(resolved: ResolvedSpec) -> tuple[Sizes, ...]:
    """Of the dynamic inputs, as far as the signatures that share a key agree on them."""
    shapes, dynamic = defaultdict(set), dict[str, None]()
    for part in resolved.functions:
        for key, value in part.function.inputs.items():
            shapes[key].add(tuple(map(part.cost_model.size, value.dims)))
            dynamic |= {key: None} if None in dims.static(value.dims) else {}
    return tuple(
        Sizes(
            key,
            tuple(
                sizes[0] if len({*sizes}) == 1 else None for sizes in zip(*shapes[key], strict=True)
            ),
            0,
        )
        for key in dynamic
        if len({*map(len, shapes[key])}) == 1
    )


def _planned_afresh(
    load: Callable[[Spec], Analysis],
    analysis: Analysis,
    spec: Spec,
    pinnings: Sequence[Pins],
    budget: Budget,
) -> tuple[str, Plan]:
    """The first that fits. A key under `tensors` can keep the analysis from fusing ops, so it needs a new one."""
    for pins, use_globs in itertools.product(pinnings, (True, False)):
        text = writing.spec_text(spec, pins, analysis, use_globs)
        written = parse_spec(text, "the spec that was found")
        plan = make_plan(
            load(written) if len(written.tensors) > len(spec.tensors) else analysis, written
        )
        if not any(excess(plan, budget)):
            return text, plan
    raise NothingFits(*writing.shortfall(plan, budget))


def _verdict(spec: Spec, outcome: Outcome | None) -> str:
    title = writing.mesh_title(spec)
    if outcome is None:
        return f"{title} gave no result"
    attempt = outcome.attempt
    return f"{title} {f'takes {writing.duration(attempt.seconds)}' if attempt.fits else 'does not fit'}"
