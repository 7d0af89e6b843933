"""Brings the results of a step from the workers to the client, in pieces if they are large.

A fetch would send them all in one message. That cannot exceed 2 GiB, and the worker that the client
talks to would hold almost three copies of it. So a step with large results leaves them in a staging
area on each worker, from which further steps read them. Each call has its own key there, so calls
may run at the same time.
"""

import itertools
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.errors import OutOfMemory
from dtx.runtime.arrays import Arrays
from dtx.runtime.quiet import tf
from dtx.runtime.steps import CompiledStep

_PIECE_ELEMENTS = 1 << 20

# Compiles a step from its feeds, fetches and targets, as `StepRunner.compile` does.
Compiler = Callable[[Sequence[str], Sequence[str], Sequence[str]], CompiledStep]


def compile_in_pieces(
    compile_step: Compiler,
    graph: Any,
    feeds: Sequence[str],
    fetches: Sequence[str],
    targets: Sequence[str],
) -> CompiledStep:
    """Like `compile_step`, for a graph on a cluster."""
    groups = defaultdict(list)
    for name in dict.fromkeys(fetches):
        tensor = graph.get_tensor_by_name(name)
        worker = tf.DeviceSpec.from_string(tensor.device).replace(device_type="CPU", device_index=0)
        groups[worker.to_string(), tensor.dtype.base_dtype].append(tensor)
    with graph.as_default(), tf.name_scope("dtx_results"):
        sizes = [_total_size(device, tensors) for (device, _), tensors in groups.items()]
        with tf.device(sizes[0].device):
            key = tf.compat.v1.placeholder(tf.int64, [])
            # Fetching this fails if a result is in a branch that was not taken.
            is_large = tf.add_n(sizes) > _PIECE_ELEMENTS
        areas = [
            _StagingArea(device, tensors, key, is_large) for (device, _), tensors in groups.items()
        ]
    unstaged = {name: copy for area in areas for name, copy in area.unstaged.items()}
    key_name, is_large_name = key.name, is_large.name
    step = compile_step([*feeds, key_name], [is_large_name, *unstaged.values()], targets)
    readers = [compile_step([area.request], [area.shape, area.piece], ()) for area in areas]
    remove = compile_step([key_name], (), [area.removal for area in areas])
    call_numbers = itertools.count()

    def run(fed: Arrays) -> Arrays:
        number = next(call_numbers)
        own_key = {key_name: np.array(number)}
        fetched = step(fed | own_key)
        if not fetched[is_large_name]:
            return {name: fetched[copy] for name, copy in unstaged.items()}
        try:
            results = {
                name: area.read(reader, number, position)
                for area, reader in zip(areas, readers, strict=True)
                for position, name in enumerate(area.unstaged)
            }
        except (MemoryError, OutOfMemory):  # The session lives on after these.
            remove(own_key)
            raise
        remove(own_key)
        return results

    return run


def _total_size(device: str, tensors: list[Any]) -> Any:
    with tf.device(device):
        return tf.add_n([tf.raw_ops.Size(input=tensor, out_type=tf.int64) for tensor in tensors])


class _StagingArea:
    """The ops that keep one worker's results of one dtype, and that read a piece of one.

    Its attributes are the names of tensors and ops.
    """

    def __init__(self, device: str, tensors: list[Any], key: Any, is_large: Any) -> None:
        dtypes = [tensor.dtype.base_dtype for tensor in tensors]
        area = {"shared_name": f"dtx_results_{uuid.uuid4().hex}"}
        with tf.device(device):
            indices = tf.range(len(tensors))
            switches = [tf.raw_ops.Switch(data=tensor, pred=is_large) for tensor in tensors]
            large = [switch.output_true for switch in switches]
            filling = tf.raw_ops.MapStage(
                key=key, indices=indices, values=large, dtypes=dtypes, **area
            )
            with tf.control_dependencies([filling]):
                nothing = tf.constant([], dtypes[0])
            unstaged = [
                tf.raw_ops.Merge(inputs=[switch.output_false, nothing]).output
                for switch in switches
            ]
            removal = tf.raw_ops.MapUnstage(key=key, indices=indices, dtypes=dtypes, **area)

            # a key, a position, a start and a stop
            request = tf.compat.v1.placeholder(tf.int64, [4])
            position = tf.cast(request[1:2], tf.int32)
            (whole,) = tf.raw_ops.MapPeek(
                key=request[0], indices=position, dtypes=dtypes[:1], **area
            )
            shape = tf.shape(whole, tf.int64)
            piece = tf.reshape(whole, tf.constant([-1], tf.int64))[request[2] : request[3]]
        # For each result, a tensor that is the result itself if that is not staged, or else empty.
        self.unstaged: dict[str, str] = {
            tensor.name: copy.name for tensor, copy in zip(tensors, unstaged, strict=True)
        }
        self.removal: str = removal[0].op.name
        self.request: str = request.name
        self.shape: str = shape.name
        self.piece: str = piece.name

    def read(self, reader: CompiledStep, key: int, position: int) -> NDArray[Any]:
        def fetch(start: int) -> Arrays:
            return reader({self.request: np.array([key, position, start, start + _PIECE_ELEMENTS])})

        first = fetch(0)
        value = np.empty(first[self.shape].tolist(), first[self.piece].dtype)
        flat = value.reshape(-1)
        flat[:_PIECE_ELEMENTS] = first[self.piece]
        for start in range(_PIECE_ELEMENTS, flat.size, _PIECE_ELEMENTS):
            flat[start : start + _PIECE_ELEMENTS] = fetch(start)[self.piece]
        return value
