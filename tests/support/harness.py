"""The harness for rules: shard a small graph, run it, and check its blocks and its traffic."""

import contextlib
import inspect
import math
import re
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf

from dtx.lowering.device_graphs.tables import stored_tables
from dtx.lowering.device_graphs.variables import block_key, holders
from dtx.lowering.export.graph_files import DeviceFiles, saved_model
from dtx.lowering.linking import link
from dtx.lowering.tf_devices import DeviceAssigner
from dtx.output.table_blocks import stored_blocks
from dtx.planning.plan import make_plan
from dtx.planning.request import Request
from dtx.planning.topology import ONE_PROCESS, Topology
from dtx.sharding.layout import Layout
from dtx.spec import read_spec
from dtx.tf.graphs import Dependencies

v1 = tf.compat.v1

CAN_PLAN_FOR_GPUS = tf.test.is_built_with_gpu_support()


@dataclass
class In:
    """An input, drawn from [low, high). Floats without bounds are normally distributed."""

    shape: tuple
    dtype: str = "float32"
    low: float | None = None
    high: float | None = None
    make: Callable | None = None  # turns the drawn array into a valid one

    def draw(self, rng):
        dtype = tf.as_dtype(self.dtype)
        if dtype == tf.string:
            values = np.char.mod("%d", rng.integers(0, 99, self.shape)).astype(bytes).astype(object)
        elif dtype.is_complex:
            values = rng.standard_normal(self.shape) + 1j * rng.standard_normal(self.shape)
        elif dtype.is_floating:
            values = (
                rng.standard_normal(self.shape)
                if self.low is None
                else rng.uniform(self.low, self.high, self.shape)
            )
        else:
            values = rng.integers(self.low or 0, 2 if dtype.is_bool else self.high or 5, self.shape)
        return np.asarray(self.make(values) if self.make else values).astype(dtype.as_numpy_dtype)


def F(*shape, **options):
    return In(shape, **options)


def N(*shape, dtype="int32", **options):
    return In(shape, dtype, **options)


def B(*shape):
    return In(shape, "bool")


@dataclass
class Case:
    """`splits` has a letter for each dimension of the first input: what splitting it may cost.

    f: free, nothing moves.
    p: something moves, but the input is not gathered.
    w: the op needs the dimension unsplit.
    """

    name: str
    splits: str
    function: Callable
    inputs: list
    reference: Callable | None = (
        None  # gives the right values where the op itself has no CPU kernel
    )
    dynamic: bool | tuple = (
        True  # the sizes to try as dynamic; by default, those that may stay split
    )
    lead: int = 0  # the input that `splits` describes

    @property
    def dynamic_sizes(self):
        if self.dynamic is not True:
            return self.dynamic or ()
        shape = self.inputs[self.lead].shape
        return tuple(size for size, cost in zip(shape, self.splits, strict=True) if cost != "w")


def op(name, **attrs):
    """The raw op, taking its operands by position."""
    function = getattr(tf.raw_ops, name)
    keys = inspect.signature(function).parameters
    return lambda *operands: function(**dict(zip(keys, operands, strict=False)), **attrs)


def each(names, *inputs, splits="ff", dynamic=True, **attrs):
    return [
        Case(name, splits, op(name, **attrs), list(inputs), dynamic=dynamic)
        for name in names.split()
    ]


def variable(value, name="v"):
    """A variable that starts each call with this value. It is declared with static sizes."""
    handle = tf.raw_ops.VarHandleOp(
        dtype=value.dtype, shape=value.shape, shared_name=name, name=name
    )
    with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=value)]):
        return tf.identity(handle)


def read_after(op, handle, dtype=tf.float32):
    with tf.control_dependencies([op]):
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


def build(function, inputs, dynamic=()):
    """The GraphDef of `function`, with inputs a0, a1, ... and outputs out0, out1, ...

    `dynamic` lists the sizes to hide.
    """
    with tf.Graph().as_default() as graph:
        shapes = [[None if size in dynamic else size for size in each.shape] for each in inputs]
        fed = [
            v1.placeholder(each.dtype, shape, f"a{at}")
            for at, (each, shape) in enumerate(zip(inputs, shapes, strict=True))
        ]
        results = [
            tf.identity(result, f"out{at}")
            for at, result in enumerate(tf.nest.flatten(function(*fed)))
        ]
    return graph.as_graph_def(add_shapes=True), [result.op.name for result in results]


def session_of(graph_def, devices, optimise=False):
    config = v1.ConfigProto(device_count={"CPU": devices, "GPU": 0}, operation_timeout_in_ms=60_000)
    config.graph_options.optimizer_options.opt_level = (
        v1.OptimizerOptions.L1 if optimise else v1.OptimizerOptions.L0
    )
    config.graph_options.optimizer_options.do_function_inlining = True
    config.graph_options.rewrite_options.disable_meta_optimizer = not optimise
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    return v1.Session(graph=graph, config=config)


def _traced_traffic(metadata):
    """Bytes between devices. The host is CPU:0, and device K is CPU:K+1."""
    produced = Counter()
    for stats in (stats for device in metadata.step_stats.dev_stats for stats in device.node_stats):
        for output in stats.output:
            if (tensor := output.tensor_description).dtype:
                size = tf.as_dtype(tensor.dtype).size or 8
                produced[stats.node_name, output.slot] += (
                    math.prod(dim.size for dim in tensor.shape.dim) * size
                )
    total = 0
    for node in (
        node
        for graph in metadata.partition_graphs
        for node in graph.node
        if node.op in ("_Send", "_HostSend")
    ):
        if not any(node.attr[end].s.endswith(b"CPU:0") for end in ("send_device", "recv_device")):
            name, _, slot = node.input[0].partition(":")
            total += produced[name, int(slot or 0)]
    return total


def _assert_placed_as_named(metadata):
    """TensorFlow adds nodes as it inlines and lowers. One with no device would run on CPU:0."""
    for node in (node for graph in metadata.partition_graphs for node in graph.node):
        if node.op == "_Send" and node.device.endswith("CPU:0"):
            assert not re.match(r"(Func/)*device_", node.input[0]), (
                f"{node.input[0]} runs on the host"
            )


def analyze(graph_def, outputs, spec=None):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "graph.pb")).write_bytes(graph_def.SerializeToString())
        return Request(path, fetch=outputs).analyze(read_spec(spec))


@contextlib.contextmanager
def running(plan, form="linked"):
    """Yields a function from a feed to the joined outputs, the blocks and the bytes that moved.

    Bytes are counted only in the form "linked". "optimised" adds Grappler, and "separate" runs the
    devices' own files. In the other two, what a plan for GPUs keeps on the CPU runs on the host.
    """
    linked, placement = link(plan, "test"), DeviceAssigner("cpu")
    meta_graph = saved_model(linked, plan.model, placement).meta_graphs[0]
    graph_def = v1.GraphDef.FromString(meta_graph.graph_def.SerializeToString())
    if form == "separate":
        files = DeviceFiles(linked, meta_graph.graph_def, placement, plan.mesh.devices).graphs
        del graph_def.node[:]
        graph_def.node.extend(node for file in files.values() for node in file.node)
    sends = Dependencies(graph_def, plan.model.path).needed_sends
    kept_on_cpu = {node.name for node in linked.nodes if linked.assigner.is_kept_on_cpu(node)}
    for node in graph_def.node if form != "separate" else ():
        is_on_host = node.name.startswith("host/") or node.name in kept_on_cpu
        number = 0 if is_on_host else int(re.search(r"\d+$", node.device)[0]) + 1
        node.device = f"/device:CPU:{number}"
    whole, shards = (
        meta_graph.signature_def[name] for name in ("serving_default", "serving_default_shards")
    )
    fetches = [{key: info.name for key, info in each.outputs.items()} for each in (whole, shards)]

    def call(feed, trace=True):
        fed = {info.name: feed[key] for key, info in whole.inputs.items()}
        options = (
            v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE, output_partition_graphs=True)
            if trace
            else None
        )
        targets = sends([name for each in fetches for name in each.values()])
        joined, blocks, _ = session.run(
            [*fetches, targets], fed, options, metadata := v1.RunMetadata()
        )
        if form == "linked" and not kept_on_cpu:
            _assert_placed_as_named(metadata)
        return joined, blocks, _traced_traffic(metadata)

    with session_of(graph_def, plan.mesh.devices + 1, form == "optimised") as session:
        _restore(session, plan, linked, meta_graph, sends)
        yield call


def _restore(session, plan, linked, meta_graph, sends):
    """A graph's constants are fed to the restore op, in the place of a checkpoint."""
    blocks = {}
    for weight in plan.model.weights:
        for device in holders(plan, weight) if weight.array is not None else ():
            block = plan.layout(weight.handle).block(weight.array, plan.mesh, device)
            blocks[block_key(plan, weight, device)] = block
    for stored in stored_tables(plan):
        devices = stored.first_holders(plan)
        for device, entries in zip(
            devices, stored_blocks(stored.table, len(devices), None), strict=True
        ):
            blocks.update(zip(stored.block_keys(plan, device), entries, strict=True))
    feed = {
        f"{ref.node.name}:{ref.slot}": blocks[key]
        for ref, key in linked.saver.restored.items()
        if key in blocks
    }
    if feed:
        saver = meta_graph.saver_def
        session.run(
            [saver.restore_op_name, *sends([saver.restore_op_name])],
            feed | {saver.filename_tensor_name: ""},
        )


def held_to(plan, name, want, joined, blocks):
    """Pairs of an output's actual and expected value, joined and on each device."""
    yield joined[name], want
    signature = plan.signatures[0]
    layout = plan.layout(signature.outputs[name])
    for device in signature.partitioned.program.results[
        [*signature.outputs].index(name)
    ].place.members(plan.mesh):
        yield (
            blocks[f"{name}_{device}"],
            layout.block(want, plan.mesh, device) if layout.axes else want,
        )


def assert_close(got, want, whole=None):
    got, want = np.asarray(got, want.dtype if want.dtype == object else None), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if want.dtype.kind in "biuO":
        np.testing.assert_array_equal(got, want)
        return
    tolerance = 3e-2 if want.dtype.itemsize == 2 else 1e-4
    got, want, whole = (
        np.asarray(each).astype(np.complex128)
        for each in (got, want, want if whole is None else whole)
    )
    scale = np.abs(whole[np.isfinite(whole)]).max(initial=1e-3)
    np.testing.assert_allclose(got, want, rtol=0, atol=scale * tolerance)


@dataclass
class Outcome:
    plan: object
    moved: int  # as traced
    values: list

    @property
    def kinds(self):
        return [transfer.step.kind for transfer in self.plan.signatures[0].costs.transfers]

    @property
    def fallbacks(self):
        return [each.node.op for each in self.plan.signatures[0].partitioned.fallbacks]


@dataclass
class Bench:
    """One graph, to be sharded in many ways."""

    function: Callable
    inputs: list
    reference: Callable | None = None
    dynamic: tuple = ()
    seed: int = 0
    topology: Topology = ONE_PROCESS
    spec: dict | None = None  # as the analysis sees it

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)
        self.feed = {f"a{at}": each.draw(rng) for at, each in enumerate(self.inputs)}
        graph_def, self.outputs = build(self.function, self.inputs, self.dynamic)
        self.analysis = analyze(graph_def, self.outputs, self.spec)
        with session_of(
            build(self.reference, self.inputs)[0] if self.reference else graph_def, 1
        ) as session:
            feed = {f"{key}:0": value for key, value in self.feed.items()}
            self.expected = [
                np.asarray(each, object if isinstance(each, bytes) else None)
                for each in session.run([f"{name}:0" for name in self.outputs], feed)
            ]
        self.feed = {key: self.feed[key] for key in self.analysis.model.functions[0].input_keys}

    def plan(self, mesh, **sections):
        samples = {key: list(value.shape) for key, value in self.feed.items()}
        return make_plan(
            self.analysis, read_spec({**sections, "samples": samples}, mesh), self.topology
        )

    def run(self, mesh, compare=True, feed=None, **sections):
        """Shard, run and compare. `sections` are those of a spec."""
        return self.run_plan(self.plan(mesh, **sections), compare, feed)

    def run_plan(self, plan, compare=True, feed=None):
        with running(plan) as call:
            joined, blocks, moved = call(feed or self.feed)
        for name, want in zip(self.outputs, self.expected, strict=True) if compare else ():
            for got, expected in held_to(plan, name, want, joined, blocks):
                assert_close(got, expected, want)
        return Outcome(plan, moved, [joined, blocks])

    def random_layouts(self, mesh, rng):
        """A layout for every input, output and variable."""
        function = self.analysis.model.functions[0]
        ranks = {
            "inputs": {key: value.rank for key, value in function.inputs.items()},
            "outputs": {
                key: value.rank
                for key, value in zip(self.outputs, function.graph.results, strict=True)
            },
            "variables": {
                weight.name: weight.handle.rank for weight in self.analysis.model.weights
            },
        }
        return {
            section: {key: random_layout(rank, mesh, rng) for key, rank in named.items()}
            for section, named in ranks.items()
        }


def random_layout(rank, mesh, rng):
    entries = [[] for _ in range(rank)]
    for axis in rng.permutation(list(mesh)) if rank else ():
        if rng.random() < 0.8:
            entries[rng.integers(rank)].append(str(axis))
    return Layout.parse([entry or None for entry in entries]).to_json()


def is_traffic_exact(plan):
    """Sizes that depend on data are estimated, and a loop's predicate is not counted."""
    graph = plan.signatures[0].function.graph
    nodes = list(graph.walk())
    anchors = [value for node in nodes for value in node.outputs if value.anchored]
    anchors += [value for value in graph.args if "element" in value.anchored]
    anchors += [
        value
        for step in plan.signatures[0].partitioned.program.walk()
        for value in step.outputs
        if value.anchored
    ]
    return not anchors and not any(node.regions for node in nodes)


def assert_traffic_is_reported(outcome):
    if is_traffic_exact(outcome.plan):
        assert outcome.moved == outcome.plan.signatures[0].costs.communication


def sometimes_dynamic(case, rng):
    return case.dynamic_sizes if case.dynamic and rng.random() < 0.5 else ()


def sweep(case, rounds=2):
    """Split each dimension four ways, static and dynamic. Then try random layouts on a 2-D mesh."""
    seed = zlib.crc32(case.name.encode())
    rng, lead = np.random.default_rng(seed), case.inputs[case.lead]
    assert len(case.splits) == len(lead.shape)
    bench = Bench(case.function, case.inputs, case.reference, seed=seed)
    variants = [bench]
    if case.dynamic_sizes:
        variants.append(Bench(case.function, case.inputs, case.reference, case.dynamic_sizes, seed))
    for each in variants:
        for dim, cost in enumerate(case.splits):
            if each.dynamic and lead.shape[dim] not in each.dynamic:
                continue
            layout = ["x" if at == dim else None for at in range(len(lead.shape))]
            outcome = each.run({"x": 4}, inputs={f"a{case.lead}": layout})
            assert_traffic_is_reported(outcome)
            assert all(
                each.has_rule and cost == "w"
                for each in outcome.plan.signatures[0].partitioned.fallbacks
            )
            transfers = outcome.plan.signatures[0].costs.transfers
            if cost == "f":
                assert not transfers, f"splitting dimension {dim} should be free: {outcome.kinds}"
            elif cost == "p":
                gathered = [
                    t
                    for t in transfers
                    if t.step.kind == "AllGather" and t.step.inputs[0].name == f"a{case.lead}"
                ]
                assert not gathered, f"dimension {dim} should stay split"
    for turn in range(rounds):
        each, mesh = variants[turn % len(variants)], [{"x": 2, "y": 3}, {"x": 2, "y": 2}][turn % 2]
        layouts = each.random_layouts(mesh, rng)
        try:
            assert_traffic_is_reported(each.run(mesh, **layouts))
        except Exception as error:
            error.add_note(f"mesh {mesh}, dynamic sizes {each.dynamic}, layouts {layouts}")
            raise
