"""Judging how validation lays an original over workers: the answers must be those of one device.

Logical CPUs stand for the workers. dtx's planner takes no part.
"""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from dtx.progress import SILENT
from dtx.runtime.recipe import Endpoints, Recipe
from dtx.runtime.session import Session, session_config
from dtx.runtime.tf_errors import Rejected
from dtx.tf import protos
from dtx.validation.spreading import load_spread
from tests.fuzz.building import build
from tests.fuzz.judging import compare
from tests.fuzz.stateful import CALLS, export_program, random_feed
from tests.support.v1_exports import SERVE, meta_graph_of

CPUS = [f"/job:localhost/replica:0/task:0/device:CPU:{index}" for index in range(3)]


def judge_spread(program, tally):
    """Most inputs pass through variables, since only those draw ops to other devices."""
    built, rng = build(program), np.random.default_rng(program.seed)
    tally.outcomes["programs"] += 1
    if not built.outputs:
        return
    graph = protos.GraphDef.FromString(built.graph_def.SerializeToString())
    inputs = {
        name: _pass_through_variable(graph, name) if rng.random() < 0.8 else f"{name}:0"
        for name in built.feeds[0]
    }
    endpoints = Endpoints(inputs, {name: f"{name}:0" for name in built.outputs})
    with _sessions(Recipe(Path("program"), graph, {SERVE: endpoints})) as sessions:
        for feed in built.feeds:
            tally.outcomes[_hold(sessions, SERVE, feed, built.outputs)] += 1


def judge_spread_stateful(program, tally):
    tally.outcomes["programs"] += 1
    rng = np.random.default_rng(program.seed)
    with tempfile.TemporaryDirectory() as folder:
        model = export_program(program, Path(folder))
        recipe = Recipe.of_saved_model(meta_graph_of(model), model, [SERVE, "read"])
        with _sessions(recipe) as sessions:
            for _ in range(CALLS):
                for signature, feed in ((SERVE, random_feed(rng)), ("read", {})):
                    errors = dict.fromkeys(recipe.signatures[signature].outputs, 1e-5)
                    tally.outcomes[_hold(sessions, signature, feed, errors)] += 1


def _pass_through_variable(graph, name):
    """Turn a placeholder into the read of a variable. Returns the tensor to feed in its place."""
    (node,) = (node for node in graph.node if node.name == name)
    dtype = tf.as_dtype(node.attr["dtype"].type)
    shape = [dim.size if dim.size >= 0 else None for dim in node.attr["shape"].shape.dim]
    with tf.Graph().as_default() as added, tf.name_scope(f"{name}_held"):
        fed = tf.compat.v1.placeholder(dtype, shape)
        handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=name)
        assignment = tf.raw_ops.AssignVariableOp(resource=handle, value=fed)
    for each in added.as_graph_def().node:
        graph.node.add().MergeFromString(each.SerializeToString())
    node.op = "ReadVariableOp"
    node.input[:] = [handle.name, f"^{assignment.name}"]
    del node.attr["shape"]
    return fed.name


@contextlib.contextmanager
def _sessions(recipe):
    recipe = recipe.pruned(allow_unsafe_ops=False)
    with Session(session_config()) as whole, Session(session_config(len(CPUS))) as spread:
        whole.load(recipe)
        load_spread(spread, recipe, CPUS, (), SILENT)
        yield whole, spread


def _hold(sessions, signature, feed, errors):
    """Makes one call of each, and returns what kind of call it was."""
    want, got = (_attempt(session, signature, feed) for session in sessions)
    if isinstance(want, Exception):
        assert isinstance(got, Exception), f"only the graph on one device fails: {want}"
        return "calls that fail in both"
    assert not isinstance(got, Exception), f"only the spread graph fails: {got}"
    for key, error in errors.items():
        compare(key, got[key], want[key], error, want[key])
    used = {node.device for node in sessions[1].recipe.graph.node}
    return f"calls answered on {'several devices' if len(used) > 1 else 'one device'}"


def _attempt(session, signature, feed):
    try:
        with session.steps.time_limit(60):
            return session.call([signature], feed)[0]
    except (Rejected, UnicodeDecodeError) as error:
        return error
