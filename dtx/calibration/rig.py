"""Builds small graphs on a machine's devices, and times them in sessions like those of a model."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dtx.runtime.cluster import Cluster
from dtx.runtime.quiet import tf
from dtx.runtime.session import Session
from dtx.stopwatch import seconds_of

_LEAST_CALLS = 3
_MOST_CALLS = 15
_SECONDS_FOR_CALLS = 0.08  # Calls beyond the least are made only within this time.


@dataclass(frozen=True)
class Rig:
    """The devices to measure, and how to reach them."""

    config: Any  # a ConfigProto
    cluster: Cluster | None
    devices: Sequence[Sequence[str]]  # the names of each process's devices
    on_gpus: bool

    @property
    def processors(self) -> list[str]:
        """The devices that work at once. One CPU device uses all of its process's cores."""
        if self.on_gpus:
            return [name for of_process in self.devices for name in of_process]
        return [of_process[0] for of_process in self.devices]

    @contextlib.contextmanager
    def session(self) -> Iterator[Session]:
        """A session whose graph is the default one. Closing it frees its variables."""
        with Session(self.config, self.cluster) as session, session.graph.as_default():
            yield session


def median_seconds(session: Session, call: Callable[[], object]) -> float:
    """The time of a call, after one more that compiles it and warms the caches."""

    def measure() -> float:
        call()
        times: list[float] = []
        while len(times) < _LEAST_CALLS or (
            sum(times) < _SECONDS_FOR_CALLS and len(times) < _MOST_CALLS
        ):
            times.append(seconds_of(call))
        return statistics.median(times)

    return session.steps.wait_for(measure)


def seconds_to_run(session: Session, targets: Any) -> float:
    """The time of a step that runs some ops or tensors, and fetches nothing."""
    step = session.steps.compile((), (), [tf.group(targets).name], is_watched=False)
    return median_seconds(session, lambda: step({}))


def initialize(session: Session, feeds: Mapping[Any, Any] | None = None) -> None:
    session.steps.run(tf.compat.v1.global_variables_initializer(), feeds or {})


def random_variable(shape: Sequence[Any], dtype: Any = "float32") -> Any:
    """Its values lie between 1 and 2, since zeros and denormal numbers can change a kernel's speed.

    Sizes may be tensors. The shape is then set whenever the variable is initialised.
    """
    value = tf.cast(tf.random.uniform(shape, 1, 2), dtype)
    return tf.Variable(value, shape=value.shape)


def one_after_another(count: int, build: Callable[[int], Any]) -> Any:
    """Builds ops `count` times, so that each lot waits for the one before. Returns the last."""
    last = build(0)
    for position in range(1, count):
        with tf.control_dependencies(tf.nest.flatten(last)):
            last = build(position)
    return last


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    jitted: Callable[..., Any] = tf.function(function, autograph=False, jit_compile=True)
    return jitted
