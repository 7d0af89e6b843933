"""The TensorFlow device on which each node runs."""

from __future__ import annotations

from dtx.spmd.device_graph import HOST, DeviceNode


class Placement:
    def __init__(self, device_type: str) -> None:
        self._kind = device_type.upper()

    def of_device(self, device: int) -> str:
        return "/device:CPU:0" if device == HOST else f"/device:{self._kind}:{device}"

    def of(self, node: DeviceNode) -> str:
        return self.of_device(node.device)
