"""Skips an op on a device whose block is empty, since many kernels fail on empty tensors."""

from dtx.emit import Emitter, Ref
from dtx.emit.functional import if_positive
from dtx.ir import HANDLES, Dim, Effect, Shape, dims
from dtx.ir.tile_sizes import varies_by_tile
from dtx.lowering.device_graphs.kernels import EmitKernel
from dtx.rules import Trait, has
from dtx.sharding import Mesh
from dtx.spmd import ByRule, Compute, Sharded


def emit_unless_empty(
    step: Compute,
    emit_kernel: EmitKernel,
    emitter: Emitter,
    operands: list[Ref],
    has_known_sizes: bool,
) -> list[Ref]:
    """Emits one device's nodes for a step, with a guard if its blocks may be empty.

    A device that skips the op fills its results with their neutral element. It can do that only if
    it `has_known_sizes` for them without running the op.
    """
    block = _DeviceBlocks(step, emitter.mesh, emitter.device)

    def run(inner: Emitter) -> list[Ref]:
        return emit_kernel(inner, operands)

    def skip(inner: Emitter) -> list[Ref]:
        return [
            inner.fill(block.shape(value), value.neutral_element, value.block_dtype)
            for value in step.outputs
        ]

    returns_handle = any(value.dtype in HANDLES for value in step.outputs)
    if step.effect != Effect.NONE or not has_known_sizes or returns_handle:
        return run(emitter)

    # The first device's blocks are empty only if the global tensors are. It then runs the op, to
    # fail as the original does. The exceptions are counts and tiles, which may be empty by
    # themselves.
    reproduces_failures = block.reproduces_failures()
    counts = [*block.split_counts(), *block.tiled_sizes()]
    if reproduces_failures and not counts:
        return run(emitter)
    if step.outputs and all(0 in block.split_sizes(value) for value in step.outputs):
        return skip(emitter)
    if not step.fails_on_empty:
        return run(emitter)

    sizes = block.sizes_that_may_be_zero()
    should_run = _all_positive(sizes)
    if reproduces_failures:
        # It also runs the op if such a size is zero for all devices and tiles together.
        should_run += 1 - _all_positive(counts)
    is_needless_in_xla = all(block.is_zero_harmless_in_xla(size) for size in sizes)
    return if_positive(emitter, should_run, run, skip, is_needless_in_xla)


def _all_positive(sizes: list[Dim]) -> Dim:
    """A symbolic size that is 1 if none of these sizes is zero, and 0 otherwise."""
    return dims.product(dims.minimum(size, 1) for size in sizes)


class _DeviceBlocks:
    """The sizes of one device's blocks of a step's operands and results."""

    def __init__(self, step: Compute, mesh: Mesh, device: int) -> None:
        self._step = step
        self._mesh = mesh
        self._device = device

    def shape(self, value: Sharded) -> Shape:
        return value.local_shape(self._mesh, self._device)

    def split_sizes(self, *values: Sharded) -> list[Dim]:
        """The local sizes of those dimensions of the tensors that are split, ragged or tiled."""
        sizes = []
        for value in values:
            for dim, size in enumerate(self.shape(value)):
                if (
                    value.sharding.dims[dim]
                    or dim in value.explicit_indices
                    or varies_by_tile(size)
                ):
                    sizes.append(size)
        return sizes

    def _is_ragged(self, operand: Sharded) -> bool:
        """Whether an operand was fetched for the op, as a block with its halo is."""
        kernel = self._step.kernel
        if isinstance(kernel, ByRule) and kernel.has_margins:
            return any(map(varies_by_tile, operand.dims))
        return bool(operand.explicit_indices)

    def split_counts(self) -> list[Dim]:
        """The global size of each count that is split in an operand."""
        symbols = dict.fromkeys(dims.symbols(self.split_sizes(*self._step.inputs)))
        return [symbol.total.dim for symbol in symbols if isinstance(symbol, dims.Share)]

    def tiled_sizes(self) -> list[Dim]:
        """The global size of each label that tiles divide."""
        kernel = self._step.kernel
        return [kernel.sizes[label] for label in kernel.tiles] if isinstance(kernel, ByRule) else []

    def sizes_that_may_be_zero(self) -> list[Dim]:
        step = self._step
        sizes = self.split_sizes(*step.inputs, *step.outputs)
        for value in step.inputs:
            if self._is_ragged(value):
                sizes += self.shape(value)
        return [size for size in dict.fromkeys(sizes) if not dims.at_most(1, size)]

    def reproduces_failures(self) -> bool:
        """Whether this is the first device, and it must fail wherever the model's op would."""
        step = self._step
        if not step.may_fail or self._device != step.place.members(self._mesh)[0]:
            return False
        runs_op_itself = isinstance(step.kernel, ByRule) and not step.kernel.hook
        has_ragged_operand = any(map(self._is_ragged, step.inputs))
        return (
            runs_op_itself and not has_ragged_operand and not has(step.node, Trait.MISHANDLES_EMPTY)
        )

    def is_zero_harmless_in_xla(self, size: Dim) -> bool:
        """Whether XLA copes if this size is zero, since nothing is left to compute or to add up."""
        step = self._step
        if has(step.node, Trait.SUMS_BATCH) and size in self.shape(step.inputs[0])[:1]:
            return True
        is_in_operand = size in self.split_sizes(*step.inputs)
        is_in_result = size in self.split_sizes(*step.outputs[:1])
        return is_in_operand and is_in_result and not has(step.node, Trait.REFUSES_EMPTY)
