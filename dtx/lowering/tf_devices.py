"""Assigns each node the TensorFlow device on which it runs."""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

from dtx.emit import HOST, DeviceNode
from dtx.errors import InputError
from dtx.ir import HANDLES, DType
from dtx.lowering.dependencies import connected_through
from dtx.rules.ops.normalization import differs_on_gpu
from dtx.tf.ops import custom_ops
from dtx.tf.ops.catalog import kernel_accepts
from dtx.tf.ops.registry import installed_kernels

HOST_DEVICE = "/device:CPU:0"


class DeviceAssigner:
    """Maps device numbers to TensorFlow's device names.

    On GPUs, some nodes stay on the host's CPU: those that work on strings, those that have no GPU
    kernel, and those that compute sizes.
    """

    def __init__(
        self,
        device_type: str,
        nodes: Sequence[DeviceNode] = (),
        size_nodes: Container[DeviceNode] = (),
    ) -> None:
        self._device_type = device_type.upper()
        self._kept_on_cpu: set[DeviceNode] = set()
        if device_type == "gpu":
            self._kept_on_cpu = _unable_to_run_on_gpu(nodes) | _sizes_on_cpu(nodes, size_nodes)

    def of(self, node: DeviceNode) -> str:
        return self._name(HOST if node in self._kept_on_cpu else node.device)

    def of_tensor(self, device: int, dtype: DType) -> str:
        """The TensorFlow device on which a device receives a tensor of this type."""
        is_string_on_gpu = self._device_type == "GPU" and dtype == DType.string
        return self._name(HOST if is_string_on_gpu else device)

    def is_kept_on_cpu(self, node: DeviceNode) -> bool:
        """Whether a node runs on the CPU although the mesh consists of GPUs."""
        return node in self._kept_on_cpu

    def keep_on_cpu(self, node: DeviceNode) -> None:
        self._kept_on_cpu.add(node)

    def _name(self, device: int) -> str:
        return HOST_DEVICE if device == HOST else f"/device:{self._device_type}:{device}"


def _gpu_kernels() -> dict[str, list[Any]]:
    """The KernelDefs that a GPU can use, by op."""
    kernels = defaultdict(list)
    for kernel in installed_kernels(custom_ops.chosen()):
        if kernel.device_type in ("GPU", "DEFAULT") and not kernel.label:
            kernels[kernel.op].append(kernel)
    if "MatMul" not in kernels:
        raise InputError(
            "--device-type gpu needs TensorFlow's list of GPU kernels, and this build has none. "
            "Expand with the `tensorflow` package for Linux; that needs no GPU."
        )
    return kernels


def _unable_to_run_on_gpu(nodes: Sequence[DeviceNode]) -> set[DeviceNode]:
    kernels = _gpu_kernels()

    def needs_cpu(node: DeviceNode) -> bool:
        if node.is_compiled:
            return False
        stored_types = (node.attrs.get("dtype"), node.attrs.get("element_dtype"))
        if DType.string in (*node.dtypes, *(ref.dtype for ref in node.inputs), *stored_types):
            return True
        if differs_on_gpu(node.op, node.attrs):
            return True
        if not any(kernel_accepts(kernel, node.attrs) for kernel in kernels.get(node.op, ())):
            return True
        return any(needs_cpu(inner) for body in node.bodies for inner in body.nodes)

    # A variable, a table or a list must be on the same device as all the ops that use it.
    return connected_through(HANDLES, nodes, starts=filter(needs_cpu, nodes))


def _sizes_on_cpu(
    nodes: Sequence[DeviceNode], size_nodes: Container[DeviceNode]
) -> set[DeviceNode]:
    """The nodes that compute or forward sizes, and their constants. `nodes` has producers first.

    Kernels read their size operands from host memory. A GPU keeps int64 results in its own memory,
    and would have to finish its queued work to copy each one back.
    """
    on_cpu: set[DeviceNode] = set()
    for node in nodes:
        has_operand_on_cpu = bool(node.inputs) and node.inputs[0].node in on_cpu
        if node.reads_only_shape:
            # The shape of a GPU tensor is in host memory already.
            stays = has_operand_on_cpu
        elif node.forwards_operand:
            stays = node in size_nodes or (has_operand_on_cpu and node.dtypes[0] == DType.int64)
        else:
            stays = node in size_nodes
        if stays:
            on_cpu.add(node)
    constants = {ref.node for node in on_cpu for ref in node.inputs if ref.node.is_constant}
    return on_cpu | constants
