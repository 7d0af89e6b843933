"""Runs a model in a TensorFlow session of its own, without touching the process's global state."""

import concurrent.futures
import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from dtx.errors import ModelError, RunError
from dtx.ir import DType
from dtx.runtime.arrays import Arrays
from dtx.runtime.cluster import Cluster
from dtx.runtime.gpus import Gpus
from dtx.runtime.quiet import tf
from dtx.runtime.recipe import Action, Recipe
from dtx.runtime.tf_errors import Rejected, root_cause
from dtx.stopwatch import Stopwatch
from dtx.text import listed
from dtx.tf.checkpoint import reader
from dtx.tf.conventions import HANDLE_OP
from dtx.tf.graphs import Dependencies, all_nodes
from dtx.tf.ops import custom_ops

T = TypeVar("T")

_WORKER_CHECK_SECONDS = 1.0
_CLOSE_SECONDS = 2.0
# The error codes that blame the machines or the network, and not the model or its inputs.
_ENVIRONMENT_FAILURES = ("UNAVAILABLE", "ABORTED", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED")


def session_config(cpus: int = 1, gpus: Gpus | None = None, optimise: bool = False) -> Any:
    """A ConfigProto with this many logical CPU devices. `optimise` turns Grappler on."""
    config = tf.compat.v1.ConfigProto(
        device_count={"CPU": cpus, "GPU": 0}, isolate_session_state=True
    )
    if gpus:
        config.MergeFrom(gpus.config)
    config.graph_options.rewrite_options.disable_meta_optimizer = not optimise
    return config


class Session:
    """A context manager around a `tf.compat.v1.Session`, in this process or on a cluster.

    A failed call raises Rejected, or RunError if the environment is at fault. Variables are named
    by their nodes in the model's file.
    """

    def __init__(self, config: Any, cluster: Cluster | None = None) -> None:
        self.graph = tf.Graph()
        # For each variable that has another node here than in the model's file, its node here.
        self.variable_nodes: dict[str, str] = {}
        # The time that TensorFlow takes to load the model, without dtx's own checks.
        self.loading = Stopwatch()
        self._cluster = cluster
        self._session = tf.compat.v1.Session(cluster.target if cluster else "", self.graph, config)
        self._value_tensors: dict[str, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Closing cancels a step that still runs. It never returns if a worker is frozen.
        concurrent.futures.wait([_in_background(self._session.close)], _CLOSE_SECONDS)

    def devices(self) -> list[str]:
        return [device.name for device in self._wait_for(self._session.list_devices)]

    # Loading

    def load(self, recipe: Recipe) -> None:
        """Import the recipe's graph, and start it."""
        self.require_ops(recipe)
        try:
            with self.graph.as_default(), self.loading.running():
                graph_def = tf.compat.v1.GraphDef.FromString(recipe.graph.SerializeToString())
                tf.import_graph_def(graph_def, name="")
        except (ValueError, tf.errors.OpError) as error:
            cause = root_cause(error)
            raise ModelError(f"TensorFlow cannot load {recipe.origin}: {cause}") from error
        self.start(recipe)

    def require_ops(self, recipe: Recipe) -> None:
        """Raise ModelError if the graph uses ops that are not registered.

        TensorFlow itself notices such an op in a function only when the function is called.
        """
        functions = {function.signature.name for function in recipe.graph.library.function}
        missing = []
        for op in sorted({node.op for node in all_nodes(recipe.graph)} - functions):
            try:
                self.graph.op_def_for_type(op)
            except (RuntimeError, tf.errors.NotFoundError):
                missing.append(op)
        if missing:
            raise ModelError(
                f"{recipe.origin} uses {listed(missing)}, which TensorFlow lacks. "
                f"{custom_ops.REGISTRATION_ADVICE}."
            )

    def start(self, recipe: Recipe) -> None:
        """Restore the checkpoint and run the init ops of a graph that has been imported."""
        self.recipe = recipe
        self._dependencies = Dependencies(recipe.graph, recipe.origin)
        with self.loading.running():
            self._run_action(recipe.restore)
            self._run_action(recipe.initialise)
        # The init ops cannot run again, since a table cannot be filled twice. So `restore` needs a
        # copy of the values that they gave to variables.
        self._initial_values: Arrays = {}
        init_ops = [name for name in recipe.initialise.targets if name in self._dependencies.nodes]
        for node in sorted(
            self._dependencies.needed_nodes(init_ops) & self._dependencies.variables
        ):
            # The init ops may only have asked whether this variable is set.
            with contextlib.suppress(Rejected):
                self._initial_values |= self.read([node])

    def restore(self) -> None:
        """Reset the variables to what they were just after loading."""
        self._run_action(self.recipe.restore)
        self.write(self._initial_values)

    def _run_action(self, action: Action) -> None:
        if not action.targets:
            return
        try:
            self._run(
                [*action.targets, *self._dependencies.needed_sends(action.targets)], action.feeds
            )
        except Rejected as error:
            if self._cluster:
                advice = f"Every worker must be able to read {self.recipe.origin.absolute()}."
                raise RunError(f"the workers cannot load the model: {error}", advice) from error
            raise ModelError(f"TensorFlow cannot load {self.recipe.origin}: {error}") from error

    # Calls

    def call(self, signatures: Sequence[str], inputs: Arrays) -> list[Arrays]:
        """Run signatures that take the same inputs in one step, and return the outputs of each."""
        all_outputs = [self.recipe.signatures[name].outputs for name in signatures]
        tensors = [tensor for outputs in all_outputs for tensor in outputs.values()]
        values = self.fetch(signatures, inputs, tensors)
        return [{key: values[tensor] for key, tensor in outputs.items()} for outputs in all_outputs]

    def fetch(self, signatures: Sequence[str], inputs: Arrays, tensors: Sequence[str]) -> Arrays:
        """Feed the inputs of these signatures, and fetch any tensors of the graph by name."""
        feeds: Arrays = {}
        for signature in signatures:
            feeds |= self._feeds(signature, inputs)
        values, _ = self._run([list(tensors), self._dependencies.needed_sends(tensors)], feeds)
        return dict(zip(tensors, map(_as_array, values), strict=True))

    def prepare_call(self, signature: str, inputs: Arrays) -> Callable[[], object]:
        """A call for timing. It has no setup left to do, and it runs in the caller's thread."""
        tensors = list(self.recipe.signatures[signature].outputs.values())
        fetches = [*tensors, *self._dependencies.needed_sends(tensors)]
        feeds = self._feeds(signature, inputs)
        return lambda: self._translating_errors(lambda: self._session.run(fetches, feeds))

    def _feeds(self, signature: str, inputs: Arrays) -> Arrays:
        tensors = self.recipe.signatures[signature].inputs
        return {tensors[key]: value for key, value in inputs.items()}

    # Variables and tables

    def has_variable(self, node: str) -> bool:
        return node in self.variable_nodes or node in self._dependencies.variables

    def read(self, nodes: Iterable[str]) -> Arrays:
        """The current values of these variables."""
        tensors = {node: self._value_tensor(node) for node in nodes}
        return {node: _as_array(value) for node, value in self._run(tensors, {}).items()}

    def read_in_chunks(self, node: str) -> tuple[tuple[int, ...], Iterator[NDArray[Any]]]:
        """A variable's shape, and its elements in flat chunks that are fetched one at a time.

        No message between processes can hold more than 2 GiB.
        """
        value = self._value_tensor(node)
        with self.graph.as_default(), tf.device(value.device):
            bounds = tf.compat.v1.placeholder(tf.int64, [2])
            shape_tensor = tf.shape(value, tf.int64)
            flat = tf.reshape(value, tf.constant([-1], tf.int64))
            chunk = flat[bounds[0] : bounds[1]]
        shape = tuple(self._run(shape_tensor, {}).tolist())
        length = reader.CHUNK_BYTES // max(value.dtype.size, 1)
        starts = range(0, math.prod(shape), length)
        return shape, (self._run(chunk, {bounds: [start, start + length]}) for start in starts)

    def write(self, values: Arrays) -> None:
        """Assign new values to variables."""
        assignments = []
        feeds = {}
        with self.graph.as_default():
            for node, value in values.items():
                variable = self._variable_op(node)
                handle = variable.outputs[0]
                new_value = tf.compat.v1.placeholder(variable.get_attr("dtype"))
                feeds[new_value] = value
                if variable.type == HANDLE_OP:
                    assignment = tf.raw_ops.AssignVariableOp(resource=handle, value=new_value)
                else:  # a reference variable of TF1
                    assignment = tf.raw_ops.Assign(ref=handle, value=new_value).op
                assignments.append(assignment)
        self._run(assignments, feeds)

    def export_table(self, node: str, key_dtype: DType, value_dtype: DType) -> list[NDArray[Any]]:
        """The keys and the values of a lookup table, in the form that its import op takes."""
        table = self.graph.get_operation_by_name(node)
        with self.graph.as_default(), tf.device(table.device):
            exported = tf.raw_ops.LookupTableExportV2(
                table_handle=table.outputs[0], Tkeys=key_dtype.value, Tvalues=value_dtype.value
            )
        return list(self._run(list(exported), {}))

    def _variable_op(self, node: str) -> Any:
        return self.graph.get_operation_by_name(self.variable_nodes.get(node, node))

    def _value_tensor(self, node: str) -> Any:
        """The tensor that reads a variable. It is added to the graph only once."""
        if node not in self._value_tensors:
            variable = self._variable_op(node)
            value = variable.outputs[0]
            if variable.type == HANDLE_OP:
                dtype = variable.get_attr("dtype")
                with self.graph.as_default(), tf.device(variable.device):
                    value = tf.raw_ops.ReadVariableOp(resource=value, dtype=dtype)
            self._value_tensors[node] = value
        return self._value_tensors[node]

    # Running a step

    def _run(self, fetches: Any, feeds: Mapping[Any, Any]) -> Any:
        return self._wait_for(lambda: self._session.run(fetches, feeds))

    def _wait_for(self, work: Callable[[], T]) -> T:
        """Run `work` in another thread, so that this one can take Ctrl-C and watch the workers."""
        future = _in_background(work)
        while not concurrent.futures.wait([future], _WORKER_CHECK_SECONDS).done:
            if self._cluster:
                self._cluster.check()
        return self._translating_errors(future.result)

    def _translating_errors(self, work: Callable[[], T]) -> T:
        """Run `work`, and turn TensorFlow's errors into RunError or Rejected."""
        try:
            return work()
        except tf.errors.OpError as error:
            if self._cluster:
                self._cluster.check()
            if error.error_code in (getattr(tf.errors, name) for name in _ENVIRONMENT_FAILURES):
                raise RunError(f"TensorFlow failed: {root_cause(error)}") from error
            if self._cluster and "Op type not registered" in error.message:
                raise RunError(
                    f"a worker lacks an op: {root_cause(error)}",
                    f"{custom_ops.REGISTRATION_ADVICE} on dtx worker too.",
                ) from error
            raise Rejected(error) from error
        except ValueError as error:  # The session checks the shapes of what it is fed.
            raise Rejected(tf.errors.InvalidArgumentError(None, None, str(error))) from error


def _in_background(work: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Run `work` in a daemon thread. An executor's threads would keep the process from ending."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _as_array(value: Any) -> NDArray[Any]:
    """A fetched value as an array. A session returns a scalar string as plain bytes."""
    return np.asarray(value, object if isinstance(value, bytes) else None)
