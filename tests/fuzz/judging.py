"""Judging a program: the same answers or failure, a verified Program, and exact traffic."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import tensorflow as tf

import tests.conftest  # noqa: F401  It verifies every graph and Program after each pass.
from dtx.errors import ModelError, SpecError
from dtx.ir import dims
from dtx.ir.requirements import WAY_OUT
from dtx.lowering.outlining import calls
from dtx.planning.cost import costs
from dtx.planning.plan import make_plan
from dtx.planning.resolve.pins import tensor_names
from dtx.planning.resolve.table_pins import why_not_split
from dtx.planning.topology import Topology
from dtx.report.building import build_report
from dtx.report.render.view import view
from dtx.sharding import CostModel, Layout
from dtx.spec import read_spec
from dtx.spmd import Combine
from dtx.tf.ops.xla import CLAMPS
from tests.fuzz.building import build, moves_of
from tests.fuzz.jax_moves import JAX_MOVES
from tests.fuzz.rows import independent_outputs, two_requests
from tests.support.harness import (
    CAN_PLAN_FOR_GPUS,
    analyze,
    held_to,
    is_traffic_exact,
    random_layout,
    running,
    session_of,
)
from tests.support.recomputing import always_recomputing, computes_ranges
from tests.support.tiles import forced, random_counts, random_policy, tile_loops


@dataclass
class Tally:
    outcomes: Counter = field(default_factory=Counter)
    ops: set = field(
        default_factory=set
    )  # those in programs of which a call was answered or failed as it should


def judge(program, tally):
    """Raises AssertionError, or whatever dtx raises, on a fault."""
    built = build(program)
    tally.outcomes["programs"] += 1
    wanted = _answers(built)
    calls_held = dict(enumerate(zip(built.feeds, wanted, strict=True)))
    if "compiled" in moves_of(program.statements):
        # XLA refuses much while it compiles: an op, a type, or a size that it cannot bound. dtx may
        # answer instead.
        calls_held = {
            number: pair
            for number, pair in calls_held.items()
            if not isinstance(pair[1], Exception)
        }
        tally.outcomes[
            "programs with a compiled function" if calls_held else "programs that XLA refuses"
        ] += 1
    if not calls_held or not built.outputs:
        return
    if any(map(_is_a_gap, wanted)):
        tally.outcomes["programs without a kernel"] += 1
        return
    try:
        analysis = analyze(built.graph_def, list(built.outputs))
    except ModelError:
        assert all(isinstance(each, Exception) for each in wanted), "dtx refuses a model that runs"
        tally.outcomes["programs that never run, and are refused"] += 1
        return
    _hold_rows(analysis, built, calls_held.values(), tally)
    spec, policy = _spec(program, analysis, built.feeds[0])
    topology = Topology(program.processes, _device_type(program), program.compile)
    if topology.device_type == "gpu":
        tally.outcomes["programs that are planned for GPUs"] += 1
    recomputing = always_recomputing if program.seed % 4 == 1 else contextlib.nullcontext
    try:
        with forced(policy), recomputing():
            plan = make_plan(analysis, spec, topology)
    except SpecError as error:
        assert "works on it directly" in str(error) or "and also split over" in str(error), error
        tally.outcomes["programs whose places contradict each other"] += 1
        return
    default_layouts = (pin.layout for pin in plan.pins.values() if pin.origin == "default")
    if any(not layout.dims[0].axes for layout in default_layouts):
        tally.outcomes["programs whose default split is not the batch"] += 1
    if tile_loops(plan):
        tally.outcomes["programs with a loop over tiles"] += 1
    if computes_ranges(plan):
        tally.outcomes["programs with an op that computes ranges"] += 1
    _hold_page(plan)
    least = 1 if program.shares_all else calls.LEAST_NODES
    with mock.patch.object(calls, "LEAST_NODES", least), running(plan, program.form) as call:
        for number, (feed, want) in calls_held.items():
            try:
                tally.outcomes[_hold(plan, call, feed, want, built.outputs, program.form)] += 1
            except AssertionError as error:
                if quirk := _quirk_of_xla(program, number, error, analysis):
                    tally.outcomes[quirk] += 1
                    continue
                if (plain := _without_padding(program, number, want)) is not None:
                    _hold(plan, call, feed, plain, built.outputs, program.form)
                    tally.outcomes["calls in which XLA returns its padding"] += 1
                    continue
                error.add_note(f"in call {number}")
                raise
    bodies = [
        built.graph_def.node,
        *(function.node_def for function in built.graph_def.library.function),
    ]
    loaded = {node.op for node in analysis.model.functions[0].graph.walk()}
    tally.ops |= loaded | {
        node.op for nodes in bodies for node in nodes if node.op.startswith(("Shape", "Optional"))
    }


def _device_type(program):
    """A plan for GPUs gives compiled ops the meaning that XLA has there, and moves other bytes."""
    is_compiled = not {"compiled", *JAX_MOVES}.isdisjoint(moves_of(program.statements))
    is_drawn = program.form == "optimised" and program.seed % 3 and not is_compiled
    return "gpu" if is_drawn and CAN_PLAN_FOR_GPUS else "cpu"


def _spec(program, analysis, first_feed):
    """The spec that a program drew, and the tiling policy to force, if any."""
    mesh = dict(zip("xyz", program.mesh, strict=False))
    sections = layouts(analysis, mesh, program.pins)
    if program.stages or program.micro_batches > 1:
        mesh = {"s": program.stages or 1, **mesh}
        sections["stages"] = {"axis": "s", "micro_batches": program.micro_batches}
    _hold_tables(analysis, program, sections)
    sections["place"] = _places(analysis, mesh, sections, program.places) if program.places else {}
    sections["tiles"], policy = _tiles(analysis, program.tiles)
    if program.seed % 4 == 2:
        sections["limits"] = {"max_device_memory": 1}  # All that can be is gathered again.
    if program.tiles:
        # The figures of a loop over tiles are those at the sample, where its traffic is held.
        sections["samples"] = _samples(analysis, first_feed)
    return read_spec(sections, mesh), policy


def _hold_tables(analysis, program, sections):
    """Some lookup tables are split by key, and some are taken to be large enough to share."""
    rng = np.random.default_rng(program.pins)
    axes = dict(zip("xyz", program.mesh, strict=False))
    for table in analysis.model.tables if program.pins else ():
        layout = random_layout(1, axes, rng)
        obstacle = why_not_split(table, Layout.parse(layout), analysis, read_spec(None))
        if rng.random() < 0.6 and not obstacle and not program.places:
            sections.setdefault("variables", {})[table.name] = layout
        if rng.random() < 0.6:
            sections.setdefault("assume", {})[table.name] = 10**5


def _quirk_of_xla(program, number, error, analysis):
    """The outcome to tally if the original's XLA, and not dtx, is why a call did not hold."""
    cause = error.__context__
    misfits = isinstance(cause, tf.errors.OpError) and _misfits(program, number, cause)
    if misfits or _gathers_from_nothing(program, number, error):
        return "calls whose sizes only XLA takes"
    if "differs" in str(error) and _reads_padding(program, number, analysis):
        return "calls in which XLA reads its padding"
    return None


def _hold_rows(analysis, built, calls, tally):
    keys = independent_outputs(analysis)
    for feed, want in calls if keys else ():
        requests = two_requests(analysis, feed)
        if requests is None or isinstance(want, Exception):
            continue
        with session_of(built.graph_def, 1) as session:
            answers = [_answer(session, keys, request) for request in requests]
        if any(isinstance(answer, Exception) for answer in answers):
            continue
        for key in keys:
            joined = np.concatenate([answer[key] for answer in answers])
            compare(f"{key}, row by row,", joined, want[key], built.outputs[key], want[key])
            tally.outcomes["outputs whose rows are proved independent, and are"] += 1


def _hold_page(plan):
    report = build_report(plan)
    page = view(report)
    (shown,) = page["signatures"]
    device = shown["fullest"]["index"]
    assert page["weights"][device] + shown["activations"][device] == plan.most_memory()
    assert sum(size for _, size in shown["fullest"]["weights"]) == page["weights"][device]
    (signature,) = report.signatures.values()
    listed = sum(each["bytes"] for each in shown["atPeak"])
    live = shown["activations"][device] - signature.overhead_at_peak
    assert listed == live or (listed < live and len(shown["atPeak"]) == 10)
    for part in ("layers", "byKind", "byLayer"):
        assert (
            sum(row["bytes"] * row.get("layers", 1) for row in shown[part]) == shown["traffic"]
        ), part


def _answers(built):
    with session_of(built.graph_def, 1) as session:
        return [_answer(session, built.outputs, feed) for feed in built.feeds]


def _misfits(program, number, error):
    """Whether a call fails for sizes that TensorFlow's kernels refuse too, though XLA may not."""
    if "compiled" not in moves_of(program.statements):
        return False
    plain = build(program, compiles=False)
    is_size_check = (
        "assertion failed" in error.message and "an index is not in" not in error.message
    )
    has_empty_input = any(array.size == 0 for array in plain.feeds[number].values())
    is_kernels_check = any(text in error.message for text in _MISFITS)
    return (is_size_check or has_empty_input or is_kernels_check) and isinstance(
        _answers(plain)[number], Exception
    )


def _without_padding(program, number, want):
    """The kernels' answer, if XLA's is larger. A module takes a size's bound for the size."""
    moves = {*moves_of(program.statements)}
    if isinstance(want, Exception) or "compiled" not in moves or moves.isdisjoint(JAX_MOVES):
        return None
    plain = _answers(build(program, compiles=False))[number]
    is_smaller = not isinstance(plain, Exception) and any(
        plain[name].size < want[name].size for name in want
    )
    return plain if is_smaller else None


def _gathers_from_nothing(program, number, error):
    """XLA's gather from an empty dimension drops a dimension, where TensorFlow's kernel fails."""
    plain = build(program, compiles=False)
    is_candidate = ", not (" in str(error) and {"compiled", "gather"} <= moves_of(
        program.statements
    )
    has_empty_input = any(array.size == 0 for array in plain.feeds[number].values())
    return is_candidate and has_empty_input and isinstance(_answers(plain)[number], Exception)


def _reads_padding(program, number, analysis):
    """Whether XLA may have clamped a bad index to the bound of a size that depends on data."""
    picking = (
        node
        for node in analysis.model.nodes
        if CLAMPS in node.attrs or node.op.startswith("Gather")
    )
    if all(not node.compiled or dims.from_inputs(node.inputs[0].dims) for node in picking):
        return False
    plain = _answers(build(program, compiles=False))[number]
    return isinstance(plain, Exception) and any(text in plain.message for text in _OUT_OF_RANGE)


def _answer(session, outputs, feed):
    try:
        results = session.run(
            {name: f"{name}:0" for name in outputs},
            {f"{key}:0": each for key, each in feed.items()},
        )
    except tf.errors.OpError as error:
        return error
    except UnicodeDecodeError:
        return tf.errors.UnimplementedError(
            None, None, "Python cannot raise an error whose message is not text"
        )
    return {
        name: np.asarray(each, object if isinstance(each, bytes) else None)
        for name, each in results.items()
    }


def _is_a_gap(answer):
    """Whether the original only lacks a kernel for this type or rank. A block may have one."""
    is_missing = isinstance(answer, (tf.errors.UnimplementedError, tf.errors.NotFoundError))
    return is_missing or (
        isinstance(answer, Exception) and any(text in answer.message for text in _GAPS)
    )


_MISFITS = ("in a list with 0 elements", "all inputs must match", "Incompatible shapes")
_OUT_OF_RANGE = (
    "out of bounds",
    "is not in [0,",
    "does not index into",
    "Expected begin[",
    "Expected size[",
)
_GAPS = (
    "No OpKernel",
    "only supports up to",
    "inputs rank not in",
    "TensorSetZero type not supported",
)

_STATED_LIMITS = (
    WAY_OUT,
    "(Einsum): two sizes must be equal. It has] [0] [",
)  # both are in docs/reference/exactness.md


def layouts(analysis, mesh, seed):
    """Most inputs and variables, half of the outputs and a few tensors are pinned."""
    function, rng = analysis.model.functions[0], np.random.default_rng(seed)
    sections = {
        "inputs": (0.9, function.inputs),
        "variables": (0.9, {weight.name: weight.handle for weight in analysis.model.weights}),
        "outputs": (0.5, dict(zip(function.output_keys, function.graph.results, strict=True))),
        "tensors": (
            0.1,
            {names[0]: value for value, names in tensor_names(analysis).items() if value.rank},
        ),
    }
    return {
        section: {
            key: _layout(value, mesh, rng) for key, value in named.items() if rng.random() < share
        }
        for section, (share, named) in sections.items()
        if seed
    }


def _tiles(analysis, seed):
    """Counts for most inputs, and the policy to force."""
    rng, inputs = np.random.default_rng(seed), analysis.model.functions[0].inputs
    counts = {
        key: random_counts(value.rank, rng)
        for key, value in inputs.items()
        if seed and value.shape is not None and rng.random() < 0.9
    }
    return counts, random_policy(rng)


def _samples(analysis, feed):
    return {key: list(feed[key].shape) for key in analysis.model.functions[0].inputs}


def _places(analysis, mesh, sections, seed):
    """Some inputs, variables and tensors, each on one or two axes that its layout leaves free."""
    rng, model = np.random.default_rng(seed), analysis.model
    tensors = (names[0] for names in tensor_names(analysis).values())
    pinned = {
        key: layout
        for section in ("inputs", "variables", "tensors")
        for key, layout in sections.get(section, {}).items()
    }
    share, found = rng.choice([0.05, 0.2, 0.5]), {}
    for name in (*model.functions[0].inputs, *(weight.name for weight in model.weights), *tensors):
        free = [axis for axis in mesh if axis not in Layout.parse(pinned.get(name)).axes]
        if free and rng.random() < share:
            found[name] = {
                str(axis): int(rng.integers(mesh[axis]))
                for axis in rng.choice(free, rng.integers(1, 3))
            }
    return found


def _layout(value, mesh, rng):
    entries = random_layout(value.rank, mesh, rng)
    for dim, (axes, size) in enumerate(zip(entries, dims.static(value.dims), strict=True)):
        if (
            axes
            and size
            and size % (groups := int(rng.integers(2, 4))) == 0
            and rng.random() < 0.25
        ):
            entries[dim] = {"axes": axes, "groups": groups}
    return entries


def _hold(plan, call, feed, want, errors, form):
    """Returns what kind of call it was."""
    program = plan.signatures[0].partitioned.program
    is_exact = is_traffic_exact(plan) and form == "linked"
    try:
        joined, blocks, moved = call(feed, trace=is_exact)
    except tf.errors.OpError as error:
        if isinstance(want, Exception):
            return "calls that fail in both"
        assert any(text in error.message for text in _STATED_LIMITS), (
            f"only the expanded model fails: {_cause(error)}"
        )
        return "calls refused for a stated limit"
    assert not isinstance(want, Exception), f"only the original fails: {_cause(want)}"
    for name, error in errors.items():
        for got, expected in held_to(plan, name, want[name], joined, blocks):
            compare(
                name,
                np.asarray(got, object if isinstance(got, bytes) else None),
                expected,
                error,
                want[name],
            )
    has_nans = any(
        array.dtype != object and np.isnan(array).any()
        for array in (*feed.values(), *want.values())
    )
    if not is_exact or (
        has_nans and any(isinstance(step, Combine) and step.may_refetch for step in program.walk())
    ):
        return "calls answered"
    inputs = plan.signatures[0].function.inputs.items()
    sizes = {
        dims.as_symbol(s): n
        for key, value in inputs
        for s, n in zip(value.dims, feed[key].shape, strict=True)
        if dims.as_symbol(s)
    }
    if tile_loops(plan) and not sizes.items() <= plan.signatures[0].cost_model.sample.items():
        return "calls answered"
    reported = costs.traffic(program, CostModel(plan.micro_mesh, sizes))
    assert moved == reported, f"{moved} bytes move, and {reported} are reported"
    return "calls answered, with their bytes counted"


def _cause(error):
    return (error.__context__ or error).message[:400]


def compare(name, got, want, error, whole):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), (
        f"{name} is {got.dtype}{got.shape}, not {want.shape}"
    )
    if want.dtype.kind in "biuO":
        alike = got == want
    else:
        got, want, whole = (np.asarray(each.astype(np.complex128)) for each in (got, want, whole))
        with np.errstate(invalid="ignore"):
            close = np.abs(got - want) <= error * np.abs(whole[np.isfinite(whole)]).max(initial=1)
        signs = (np.signbit(got.real) == np.signbit(want.real)) | (error > 0)
        alike = ((close | (got == want)) & signs) | (np.isnan(got) & np.isnan(want))
    assert np.all(alike), (
        f"{name} differs: it has {got[~np.asarray(alike)][:4]} for {want[~np.asarray(alike)][:4]}"
    )
