"""The TensorFlow device on which each node runs."""

from collections import defaultdict
from collections.abc import Container, Sequence

from dtx.emit import HOST, DeviceNode
from dtx.errors import InputError
from dtx.ir import HANDLES, DType
from dtx.ir.traversal import reachable
from dtx.tf.ops import custom_ops
from dtx.tf.ops.catalog import accepts
from dtx.tf.ops.registry import installed_kernels

HOST_DEVICE = "/device:CPU:0"


class DeviceAssigner:
    """On GPUs, strings, the ops that have no GPU kernel and the arithmetic on sizes stay on the CPU."""

    def __init__(
        self, device_type: str, nodes: Sequence[DeviceNode] = (), sizes: Container[DeviceNode] = ()
    ) -> None:
        self._kind = device_type.upper()
        self._on_cpu = (
            _cpu_only(nodes) | _sizes_on_cpu(nodes, sizes) if device_type == "gpu" else set()
        )

    def of(self, node: DeviceNode) -> str:
        return (
            HOST_DEVICE
            if node.device == HOST or node in self._on_cpu
            else f"/device:{self._kind}:{node.device}"
        )

    def is_displaced(self, node: DeviceNode) -> bool:
        return node in self._on_cpu

    def of_tensor(self, device: int, dtype: DType) -> str:
        stays = device == HOST or (self._kind == "GPU" and dtype == DType.string)
        return HOST_DEVICE if stays else f"/device:{self._kind}:{device}"


def _cpu_only(nodes: Sequence[DeviceNode]) -> set[DeviceNode]:
    kernels = defaultdict(list)
    for kernel in installed_kernels(custom_ops.chosen()):
        if kernel.device_type in ("GPU", "DEFAULT") and not kernel.label:
            kernels[kernel.op].append(kernel)
    if "MatMul" not in kernels:
        raise InputError(
            "--device-type gpu needs TensorFlow's list of GPU kernels, and this build has none. "
            "Expand with the `tensorflow` package for Linux; that needs no GPU."
        )

    def lacks_kernel(node: DeviceNode) -> bool:
        if node.is_compiled:
            return False
        held = (node.attrs.get("dtype"), node.attrs.get("element_dtype"))
        if DType.string in (*node.dtypes, *(ref.dtype for ref in node.inputs), *held):
            return True
        inner = (each for body in node.bodies for each in body.nodes)
        return not any(accepts(kernel, node.attrs) for kernel in kernels[node.op]) or any(
            map(lacks_kernel, inner)
        )

    partners = defaultdict(
        list
    )  # A variable, a table or a list must be where all the ops on it are.
    for node in nodes:
        for handle in (ref.node for ref in node.inputs if ref.dtype in HANDLES):
            partners[node].append(handle)
            partners[handle].append(node)
    return reachable(filter(lacks_kernel, nodes), partners.__getitem__)


def _sizes_on_cpu(
    nodes: Sequence[DeviceNode], arithmetic: Container[DeviceNode]
) -> set[DeviceNode]:
    """Kernels read their size operands from host memory. A GPU keeps int64 results in its own, and would have to finish
    its queued work to copy each one back.
    """
    on_cpu: set[DeviceNode] = set()
    for node in nodes:  # Operands come first.
        takes_size = bool(node.inputs) and node.inputs[0].node in on_cpu
        if node.measures:  # A GPU tensor's shape is in host memory already.
            stays = takes_size
        elif node.passes_on:
            stays = node in arithmetic or (takes_size and node.dtypes[0] == DType.int64)
        else:
            stays = node in arithmetic
        if stays:
            on_cpu.add(node)
    return on_cpu | {ref.node for node in on_cpu for ref in node.inputs if ref.node.is_constant}
