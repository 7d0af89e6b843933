"""Load and call an expanded model and its original, each in a session with Grappler, as a server would."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dtx.bench.figures import Bench, Figures, verdict
from dtx.bench.inputs import made_up_inputs
from dtx.bench.memory import MemoryGauge
from dtx.errors import InputError, RunError
from dtx.output import weights
from dtx.output.folder import Folder
from dtx.runtime.arrays import Arrays
from dtx.runtime.expanded import linked_recipe, open_expanded
from dtx.runtime.gpus import Gpus, local_gpus, logical_gpus
from dtx.runtime.inputs import read_inputs
from dtx.runtime.quiet import tf
from dtx.runtime.session import Rejected, Session, session_config
from dtx.stopwatch import Timing, seconds_of, time_interleaved
from dtx.validation.original import open_original

_LEAST_CALLS = 7
_WARM_UP_CALLS = 2  # after the first
_SHARED = (
    "The logical devices share {}, so this shows what sharding costs, not what more hardware gains."
)
_AS_OBJECTS = "Only tf.saved_model.load can load the original, and that is slower: the load times do not compare."


def bench(
    out: Path,
    model: Path | None = None,
    inputs: Path | None = None,
    *,
    signature: str | None = None,
    seconds: float,
    allow_unsafe_ops: bool = False,
    progress: Callable[[str], None] = lambda _: None,
) -> Bench:
    """Later calls of the two models take turns for about `seconds` in all."""
    folder = Folder(out)
    chosen, model = folder.signature(signature), weights.find_model(folder, model)
    feed = read_inputs(inputs, folder, chosen) if inputs else None
    recipe = linked_recipe(folder, allow_unsafe_ops)
    progress("Checking the weights")
    weights.verify_blocks(folder)
    logical_gpus(folder)
    gpus = local_gpus(folder)
    if feed is None:
        progress("Making up inputs")
        feed = made_up_inputs(folder, model, chosen, recipe, allow_unsafe_ops)
    config = session_config(1, gpus, optimise=True)
    config.allow_soft_placement = True  # Its ops without a GPU kernel have not been placed.
    _start_tensorflow(config)

    with contextlib.ExitStack() as stack:
        progress("Loading the original")
        gauge = MemoryGauge(1) if gpus else None
        try:
            whole = stack.enter_context(open_original(model, folder, allow_unsafe_ops, (), config))
            original = _Side.started(whole, chosen.name, feed, gauge)
        except RunError as error:
            if gpus:
                error.add_detail(
                    f"The original must fit on one of the {gpus}. dtx run needs only the expanded model."
                )
            raise
        progress("Loading the expanded model")
        gauge = MemoryGauge(gpus.count) if gpus else None
        sharded = stack.enter_context(open_expanded(folder, recipe, optimise=True))
        expanded = _Side.started(sharded, chosen.name, feed, gauge)
        progress("Calling both in turns")
        timings = time_interleaved(
            {"original": original.call, "expanded": expanded.call},
            _LEAST_CALLS,
            seconds,
            _WARM_UP_CALLS,
        )

    one = "1 CPU device" if not gpus else "1 logical GPU" if gpus.are_logical else "1 GPU"
    before, after = (
        original.figures(one, timings["original"]),
        expanded.figures(sharded.where, timings["expanded"]),
    )
    notes = [*_sharing(folder, gpus), *(f"{note[0].upper()}{note[1:]}." for note in sharded.notes)]
    if not whole.recipe.graph.node:  # It was not imported as a graph.
        notes.append(_AS_OBJECTS)
    shapes, ratio = (
        {key: array.shape for key, array in feed.items()},
        after.call_seconds / before.call_seconds,
    )
    return Bench(
        chosen.name,
        shapes,
        str(inputs) if inputs else None,
        before,
        after,
        ratio,
        verdict(before, after),
        notes,
    )


@dataclass(frozen=True)
class _Side:
    """One of the two models, loaded and called once."""

    call: Callable[[], object]
    load_seconds: float
    first_call_seconds: float
    peak_device_bytes: int | None

    @staticmethod
    def started(
        session: Session, signature: str, feed: Arrays, gauge: MemoryGauge | None
    ) -> "_Side":
        bare = session.bare_call(signature, feed)

        def call() -> None:
            try:
                bare()
            except Rejected as error:
                raise InputError(
                    f"a call of {signature} fails in {session.recipe.origin}: {error}",
                    "Both models must take the same inputs, call after call. Give others with --inputs FILE.",
                ) from error

        first = seconds_of(call)
        return _Side(call, session.loading.seconds, first, gauge.peak_of(call) if gauge else None)

    def figures(self, where: str, timing: Timing) -> Figures:
        times = self.load_seconds, self.first_call_seconds, timing.median, (timing.low, timing.high)
        return Figures(where, *times, timing.calls, self.peak_device_bytes)


def _start_tensorflow(config: Any) -> None:
    """Grappler, XLA and the kernels' libraries start once in a process. Neither model is to pay for that."""

    def work(x: Any) -> Any:
        return tf.nn.conv2d(x, x, 1, "SAME") @ x

    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        x = tf.compat.v1.placeholder(tf.float32, [2, 2, 2, 2])
        for result in (work(x), tf.function(work, autograph=False, jit_compile=True)(x)):
            with contextlib.suppress(
                tf.errors.OpError
            ):  # A GPU may lack libraries that the models never ask for.
                session.run(result, {x: np.ones(x.shape)})


def _sharing(folder: Folder, gpus: Gpus | None) -> list[str]:
    if not gpus:
        return [_SHARED.format("the same cores")] if folder.mesh.devices > 1 else []
    return (
        [_SHARED.format("one GPU" if gpus.cards == 1 else f"{gpus.cards} GPUs")]
        if gpus.are_logical
        else []
    )
