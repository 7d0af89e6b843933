"""Programs as plain data, and their Hypothesis strategy. `building.py` says what they mean."""

from dataclasses import dataclass

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.fuzz.arrays import tensor_array
from tests.fuzz.compiled_moves import TOUCHY_IN_XLA
from tests.fuzz.features import FEATURES
from tests.fuzz.jax_moves import JAX_MOVES
from tests.fuzz.moves import DTYPES, MOVES
from tests.fuzz.plan_moves import PLAN_MOVES
from tests.fuzz.stateful import STATEFUL_MOVES, StatefulProgram
from tests.fuzz.swept import ELEMENTWISE, SWEPT

SIZES = 4  # inputs share this many sizes


@dataclass(frozen=True)
class Statement:
    move: str  # a key of MOVES or SWEPT, or "loop", "branch", "switch" or "compiled"
    operand: int  # counted back from the latest tensor
    seed: int  # of all its other choices
    body: tuple["Statement", ...] = ()


@dataclass(frozen=True)
class Program:
    inputs: tuple[
        tuple[str, tuple[int, ...]], ...
    ]  # each one's type, and which of the sizes it has
    sizes: tuple[
        tuple[int, int], ...
    ]  # in the first call and in the second. Those that differ are dynamic.
    statements: tuple[Statement, ...]
    mesh: tuple[int, ...]
    pins: int  # a seed of the layouts; 0 leaves the default
    seed: int  # of the elements
    corners: bool  # in the second call: NaN, infinities, signed zeros and indices out of range
    form: str  # in which the expanded model runs
    processes: int  # that the plan is made for
    compile: str
    shares_all: bool  # devices share even the smallest pieces
    stages: int = (
        0  # the size of an axis that no layout uses, along which the model is cut; 0 for none
    )
    micro_batches: int = 1
    places: int = 0  # a seed of the entries under `place`; 0 for none
    tiles: int = 0  # a seed of the counts under `tiles`, and of what their loops keep; 0 for none


_SEEDS = st.integers(0, 9999)


def _spread(options):
    """Hypothesis favours the first few of a long list."""
    return st.integers(0, 2**32).map(lambda number: options[number * 7919 % len(options)])


def _statement(moves, bodies=st.just(())):  # noqa: B008
    return st.builds(Statement, _spread(moves), st.sampled_from([0, 0, 0, 1, 2, 3]), _SEEDS, bodies)


def _stateful_statements(depth, most):
    kinds = [_statement(STATEFUL_MOVES)]
    if depth:
        kinds.append(
            _statement(["loop", "branch", "switch", "call"], _stateful_statements(depth - 1, 3))
        )
    return st.integers(2, most).flatmap(lambda count: st.tuples(*[st.one_of(kinds)] * count))


def _statements(depth, most):
    kinds = [
        _statement(list(MOVES)),
        _statement([name for name in SWEPT if name not in ELEMENTWISE]),
        _statement(list(SWEPT)),
        _statement([*FEATURES, *[tensor_array.__name__] * 3]),
    ]
    kinds.append(_statement(JAX_MOVES))
    touchy = st.lists(_statement(TOUCHY_IN_XLA), min_size=1, max_size=2).map(tuple)
    kinds.append(_statement(["compiled"], touchy))
    kinds.append(_statement(PLAN_MOVES))
    if depth:
        kinds.append(
            _statement(["loop", "branch", "switch", "compiled"], _statements(depth - 1, 3))
        )
    weighted = st.sampled_from([0, 1, 0, 2, 0, 1, 0, 2, 3, 4, 5, 5, 6, len(kinds) - 1]).flatmap(
        kinds.__getitem__
    )
    return st.integers(1, most).flatmap(lambda count: st.tuples(*[weighted] * count))


_RANKS = st.sampled_from([2, 1, 2, 3, 2, 1, 3, 4, 0, 9])
_SHAPES = _RANKS.flatmap(lambda rank: st.tuples(*[st.integers(0, SIZES - 1)] * rank))
_TYPES = st.sampled_from(["float32"] * 8 + ["int32"] * 2 + DTYPES)
_SIZE = st.tuples(
    st.sampled_from([4, 2, 3, 6, 5, 8, 1]), st.sampled_from([None, None, 1, 0, 2, 3, 7])
)
_MESHES = st.sampled_from(
    [(2,), (3,), (4,), (2, 2), (2, 2), (2, 3), (3, 2), (2, 2, 2), (2, 1, 3), (5,), (1,)]
)
PROGRAMS = st.builds(
    Program,
    st.lists(st.tuples(_TYPES, _SHAPES), min_size=1, max_size=3).map(tuple),
    st.tuples(
        *[_SIZE.map(lambda pair: (pair[0], pair[0] if pair[1] is None else pair[1]))] * SIZES
    ),
    _statements(depth=2, most=6),
    _MESHES,
    st.integers(1, 9999) | _SEEDS,
    _SEEDS,
    st.booleans(),
    st.sampled_from(["linked", "linked", "linked", "optimised", "separate"]),
    st.sampled_from([1, 1, 2]),
    st.sampled_from(["auto", "auto", "on", "off"]),
    st.booleans(),
    st.sampled_from([0, 0, 0, 2, 3]),
    st.sampled_from([1, 1, 1, 2, 3]),
    st.just(0) | _SEEDS,
    st.just(0) | _SEEDS,
)
STATEFUL_PROGRAMS = st.builds(
    StatefulProgram,
    _stateful_statements(depth=2, most=5),
    _SEEDS,
    st.booleans(),
    st.booleans(),
    st.booleans(),
    st.sampled_from([(2,), (2, 2), (3,), (4,), (1,)]),
    st.sampled_from(["auto", "auto", "on"]),
    st.sampled_from([1, 1, 1, 2]),
    st.sampled_from([1, 1, 1, 2]),
)


def for_programs(count, number, check, shrink=True, programs=PROGRAMS):
    """Call `check` on this many programs from the seed `number`. One that fails is shrunk."""
    phases = [Phase.generate, *[Phase.shrink] * shrink]
    tried, has_failed = set(), False

    @seed(number)
    @settings(
        max_examples=10 * count,
        phases=phases,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(programs)
    def each(program):
        nonlocal count, has_failed
        # Hypothesis mostly makes small changes to what it has drawn. Until it shrinks, only new
        # statements count.
        is_new = 3 * len(tried.intersection(program.statements)) <= len(program.statements)
        if has_failed or (count and is_new):
            tried.update(program.statements)
            was_shrinking, has_failed, count = has_failed, True, count - 1
            check(program)
            has_failed = was_shrinking

    each()
