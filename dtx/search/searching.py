"""The entry point of the search. It compares meshes, and writes the best layouts as a spec.

The costs that it reports come from planning that spec anew, as any other command would.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dtx.analysis.analysis import Analysis
from dtx.errors import Fault, InputError, NothingFits, RunError, SpecError, nearest
from dtx.ir import dims
from dtx.planning.cost.timing import Rates
from dtx.planning.guesses import Guesses
from dtx.planning.plan import Plan, make_plan
from dtx.planning.resolve.resolved_spec import NO_MESH, ResolvedSpec, resolve_spec
from dtx.progress import SILENT, Progress
from dtx.report.over_limit import oversized_weights
from dtx.search import wording, writing
from dtx.search.attempts import Pins, excess
from dtx.search.ilp.highs import GAP
from dtx.search.ilp.problem import Budget
from dtx.search.meshes import arrangements
from dtx.search.on_mesh import MeshSearch, Outcome
from dtx.search.staging import StagedSearch, least_slowdown, pins_for_stages, resolve_unstaged
from dtx.search.tiling import TileSearch
from dtx.spec import Limit, Sizes, Spec, parse_spec
from dtx.spec.writing import amount_line
from dtx.text import listed

TIME_LIMIT = 120.0  # In seconds.
# A mesh with added stages gets this share of the time of a mesh without, which has more layouts to
# compare.
_STAGED_TIME_SHARE = 0.25

Loader = Callable[[Spec], Analysis]


@dataclass(frozen=True)
class SearchResult:
    """The result of a search."""

    text: str  # The spec, as YAML.
    plan: Plan  # The plan of that spec.
    summary: list[str]  # The sentences of the spec's opening comment.
    seconds: float  # The plan's estimated time.
    bound: float  # No candidate takes less time.
    timed_out: bool
    assumed: list[str]  # The samples that the user did not give, as INPUT=SIZES.
    guesses: list[str]  # The other guesses behind the costs, as entries of `assume`.


class _Result(NamedTuple):
    """A variant of the user's spec, with a mesh and samples, and what the search found for it."""

    spec: Spec
    outcome: Outcome


def search(
    load: Loader,
    spec: Spec,
    budget: Budget = Budget(),  # noqa: B008
    rates: Rates = Rates(),  # noqa: B008
    devices: int | None = None,
    time_limit: float = TIME_LIMIT,
    progress: Progress = SILENT,
) -> SearchResult:
    """Finds the fastest layouts that keep what `spec` pins.

    `budget` overrides the spec's limits on memory. With `devices`, it compares the meshes of that
    many devices.
    """
    spec, budget = _merge_limits(spec, budget)
    _check_mesh_options(spec, devices, rates)
    variants = arrangements(spec, devices, rates)
    progress.start("Reading the model")
    comparison = _MeshComparison(load, spec, budget, rates, time_limit)
    comparison.run(variants, progress)
    best = comparison.best()

    progress.start("Shortening the spec")
    pinner = best.outcome.pinner
    pruned = pinner.prune(best.outcome.unstaged, comparison.deadline)
    timed_out = comparison.timed_out or pinner.timed_out
    body, plan = _write_and_replan(load, best, pruned.pins, budget)

    seconds = plan.seconds(rates)
    bound = min(result.outcome.bound for result in comparison.fitting())
    guesses_by_signature = [Guesses(signature, plan.tables) for signature in plan.signatures]
    guesses = _assume_entries(guesses_by_signature)
    has_sizes = spec.samples or spec.real_inputs
    assumed = [] if has_sizes else [_sample_option(sample) for sample in comparison.samples]

    summary = list(wording.cost_lines(plan, rates, guesses_by_signature))
    if devices or len(comparison.verdicts) > 1:
        summary.append(f"For one call of each signature: {'; '.join(comparison.verdicts)}.")
    summary.append(wording.optimality_gap(seconds, bound))
    if timed_out:
        summary.append("The time limit stopped the search, so another run may give other layouts.")
    if guesses:
        summary.append(f"~ marks what rests on the guesses {listed(guesses, separator='; ')}.")
    if assumed:
        summary.append("The samples were not given, and are guesses.")
    return SearchResult(
        text=writing.header_comment(summary) + body,
        plan=plan,
        summary=summary,
        seconds=seconds,
        bound=bound,
        timed_out=timed_out,
        assumed=assumed,
        guesses=guesses,
    )


class _MeshComparison:
    """Searches on each variant of a spec, within one time limit, and picks the best."""

    def __init__(
        self, load: Loader, spec: Spec, budget: Budget, rates: Rates, time_limit: float
    ) -> None:
        self._load = load
        self._spec = spec
        self._budget = budget
        self._rates = rates
        self._time_limit = time_limit
        # Keyed by whether the spec has `stages` or `place`, since `unstack_caches` runs only then.
        self._analyses = {bool(spec.placing_axes): load(spec)}
        self._results: list[_Result] = []
        self.deadline = time.monotonic() + time_limit
        self.samples = spec.samples  # The input sizes at which all meshes are priced.
        self.verdicts: list[str] = []  # A summary phrase for each mesh that was searched.
        self.timed_out = False

    def run(self, variants: Sequence[Spec], progress: Progress) -> None:
        shares = [_STAGED_TIME_SHARE if self._adds_stages(variant) else 1 for variant in variants]
        progress.start("Searching for layouts", len(variants), "meshes", self._time_limit)
        for position, variant in enumerate(variants):
            progress.reach(position)
            if self._adds_stages(variant) and self._cannot_win(variant):
                continue
            self._search_variant(variant, time_share=shares[position] / sum(shares[position:]))

    def fitting(self) -> list[_Result]:
        return [result for result in self._results if result.outcome.attempt.fits]

    def best(self) -> _Result:
        """The first variant that fits and is about as fast as any. Raises if none fits."""
        fitting = self.fitting()
        if not fitting:
            raise self._failure()
        good_enough = min(result.outcome.attempt.seconds for result in fitting) * (1 + GAP)
        return next(result for result in fitting if result.outcome.attempt.seconds <= good_enough)

    def _failure(self) -> Exception:
        if self.timed_out:
            return RunError(
                f"no layouts that fit were found in {self._time_limit:g} s. "
                "Raise --time-limit, or pin more."
            )
        if not self._results:
            return InputError(
                "no layouts agree with the pins: "
                "ops that update variables together need them split alike"
            )
        attempts = (result.outcome.attempt for result in self._results)
        smallest = min(attempts, key=lambda attempt: attempt.rank).plan
        lines = wording.shortfall(smallest, self._budget)
        # Unless the user asked for stages, every axis was tried for splitting weights, so a new
        # axis is no way out.
        if self._spec.stages:
            lines.extend(oversized_weights(smallest))
        return NothingFits(*lines)

    def _adds_stages(self, variant: Spec) -> bool:
        # `arrangements` reuses the spec's own `stages` object, unless it adds stages.
        return variant.stages is not self._spec.stages

    def _cannot_win(self, staged: Spec) -> bool:
        """Whether even equal stages with free transfers would be slower than a known plan."""
        fitting = self.fitting()
        if not fitting:
            return False
        assert staged.mesh is not None and staged.stages is not None
        slowdown = least_slowdown(staged.mesh[staged.stages.axis])
        # All meshes have as many devices, and so the same ideal time.
        least_seconds = self._results[0].outcome.ideal_seconds * slowdown
        return any(result.outcome.attempt.seconds <= least_seconds for result in fitting)

    def _search_variant(self, variant: Spec, time_share: float) -> None:
        """Searches on one mesh, for at most this share of the remaining time."""
        unstaged_spec = self._resolve(replace(variant, samples=self.samples))
        self.samples = _sample_sizes(unstaged_spec) or self.samples
        variant = replace(variant, samples=self.samples)
        # The layouts are searched without tiles.
        unstaged_spec = replace(
            unstaged_spec, spec=replace(unstaged_spec.spec, samples=self.samples, tiles=())
        )

        now = time.monotonic()
        deadline = now + (self.deadline - now) * time_share
        outcome = self._search_layouts(unstaged_spec, variant, self._budget, deadline)
        if outcome and (variant.tiles or outcome.attempt.excess.memory):
            outcome = self._with_tiles(outcome, unstaged_spec, variant, deadline)
        if outcome:
            self._results.append(_Result(variant, outcome))
        self.verdicts.append(wording.verdict(variant, outcome.attempt if outcome else None))

    def _search_layouts(
        self, unstaged: ResolvedSpec, variant: Spec, budget: Budget, deadline: float
    ) -> Outcome | None:
        searcher: StagedSearch | MeshSearch
        if variant.placing_axes:
            untiled = replace(variant, tiles=())
            searcher = StagedSearch(unstaged, untiled, self._rates, budget, deadline)
        else:
            searcher = MeshSearch(unstaged, self._rates, budget, deadline)
        outcome = searcher.run()
        self.timed_out |= searcher.timed_out
        return outcome

    def _with_tiles(
        self, tightest: Outcome, unstaged: ResolvedSpec, variant: Spec, deadline: float
    ) -> Outcome:
        """Adds the spec's tiles to some layouts, or else those that meet the limit on memory.

        Tiles may make room for faster layouts than those that come nearest to the limit alone.
        """
        budget = self._budget
        outcomes = [tightest]
        if budget.memory is not None and unstaged.mesh.devices > 1:
            only_weights = Budget(weights=budget.weights or budget.memory)
            if fastest := self._search_layouts(unstaged, variant, only_weights, deadline):
                outcomes.insert(0, fastest)
        bound = outcomes[0].bound
        tiled = []
        for outcome in {frozenset(each.attempt.pins.items()): each for each in outcomes}.values():
            search = TileSearch(outcome.attempt, self._rates, budget, deadline)
            attempt = search.with_tiles(variant.tiles) if variant.tiles else search.run()
            self.timed_out |= search.timed_out
            tiled.append(replace(outcome, attempt=attempt, bound=bound))
        return min(tiled, key=lambda outcome: outcome.attempt.rank)

    def _resolve(self, variant: Spec) -> ResolvedSpec:
        has_places = bool(variant.placing_axes)
        if has_places not in self._analyses:
            self._analyses[has_places] = self._load(variant)
        analysis = self._analyses[has_places]
        if has_places:
            resolve_spec(analysis, variant)  # This raises the faults of the `place` section.
        return resolve_unstaged(analysis, variant)


def _merge_limits(spec: Spec, budget: Budget) -> tuple[Spec, Budget]:
    """Gives a spec and a budget the same limits on memory. The budget's take precedence."""
    limits = spec.limits
    # These limits come from the command line, so they have no line in the spec.
    if budget.weights is not None:
        limits = replace(limits, max_device_weights=Limit(budget.weights, line=0))
    if budget.memory is not None:
        limits = replace(limits, max_device_memory=Limit(budget.memory, line=0))
    merged = Budget(
        weights=limits.max_device_weights.value if limits.max_device_weights else None,
        memory=limits.max_device_memory.value if limits.max_device_memory else None,
    )
    return replace(spec, limits=limits), merged


def _check_mesh_options(spec: Spec, devices: int | None, rates: Rates) -> None:
    for axis in rates.axis_bandwidths:
        if spec.mesh and axis not in spec.mesh:
            raise InputError(
                f"--bandwidth names the axis {axis!r}, but the mesh is {spec.mesh}."
                f"{nearest(axis, spec.mesh)}"
            )
    if devices is None and spec.mesh is None:
        way_out = "or let dtx choose one with --devices 8. For tiles alone, give --devices 1."
        no_mesh = Fault(f"{NO_MESH.message}, {way_out}")
        raise SpecError([no_mesh, *spec.faults])


def _sample_sizes(resolved: ResolvedSpec) -> tuple[Sizes, ...]:
    """The sizes at which the dynamic inputs are priced, as entries of `samples`.

    Where signatures that share an input's key disagree on a size, it is left open. Where they
    disagree on the rank, the input is left out.
    """
    shapes_by_key: dict[str, set[tuple[int, ...]]] = defaultdict(set)
    dynamic_keys: dict[str, None] = {}
    for signature in resolved.functions:
        for key, value in signature.function.inputs.items():
            shapes_by_key[key].add(tuple(map(signature.cost_model.size, value.dims)))
            if None in dims.static(value.dims):
                dynamic_keys[key] = None
    samples = []
    for key in dynamic_keys:
        shapes = shapes_by_key[key]
        if len({len(shape) for shape in shapes}) == 1:
            by_dim = zip(*shapes, strict=True)
            agreed = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in by_dim)
            samples.append(Sizes(key, agreed, line=0))
    return tuple(samples)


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


def _write_and_replan(
    load: Loader, best: _Result, pruned_pins: Pins, budget: Budget
) -> tuple[str, Plan]:
    """Writes the spec and plans it anew. If the shortest form does not fit, tries longer ones."""
    attempt = best.outcome.attempt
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
            written = parse_spec(text, "the spec that was found")
            # A key under `tensors` can keep the analysis from fusing ops, so it needs a new one.
            adds_tensors = len(written.tensors) > len(spec.tensors)
            plan = make_plan(load(written) if adds_tensors else analysis, written)
            if not any(excess(plan, budget)):
                return text, plan
    raise NothingFits(*wording.shortfall(plan, budget))
