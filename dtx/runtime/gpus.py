"""Finds this machine's GPUs, and divides the cards into logical GPUs if a mesh needs more.

The first session or eager op that uses GPUs fixes the card and the memory of each GPU:K for the
whole process. So the division is kept in `tf.config`, which eager ops follow, and every session
copies it from there. A session without GPUs fixes nothing.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dtx.errors import RunError
from dtx.output.folder import OutputFolder
from dtx.runtime.quiet import tf
from dtx.text import counted


@dataclass(frozen=True)
class Gpus:
    """The devices GPU:0 to GPU:`count - 1`."""

    count: int
    cards: int  # the number of physical GPUs behind them
    config: Any  # the fields of a ConfigProto that give a session these devices

    @property
    def are_logical(self) -> bool:
        return self.cards < self.count

    def __str__(self) -> str:
        if self.are_logical:
            return f"{self.count:,} logical GPUs of {counted(self.cards, 'card')}"
        return counted(self.count, "GPU")


def create_logical_gpus(folder: OutputFolder) -> None:
    """Divide the cards evenly if the model needs more GPUs than there are.

    Call this before anything runs or is traced. A program that has already divided or used its GPUs
    keeps them as they are.
    """
    cards = _usable_cards(folder)
    are_too_few = 0 < len(cards) < folder.mesh.devices
    if not are_too_few or any(map(tf.config.get_logical_device_configuration, cards)):
        return
    try:
        # This divides nothing, but fails if it is too late.
        tf.config.set_logical_device_configuration(cards[0], [])
    except RuntimeError:
        return
    per_card = math.ceil(folder.mesh.devices / len(cards))
    all_limits = _memory_limits(cards, per_card)
    for position, card in enumerate(cards):
        limits = all_limits[position * per_card : (position + 1) * per_card]
        logical = [tf.config.LogicalDeviceConfiguration(limit) for limit in limits]
        tf.config.set_logical_device_configuration(card, logical)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Turn TensorFloat-32 off for the whole process.

    By default, recent GPUs round the operands of a float32 product to 10 bits.
    """
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def local_gpus(folder: OutputFolder, count: int | None = None) -> Gpus | None:
    """The GPUs to run a model on: `count` of them, or by default one for each device of its mesh.

    None if it is placed on CPUs, or if there are too few GPUs.
    """
    count = count or folder.mesh.devices
    cards = _usable_cards(folder)
    divisions = [tf.config.get_logical_device_configuration(card) or [] for card in cards]
    card_of_gpu = []
    for card, division in zip(cards, divisions, strict=True):
        card_of_gpu += [card] * max(len(division), 1)
    if len(card_of_gpu) < count:
        return None
    config = _config_for(cards)
    if any(divisions):
        for division in divisions:
            limits = [logical.memory_limit for logical in division]
            config.gpu_options.experimental.virtual_devices.add(memory_limit_mb=limits)
    else:
        config.device_count["GPU"] = count
    return Gpus(count, cards=len(set(card_of_gpu[:count])), config=config)


def all_gpus() -> Gpus | None:
    """One GPU for each visible card, or None if there is none."""
    cards = tf.config.get_visible_devices("GPU")
    return Gpus(len(cards), len(cards), _config_for(cards)) if cards else None


def _usable_cards(folder: OutputFolder) -> list[Any]:
    """The visible physical GPUs, or none if the model is placed on CPUs."""
    return tf.config.get_visible_devices("GPU") if folder.on_gpus else []


def _config_for(cards: list[Any]) -> Any:
    """A ConfigProto for these cards. Its `device_count` counts cards, however they are divided."""
    all_cards = tf.config.list_physical_devices("GPU")
    visible = ",".join(str(all_cards.index(card)) for card in cards)
    return tf.compat.v1.ConfigProto(
        device_count={"GPU": len(cards)}, gpu_options={"visible_device_list": visible}
    )


def _memory_limits(cards: list[Any], per_card: int) -> list[int]:
    """The megabytes of each logical GPU, card by card.

    `tf.config` must be told these numbers, and only a session can work them out.
    """
    config = _config_for(cards)
    config.gpu_options.experimental.num_virtual_devices_per_gpu = per_card
    try:
        with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
            gpus = [device for device in session.list_devices() if device.device_type == "GPU"]
            return [gpu.memory_limit_bytes >> 20 for gpu in gpus]
    except tf.errors.OpError as error:
        raise RunError(
            f"TensorFlow cannot divide {counted(len(cards), 'GPU')} "
            f"into {per_card * len(cards):,}: {error.message}",
            "To run on CPUs instead, set CUDA_VISIBLE_DEVICES=-1.",
        ) from error
