"""The search agrees with the planner on loops, branches and ops that run replicated."""

import math
import random
from dataclasses import replace

import pytest
import tensorflow as tf

from dtx.planning.cost.timing import Timer
from dtx.planning.resolve.resolved_spec import resolve_spec
from dtx.planning.topology import ONE_PROCESS
from dtx.search.ilp.building import formulate
from dtx.search.ilp.candidates import Candidates
from dtx.search.ilp.pricing import Pricer
from dtx.search.ilp.problem import Budget
from dtx.search.ilp.solver import Solver
from dtx.spec import read_spec
from tests.search.test_search import SLOW_DEVICES, find
from tests.support import export, normal


def solved_and_planned_seconds(model, given, topology):
    """The solver's optimum, and the time of the plan that the search ends with, without overlap."""
    # The planner adds some tiny ops of its own, which the solver does not price.
    topology = replace(topology, machine=replace(topology.machine, op_floor=0))
    given = {**given, "stages": {"axis": "s"}, "mesh": {**given["mesh"], "s": 1}}  # no other stages
    plan = find(model, given, topology).plan
    (signature,) = plan.signatures
    planned = Timer(topology, signature.cost_model).call_seconds(signature.partitioned.program)
    resolved = resolve_spec(plan.analysis, read_spec(given), searching=True)
    problem = formulate(resolved, Candidates(resolved), Pricer(topology), Budget()).problem
    each_alone = {decision: decision for decision in problem.decisions}
    return Solver(problem, each_alone).fastest(Budget(), math.inf).seconds, planned


def block(rng, depth, x, k, weights):
    def inner(y):
        return block(rng, depth - 1, y, k, weights)

    for _ in range(rng.randint(1, 2)):
        kind = rng.choice(
            ["dense", "dense", "softmax", "fallback", *["cond", "case", "loop"] * (depth > 0)]
        )
        if kind == "dense":
            x = tf.tanh(x @ rng.choice(weights))
        elif kind == "softmax":
            x = tf.nn.softmax(x)
        elif kind == "fallback":
            x = tf.reshape(
                tf.image.extract_glimpse(x[None, :, :, None], x.shape, [[0.0, 0.0]]), x.shape
            )
        elif kind == "cond":
            x = tf.cond(k > 0, lambda x=x: inner(x), lambda x=x: x * 2)
        elif kind == "case":
            x = tf.switch_case(k, [lambda x=x: inner(x)] * 3)
        else:
            x = tf.while_loop(lambda at, _: at < 3, lambda at, y: (at + 1, inner(y)), (0, x))[1]
    return x


@pytest.mark.parametrize("seed", range(16))
def test_the_solvers_optimum_is_never_above_the_real_cost(seed, tmp_path):
    def function(x, k, *weights):
        return block(random.Random(seed), 2, x @ weights[0], k, weights)

    weights = {name: normal(64, 64) for name in "abc"}
    model = export(tmp_path, function, {"x": [32, 64], "k": ([], tf.int32)}, weights)
    for pins in ({}, {"inputs": {"x": "replicated"}, "variables": {"a": ["m", None]}}):
        spec = {"mesh": {"m": 4}, **pins}
        solved, planned = solved_and_planned_seconds(model, spec, SLOW_DEVICES)
        assert 0 < solved <= planned * 1.01  # The planner may merge some small transfers.


def test_the_ops_of_one_branch_share_a_gather(tmp_path):
    def function(x, k, w):
        return tf.cond(k > 0, lambda: x @ w, lambda: tf.linalg.inv(x) + tf.linalg.cholesky(x))

    model = export(tmp_path, function, {"x": [8, 8], "k": ([], tf.int32)}, {"w": normal(8, 8)})
    spec = {"mesh": {"m": 2}, "inputs": {"x": ["m", None]}}
    solved, planned = solved_and_planned_seconds(model, spec, ONE_PROCESS)
    assert solved == pytest.approx(planned, rel=0.01)
