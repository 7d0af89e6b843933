"""Measures the links between devices, and the one to the client."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from dtx.calibration.rig import (
    Rig,
    initialize,
    median_seconds,
    one_after_another,
    random_variable,
    seconds_to_run,
)
from dtx.machine import Link
from dtx.machine.model import ProcessPair
from dtx.runtime.quiet import tf
from dtx.runtime.remote_results import compile_in_pieces

MOST_LINKS = 10  # all those of five workers

_LAYERS = 32
_DELAY_SAMPLES = 2
_LAYER_ROWS = 8
_LAYER_WEIGHTS = 8
_LAYER_WIDTH = 1024
_EXCHANGES = 4
_EXCHANGED_ELEMENTS = 1 << 20
_GPU_SCALE = 8
_FETCHED_ELEMENTS = 4 << 20
_PRODUCT_WIDTH = 512
_MOST_PRODUCTS = 512


def pairs_to_measure(processes: int) -> list[ProcessPair]:
    """All pairs, or else some neighbours and some pairs with the first, spread over the cluster."""
    pairs = list(itertools.combinations(range(processes), 2))
    if len(pairs) > MOST_LINKS:
        pairs = [(first, second) for first, second in pairs if first in (0, second - 1)]
    return pairs[:: math.ceil(len(pairs) / MOST_LINKS)] if pairs else []


def link_between(rig: Rig, first: str, second: str) -> Link:
    """Of two CPU devices in one process, which share their memory, only the latency is measured."""
    ends = [tf.DeviceSpec.from_string(name) for name in (first, second)]
    shares_memory = not rig.on_gpus and ends[0].replace(device_index=0) == ends[1].replace(
        device_index=0
    )
    computing_ends = [
        end.to_string() for end in ends if not rig.on_gpus or end.device_type == "GPU"
    ]
    with rig.session() as session:
        with_swaps, without_swaps = _layers([first, second], computing_ends)
        elements = _EXCHANGED_ELEMENTS * (_GPU_SCALE if rig.on_gpus else 1)
        exchange = _exchanges([first, second], elements, _EXCHANGES)
        factors = {}
        idle = []
        for device in computing_ends:
            with tf.device(device):
                factors[device] = random_variable([_PRODUCT_WIDTH * (4 if rig.on_gpus else 1)] * 2)
                idle.append(tf.no_op())
        initialize(session)

        floor = seconds_to_run(session, idle)

        def seconds(targets: Any) -> float:
            total = seconds_to_run(session, targets)
            return max(total - floor, total / 10)

        def products(count: int) -> list[Any]:
            chains = []
            for device, x in factors.items():
                with tf.device(device):
                    chains.append(_products(x, count))
            return chains

        delays = (seconds(with_swaps) - seconds(without_swaps) for _ in range(_DELAY_SAMPLES))
        latency = max(sum(delays), 0) / _DELAY_SAMPLES / _LAYERS
        if shares_memory:
            return Link(latency)
        sending = seconds(exchange)
        bandwidth = 4 * elements / max(sending / _EXCHANGES - latency, sending / _EXCHANGES / 2)

        # Arithmetic that needs none of the data, and takes about as long as the exchanges.
        arithmetic = products(min(math.ceil(sending / seconds(products(1))), _MOST_PRODUCTS))
        computing = seconds(arithmetic)
        hidden = sending + computing - seconds([exchange, arithmetic])
    return Link(latency, bandwidth, overlap=min(max(hidden / min(sending, computing), 0), 1))


def _products(x: Any, count: int) -> Any:
    return one_after_another(count, lambda _: x @ x)


def _layers(devices: list[str], computing: list[str]) -> tuple[list[Any], list[Any]]:
    """Layers that each end in a swap of small results, and the same layers without swaps.

    Between two messages a model's products push the network's code out of the caches, and they
    keep the threads that send from the cores. So a message takes several times as long as in a
    plain ping-pong.
    """
    weights = {}
    inputs = []
    for device in devices:
        hidden = _LAYER_WIDTH if device in computing else 1
        shapes = [(_LAYER_WIDTH, hidden), (hidden, _LAYER_WIDTH)] * _LAYER_WEIGHTS
        with tf.device(device):
            # Scaled so that the results stay near 1.
            matrices = [tf.Variable(tf.fill(shape, 1 / shape[0])) for shape in shapes]
            weights[device] = [tf.identity(matrix) for matrix in matrices]
            inputs.append(tf.identity(random_variable([_LAYER_ROWS, _LAYER_WIDTH])))

    def chains(swaps: bool) -> list[Any]:
        results = list(inputs)
        for layer in range(_LAYERS):
            first = 2 * (layer % _LAYER_WEIGHTS)
            for position, device in enumerate(devices):
                up, down = weights[device][first : first + 2]
                with tf.device(device):
                    results[position] = results[position] @ up @ down
            if swaps:
                results = [_minimum_on(device, results) for device in devices]
        return results

    return chains(swaps=True), chains(swaps=False)


def _minimum_on(device: str, operands: list[Any]) -> Any:
    with tf.device(device):
        return tf.minimum(*operands)


def _exchanges(devices: list[str], elements: int, count: int) -> list[Any]:
    """Two tensors that go back and forth, and pass each other in each exchange."""
    ends = []
    for start in range(2):
        with tf.device(devices[start]):
            tensor = tf.identity(random_variable([elements]))
        for hop in range(1, count + 1):
            with tf.device(devices[(start + hop) % 2]):
                tensor = tf.identity(tensor)
        ends.append(tensor)
    return ends


def client_link(rig: Rig) -> Link:
    """Feeds a tensor to the first device and fetches it again, as a call of a model does."""
    with rig.session() as session:
        host = tf.DeviceSpec.from_string(rig.devices[0][0]).replace(device_type="CPU")
        with tf.device(host):
            fed = tf.compat.v1.placeholder(tf.float32, [None])
        with tf.device(rig.devices[0][0]):
            on_device = tf.identity(fed)
        with tf.device(host):
            returned = tf.identity(on_device)

        compile_step = functools.partial(session.steps.compile, is_watched=False)
        names = ([fed.name], [returned.name], ())
        if rig.cluster:
            step = compile_in_pieces(compile_step, session.graph, *names)
        else:
            step = compile_step(*names)

        def seconds(elements: int) -> float:
            array = np.ones(elements, np.float32)
            return median_seconds(session, lambda: step({fed.name: array}))

        latency = seconds(1)
        there_and_back = seconds(_FETCHED_ELEMENTS)
    return Link(latency, 2 * 4 * _FETCHED_ELEMENTS / max(there_and_back - latency, latency))
