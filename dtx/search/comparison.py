"""Plans the candidates of a search: one device, plain replicas, and the best found on each mesh."""

import enum
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dtx.analysis.analysis import Analysis
from dtx.ir import dims
from dtx.planning.request import ONE_DEVICE
from dtx.planning.resolve.default_split import DefaultSplit
from dtx.planning.resolve.resolved_spec import ResolvedSpec, resolve_spec
from dtx.progress import Progress
from dtx.search.attempts import Attempt, PinKey, Pins, Setting
from dtx.search.capacities import total_budget, with_machine_memory, with_one_size
from dtx.search.ilp.problem import Budget
from dtx.search.on_mesh import MeshSearch, Outcome
from dtx.search.staging import StagedSearch, resolve_unstaged
from dtx.search.tiling import TileSearch
from dtx.sharding import DimLayout, Layout, Mesh
from dtx.spec import Sizes, Spec

Loader = Callable[[Spec], Analysis]

# Each mesh but the last may take this share of the time that is left. The quickest come first.
_TIME_SHARE = 0.5


class Origin(enum.Enum):
    """How a candidate's layouts came about."""

    SEARCHED = enum.auto()
    ONE_DEVICE = enum.auto()
    REPLICAS = enum.auto()  # Every device has all weights, and a part of the batch.


@dataclass(frozen=True)
class Contender:
    """A variant of the user's spec, with a mesh and samples, and the layouts for it."""

    spec: Spec
    outcome: Outcome
    origin: Origin = Origin.SEARCHED
    may_win: bool = True  # False if it is only shown, since it ignores what the user asked for.

    @property
    def attempt(self) -> Attempt:
        return self.outcome.attempt

    @property
    def devices(self) -> int:
        return self.attempt.plan.mesh.devices


class Comparison:
    """Collects contenders, all priced at the input sizes that suit the mesh of `first`."""

    def __init__(self, load: Loader, first: Spec, setting: Setting, progress: Progress) -> None:
        self._load = load
        self._setting = setting
        self._progress = progress
        # Keyed by whether the spec has `stages` or `place`, since `unstack_caches` runs only then.
        analysis = load(first)
        self._analyses = {bool(first.placing_axes): analysis}
        if not any(node.is_loop for node in analysis.model.nodes):
            self._analyses = {False: analysis, True: analysis}
        self.samples = _sample_sizes(self._resolve(first)) or first.samples
        self.contenders: list[Contender] = []
        self._searched: dict[tuple[Mesh | None, object], Spec] = {}
        self._has_result: set[tuple[Mesh | None, object]] = set()

    @property
    def without_result(self) -> list[Spec]:
        """The variants for which time ran out, or on which no layouts agree with the pins."""
        return [spec for key, spec in self._searched.items() if key not in self._has_result]

    def on_devices(self, devices: int) -> list[Contender]:
        """The contenders with this many devices that may win."""
        return [each for each in self.contenders if each.may_win and each.devices == devices]

    # Plans that need no search. They are made however little time is left.

    def add_one_device(self, spec: Spec) -> Contender:
        """Where devices differ, it is the largest."""
        plain = with_one_size(_without_layouts(spec, ONE_DEVICE), max)
        return self._add_plain(plain, {}, Origin.ONE_DEVICE, may_win=False)

    def add_replicas(self, variant: Spec) -> None:
        """`variant` is the first of those that are searched for some number of devices."""
        mesh = variant.mesh
        assert mesh is not None
        if variant.placing_axes:
            mesh = Mesh({"data": mesh.devices})
        plain = with_one_size(_without_layouts(variant, mesh), min)
        may_win = not (variant.pins or variant.placing_axes or variant.tiles)
        if pins := _batch_pins(self._analysis(plain), mesh):
            self._add_plain(plain, pins, Origin.REPLICAS, may_win)

    def _add_plain(self, spec: Spec, pins: Pins, origin: Origin, may_win: bool) -> Contender:
        spec = self._completed(spec)
        attempt = self._setting.attempt(self._analysis(spec), spec, pins)
        self.contenders.append(Contender(spec, Outcome(attempt), origin, may_win))
        return self.contenders[-1]

    # Searching

    def search(self, variants: Sequence[Spec], until_one_fits: bool = False) -> None:
        """Searches on those of the variants that have not been searched yet."""
        left = [each for each in variants if (each.mesh, each.stages) not in self._searched]
        left.sort(key=_searched_axes)
        self._progress.count(len(left), "meshes")
        for position, variant in enumerate(left):
            self._progress.reach(position)
            key = (variant.mesh, variant.stages)
            self._searched[key] = variant
            # A mesh with nothing to split takes a plan or two, and may be the only one that fits.
            if _searched_axes(variant) and self._setting.deadline.has_passed():
                continue
            is_last = position == len(left) - 1 and not until_one_fits
            variant = self._completed(variant)
            outcome = self._search_variant(
                variant, self._setting.part(1 if is_last else _TIME_SHARE)
            )
            if outcome:
                self._has_result.add(key)
                self.contenders.append(Contender(variant, outcome))
                if until_one_fits and outcome.attempt.fits:
                    return

    def _search_variant(self, variant: Spec, setting: Setting) -> Outcome | None:
        untiled = replace(variant, tiles=())
        resolved = self._resolve(variant)
        unstaged = replace(resolved, spec=replace(resolved.spec, tiles=()))

        def search_layouts(budget: Budget) -> Outcome | None:
            if variant.placing_axes:
                return StagedSearch(unstaged, untiled, setting, budget).run()
            return MeshSearch(unstaged, setting, budget).run()

        budget = total_budget(variant)
        tightest = search_layouts(budget)
        if tightest is None or not (variant.tiles or tightest.attempt.excess.memory):
            return tightest

        # Tiles may make room for faster layouts than those that come nearest to the limit alone.
        outcomes = [tightest]
        if budget.memory is not None and unstaged.mesh.devices > 1:
            only_weights = Budget(weights=budget.weights or budget.memory)
            if fastest := search_layouts(only_weights):
                outcomes.insert(0, fastest)
        tiled = []
        for outcome in {frozenset(each.attempt.pins.items()): each for each in outcomes}.values():
            search = TileSearch(outcome.attempt, setting)
            attempt = search.with_tiles(variant.tiles) if variant.tiles else search.run()
            tiled.append(replace(outcome, attempt=attempt))
        return min(tiled, key=lambda outcome: outcome.attempt.rank)

    def _completed(self, variant: Spec) -> Spec:
        return with_machine_memory(replace(variant, samples=self.samples), self._setting.topology)

    def _analysis(self, variant: Spec) -> Analysis:
        has_places = bool(variant.placing_axes)
        if has_places not in self._analyses:
            self._analyses[has_places] = self._load(variant)
        return self._analyses[has_places]

    def _resolve(self, variant: Spec) -> ResolvedSpec:
        analysis = self._analysis(variant)
        if variant.placing_axes:
            resolve_spec(analysis, variant)  # This raises the faults of the `place` section.
        return resolve_unstaged(analysis, variant)


def _searched_axes(variant: Spec) -> int:
    """How many axes the layouts may split over, which decides how long their search takes."""
    assert variant.mesh is not None
    return sum(size > 1 and axis not in variant.placing_axes for axis, size in variant.mesh.items())


def _without_layouts(spec: Spec, mesh: Mesh) -> Spec:
    return replace(
        spec,
        mesh=mesh,
        inputs=(),
        variables=(),
        tensors=(),
        outputs=(),
        stages=None,
        place=(),
        tiles=(),
    )


def _batch_pins(analysis: Analysis, mesh: Mesh) -> Pins:
    """Pins that split the batch over all axes, for the keys that have one in every signature."""
    model = analysis.model
    with_batch = DefaultSplit(model, next(iter(mesh)), mesh.devices).layouts({})
    has_batch: dict[str, bool] = {}
    for function in model.functions:
        for key, value in function.inputs.items():
            has_batch[key] = has_batch.get(key, True) and value in with_batch
    layout = Layout((DimLayout(tuple(mesh)),), ellipsis=1)
    return {PinKey("inputs", key): layout for key in has_batch if has_batch[key]}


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
