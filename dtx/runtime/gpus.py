"""This machine's GPUs, cut into logical ones where a mesh needs more.

The first session or eager op that uses GPUs fixes, for the whole process, the card and the memory of each GPU:K. So
the cut is kept in tf.config, which eager ops follow, and every session copies it from there. A session without GPUs
fixes nothing.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dtx.errors import RunError
from dtx.output.folder import Folder
from dtx.runtime.quiet import tf
from dtx.text import counted


@dataclass(frozen=True)
class Gpus:
    """GPU:0 to GPU:`count - 1`."""

    count: int
    cards: int  # that these lie on
    config: Any  # the part of a ConfigProto that gives a session these

    @property
    def are_logical(self) -> bool:
        return self.cards < self.count

    def __str__(self) -> str:
        if self.are_logical:
            return f"{self.count:,} logical GPUs of {counted(self.cards, 'card')}"
        return counted(self.count, "GPU")


def logical_gpus(folder: Folder) -> None:
    """Cut the cards evenly if the model needs more GPUs than there are. Call it before anything runs or is traced.

    A program that has already cut or used its GPUs keeps them as they are.
    """
    cards = tf.config.get_visible_devices("GPU") if folder.on_gpus else []
    if not 0 < len(cards) < folder.mesh.devices or any(
        map(tf.config.get_logical_device_configuration, cards)
    ):
        return
    try:
        tf.config.set_logical_device_configuration(
            cards[0], []
        )  # This cuts nothing, but fails if it is too late.
    except RuntimeError:
        return
    parts = math.ceil(folder.mesh.devices / len(cards))
    limits = iter(_megabytes(cards, parts))
    for card in cards:
        logical = [
            tf.config.LogicalDeviceConfiguration(limit) for limit in itertools.islice(limits, parts)
        ]
        tf.config.set_logical_device_configuration(card, logical)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """By default, recent GPUs round the operands of a float32 product to 10 bits. The setting is the process's."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def local_gpus(folder: Folder) -> Gpus | None:
    """None if the model is placed on CPUs, or if there are too few GPUs."""
    count, cards = (
        folder.mesh.devices,
        tf.config.get_visible_devices("GPU") if folder.on_gpus else [],
    )
    cuts = [tf.config.get_logical_device_configuration(card) or [] for card in cards]
    owners = [card for card, cut in zip(cards, cuts, strict=True) for _ in range(len(cut) or 1)]
    if len(owners) < count:
        return None
    config = _config(cards)
    if any(cuts):
        for cut in cuts:
            config.gpu_options.experimental.virtual_devices.add(
                memory_limit_mb=[part.memory_limit for part in cut]
            )
    else:
        config.device_count["GPU"] = count
    return Gpus(count, len(set(owners[:count])), config)


def _config(cards: list[Any]) -> Any:
    """A session's `device_count` counts cards, however they are cut."""
    every = tf.config.list_physical_devices("GPU")
    visible = ",".join(str(every.index(card)) for card in cards)
    return tf.compat.v1.ConfigProto(
        device_count={"GPU": len(cards)}, gpu_options={"visible_device_list": visible}
    )


def _megabytes(cards: list[Any], parts: int) -> list[int]:
    """The memory of each logical GPU, card by card. tf.config must be told it, and only a session can work it out."""
    config = _config(cards)
    config.gpu_options.experimental.num_virtual_devices_per_gpu = parts
    try:
        with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
            return [
                device.memory_limit_bytes >> 20
                for device in session.list_devices()
                if device.device_type == "GPU"
            ]
    except tf.errors.OpError as error:
        raise RunError(
            f"TensorFlow cannot cut {counted(len(cards), 'GPU')} into {parts * len(cards):,}: {error.message}",
            "To run on CPUs instead, set CUDA_VISIBLE_DEVICES=-1.",
        ) from error
