"""Brings the results of a step from the workers to the client in small pieces.

A fetch would send them all in one message. That cannot exceed 2 GiB, and the worker that the client
talks to would hold almost three copies of it. So the step leaves its results in a staging area on
each worker, from which further steps read them.
"""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.runtime.arrays import Arrays
from dtx.runtime.quiet import tf
from dtx.runtime.steps import CompiledStep, StepRunner

_PIECE_ELEMENTS = 1 << 20


def compile_in_pieces(
    steps: StepRunner,
    graph: Any,
    feeds: Sequence[str],
    fetches: Sequence[str],
    targets: Sequence[str],
) -> CompiledStep:
    """Like `StepRunner.compile`, for a graph on a cluster."""
    groups = defaultdict(list)
    for name in dict.fromkeys(fetches):
        tensor = graph.get_tensor_by_name(name)
        worker = tf.DeviceSpec.from_string(tensor.device).replace(device_type="CPU", device_index=0)
        groups[worker.to_string(), tensor.dtype.base_dtype].append(tensor)
    with graph.as_default(), tf.name_scope("dtx_results"):
        areas = [_StagingArea(device, tensors) for (device, _), tensors in groups.items()]
    step = steps.compile(feeds, [area.filled for area in areas], targets)
    readers = [steps.compile([area.request], [area.shape, area.piece], ()) for area in areas]
    clear = steps.compile((), (), [area.clearing for area in areas])

    def run(fed: Arrays) -> Arrays:
        step(fed)
        results = {
            name: area.read(reader, position)
            for area, reader in zip(areas, readers, strict=True)
            for position, name in enumerate(area.results)
        }
        clear({})
        return results

    return run


class _StagingArea:
    """The ops that keep one worker's results of one dtype, and that read a piece of one.

    Its attributes are the names of tensors and ops.
    """

    def __init__(self, device: str, tensors: list[Any]) -> None:
        dtypes = [tensor.dtype.base_dtype for tensor in tensors]
        area = {"shared_name": f"dtx_results_{uuid.uuid4().hex}"}
        with tf.device(device):
            key = tf.constant(0, tf.int64)
            clearing = tf.raw_ops.MapClear(dtypes=dtypes, **area)
            with tf.control_dependencies([clearing]):  # A step that failed may have left results.
                indices = np.arange(len(tensors), dtype=np.int32)
                filling = tf.raw_ops.MapStage(
                    key=key, indices=indices, values=tensors, dtypes=dtypes, **area
                )
            # Fetching this fails if a result is in a branch that was not taken.
            with tf.control_dependencies([filling]):
                filled = tf.raw_ops.MapSize(dtypes=dtypes, **area)

            request = tf.compat.v1.placeholder(tf.int64, [3])  # a position, a start and a stop
            position = tf.cast(request[:1], tf.int32)
            (whole,) = tf.raw_ops.MapPeek(key=key, indices=position, dtypes=dtypes[:1], **area)
            shape = tf.shape(whole, tf.int64)
            piece = tf.reshape(whole, tf.constant([-1], tf.int64))[request[1] : request[2]]
        self.results: list[str] = [tensor.name for tensor in tensors]
        self.clearing: str = clearing.name
        self.filled: str = filled.name
        self.request: str = request.name
        self.shape: str = shape.name
        self.piece: str = piece.name

    def read(self, reader: CompiledStep, position: int) -> NDArray[Any]:
        def fetch(start: int) -> Arrays:
            return reader({self.request: np.array([position, start, start + _PIECE_ELEMENTS])})

        first = fetch(0)
        value = np.empty(first[self.shape].tolist(), first[self.piece].dtype)
        flat = value.reshape(-1)
        flat[:_PIECE_ELEMENTS] = first[self.piece]
        for start in range(_PIECE_ELEMENTS, flat.size, _PIECE_ELEMENTS):
            flat[start : start + _PIECE_ELEMENTS] = fetch(start)[self.piece]
        return value
