"""Opening an XlaCallModule op: asking for its module as a graph, and putting that in the op's place."""

import atexit
import functools
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence

from dtx.errors import ModelError, RunError
from dtx.ir import Graph, Node, ShapeAttr, Value
from dtx.ir.traversal import source
from dtx.load.stablehlo.messages import Call, Opened, Unopened

_PLATFORMS = {"cpu": ("CPU",), "gpu": ("CUDA", "ROCM")}
# Adds what a node stands for to a graph, and gives its results. None leaves the node as it is.
Substitute = Callable[[Node, Graph], Sequence[Value] | None]


def open_module(node: Node, device_type: str) -> Opened:
    """Raises Unopened if the op must run whole."""
    attrs = node.attrs
    if attrs["dim_args_spec"]:
        raise Unopened("it takes sizes by `dim_args_spec`, which TensorFlow no longer runs")
    platforms = attrs["platforms"]
    platform = next((at for at, name in enumerate(platforms) if name in _PLATFORMS[device_type]), 0)
    module = attrs["module"].encode("utf-8", "surrogateescape")
    checks_shapes, types = (
        "shape_assertions" not in attrs["disabled_checks"],
        (attrs["Tin"], attrs["Tout"]),
    )
    call = Call(module, platform if len(platforms) > 1 else None, checks_shapes, *map(tuple, types))
    if (answer := _ask(call)) is None:
        raise ModelError(
            f"the module in {node.name} is damaged: MLIR crashes or hangs on it. Export the model again."
        )
    opened: Opened | Unopened = pickle.loads(answer)
    if isinstance(opened, Unopened):
        raise opened
    return opened


@functools.lru_cache(maxsize=2)  # Signatures mostly share one module.
def _ask(call: Call) -> bytes | None:
    """Pickled, since each use changes the graph. None after a crash."""
    worker = _worker()
    assert worker.stdin and worker.stdout
    try:
        pickle.dump(call, worker.stdin)
        worker.stdin.flush()
        return bytes(pickle.load(worker.stdout))
    except (OSError, EOFError, pickle.UnpicklingError):
        _worker.cache_clear()
        if worker.wait() == -signal.SIGKILL:
            raise RunError(
                "the process that reads the model's module was killed, perhaps for lack of memory"
            ) from None
        return None
    except BaseException:  # After Ctrl-C, its answer would be taken for the next module's.
        _worker.cache_clear()
        worker.kill()
        raise


@functools.cache
def _worker() -> subprocess.Popen[bytes]:
    command, pipe = [sys.executable, "-P", "-m", "dtx.load.stablehlo.worker"], subprocess.PIPE
    finding_the_same = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    worker = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=finding_the_same
    )
    atexit.register(worker.wait)
    atexit.register(worker.kill)
    return worker


def splice(
    module: Graph, call: Node, into: Graph, rename: Callable[[str], str], substitute: Substitute
) -> list[Value]:
    """Add a module's nodes to a graph, with the call's operands as its arguments. Returns its results."""
    given = (
        _with_shape(value, arg, into, rename)
        for value, arg in zip(call.inputs, module.args, strict=True)
    )
    replaced = dict(zip(module.args, given, strict=True))

    def move(graph: Graph, target: Graph) -> list[Value]:
        for node in graph.nodes:
            node.inputs = [replaced.get(value, value) for value in node.inputs]
            node.controls = list(call.controls) if target is into else []
            if (results := substitute(node, target)) is not None:
                replaced.update(zip(node.outputs, results, strict=True))
                continue
            node.name = rename(node.name)
            for at, value in enumerate(node.outputs):
                value.name = f"{node.name}:{at}" if at else node.name
            for at, region in enumerate(node.regions):
                for arg in region.args:
                    arg.name = rename(arg.name)
                node.regions[at] = Graph(region.args)
                node.regions[at].results = move(region, node.regions[at])
            target.nodes.append(node)
        return [replaced.get(value, value) for value in graph.results]

    return move(module, into)


def _with_shape(operand: Value, arg: Value, graph: Graph, rename: Callable[[str], str]) -> Value:
    """TensorFlow refuses an operand that does not have the sizes which the module states."""
    known, stated = operand.declared or source(operand).declared, arg.declared or ()
    sizes = zip(stated, known or (), strict=False)
    if (
        known is not None
        and len(known) == len(stated)
        and all(wanted in (None, size) for wanted, size in sizes)
    ):
        return operand
    node = Node(
        rename("EnsureShape"),
        "EnsureShape",
        [operand],
        {"T": operand.dtype, "shape": ShapeAttr(stated)},
    )
    graph.nodes.append(node)
    return node.add_output(operand.dtype)
