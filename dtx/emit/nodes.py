"""The nodes of all devices, as they are being written."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dtx.ir import DType

HOST = -1


@dataclass(eq=False, slots=True)
class DeviceNode:
    name: str
    op: str
    device: int
    inputs: list[Ref]
    attrs: dict[str, Any]
    dtypes: list[DType]
    scope: Scope
    controls: list[DeviceNode] = field(default_factory=list)

    @property
    def routes(self) -> bool:
        """Whether it only passes tensors into or out of a branch or a turn of a loop."""
        return self.op in ("Merge", "Switch")


class Ref(NamedTuple):
    """A tensor on one device. An edge from another device makes TensorFlow send it."""

    node: DeviceNode
    slot: int = 0

    @property
    def dtype(self) -> DType:
        return self.node.dtypes[self.slot]

    @property
    def device(self) -> int:
        return self.node.device

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.slot}"


@dataclass(eq=False)
class Scope:
    """The top level, a part of a loop, or a branch."""

    parent: Scope | None = None
    admit: Callable[[Ref, int], Ref] | None = None  # brings a tensor of the parent in, on a device
    pivots: dict[int, DeviceNode] = field(default_factory=dict)  # runs whenever this scope does
    shared: dict[Hashable, Any] = field(default_factory=dict)  # pure nodes, to be used again
    admitted: dict[tuple[Ref, int], Ref] = field(default_factory=dict)


def device_prefix(device: int) -> str:
    return "host" if device == HOST else f"device_{device}"
