"""A model loaded into a TensorFlow session of its own, which leaves the process's global state alone."""

import concurrent.futures
import contextlib
import math
import re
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
from dtx.stopwatch import Stopwatch
from dtx.text import listed
from dtx.tf.checkpoint import reader
from dtx.tf.conventions import HANDLE_OP
from dtx.tf.graphs import Dependencies, all_nodes
from dtx.tf.ops import custom_ops

T = TypeVar("T")

_WATCH_SECONDS = 1.0
_CLOSE_SECONDS = 2.0
_ENVIRONMENT_FAILURES = ("UNAVAILABLE", "ABORTED", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED")


class Rejected(Exception):
    """TensorFlow raised an error in a call. Whose fault that is depends on the caller."""

    def __init__(self, error: Any) -> None:
        super().__init__(_cause(error))
        self.node: str = error.node_def.name if error.node_def else ""


def _cause(error: Exception) -> str:
    """The first of TensorFlow's root errors, and its node."""
    # A session raises the kernel's error again, with Python's stack traces woven into its message.
    raw = error.__context__ if isinstance(error.__context__, tf.errors.OpError) else error
    text = re.sub(
        r"^.*?\d+ root error\(s\) found\.\s*\(0\) \w+: ",
        "",
        str(getattr(raw, "message", raw)),
        flags=re.DOTALL,
    )
    text, *places = re.split(r"\n\t ?\[\[", text)
    node = re.match(r"\{\{node ([^}]*)\}\}", places[0]) if places else None
    lines = re.sub(r"\{\{function_node [^}]*\}\}", "", text).strip().splitlines()
    return " ".join(line.strip() for line in lines[:3])[:800] + (f" (at {node[1]})" if node else "")


def session_config(cpus: int = 1, gpus: Gpus | None = None, optimise: bool = False) -> Any:
    config = tf.compat.v1.ConfigProto(
        device_count={"CPU": cpus, "GPU": 0}, isolate_session_state=True
    )
    if gpus:
        config.MergeFrom(gpus.config)
    config.graph_options.rewrite_options.disable_meta_optimizer = not optimise
    return config


class Session:
    """A context manager. `handles` maps a variable's node in the model's file to its node here, if they differ."""

    def __init__(self, config: Any, cluster: Cluster | None = None) -> None:
        self.graph = tf.Graph()
        self.handles: dict[str, str] = {}
        self.loading = Stopwatch()  # TensorFlow's share of it, without the checks of dtx
        self._cluster = cluster
        self._session = tf.compat.v1.Session(cluster.target if cluster else "", self.graph, config)
        self._readers: dict[str, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Closing cancels a step that still runs. It never returns if a worker is frozen.
        concurrent.futures.wait([_in_background(self._session.close)], _CLOSE_SECONDS)

    def devices(self) -> list[str]:
        return [device.name for device in self._wait(self._session.list_devices)]

    def load(self, recipe: Recipe) -> None:
        """Import the recipe's graph and start it."""
        self.require_ops(recipe)
        try:
            with self.graph.as_default(), self.loading.running():
                tf.import_graph_def(
                    tf.compat.v1.GraphDef.FromString(recipe.graph.SerializeToString()), name=""
                )
        except (ValueError, tf.errors.OpError) as error:
            raise ModelError(f"TensorFlow cannot load {recipe.origin}: {_cause(error)}") from error
        self.start(recipe)

    def require_ops(self, recipe: Recipe) -> None:
        """TensorFlow itself misses an op in a function only once that is called."""
        functions = {function.signature.name for function in recipe.graph.library.function}
        missing = []
        for op in sorted({node.op for node in all_nodes(recipe.graph)} - functions):
            try:
                self.graph.op_def_for_type(op)
            except (RuntimeError, tf.errors.NotFoundError):
                missing.append(op)
        if missing:
            raise ModelError(
                f"{recipe.origin} uses {listed(missing)}, which TensorFlow lacks. {custom_ops.WAY_OUT}."
            )

    def start(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._dependencies = Dependencies(recipe.graph, recipe.origin)
        with self.loading.running():
            self._take(recipe.restore)
            self._take(recipe.initialise)
        self._initial: Arrays = {}  # Tables cannot be filled twice, so what the init op gave variables is kept.
        targets = filter(self._dependencies.nodes.__contains__, recipe.initialise.targets)
        for node in sorted(self._dependencies.reach(targets) & self._dependencies.variables):
            with contextlib.suppress(Rejected):  # It may have only asked whether this one is set.
                self._initial |= self.read([node])

    def restore(self) -> None:
        """Put the variables back as they were once the model was loaded."""
        self._take(self.recipe.restore)
        self.write(self._initial)

    def _take(self, step: Action) -> None:
        try:
            if step.targets:
                self._run([*step.targets, *self._dependencies.sends(step.targets)], step.feeds)
        except Rejected as error:
            if self._cluster:
                shared = f"Every worker must be able to read {self.recipe.origin.absolute()}."
                raise RunError(f"the workers cannot load the model: {error}", shared) from error
            raise ModelError(f"TensorFlow cannot load {self.recipe.origin}: {error}") from error

    def call(self, signatures: Sequence[str], inputs: Arrays) -> list[Arrays]:
        """The outputs of signatures that take the same inputs, from one step."""
        wanted = [self.recipe.signatures[name].outputs for name in signatures]
        values = self.fetch(
            signatures, inputs, [tensor for outputs in wanted for tensor in outputs.values()]
        )
        return [{key: values[tensor] for key, tensor in outputs.items()} for outputs in wanted]

    def fetch(self, signatures: Sequence[str], inputs: Arrays, tensors: Sequence[str]) -> Arrays:
        """Any tensors that follow from the inputs of these signatures, by name."""
        fed = [self.recipe.signatures[name].inputs for name in signatures]
        feeds = {names[key]: value for names in fed for key, value in inputs.items()}
        values, _ = self._run([list(tensors), self._dependencies.sends(tensors)], feeds)
        return dict(zip(tensors, map(_as_array, values), strict=True))

    def bare_call(self, signature: str, inputs: Arrays) -> Callable[[], object]:
        """A call to be timed: it is prepared here, and runs in the caller's thread."""
        endpoints = self.recipe.signatures[signature]
        tensors = list(endpoints.outputs.values())
        fetches = [*tensors, *self._dependencies.sends(tensors)]
        feeds = {endpoints.inputs[key]: value for key, value in inputs.items()}
        return lambda: self._explained(lambda: self._session.run(fetches, feeds))

    def has_variable(self, node: str) -> bool:
        return node in self.handles or node in self._dependencies.variables

    def read(self, nodes: Iterable[str]) -> Arrays:
        """The present values of variables, by the names of their nodes."""
        readers = {node: self._reader(node) for node in nodes}
        return {node: _as_array(value) for node, value in self._run(readers, {}).items()}

    def read_in_chunks(self, node: str) -> tuple[tuple[int, ...], Iterator[NDArray[Any]]]:
        """A variable's shape, and its elements in order. No message between processes can hold more than 2 GiB."""
        value = self._reader(node)
        with self.graph.as_default(), tf.device(value.device):
            ends = tf.compat.v1.placeholder(tf.int64, [2])
            sizes, chunk = (
                tf.shape(value, tf.int64),
                tf.reshape(value, tf.constant([-1], tf.int64))[ends[0] : ends[1]],
            )
        shape, step = (
            tuple(self._run(sizes, {}).tolist()),
            reader.CHUNK_BYTES // max(value.dtype.size, 1),
        )
        return shape, (
            self._run(chunk, {ends: [at, at + step]}) for at in range(0, math.prod(shape), step)
        )

    def export_table(self, node: str, key_dtype: DType, value_dtype: DType) -> list[NDArray[Any]]:
        """The keys and the values of a lookup table, as its import op takes them."""
        table = self.graph.get_operation_by_name(node)
        with self.graph.as_default(), tf.device(table.device):
            types = {"Tkeys": key_dtype.value, "Tvalues": value_dtype.value}
            exported = tf.raw_ops.LookupTableExportV2(table_handle=table.outputs[0], **types)
        return list(self._run(list(exported), {}))

    def _reader(self, node: str) -> Any:
        if node not in self._readers:
            variable = self.graph.get_operation_by_name(self.handles.get(node, node))
            value = variable.outputs[0]
            if variable.type == HANDLE_OP:
                with self.graph.as_default(), tf.device(variable.device):
                    value = tf.raw_ops.ReadVariableOp(
                        resource=value, dtype=variable.get_attr("dtype")
                    )
            self._readers[node] = value
        return self._readers[node]

    def write(self, values: Arrays) -> None:
        """Assign variables, by the names of their nodes."""
        assignments, feeds = [], {}
        with self.graph.as_default():
            for node, value in values.items():
                variable = self.graph.get_operation_by_name(self.handles.get(node, node))
                fed = tf.compat.v1.placeholder(variable.get_attr("dtype"))
                feeds[fed] = value
                if variable.type == HANDLE_OP:
                    assignments.append(
                        tf.raw_ops.AssignVariableOp(resource=variable.outputs[0], value=fed)
                    )
                else:
                    assignments.append(tf.raw_ops.Assign(ref=variable.outputs[0], value=fed).op)
        self._run(assignments, feeds)

    def _run(self, fetches: Any, feeds: Mapping[Any, Any]) -> Any:
        return self._wait(lambda: self._session.run(fetches, feeds))

    def _wait(self, work: Callable[[], T]) -> T:
        """Work in another thread, so that this one can take Ctrl-C and watch the workers."""
        future = _in_background(work)
        while not concurrent.futures.wait([future], _WATCH_SECONDS).done:
            if self._cluster:
                self._cluster.check()
        return self._explained(future.result)

    def _explained(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except tf.errors.OpError as error:
            if self._cluster:
                self._cluster.check()
            if error.error_code in (getattr(tf.errors, name) for name in _ENVIRONMENT_FAILURES):
                raise RunError(f"TensorFlow failed: {_cause(error)}") from error
            if self._cluster and "Op type not registered" in error.message:
                raise RunError(
                    f"a worker lacks an op: {_cause(error)}",
                    f"{custom_ops.WAY_OUT} on dtx worker too.",
                ) from error
            raise Rejected(error) from error
        except ValueError as error:  # the session checks the shapes of what it is fed
            raise Rejected(tf.errors.InvalidArgumentError(None, None, str(error))) from error


def _in_background(work: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Unlike an executor's threads, this one does not keep the process from ending."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _as_array(value: Any) -> NDArray[Any]:
    return np.asarray(value, object if isinstance(value, bytes) else None)
