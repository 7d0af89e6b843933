"""The layout search, on small models."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from dtx import api
from dtx.errors import InputError, RunError, SpecError
from dtx.machine import ROUND_FIGURES
from dtx.planning.cost.timing import Timer
from dtx.planning.plan import Plan, make_plan
from dtx.planning.request import Request
from dtx.planning.resolve.pins import tensor_names
from dtx.planning.resolve.resolved_spec import resolve_spec
from dtx.planning.topology import ONE_PROCESS, Topology
from dtx.search.attempts import excess
from dtx.search.capacities import with_capacities
from dtx.search.ilp.building import formulate
from dtx.search.ilp.candidates import Candidates
from dtx.search.ilp.highs import GAP
from dtx.search.ilp.pricing import Pricer
from dtx.search.ilp.problem import Budget, Decision, Problem, Term
from dtx.search.ilp.repeats import representatives
from dtx.search.ilp.solver import Solver
from dtx.search.meshes import meshes_of
from dtx.search.searching import NothingFits, search
from dtx.spec import parse_spec, read_spec
from dtx.spec.globs import shorten
from tests.support import export, normal


def rates(**overrides):
    return Topology(machine=ROUND_FIGURES.with_overrides(**overrides))


SLOW_DEVICES = rates(flops=1e9)  # so that splitting the work of a tiny model pays


def find(model, spec, topology=SLOW_DEVICES, devices=None, time_limit=600, **limits):
    sizes = {name: size if isinstance(size, tuple) else (size,) for name, size in limits.items()}
    spec = with_capacities(read_spec(spec), **sizes)
    return search(Request(model).analyze, spec, topology, devices, time_limit)


def layouts(plan):
    return {weight.name: plan.layout(weight.handle).to_json() for weight in plan.model.weights}


def input_layout(plan, key):
    return plan.layout(plan.model.functions[0].inputs[key]).to_json()


def kinds(plan):
    return [transfer.step.kind for transfer in plan.signatures[0].costs.transfers]


@pytest.fixture(scope="module")
def two_layers(tmp_path_factory):
    weights = {"up": normal(24, 96), "down": normal(96, 12)}
    return export(
        tmp_path_factory.mktemp("m"),
        lambda x, up, down: x @ up @ down,
        {"x": ([None, 24],)},
        weights,
    )


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    """Twelve residual blocks, each gated by the halves of one fused product."""

    def model(x, *weights):
        for fused, out in zip(weights[::2], weights[1::2], strict=True):
            gate, value = tf.split(x @ fused, 2, 1)
            x = x + (tf.nn.sigmoid(gate) * value) @ out
        return x

    shapes = {"fused/kernel": (32, 256), "out/kernel": (128, 32)}
    weights = {
        f"net/block_{at}/{name}": normal(*shape) / 16
        for at in range(12)
        for name, shape in shapes.items()
    }
    return export(tmp_path_factory.mktemp("m"), model, {"x": ([None, 32],)}, weights)


@pytest.fixture(scope="module")
def convolutions(tmp_path_factory):
    def model(image, first, second):
        return tf.nn.conv2d(tf.nn.relu(tf.nn.conv2d(image, first, 1, "SAME")), second, 1, "SAME")

    weights = {"first": normal(3, 3, 3, 16), "second": normal(3, 3, 16, 16)}
    return export(tmp_path_factory.mktemp("m"), model, {"image": ([None, None, None, 3],)}, weights)


def every_plan(model, given, topology=SLOW_DEVICES):
    """The real plan for each way of pinning the input, the weights and the output.

    On a mesh with one axis, the first product is pinned in each way too.
    """
    analysis = Request(model).analyze(read_spec(given))
    products = [value.name for value in tensor_names(analysis) if value.producer.op == "MatMul"]
    axes = list(given["mesh"])
    places = [
        ("inputs", "x"),
        ("outputs", "out0"),
        *(("variables", each.name) for each in analysis.model.weights),
    ]
    places = [place for place in places if place[0] not in given] + [("tensors", products[0])] * (
        len(axes) == 1
    )
    options = [
        [
            [axis for axis, at in zip(axes, choice, strict=True) if at == dim] or None
            for dim in (0, 1)
        ]
        for choice in itertools.product((None, 0, 1), repeat=len(axes))
    ]
    for choice in itertools.product(options, repeat=len(places)):
        spec = dict(given)
        for (section, name), layout in zip(places, choice, strict=True):
            spec[section] = spec.get(section, {}) | {name: layout}
        yield make_plan(analysis, read_spec(spec), topology)


@pytest.mark.slow
@pytest.mark.parametrize(
    "given",
    [
        {"mesh": {"m": 4}, "shapes": {"x": [4, 24]}},
        {"mesh": {"m": 3}, "shapes": {"x": [500, 24]}},
        {
            "mesh": {"m": 4},
            "shapes": {"x": [32, 24]},
            "inputs": {"x": [None, "m"]},
            "outputs": {"out0": [None, None]},
        },
        {
            "mesh": {"d": 2, "m": 2},
            "shapes": {"x": [16, 24]},
            "inputs": {"x": ["d", None]},
            "outputs": {"out0": None},
        },
    ],
)
def test_it_finds_the_optimum_of_all_specs(two_layers, given):
    plans = list(every_plan(two_layers, given))
    weights, memory = (
        sorted({measure(plan) for plan in plans})
        for measure in (Plan.most_weights, Plan.most_memory)
    )
    budgets = [
        {},
        {},
        *({"weights": weights[at]} for at in (0, 1, -2)),
        {"memory": memory[len(memory) // 4]},
    ]
    optima = set()

    def seconds(plan, topology):
        """Without overlap, of which the solver knows nothing."""
        (signature,) = plan.signatures
        return Timer(topology, signature.cost_model).call_seconds(signature.partitioned.program)

    for budget, topology in zip(
        budgets, itertools.cycle((SLOW_DEVICES, ONE_PROCESS, rates(flops=1e9, latency=0)))
    ):
        optimum = min(
            seconds(plan, topology) for plan in plans if not any(excess(plan, Budget(**budget)))
        )
        found = find(two_layers, given, topology, **budget)
        assert not any(excess(found.plan, Budget(**budget)))
        assert found.plan.seconds() <= optimum * (1 + GAP), (budget, topology)
        optima.add(optimum)
    assert len(optima) > 3


@pytest.mark.parametrize("seed", range(12))
def test_the_solver_agrees_with_enumeration_on_random_tables(seed):
    random = np.random.default_rng(seed)
    decisions = [Decision(str(at), at, int(random.integers(1, 5))) for at in range(6)]
    pairs = [pair for pair in itertools.permutations(decisions, 2) if random.random() < 0.3]
    seconds = [Term(key, random.integers(1, 9, [d.count for d in key]) * 1e-4) for key in pairs]
    weights = [Term((each,), random.integers(1, 99, each.count) * 1.0) for each in decisions]
    problem = Problem(decisions, seconds, weights)
    limit = int(sum((term.table.min() * 2 + term.table.max()) / 3 for term in weights)) + 1
    every = [
        dict(zip(decisions, each, strict=True))
        for each in np.ndindex(*(d.count for d in decisions))
    ]
    fitting = [each for each in every if sum(term.at(each) for term in weights) <= limit]
    optimum = min(sum(term.at(each) for term in seconds) for each in fitting)
    solution = Solver(problem, representatives(problem, False)).fastest(Budget(limit), np.inf)
    assert solution.choices in fitting
    assert solution.seconds == pytest.approx(optimum)


def test_a_large_batch_is_split_and_nothing_moves(convolutions):
    found = find(
        convolutions, {"mesh": {"a": 4}, "shapes": {"image": [64, 32, 32, 3]}}, ONE_PROCESS
    )
    assert input_layout(found.plan, "image") == ["a", None, None, None]
    assert kinds(found.plan) == [] and "variables" not in found.summary.spec


def test_one_large_image_is_split_in_space(convolutions):
    found = find(
        convolutions, {"mesh": {"a": 4}, "shapes": {"image": [1, 1024, 1024, 3]}}, ONE_PROCESS
    )
    assert input_layout(found.plan, "image") == [None, "a", None, None]
    assert set(kinds(found.plan)) == {"Halo"}


def test_a_table_is_split_only_under_a_limit(tmp_path):
    weights = {"table": normal(4000, 32), "head": normal(32, 4)}
    model = export(
        tmp_path, lambda ids, t, h: tf.gather(t, ids) @ h, {"ids": ([None], tf.int32)}, weights
    )
    assert layouts(find(model, {"mesh": {"a": 4}}, ONE_PROCESS).plan)["table"] == [None, None]
    assert (
        "a" in layouts(find(model, {"mesh": {"a": 4}}, ONE_PROCESS, weights=200_000).plan)["table"]
    )


def test_under_a_limit_the_large_table_of_sparse_features_is_split(tmp_path):
    def function(ids, large, small):
        bags = tf.sparse.from_dense(ids)
        return tf.add_n(
            [tf.nn.safe_embedding_lookup_sparse(table, bags) for table in (large, small)]
        )

    weights = {"large": normal(4000, 32), "small": normal(100, 32)}
    model = export(tmp_path, function, {"ids": ([None, 20], tf.int64)}, weights)
    spec = {"mesh": {"a": 4}, "inputs": {"ids": ["a", None]}, "samples": {"ids": [256, 20]}}
    plan = find(model, spec, ONE_PROCESS, weights=200_000).plan
    assert "a" in layouts(plan)["large"] and plan.most_weights() <= 200_000
    assert (
        plan.signatures[0].costs.communication < 256 * 20 * 32 * 4 / 2
    )  # half of what the rows weigh


def test_weights_are_gathered_for_use_when_the_batch_is_large(two_layers):
    found = find(two_layers, {"mesh": {"a": 4}, "samples": {"x": [8192, 24]}}, weights=3456)
    assert input_layout(found.plan, "x") == ["a", None]
    assert kinds(found.plan) == ["AllGather", "AllGather"]


def test_repeated_layers_share_decisions_and_globs(blocks):
    spec = {
        "mesh": {"m": 4},
        "shapes": {"x": [2, 32]},
        "inputs": {"x": None},
        "outputs": {"out0": None},
    }
    found = find(blocks, spec, weights=12 * 12288)
    assert '"*/fused/kernel": [null, {axes: m, groups: 2}]' in found.summary.spec
    assert '"*/out/kernel": [m, null]' in found.summary.spec
    assert len(found.plan.spec.variables) == 2 and not found.plan.spec.tensors
    assert kinds(found.plan) == ["AllReduce"] * 12

    resolved = resolve_spec(found.plan.analysis, read_spec(spec), searching=True)
    problem = formulate(resolved, Candidates(resolved), Pricer(ONE_PROCESS), Budget()).problem
    assert len(problem.decisions) < len(resolved.constraints)
    assert (
        len(set(representatives(problem, merge_layers=True).values())) < len(problem.decisions) / 2
    )


def test_pins_shapes_and_limits_are_kept(blocks):
    given = {
        "mesh": {"m": 4},
        "shapes": {"x": [2, None]},
        "variables": {"*/block_3/*/kernel": "replicated", "net/block_5/out/kernel": [None, "m"]},
        "tensors": {"add_7": [None, "m"]},
        "limits": {"max_device_weights": "200KiB", "max_collectives": 99, "allow_fallbacks": False},
    }
    found = find(blocks, given)
    before, after = read_spec(given), parse_spec(found.summary.spec, "found")
    for section in ("variables", "tensors"):
        assert {(p.key, p.layout) for p in getattr(before, section)} <= {
            (p.key, p.layout) for p in getattr(after, section)
        }
    assert layouts(found.plan)["net/block_3/fused/kernel"] == [None, None]
    assert layouts(found.plan)["net/block_5/out/kernel"] == [None, "m"]
    assert found.plan.most_weights() <= after.limits.max_device_weights.value[0] == 200 * 1024
    assert (after.limits.max_collectives.value, after.limits.allow_fallbacks.value) == (99, False)
    assert after.shapes[0].sizes == (2, None)


def test_the_comments_give_the_costs_of_planning_the_spec_anew(blocks, tmp_path):
    found = find(blocks, {"mesh": {"d": 2, "m": 2}}, memory=300_000)
    (tmp_path / "found.yaml").write_text(found.summary.spec)
    signature = api.analyze(blocks, spec=tmp_path / "found.yaml")["signatures"]["serving_default"]
    collectives = len(signature["collectives"])
    comments = found.summary.spec.replace("\n#  ", "")
    assert f" {signature['communication_bytes']:,} bytes in {collectives} collectives" in comments
    assert signature["peak_device_bytes"] == found.plan.most_memory() <= 300_000
    assert (
        find(blocks, {"mesh": {"d": 2, "m": 2}}, memory=300_000).summary.spec == found.summary.spec
    )


def test_the_slow_axis_carries_no_traffic(two_layers):
    spec = {"mesh": {"a": 2, "b": 2}, "samples": {"x": [8, 24]}}
    for slow, fast in ("ab", "ba"):
        found = find(two_layers, spec, rates(flops=1e9, axis_bandwidths={slow: 1e3}), weights=6912)
        assert {
            axis for each in found.plan.signatures[0].costs.transfers for axis in each.step.axes
        } == {fast}


def test_three_axes_are_assigned_one_at_a_time(two_layers):
    found = find(
        two_layers,
        {"mesh": {"a": 2, "b": 2, "c": 2}, "samples": {"x": [64, 24]}},
        weights=13824 // 8,
    )
    assert found.plan.most_weights() == 13824 // 8
    assert found.plan.signatures[0].costs.flops.max() == 2 * 64 * (24 * 96 + 96 * 12) / 8


def test_meshes_are_compared(two_layers):
    # One axis cannot split both the batch of 2 and the weights.
    spec = {"shapes": {"x": [2, 24]}, "inputs": {"x": ["data", None]}}
    found = find(two_layers, spec, devices=8)
    assert dict(found.plan.mesh) == {"data": 2, "x": 4}
    assert {"data=8", "data=4,x=2"} <= {each.name for each in found.summary.candidates}
    assert list(map(str, meshes_of(16, read_spec(None), {}))) == ["x=16", "x=8,y=2", "x=4,y=4"]
    named = meshes_of(4, read_spec(None), {"fast": 9e9, "slow": 1e9})
    assert list(map(str, named)) == ["fast=4", "slow=4", "fast=2,slow=2"]


def test_signatures_share_the_entries_of_one_key(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(normal(16, 64), name="w")
    serve = tf.function(
        lambda x: {"y": x[:, :16] @ module.w + x[:, -16:] @ module.w}, autograph=False
    )
    signatures = {
        f"s{n}": serve.get_concrete_function(tf.TensorSpec([None, n], name="x")) for n in (24, 32)
    }
    tf.saved_model.save(module, str(tmp_path), signatures=signatures)
    found = find(tmp_path, {"mesh": {"a": 4}, "samples": {"x": [512, None]}})
    assert "samples:\n  x: [512, null]\ninputs:\n  x: [a, null]\n" in found.summary.spec


def test_a_loop_is_priced_by_its_iterations(tmp_path):
    def model(x, w):
        return tf.while_loop(lambda at, _: at < 50, lambda at, y: (at + 1, tf.tanh(y @ w)), (0, x))[
            1
        ]

    path = export(tmp_path, model, {"x": ([8, 64],)}, {"w": normal(64, 64)})

    def transfers(spec, **limits):
        found = find(path, {"mesh": {"a": 4}, **spec}, **limits).plan.signatures[0].costs.transfers
        return [(each.step.kind, each.repeats) for each in found]

    assert transfers({"variables": {"w": ["a", None]}}) == [("AllGather", 1)]
    # A copy that stays for the entire loop does not meet a limit on weights.
    assert [repeats for _, repeats in transfers({}, weights=4096)] == [50]


@pytest.mark.parametrize("limit", ["weights", "memory"])
def test_the_least_that_fits_is_named_and_fits(two_layers, limit):
    spec = {"mesh": {"m": 4}, "samples": {"x": [64, 24]}}
    with pytest.raises(NothingFits, match=r"weight up \[") as error:
        find(two_layers, spec, **{limit: 1000})
    least = int(str(error.value).partition(f"Pass --max-device-{limit} ")[2].partition(",")[0])
    measure = {"weights": Plan.most_weights, "memory": Plan.most_memory}[limit]
    assert measure(find(two_layers, spec, **{limit: least}).plan) == least
    assert least <= min(map(measure, every_plan(two_layers, spec)))


def test_a_pin_that_stands_in_the_way_is_named(two_layers, tmp_path):
    (tmp_path / "given.yaml").write_text("mesh: {m: 4}\nvariables:\n  up: replicated\n")
    with pytest.raises(
        NothingFits, match=r"9.0 KiB  weight up replicated at m=0, pinned at .*given.yaml:3"
    ) as error:
        find(two_layers, tmp_path / "given.yaml", weights=5000)
    # The least is a stage that holds nothing else.
    assert "9.0 KiB, on the mesh m=4 with stages along m" in str(
        error.value
    ) and "mesh axis" not in str(error.value)


def test_bad_input_is_refused(two_layers):
    with pytest.raises(SpecError, match="--devices 8"):
        find(two_layers, None)
    with pytest.raises(SpecError, match="matches no variable"):
        find(two_layers, {"mesh": {"m": 2}, "variables": {"upp": None}})
    with pytest.raises(InputError, match=r"axis 'modle'.*Nearest: model"):
        find(two_layers, {"mesh": {"model": 2}}, rates(axis_bandwidths={"modle": 1e9}))
    with pytest.raises(RunError, match="--time-limit"):
        find(two_layers, {"mesh": {"m": 2}}, time_limit=0, weights=1000)


def test_globs_match_only_what_they_should():
    names = [
        f"net/layer_{at}/{part}/kernel" for at in (0, 1, 10) for part in ("lin1", "lin2", "a[0]")
    ]
    aliases = {name: [name] for name in names} | {"other": ["other", "old/lin2/kernel"]}
    wanted = {name: name.split("/")[2] for name in names}
    assert shorten(wanted, aliases) == {
        "*/lin1/kernel": "lin1",
        "*/layer*/lin2/kernel": "lin2",
        "*/a[[]0]/kernel": "a[0]",
    }
    assert shorten({names[0]: 1}, aliases) == {names[0]: 1}
    layers = {f"net/layer_{at}/add": at == 5 for at in range(6)}
    assert shorten(layers, {name: [name] for name in layers}) == {
        "*/layer*/add": False,
        "net/layer_5/add": True,
    }
