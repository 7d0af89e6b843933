"""Finds the fullest device in a report, and what a device holds."""

from collections.abc import Sequence

from msgspec import UNSET

from dtx.report.document import Report, Signature, Variable
from dtx.sharding import Mesh


def index_of_largest(figures: Sequence[int]) -> int:
    """The first of the devices that have the largest figure."""
    return figures.index(max(figures))


def device_memory(report: Report, signature: Signature) -> list[int]:
    """Each device's weights plus its peak activations."""
    per_device = zip(report.device_weight_bytes, signature.device_activation_bytes, strict=True)
    return [weights + activations for weights, activations in per_device]


def fullest_device(report: Report, signature: Signature) -> int:
    return index_of_largest(device_memory(report, signature))


def largest_at_peak_on(signature: Signature) -> int:
    """The device whose tensors `largest_at_peak` lists. An old report does not state it."""
    if signature.largest_at_peak_on is UNSET:
        return index_of_largest(signature.device_activation_bytes)
    return signature.largest_at_peak_on


def weights_on(report: Report, device: int) -> dict[str, int]:
    """The bytes that each weight takes on a device, leaving out those that take none."""
    mesh = Mesh(report.mesh)
    sizes = {name: _bytes_on(weight, mesh, device) for name, weight in report.variables.items()}
    return {name: size for name, size in sizes.items() if size}


def _bytes_on(weight: Variable, mesh: Mesh, device: int) -> int:
    if device not in weight.holders(mesh):
        return 0
    if weight.sample_shape is None or weight.table:
        return weight.device_bytes
    return weight.block_bytes(weight.sample_shape, mesh, device)
